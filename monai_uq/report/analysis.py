"""The tables and figures of Kwon et al. (2018), written for one run or several side by side."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from monai.config import PathLike

from monai_uq.base.errors import InputError
from monai_uq.io.tables import write_csv
from monai_uq.io.writer import require_free
from monai_uq.metrics.overlap import dice, mean_of_defined
from monai_uq.report.variance_figures import plot_joint_density, plot_uncertainty_panel
from monai_uq.report.variance_statistics import (
    compute_mean_uncertainty,
    compute_uncertainty_by_band,
    compute_uncertainty_by_region,
)
from monai_uq.runs.maps import CaseMaps, read_run

_DEFAULT_PANELS = 3


def write_analysis(
    runs: Sequence[PathLike] | Mapping[str, Sequence[CaseMaps]],
    output_dir: PathLike,
    cases: Sequence[str] | None = None,
    top_fraction: float = 0.01,
) -> Path:
    """Write the tables and figures of Kwon et al. for some runs.

    They are ``means.csv``, ``bands.csv``, ``regions.csv``, ``joint_density.png`` and ``panel_CASE.png``.

    Args:
        runs: folders for :func:`read_run`, or each run's cases by its title. Regions and Dice need true labels.
        output_dir: created if need be, and returned.
        cases: names of the cases to draw. By default three that all runs share, or else three of each run.
        top_fraction: share of the voxels in the joint density.
    """
    folder = Path(str(output_dir))
    titled = runs if isinstance(runs, Mapping) else dict(zip(_titles(runs), map(read_run, runs), strict=True))
    drawn = _cases_to_draw(titled, cases)
    require_free(analysis_paths(folder, drawn))
    plot_joint_density(titled, folder / "joint_density.png", top_fraction)
    tables: dict[str, list[dict[str, object]]] = {"means": [], "bands": [], "regions": []}
    for title, run in titled.items():
        head: dict[str, object] = {"run": title, "variance_of": run[0].variance_of}
        labelled = [case for case in run if case.truth is not None]
        scores = {"cases": len(run), "mean_dice": mean_of_defined(map(_mean_dice, labelled))}
        tables["means"].append(head | scores | asdict(compute_mean_uncertainty(run)))
        for (low, high), means in compute_uncertainty_by_band(run).items():
            tables["bands"].append(head | {"aleatoric_above": low, "aleatoric_up_to": high} | asdict(means))
        for region, means in compute_uncertainty_by_region(labelled).items() if labelled else ():
            tables["regions"].append(head | {"region": region} | asdict(means))
    for name, rows in tables.items():
        if rows:
            write_csv(rows, folder / f"{name}.csv")
    for name in drawn:
        panel = {f"{title}\n{name}": case for title, run in titled.items() for case in run if case.name == name}
        plot_uncertainty_panel(panel, folder / f"panel_{name}.png")
    return folder


def analysis_paths(folder: Path, drawn: Sequence[str]) -> list[Path]:
    names = ["joint_density.png", "means.csv", "bands.csv", "regions.csv", *(f"panel_{name}.png" for name in drawn)]
    return [folder / name for name in names]


def _titles(folders: Sequence[PathLike]) -> list[str]:
    """Return the folders' paths without the beginning that they share."""
    paths = [Path(str(folder)).resolve() for folder in folders]
    if not paths or len(set(paths)) < len(paths):
        raise InputError(f"The runs are {list(map(str, paths))}. Give one or more different folders.")
    shared = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(shared).as_posix() for path in paths]


def _cases_to_draw(runs: Mapping[str, Sequence[CaseMaps]], wanted: Sequence[str] | None) -> list[str]:
    names_by_run = [sorted(case.name for case in run) for run in runs.values()]
    if wanted is not None:
        unknown = set(wanted).difference(*names_by_run)
        if unknown:
            raise InputError(f"No run has the case(s) {sorted(unknown)}. They have names like {names_by_run[0][0]!r}.")
        return list(wanted)
    shared = sorted(set(names_by_run[0]).intersection(*names_by_run))
    drawn = []
    for names in [shared] if shared else names_by_run:
        drawn += [names[int(index)] for index in np.linspace(0, len(names) - 1, min(len(names), _DEFAULT_PANELS))]
    return drawn


def _mean_dice(case: CaseMaps) -> float:
    y_pred, y = case.read_labels()
    values = np.union1d(y_pred[y_pred != 0], y[y != 0])
    return mean_of_defined(dice(y_pred == value, y == value) for value in values.tolist() or [1])
