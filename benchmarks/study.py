"""The figures of a study: python benchmarks/study.py RUNS, after benchmarks/study_runs.py has made RUNS.

All splits and draws are made on the tables of those runs.

Each draw of the groups takes new labels for the same cases, or also resamples the patients, which is the harder test.
"""

import logging
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import fire
import nibabel as nib
import numpy as np
import pandas as pd

import monai_uq
from monai_uq.calibration.change import on_average
from monai_uq.io.tables import write_csv
from monai_uq.studies.changes import Limits, Pairs, change_table
from monai_uq.studies.cohort import Cohort
from monai_uq.studies.drift import Drift
from monai_uq.studies.groups import group_means, groups_of, labels_look_random
from monai_uq.studies.inference import estimate_mean
from monai_uq.studies.monitoring import drift_of
from monai_uq.studies.visits import VisitColumns, Visits


def show(title, rows, keys):
    print(f"\n{title}\n{pd.DataFrame(rows).groupby(keys, sort=False).mean().round(3).to_string()}")


def labelled_pairs(runs, draws):
    """Half of the patients calibrate the change from diastole to systole, and the others test it."""
    run, rng = Cohort.read(runs / "acdc"), np.random.default_rng(0)
    visits, labels, rows = Visits(run, VisitColumns()), run.labels_of(None), []
    for _ in range(draws):
        halves = np.array_split(rng.permutation(visits.courses), 2)
        fitted, tested = (Pairs.all_within(run, half.tolist(), labels) for half in halves)
        factors = fitted.factors(on_average(0.9))
        reach, claimed = factors * (tested.before + tested.after) / 2, tested.objection == ""
        holds = np.abs(tested.after - tested.before - tested.true_change) <= reach
        rows += [
            {"structure": run.names[label], "hold": holds[own, index].mean()}
            | {"reach": factors[index], "no claim": 1 - own.mean()}
            for index, (label, own) in enumerate(zip(labels, claimed.T, strict=True))
            if np.isfinite(factors[index])
        ]
    show(f"90% intervals of the change, {len(visits.courses)} patients of ACDC", rows, ["structure"])


def rescans(runs, draws):
    """Visits 1 and 2 are other rescans, and 3 and 4 are also 10% smaller."""
    visits, simulated = (Visits(Cohort.read(runs / name), VisitColumns()) for name in ("hippocampus", "rescans"))
    labels = visits.cohort.labels_of(None)
    changes = change_table(visits, labels, Limits.fit(visits, labels, 0.9, None, simulated), "first", visits.tracks)
    rows = {
        "structure": changes["structure"],
        "truly": np.where(changes["to_visit"].isin(["1", "2"]), "unchanged", "10% smaller"),
        "exceeds": changes["exceeds"].eq(True),
        "no claim": changes["exceeds"].isna(),
        "floor": changes["smallest_detectable_change"] / (changes["before"] + changes["after"]) * 2,
    }
    show(f"Hippocampus rescans, {len(changes) // len(labels) // 2} pairs of each kind", rows, ["structure", "truly"])


def coverage_of_groups(run, groups, cases, rng, of_patients=True, num_labelled=None):
    """The truth is that of all ``cases``. A new study is drawn from their patients, so that its own error counts."""
    patients, true = run.patients[cases], run.true_sizes.loc[cases]
    truth = true.groupby([groups, patients]).mean().groupby(level=0).mean()
    cases_of = patients.groupby(patients).groups
    drawn = [
        patient
        for _, own in patients.groupby(groups[cases].groupby(patients).transform("min"))
        for patient in rng.choice(own.unique(), own.nunique())
    ]
    rows = np.concatenate([cases_of[patient] for patient in drawn])
    owners = pd.Series(np.repeat(range(len(drawn)), [len(cases_of[patient]) for patient in drawn]))
    yield from _one_draw(run, rows, owners, groups, truth, rng, of_patients, num_labelled, "new study")
    yield from _one_draw(
        run, cases, pd.Series(pd.factorize(patients)[0]), groups, truth, rng, of_patients, num_labelled
    )


def _one_draw(run, cases, owners, groups, truth, rng, of_patients, num_labelled, kind="same cases"):
    groups, sizes, true = (part.loc[cases].reset_index(drop=True) for part in (groups, run.sizes, run.true_sizes))
    is_labelled = pd.Series(False, groups.index)
    for _, own in (owners if of_patients else owners.index.to_series()).groupby(groups):
        count = num_labelled or round(own.nunique() / 5)
        is_labelled[own.index] = own.isin(rng.choice(own.unique(), count, replace=False))
    true = true.where(is_labelled, axis=0)
    means = group_means(sizes, true, owners, groups, {label: label for label in run.names})
    for label in run.names:
        of_groups, alone = {}, {}
        for own in (mean for mean in means if mean.structure == label):
            rows = (groups == own.group).to_numpy()
            arrays = (part.to_numpy()[rows] for part in (sizes[label], true[label], owners))
            of_groups[own.group], alone[own.group] = own, estimate_mean(*arrays, len(own.members), power=0)
        for name, own in of_groups.items():
            yield _scores("mean", kind, own.corrected, own.uncorrected, alone[name], truth[label][name])
        first, last = min(of_groups), max(of_groups)
        estimates = [(of_groups[name].corrected, of_groups[name].uncorrected, alone[name]) for name in (last, first)]
        differences = [own - other for own, other in zip(*estimates, strict=True)]
        yield _scores("difference", kind, *differences, truth[label][last] - truth[label][first])


def _scores(of, kind, corrected, uncorrected, alone, truth):
    (low, high), (plain_low, plain_high) = corrected.interval, uncorrected.interval
    figures = {"hold": low <= truth <= high, "uncorrected hold": plain_low <= truth <= plain_high}
    return {"draws": kind, "of": of, **figures, "width": high - low, "labels alone": np.diff(alone.interval)[0]}


def groups(runs, draws):
    lidc, acdc, rng = Cohort.read(runs / "lidc"), Cohort.read(runs / "acdc"), np.random.default_rng(0)
    by_raters, diagnoses = groups_of(lidc, ["group"]), groups_of(acdc, ["group"])
    diastole = acdc.cases.index[acdc.cases["visit"] == "ED"]
    is_failing = diagnoses.isin(["DCM", "MINF"]).astype(str)
    settings = {
        "LIDC, a fifth of the cases": (lidc, by_raters, lidc.cases.index, rng, False),
        "LIDC, a fifth of the patients": (lidc, by_raters, lidc.cases.index, rng),
        "LIDC, 10 patients a group": (lidc, by_raters, lidc.cases.index, rng, True, 10),
        "ACDC, 2 groups, 4 patients a group": (acdc, is_failing, diastole, rng, True, 4),
    }
    rows = [
        {"study": name} | row
        for name, setting in settings.items()
        for _ in range(draws)
        for row in coverage_of_groups(*setting)
    ]
    table = pd.DataFrame(rows).groupby(["study", "draws", "of"], sort=False).mean()
    table["relative width"] = table.pop("width") / table.pop("labels alone")
    print(f"\n95% intervals of groups\n{table.round(3).to_string()}")
    doubted = [
        not labels_look_random(replace(lidc, true_sizes=lidc.true_sizes.where(drawn, axis=0)), by_raters)
        for drawn in (pd.Series(rng.random(len(lidc.cases)) < 0.2, lidc.cases.index) for _ in range(draws))
    ]
    worst = lidc.numbers("confidence").rank(pct=True) <= 0.2
    is_caught = not labels_look_random(replace(lidc, true_sizes=lidc.true_sizes.where(worst, axis=0)), by_raters)
    print(f"Random labels taken for chosen ones: {np.mean(doubted):.3f}. The least confident fifth is: {is_caught}.")


def drift(runs, draws):
    run, rng = Cohort.read(runs / "lidc"), np.random.default_rng(0)
    alarms = []
    for _ in range(draws):
        days = dict(zip(run.patients.unique(), rng.permutation(run.patients.nunique()), strict=True))
        dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(run.patients.map(days), "D")
        alarms.append(drift_of(run, dates)[0].alarm)
    print(f"\nAlarms in LIDC's {len(run.cases)} test cases, with patients in random order: {np.mean(alarms):.3f}")
    rows = []
    for calibrated in (19, 50):
        for name, shift, start in (("clean", 0, 0), ("from 250", 1, 250), ("from 450", 2, 450), ("from 0", 1.5, 0)):
            for _ in range(draws):
                strangeness = rng.normal(size=500) + shift * (np.arange(500) >= start)
                p_values = (1 + (rng.normal(size=calibrated) >= strangeness[:, None]).sum(axis=1)) / (calibrated + 1)
                found = Drift.of(p_values, p_values)
                stream = name if name == "clean" else f"{shift} deviations stranger {name}"
                rows.append({"calibration": calibrated, "stream": stream, "alarm": found.alarm})
    show("Simulated streams of 500 patients, each with its own calibration", rows, ["calibration", "stream"])


def write_large_run(folder, seed, num_cases=2000, num_structures=100):
    """Tables and labels as an evaluation would write them."""
    rng, cases, structures, scores = np.random.default_rng(seed), [], [], []
    values = range(1, num_structures + 1)
    for number in range(num_cases):
        name, true = f"case{number:04}", np.random.default_rng(number // 2).uniform(5, 50, num_structures)
        sizes = true * rng.normal(1, 0.05, num_structures)
        own = {"patient": f"p{number // 2}", "visit": number % 2 + 1, "group": "abc"[number // 2 % 3]}
        own |= {"date": f"{2022 + number % 2}-{number // 2 % 12 + 1:02}-15", "site": f"site {number // 2 % 7}"}
        verdict = {
            "expected_dice": rng.uniform(0.8, 0.9),
            "familiarity": rng.integers(1, 41) / 40,
            "decision": "review",
        }
        wide = {
            f"volume_ml_{value}{end}": size * factor
            for value, size in zip(values, sizes, strict=True)
            for end, factor in (("", 1), ("_low", 0.9), ("_high", 1.1))
        }
        cases.append({"case": name, "confidence": rng.random(), **wide, **verdict, "report_id": number, **own})
        for value, size, truth in zip(values, sizes, true, strict=True):
            row = {"case": name, "label": value, "structure": f"organ {value}", "volume_ml": size}
            row |= {"volume_ml_low": 0.9 * size, "volume_ml_high": 1.1 * size, "calibrated": True}
            structures.append(row | {"true_volume_ml": truth if number % 10 < 2 else np.nan} | own)
        patterns = ("dice_{}", "hd95_mm_{}", "surface_dice_{}", "volume_{}_mean_error", "volume_{}_signed_error")
        columns = ["mean_dice", *(pattern.format(value) for pattern in patterns for value in values)]
        scores.append({"case": name} | dict(zip(columns, rng.random(len(columns)), strict=True)))
        (folder / name).mkdir(parents=True)
        label = rng.integers(num_structures + 1, size=(8, 8, 8), dtype=np.uint8).repeat(4, 0).repeat(4, 1).repeat(4, 2)
        nib.save(nib.Nifti1Image(label, np.eye(4)), folder / name / f"{name}_seg.nii.gz")
    for name, rows in (("cases", cases), ("structures", structures), ("scores", scores)):
        write_csv(rows, folder / f"{name}.csv")
    return folder


def speed(runs, draws):
    with tempfile.TemporaryDirectory() as folder:
        first, second = (write_large_run(Path(folder) / f"run{seed}", seed) for seed in range(2))
        steps = {
            "study": lambda: monai_uq.study(first, Path(folder) / "study", width="10%"),
            "compare": lambda: monai_uq.compare([first, second], Path(folder) / "compare"),
        }
        for name, step in steps.items():
            wall, cpu = time.perf_counter(), time.process_time()
            step()
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            print(f"{name} of 2,000 cases with 100 structures: {wall:.0f} s, {cpu:.0f} s of CPU")


def main(runs, draws=1000, only=None):
    logging.disable(logging.WARNING)
    for measure in (labelled_pairs, rescans, groups, drift, speed):
        if only in (None, measure.__name__):
            measure(Path(runs), draws)


if __name__ == "__main__":
    fire.Fire(main)
