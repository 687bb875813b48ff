"""Cases side by side: one job, the default, and a Dask cluster on this machine. Linux only.

    python benchmarks/jobs.py DATA --work FOLDER
    python benchmarks/jobs.py DATA --work FOLDER --many 500 2000 20000

The first times whole calls of `predict` and `evaluate`, with their tables and pages. Leave OMP_NUM_THREADS unset,
since the default takes no more cores than torch does. The second evaluates so many tiny drawn cases in one job.
"""

import argparse
import logging
import multiprocessing
import shutil
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import drawn_ct
import nibabel as nib
import numpy as np
import pandas as pd
import psutil
from distributed import LocalCluster
from measuring import print_table

import monai_uq
from monai_uq.base.machine import num_cores, peak_memory
from monai_uq.base.processes import using_threads
from monai_uq.runs.record import read_record
from monai_uq.workflow import batch


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the real data sets")
    parser.add_argument("--work", type=Path, required=True, help="keeps the inputs that are made from them")
    parser.add_argument("--many", type=int, nargs="+", metavar="N", help="time so many tiny cases instead")
    options = parser.parse_args(arguments)
    logging.getLogger("monai_uq").setLevel(logging.ERROR)
    if options.many:
        print_many_cases(options.work, options.many)
    else:
        print_side_by_side(workloads(options.data, options.work), options.work)


def workloads(data, work):
    """By its title, the function, the model and the cases of each. The nuclei have had no part in any tuning."""
    hippocampi, nuclei = sorted(data.glob("Task04_Hippocampus/imagesTr/h*"))[:40], data / "nuclei"
    return {
        "`evaluate`, hard masks of cardiac MRI": (monai_uq.evaluate, *shifted_heart_masks(data, work / "hearts")),
        "`predict`, hard masks of a large drawn CT": (monai_uq.predict, *copies_of_a_ct(work / "ct")),
        "`predict`, hard masks of nuclei": (monai_uq.predict, nuclei / "masks", nuclei / "images"),
        "`predict`, the network of `hippocampus_uq`": (monai_uq.predict, "hippocampus_uq", hippocampi),
    }


def shifted_heart_masks(data, folder):
    """The labels of ACDC, moved by a voxel, and the list of their scans."""
    if not (folder / "cases.csv").exists():
        images = sorted(data.glob("ACDC/**/*_frame??.nii.gz"))
        truths = [path.with_name(path.name.replace(".nii", "_gt.nii")) for path in images]
        (folder / "masks").mkdir(parents=True, exist_ok=True)
        for image, truth in zip(images, map(nib.load, truths), strict=True):
            shifted = np.roll(np.asarray(truth.dataobj), 1, axis=0)
            nib.save(nib.Nifti1Image(shifted, None, truth.header), folder / "masks" / image.name)
        pd.DataFrame({"image": images, "label": truths}).to_csv(folder / "cases.csv", index=False)
    return folder / "masks", folder / "cases.csv"


def copies_of_a_ct(folder, count=16):
    """Links to one CT of 512 x 512 x 300 voxels, and to its mask of 104 structures."""
    if not (folder / "masks" / "ct_00.nii.gz").exists():
        mask = np.asfortranarray(drawn_ct.draw_label(drawn_ct.SHAPE, seed=2, error_mm=1.5))
        drawn_ct.save(
            drawn_ct.draw_image(drawn_ct.draw_label(drawn_ct.SHAPE, seed=2), seed=2), folder / "images" / "ct_00.nii.gz"
        )
        drawn_ct.save(mask, folder / "masks" / "ct_00.nii.gz")
    for part in (folder / "images", folder / "masks"):
        for link in (part / f"ct_{number:02}.nii.gz" for number in range(1, count)):
            if not link.exists():
                link.hardlink_to(part / "ct_00.nii.gz")
    return folder / "masks", folder / "images"


def print_side_by_side(loads, work):
    runs = {title: {} for title in loads}
    for title, load in loads.items():
        # The first call loads libraries.
        timed(load, work, jobs=1, shard="0/100")
        runs[title] |= {"one": timed(load, work, jobs=1), "default": timed(load, work)}
        if isinstance(load[1], str):
            # One job of a network has a thread on each core, and so gains from them too.
            with using_threads(1):
                runs[title]["one core"] = timed(load, work, jobs=1)
    with local_cluster() as cluster:
        # The workers have imported the package before they are timed, as this process has.
        timed(next(iter(loads.values())), work, scheduler=cluster.scheduler_address, shard="0/10")
        for title, load in loads.items():
            runs[title]["dask"] = timed(load, work, scheduler=cluster.scheduler_address)
    rows = []
    for title, own in runs.items():
        rows.append(row_of(title, own["one"], own["default"], own["dask"]))
        if "one core" in own:
            rows.append(row_of("The same, beside one job on one core", own["one core"], own["default"], own["dask"]))
    head = [f"On {num_cores()} cores", "Cases", "`--jobs 1`", "Default", "Dask", "Jobs by default"]
    print_table([*head, "Memory, one job and default", "Same `cases.csv`"], rows)


def row_of(title, one, default, dask):
    times = [f"{run['seconds']:.1f} s ({one['seconds'] / run['seconds']:.2f} times)" for run in (default, dask)]
    memory = f"{one['gigabytes']:.1f} and {default['gigabytes']:.1f} GB"
    largest = max(difference(one["table"], run["table"]) for run in (default, dask))
    same = "yes" if largest == 0 else f"within {largest:.0e}"
    return [title, len(one["table"]), f"{one['seconds']:.1f} s", *times, default["jobs"], memory, same]


def difference(first, second):
    """The largest relative difference between the numbers of two tables. Their texts must be equal."""
    numbers = first.select_dtypes("number").columns
    assert first.drop(columns=numbers).equals(second.drop(columns=numbers))
    assert first[numbers].isna().equals(second[numbers].isna())
    return ((first[numbers] - second[numbers]).abs() / first[numbers].abs().clip(lower=1)).max(axis=None)


def timed(load, work, **options):
    function, model, cases = load
    with tempfile.TemporaryDirectory(dir=work) as out, watching_memory() as gigabytes:
        started = time.perf_counter()
        run = function(model, cases, out, **options)
        seconds, jobs = time.perf_counter() - started, read_record(Path(out, "run.json")).get("jobs", 1)
        return {"seconds": seconds, "jobs": jobs, "table": run.table("cases"), "gigabytes": max(gigabytes)}


@contextmanager
def watching_memory():
    """Yield a growing list of the gigabytes of this process with its children. Shared pages count once."""
    gigabytes, has_ended = [0.0], threading.Event()

    def watch():
        while not has_ended.wait(2):
            with suppress(psutil.Error):
                family = [psutil.Process(), *psutil.Process().children()]
                gigabytes.append(sum(process.memory_full_info().pss for process in family) / 1e9)

    threading.Thread(target=watch).start()
    try:
        yield gigabytes
    finally:
        has_ended.set()


def local_cluster():
    return LocalCluster(
        n_workers=num_cores(),
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.ERROR,
    )


def print_many_cases(work, counts):
    rows = []
    for count in counts:
        draw_tiny_cases(work / "tiny", count)
        # Each count has its own process, and so its own peak of memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(process.submit(evaluate_tiny_cases, work / "tiny", count).result())
    head = ["Tiny cases", "Processor time", "A case", "Memory at the last case", "At the tables", "`report.html`"]
    print_table(head, rows)


def draw_tiny_cases(folder, count):
    """Balls in 16 x 16 x 8 voxels, with a label and another tool's mask, and the list of the first ``count``."""
    names = [f"case{number:05}.nii.gz" for number in range(count)]
    distances = np.linalg.norm(np.moveaxis(np.indices((16, 16, 8)), 0, -1) - (8, 8, 3.5), axis=-1)
    for number, name in enumerate(names):
        if not (folder / "masks" / name).exists():
            rng = np.random.default_rng(number)
            label, mask = ((distances < rng.uniform(2, 3.5)).astype(np.uint8) for _ in range(2))
            image = rng.normal(100 + 80 * label, 20).astype(np.int16)
            for part, values in {"images": image, "labels": label, "masks": mask}.items():
                (folder / part).mkdir(parents=True, exist_ok=True)
                nib.save(nib.Nifti1Image(values, np.eye(4)), folder / part / name)
    columns = {column: [f"{column}s/{name}" for name in names] for column in ("image", "label")}
    pd.DataFrame(columns).to_csv(folder / f"{count}.csv", index=False)


def evaluate_tiny_cases(folder, count):
    logging.getLogger("monai_uq").setLevel(logging.ERROR)
    out, peaks, finish = folder / f"out_{count}", [], batch.Batch.finish
    shutil.rmtree(out, ignore_errors=True)
    batch.Batch.finish = lambda own: (peaks.append(peak_memory()), finish(own))
    started = time.process_time()
    monai_uq.evaluate(folder / "masks", folder / f"{count}.csv", out, jobs=1)
    seconds, page = time.process_time() - started, (out / "report.html").stat().st_size
    memory = [f"{peak / 1e9:.2f} GB" for peak in (*peaks, peak_memory())]
    return [f"{count:,}", f"{seconds:.0f} s", f"{1000 * seconds / count:.1f} ms", *memory, f"{page / 1e6:.1f} MB"]


if __name__ == "__main__":
    main()
