"""monai-uq predict on an nnU-Net beside nnUNetv2_predict: whole commands' time, accuracy, and memory for 100 classes.

python benchmarks/nnunet_time.py DATA/Task04_Hippocampus --work FOLDER

The folder keeps the converged model of nnunet_yardstick.py, which takes half an hour of a core to train, and every
figure that is not a time. Delete its figures/ to measure those again, which takes a quarter of an hour.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import nibabel as nib
import nnunet_yardstick
import numpy as np
import torch
from measuring import print_table
from nibabel.processing import resample_to_output
from scipy.ndimage import uniform_filter

import monai_uq
from monai_uq.models import nnunet
from monai_uq.uncertainty import top_classes

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from hand_set_nnunet import write_fold, write_nnunet

THEIRS = "from nnunetv2.inference.predict_from_raw_data import predict_entry_point as main; main()"
# Windows that do not overlap hold as much memory, in a quarter of the time.
WITHOUT_OVERLAP = """import sys, monai_uq
model = monai_uq.open_model(sys.argv[1], device="cpu")
model.predictor.tile_step_size = 1
monai_uq.predict(model, *sys.argv[2:])"""
DEFAULT, ONE_A_FOLD, ADAPTIVE = "", "--num_samples 1", "--tolerance 0.08"
SETTINGS = {
    DEFAULT: {},
    ADAPTIVE: {"tolerance": 0.08},
    "--num_samples 2": {"num_samples": 2},
    ONE_A_FOLD: {"num_samples": 1},
    "--mirror false": {"mirror": False},
    "--folds 0 --num_samples 1": {"folds": [0], "num_samples": 1},
}
CT_SHAPE, CT_WINDOW, CT_CLASSES = (512, 512, 300), [128, 128, 128], 100


def run(*arguments, **variables):
    """Return the seconds and the peak gigabytes of a Python command."""
    with tempfile.TemporaryFile() as log:
        start, environment = time.perf_counter(), os.environ | {"nnUNet_compile": "f"} | variables
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(log.read().decode()[-3000:])
        return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def run_theirs(model, images, out, options):
    trainer, plans, configuration = model.name.split("__")
    settings = ["-d", model.parent.name, "-tr", trainer, "-p", plans, "-c", configuration, "-device", "cpu"]
    # Without worker processes, which on a CPU is its fastest.
    settings += ["-npp", 0, "-nps", 0, *options.split()]
    return run("-c", THEIRS, "-i", images, "-o", out, *settings, nnUNet_results=str(model.parents[1]))


def run_ours(model, images, out, options):
    return run("-m", "monai_uq", "predict", model, images, "--output_dir", out, "--device", "cpu", *options.split())


def labels_in(folder):
    """Return the labels that either command has written, as one array."""
    files = sorted(folder.glob("*.nii.gz")) or sorted(folder.glob("*/*_seg.nii.gz"))
    return np.concatenate([np.asarray(nib.load(file).dataobj).ravel() for file in files])


def time_commands(scans, model, images, theirs, ours):
    """Return a row for each command. The first of ``theirs`` is the rival of all."""
    commands = [("nnUNetv2_predict", run_theirs, options) for options in theirs]
    commands += [("monai-uq predict", run_ours, options) for options in ours]
    measured = []
    for name, command, options in commands:
        with tempfile.TemporaryDirectory() as out:
            seconds, _ = command(model, images, out, options)
            measured.append((f"`{name} {options}".strip() + "`", seconds, labels_in(Path(out))))
    _, rival_seconds, rival_labels = measured[0]
    return [
        [scans, name, f"{seconds:.1f}", f"{rival_seconds / seconds:.1f}", np.count_nonzero(labels != rival_labels)]
        for name, seconds, labels in measured
    ]


def kept(path, measure, *arguments):
    """Return figures that are no times from their file, and measure them if it is missing."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure(*arguments)))
    return json.loads(path.read_text())


def accuracy(model, data, options):
    opened = monai_uq.open_model(model, **options)
    with tempfile.TemporaryDirectory() as out:
        summary = monai_uq.evaluate(opened, data, out, jobs=1).summary
        spent = [nib.load(file).get_fdata().max() for file in Path(out).glob("*/*_samples_spent.nii.gz")]
    passes = float(np.mean(spent or opened.num_samples))
    return {"passes": passes} | {name: summary[name] for name in ("mean_dice", "error_auroc", "spearman")}


def write_full_width(model, folder):
    """Write the model at nnU-Net's usual width, untrained, which takes the time of a trained one."""
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    plans = json.loads((model / "plans.json").read_text())
    architecture = plans["configurations"]["3d_fullres"]["architecture"]
    layers = architecture["arch_kwargs"]
    layers["features_per_stage"] = [32 * 2**stage for stage in range(layers["n_stages"])]
    for fold in range(5):
        torch.manual_seed(fold)
        network = get_network_from_plans(
            architecture["network_class_name"], layers, architecture["_kw_requires_import"], 1, 3
        )
        write_fold(folder, fold, network.state_dict(), (0, 1, 2))
    (folder / "plans.json").write_text(json.dumps(plans))
    shutil.copy(model / "dataset.json", folder)


def write_wide_scan(source, folder):
    """Write a hippocampus beside its mirror image, which takes three windows."""
    image = nib.load(source)
    values = image.get_fdata(dtype=np.float32)[:40, :56, :40]
    folder.mkdir()
    nib.save(nib.Nifti1Image(np.concatenate([values, values[::-1]]), image.affine), folder / "wide_0000.nii.gz")


def memory_of_many_classes():
    """Return the peak gigabytes for a drawn scan of 99 organs, with a tiny network that doubts only their edges."""
    with tempfile.TemporaryDirectory() as name:
        folder, coarse = Path(name), np.zeros((8, 8, 6), dtype=np.uint8)
        coarse[1:7, 1:7, 1:5].flat = np.arange(144) % CT_CLASSES
        model = write_nnunet(folder / "model", (CT_CLASSES,), CT_WINDOW, [1.5] * 3, num_folds=1, noise=1e-5, lead=15)
        values = np.kron(coarse.astype(np.float32) + 0.01, np.ones(np.floor_divide(CT_SHAPE, coarse.shape), np.float32))
        values = uniform_filter(values, 2)
        nib.save(nib.Nifti1Image(values, np.diag([1.5, 1.5, 1.5, 1])), folder / "ct.nii")
        return run("-c", WITHOUT_OVERLAP, model, folder / "ct.nii", folder / "out")[1]


def write_with_absent_classes(model, folder):
    """Write two folds of the model with 97 more classes, whose random logits lie around the mean of the real three."""
    generator = torch.manual_seed(0)
    for fold, weights in enumerate(monai_uq.open_model(model, folds=[0, 1]).predictor.list_of_parameters):
        for name in [name for name in weights if "seg_layers" in name]:
            real = weights[name]
            noise = torch.randn(CT_CLASSES - len(real), *real.shape[1:], generator=generator)
            absent = real.mean(dim=0) + 0.3 * real.std() * noise - (3 if name.endswith("bias") else 0)
            weights[name] = torch.cat([real, absent])
        write_fold(folder, fold, weights, (0, 1, 2))
    description = json.loads((model / "dataset.json").read_text())
    description["labels"] |= {f"absent {value}": value for value in range(3, CT_CLASSES)}
    (folder / "dataset.json").write_text(json.dumps(description))
    shutil.copy(model / "plans.json", folder)
    return folder


def changed_by_top_classes(model, scans):
    """Return the share of the foreground whose label the top-class path changes, as the scans are and resampled."""
    with tempfile.TemporaryDirectory() as folder:
        opened = monai_uq.open_model(write_with_absent_classes(model, Path(folder)), mirror=False)
        shares = {}
        for name, spacing in {"as they are": (1, 1, 1), "resampled": (0.7, 0.7, 2)}.items():
            images = Path(folder, name)
            images.mkdir()
            for scan in scans:
                nib.save(resample_to_output(nib.load(scan), spacing, mode="nearest"), images / scan.name)
            labels = []
            for most_values in (math.inf, 0):
                with (
                    patch.object(top_classes, "MAX_DENSE_VALUES", most_values),
                    patch.object(nnunet, "MAX_VALUES_FOR_ITS_LABEL", most_values),
                ):
                    monai_uq.predict(opened, images, out := Path(folder, f"{name} {most_values}"), jobs=1)
                labels.append(labels_in(out))
            shares[name] = np.count_nonzero(labels[0] != labels[1]) / np.count_nonzero(labels[0])
    return shares


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--num_timed", type=int, default=20, help="of the 40 test scans")
    options = parser.parse_args(arguments)
    trained, figures = options.work.absolute() / "converged", options.work / "figures"
    model, test_set = trained / nnunet_yardstick.MODEL, trained / nnunet_yardstick.TEST_SET
    if not (model / "fold_4" / "validation" / "summary.json").exists():
        run(nnunet_yardstick.__file__, options.data, trained, "--recipe", "converged")

    scans = sorted((test_set / "imagesTr").iterdir())[: options.num_timed]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "scans").mkdir()
        for scan in scans:
            shutil.copy(scan, folder / "scans")
        write_full_width(model, folder / nnunet_yardstick.MODEL)
        write_wide_scan(scans[0], folder / "wide")
        title = f"{len(scans)} hippocampi"
        rows = time_commands(title, model, folder / "scans", [DEFAULT, "--disable_tta"], [ONE_A_FOLD, ADAPTIVE])
        title, full_width = "Three windows, full width, untrained", folder / nnunet_yardstick.MODEL
        rows += time_commands(title, full_width, folder / "wide", [DEFAULT], [DEFAULT, ONE_A_FOLD])
    print_table(["Scans", "Command", "Seconds", "Times as fast", "Voxels with another label"], rows)

    rows = []
    for name, setting in SETTINGS.items():
        scores = kept(figures / f"{name.strip('-') or 'default'}.json", accuracy, model, test_set, setting)
        rounded = [f"{scores['mean_dice']:.4f}", f"{scores['error_auroc']:.4f}", f"{scores['spearman']:.2f}"]
        rows.append([f"`{name}`" if name else "None", f"{scores['passes']:.3g}", *rounded])
    head = ["Options, on 40 test hippocampi", "Passes a window", "Dice", "Error AUROC", "Spearman of confidence"]
    print_table(head, rows)

    summaries = [json.loads(file.read_text()) for file in sorted(model.glob("fold_*/validation/summary.json"))]
    print(f"The folds' validation Dice is {np.mean([own['foreground_mean']['Dice'] for own in summaries]):.3f}.")
    gigabytes = kept(figures / "memory.json", memory_of_many_classes)
    print(f"100 classes on a scan of {' x '.join(map(str, CT_SHAPE))} voxels take {gigabytes:.1f} GB.")
    for name, share in kept(figures / "top_classes.json", changed_by_top_classes, model, scans[:3]).items():
        print(f"With 97 absent classes, the top-class path relabels {share:.2%} of three hippocampi, {name}.")


if __name__ == "__main__":
    main()
