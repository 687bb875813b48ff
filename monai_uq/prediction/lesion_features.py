"""The numbers by which a true piece is told from a false one, and a scan with a missed lesion from one without."""

import math
from collections.abc import Sequence

import numpy as np
from nibabel.affines import apply_affine
from scipy.spatial import KDTree
from scipy.special import logit

from monai_uq.base.regions import Region
from monai_uq.io.input_grid import affine_of
from monai_uq.prediction.maps import volumes_of
from monai_uq.prediction.prediction import Prediction
from monai_uq.prediction.traits import mean_and_deviation
from monai_uq.prediction.voxel_sets import neighbours_by_piece

# Each feature's values (N,) by its name. A stored calibration knows them by these names: rename one that changes.
Features = dict[str, np.ndarray]

# Larger and surer pieces are likelier true for nearly any model. What the other features say differs between models.
LEADING_FEATURES = ("voxels", "mean_probability")

# In voxels. The very next ones are partly lesion.
_SURROUNDINGS_AT = 2
_NEAREST_PIECES = 8
_LEAST_PROBABILITY = 0.005


def piece_features(pieces: Sequence[Region], prediction: Prediction) -> Features:
    """Describe each of one structure's found pieces and candidates. One hard mask has no features of doubt."""
    if not pieces:
        return {}
    features = _of_sizes(pieces, prediction) | _of_doubt(pieces) | _of_image(pieces, prediction)
    return {name: values for name, values in features.items() if np.isfinite(values).all()}


def scan_features(structure: Region, pieces: Sequence[Region]) -> Features:
    """Describe a structure as a whole, with its found pieces and candidates. Each feature has one value."""
    candidates = [piece for piece in pieces if not piece.is_found]
    features = {
        "is_found": float(structure.is_found),
        "voxels": math.log1p(len(structure.voxels)),
        "pieces": math.log1p(len(pieces) - len(candidates)),
    }
    if structure.doubt:
        peaks = [piece.doubt.peak_probability for piece in candidates if piece.doubt]
        features |= {"candidates": math.log1p(sum(peaks)), "likeliest_candidate": max(peaks, default=0.0)}
    return {name: np.array([value]) for name, value in features.items()}


def _of_sizes(pieces: Sequence[Region], prediction: Prediction) -> Features:
    """Return each piece's own size, and how much else is found in the scan and near it."""
    voxels, is_found = np.array([[len(piece.voxels), piece.is_found] for piece in pieces], dtype=float).T
    found = voxels * is_found
    places = np.array([piece.place.index for piece in pieces if piece.place]) * prediction.grid.spacing_or_pixels
    distances, nearest = KDTree(places).query(places, range(2, _NEAREST_PIECES + 2))
    # A neighbour that does not exist is infinitely far away, and has the index N.
    nearby = (np.append(found, 0)[nearest] / (1 + distances) ** 2).sum(axis=1)
    return {
        "voxels": np.log(voxels),
        prediction.grid.size_name: np.log([piece.size for piece in pieces]),
        "share": np.log(voxels / (voxels + found.sum() - found)),
        "other_voxels": np.log1p(found.sum() - found),
        "pieces": np.full(len(pieces), math.log1p(is_found.sum())),
        "nearby": np.log(nearby + 0.01),
    }


def _of_doubt(pieces: Sequence[Region]) -> Features:
    """Return the log-odds of the probability in and around each piece.

    The samples' agreement is left out. It adds nothing, and an ensemble agrees less than the folds that calibrate it.
    """
    doubts = [piece.doubt for piece in pieces if piece.doubt]
    if not doubts:
        return {}
    stated = np.array([[own.mean_probability, own.peak_probability, own.probability_around] for own in doubts])
    mean, peak, around = logit(stated.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)).T
    return {"mean_probability": mean, "peak_probability": peak, "probability_around": around}


def _of_image(pieces: Sequence[Region], prediction: Prediction) -> Features:
    """Return how ragged each piece is, how bright in each channel, and how much brighter than its surroundings."""
    shape, count = prediction.shape, len(pieces)
    voxels = np.concatenate([piece.voxels for piece in pieces])
    whose = np.repeat(np.arange(count), [len(piece.voxels) for piece in pieces])
    around, beside_whom = neighbours_by_piece(voxels, whose, shape, _SURROUNDINGS_AT)
    channels = volumes_of(prediction.image)
    to_image = np.linalg.solve(affine_of(prediction.image), affine_of(prediction.frame))
    is_on_maps = channels.shape[1:] == (*shape, 1)[:3] and np.allclose(to_image, np.eye(4), rtol=0, atol=1e-6)

    def means(of_maps: np.ndarray, piece: np.ndarray) -> np.ndarray:
        """Return the mean (C, N) of each channel over each piece's voxels, or NaN if it has none."""
        places = np.unravel_index(of_maps, (*shape, 1)[:3])
        if not is_on_maps:
            nearest = apply_affine(to_image, np.transpose(places)).round().astype(int)
            places = tuple(nearest.clip(0, np.array(channels.shape[1:]) - 1).T)
        values = [channel[places].astype(np.float32) for channel in channels]
        counts = np.bincount(piece, minlength=count)
        return np.array([np.bincount(piece, own, count) for own in values]) / np.where(counts, counts, np.nan)

    features = {"outline": np.log((np.bincount(beside_whom, minlength=count) + 1) / np.bincount(whose) ** 0.5)}
    for number, (channel, inside, outside) in enumerate(
        zip(channels, means(voxels, whose), means(around, beside_whom), strict=True), start=1
    ):
        mean, deviation = mean_and_deviation(channel)
        features[f"brightness_{number}"] = np.arcsinh((inside - mean) / deviation)
        features[f"contrast_{number}"] = np.arcsinh(np.nan_to_num(inside - outside) / deviation)
    return features
