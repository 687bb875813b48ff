"""Closed curves in 3D Slicer's markups format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.base.plain import from_plain
from monai_uq.io.formats import millimetres_in
from monai_uq.io.tables import write_json

MARKUPS_ENDING = ".mrk.json"
# Slicer compares this text, and does not fetch it.
_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)
_SIGNS = {"LPS": np.array([-1, -1, 1]), "RAS": np.array([1, 1, 1])}


class _Point(msgspec.Struct, rename="camel"):
    position: tuple[float, float, float]
    position_status: Literal["defined"] = "defined"


class _Markup(msgspec.Struct, rename="camel"):
    """What is read of a markup. Its unit is a code, or a list of the code, its scheme and its meaning."""

    control_points: list[_Point]
    coordinate_system: Literal["LPS", "RAS"] = "LPS"
    coordinate_units: str | tuple[str, str, str] = "mm"


def write_markups(curves: Mapping[str, np.ndarray], path: Path) -> None:
    """Write named closed curves, each (V, 3) in RAS mm."""
    markups = [
        {
            "type": "ClosedCurve",
            "name": name,
            "coordinateSystem": "LPS",
            "coordinateUnits": "mm",
            "controlPoints": [
                {"id": str(number), "label": str(number), "position": position, "positionStatus": "defined"}
                for number, position in enumerate((points * _SIGNS["LPS"]).round(4).tolist(), start=1)
            ],
            "display": {"pointLabelsVisibility": False, "propertiesLabelVisibility": False, "glyphScale": 1.0},
        }
        for name, points in curves.items()
    ]
    write_json({"@schema": _SCHEMA, "markups": markups}, path)


def read_markups(path: Path) -> list[np.ndarray]:
    """Return the control points (V, 3), in RAS mm, of each markup in a file or in a folder of files."""
    files = sorted(path.glob(f"[!.]*{MARKUPS_ENDING}")) if path.is_dir() else [path]
    curves: list[np.ndarray] = []
    for file in files:
        try:
            curves += map(_points, from_plain(json.loads(file.read_bytes())["markups"], list[_Markup]))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{file}: cannot be read as markups ({error!r}). Place every point, and save it again from 3D Slicer."
            ) from error
    if not curves:
        raise InputError(f"{path}: holds no curves. Save them from 3D Slicer as *{MARKUPS_ENDING}.")
    return curves


def _points(markup: _Markup) -> np.ndarray:
    points = np.reshape([point.position for point in markup.control_points], (-1, 3))
    if not np.isfinite(points).all():
        raise ValueError("a point is not placed")
    unit = markup.coordinate_units if isinstance(markup.coordinate_units, str) else markup.coordinate_units[0]
    unit_mm = millimetres_in(unit)
    if unit_mm is None:
        raise ValueError(f"the coordinateUnits {unit!r} are no known length")
    return points * unit_mm * _SIGNS[markup.coordinate_system]
