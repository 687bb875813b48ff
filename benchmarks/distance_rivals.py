"""The HD95 of every structure of two labels, by us and by other packages.

Each rival gets each structure cropped to its box, which is much faster than the whole scan that most users give it.
Install them with ``pip install --no-deps --target FOLDER`` and the names in ``PACKAGES``.
"""

import numpy as np
import torch
from scipy import ndimage

from monai_uq.metrics.distances import outline_scores
from monai_uq.prediction.voxel_sets import group_by_value

PACKAGES = (
    *("surface-distance", "medpy", "mikan-rs", "edt", "panoptica", "rich", "markdown-it-py", "mdurl", "ruamel.yaml"),
    *("plotly", "typer", "seg-metrics", "medutils", "pingouin", "pandas_flavor", "xarray", "tabulate"),
)


def ours(predicted, true, spacing):
    """The surface Dice comes with it."""
    own, theirs = group_by_value(predicted), group_by_value(true)
    return [outline_scores(own[value], theirs[value], true.shape, spacing, 1.0)[0] for value in theirs if value in own]


def in_boxes(rival):
    """A function like ``ours``, of one that takes two masks."""

    def of_labels(predicted, true, spacing):
        # Transposed, a NIfTI file's array is contiguous.
        predicted, true, distances = predicted.T, true.T, []
        for value, boxes in enumerate(zip(*map(ndimage.find_objects, (predicted, true)), strict=False), start=1):
            if all(boxes):
                box = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(*boxes, strict=True))
                masks = (np.ascontiguousarray(np.pad(label[box] == value, 1)) for label in (predicted, true))
                distances.append(float(rival(*masks, spacing[::-1])))
        return distances

    return of_labels


def by_monai(predicted, true, spacing):
    from monai.metrics import compute_hausdorff_distance

    masks = (torch.from_numpy(mask)[None, None] for mask in (predicted, true))
    return compute_hausdorff_distance(*masks, include_background=True, percentile=95, spacing=spacing)


def by_mikan(predicted, true, spacing):
    from mikan import ArrayEvaluator

    return ArrayEvaluator(true.view(np.uint8), predicted.view(np.uint8), spacing[::-1]).labels(1).metrics("hd95")


def by_edt(predicted, true, spacing):
    from edt import edt

    edges = [mask ^ ndimage.binary_erosion(mask) for mask in (predicted, true)]
    return max(np.percentile(edt(~other, anisotropy=spacing)[own], 95) for own, other in (edges, edges[::-1]))


def by_surface_distance(predicted, true, spacing):
    from surface_distance import compute_robust_hausdorff, compute_surface_distances

    return compute_robust_hausdorff(compute_surface_distances(true, predicted, spacing), 95)


def by_medpy(predicted, true, spacing):
    from medpy.metric.binary import hd95

    return hd95(predicted, true, spacing)


def by_panoptica(predicted, true, spacing):
    from panoptica.metrics import Metric

    return Metric.HD95(true, predicted, voxelspacing=spacing)


def by_simpleitk(predicted, true, spacing):
    import SimpleITK

    edges, maps = [], []
    for mask in (predicted, true):
        image = SimpleITK.GetImageFromArray(mask.view(np.uint8))
        image.SetSpacing(spacing[::-1])
        edges.append(SimpleITK.GetArrayFromImage(SimpleITK.LabelContour(image)) > 0)
        signed = SimpleITK.SignedMaurerDistanceMap(image, squaredDistance=False, useImageSpacing=True)
        maps.append(np.abs(SimpleITK.GetArrayFromImage(signed)))
    return max(np.percentile(other[own], 95) for own, other in zip(edges, maps[::-1], strict=True))


def by_seg_metrics(predicted, true, spacing):
    from seg_metrics.seg_metrics import computeQualityMeasures

    masks = (mask.view(np.uint8) for mask in (predicted, true))
    return computeQualityMeasures(*masks, np.array(spacing[::-1]), ["hd95"], fullyConnected=False)["hd95"]


RIVALS = {
    "MONAI": by_monai,
    "mikan-rs": by_mikan,
    "edt with SciPy": by_edt,
    "surface-distance": by_surface_distance,
    "MedPy": by_medpy,
    "panoptica": by_panoptica,
    "SimpleITK": by_simpleitk,
    "seg-metrics": by_seg_metrics,
}
