"""Run `monai-uq overlay` on bundles of MONAI's model zoo, with untrained weights and a small oblique noise image.

Labels are compared with the bundle's own postprocessing of the same prediction, run without any normalisation to undo.
"""

import argparse
import ast
import contextlib
import io
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.transforms import NormalizeIntensity
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from monai_uq.cli import main as monai_uq_command

BUNDLES = [
    "spleen_ct_segmentation",
    "brats_mri_segmentation",
    "prostate_mri_anatomy",
    "wholeBody_ct_segmentation",
    "ventricular_short_axis_3label",
]
SHAPE = (30, 26, 12)
AFFINE = nib.affines.from_matvec(Rotation.from_rotvec([0.1, 0.2, 0]).as_matrix() * [-0.9, 1.1, 2], [5, -20, 7])


def prepare(bundle):
    """Write weights and an image into the bundle, and return the overrides that use the image."""
    parser = ConfigParser(ConfigParser.load_config_file(bundle / "configs" / "inference.json"))
    torch.manual_seed(0)
    (bundle / "models").mkdir(exist_ok=True)
    torch.save(parser.get_parsed_content("network_def").state_dict(), bundle / "models" / "model.pt")
    files = [str(bundle / f"scan{'_' * channel}.nii.gz") for channel in range(parser["network_def#in_channels"])]
    for seed, file in enumerate(files):
        image = gaussian_filter(np.random.default_rng(seed).normal(80, 400, SHAPE), 1.5)
        nib.save(nib.Nifti1Image(image.astype(np.float32), AFFINE), file)
    overrides = {"dataset#data": [{"image": files if len(files) > 1 else files[0]}], "dataloader#num_workers": 0}
    return overrides | {"bundle_root": str(bundle), "inferer#roi_size": [64] * len(parser["inferer#roi_size"])}


def run(files, run_id, output_dir, overrides):
    workflow = ConfigWorkflow(files, run_id=run_id, logging_file=False, output_dir=str(output_dir), **overrides)
    workflow.initialize()
    workflow.run()
    return {
        path.name.removesuffix(".nii.gz").rpartition("_")[2]: nib.load(path) for path in output_dir.glob("*/*.nii.gz")
    }


@contextlib.contextmanager
def normalization_not_undone():
    inverse = getattr(NormalizeIntensity, "inverse", None)
    NormalizeIntensity.inverse = lambda self, data: (self.pop_transform(data), data)[1]
    yield
    NormalizeIntensity.inverse = inverse


def measure(source, work):
    bundle = Path(shutil.copytree(source, work / source.name))
    overrides = prepare(bundle) | {"uq_num_samples": 3}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        monai_uq_command(["overlay", str(bundle), "--output", str(work / f"{source.name}.json")])
    print(printed.getvalue())
    found = dict(map(str.strip, line.split(":", 1)) for line in printed.getvalue().splitlines() if ": " in line)
    *_, run_id, _, files, _, _ = shlex.split(printed.getvalue().splitlines()[-1])
    files = ast.literal_eval(files)
    maps = run(files, run_id, bundle / "with", overrides)
    # The bundle by itself, with nothing of ours but the sampler.
    overrides["evaluator#inferer"] = ConfigParser.load_config_file(files.pop())["uq_inferer"]
    ((ending, unmended),) = run(files, run_id, bundle / "unmended", overrides).items()
    with normalization_not_undone():
        expected = run(files, run_id, bundle / "reference", overrides)[ending].get_fdata()
    agreement = [f"{np.isclose(it.get_fdata(), expected).mean():.0%}" for it in (maps[ending], unmended)]
    on_grid = all(it.shape[:3] == SHAPE and np.allclose(it.affine, AFFINE, atol=1e-4) for it in maps.values())
    checked = "yes" if on_grid and 0 < maps["epistemic"].get_fdata().max() < 1 else "NO"
    return [source.name, found["Network"], found["Activation"], found["Dropout"], found["Chosen"], checked, *agreement]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the models folder of a clone of Project-MONAI/model-zoo")
    models = parser.parse_args().models
    with tempfile.TemporaryDirectory() as work, contextlib.redirect_stdout(sys.stderr):
        rows = [measure(models / name, Path(work)) for name in BUNDLES]
    head = ["Bundle", "Network", "Activation", "Dropout", "Source", "Maps on the grid", "Labels", "Labels unmended"]
    print("\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows]))


if __name__ == "__main__":
    main()
