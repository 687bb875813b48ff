"""The editor's tools on masks in boxes, against the same edits of a whole array."""

import numpy as np
import pytest
from scipy import ndimage

from monai_uq.base.regions import Mask, box_around
from monai_uq.runs.masks import as_label, masks_of
from monai_uq.viewer import tools
from monai_uq.viewer.boxes import inside_of
from monai_uq.viewer.label import Label

SHAPE, SPACING = (17, 14, 9), np.array([1, 1.5, 3])
WHOLE = tuple(slice(0, size) for size in SHAPE)
VOXELS = np.moveaxis(np.indices(SHAPE), 0, -1)


def blobs(rng):
    noise = ndimage.gaussian_filter(rng.normal(size=(4, *SHAPE)), (0, 1.5, 1.5, 1))
    noise[0] += 0.12
    return noise.argmax(axis=0).astype(np.uint8)


def label_of(values, nested=None):
    return Label(masks_of(values[..., None]), SHAPE, False, nested or {})


def anywhere(rng):
    return tuple(rng.integers(SHAPE).tolist())


def ball(voxel, radius):
    return tools.stroke_of([voxel], radius, 2, True, SPACING, SHAPE)


@pytest.mark.parametrize("is_ball", [False, True])
@pytest.mark.parametrize("axis", range(3))
def test_a_stroke_covers_the_voxels_within_its_radius_in_mm_and_leaves_no_gap(axis, is_ball):
    rng = np.random.default_rng(axis)
    for radius in (0, 1.5, 3, 4.2):
        start, end = anywhere(rng), list(anywhere(rng))
        end[axis] = start[axis]
        path = inside_of([tools.stroke_of([start, tuple(end)], 0, axis, is_ball, SPACING, SHAPE)], WHOLE)
        assert (path[start], path[tuple(end)], ndimage.label(path, np.ones((3, 3, 3)))[1]) == (True, True, 1)
        assert path.sum() == np.abs(np.subtract(start, end)).max() + 1
        near = np.linalg.norm((VOXELS[..., None, :] - np.argwhere(path)) * SPACING, axis=-1).min(axis=-1) <= radius
        stroke = tools.stroke_of([start, tuple(end)], radius, axis, is_ball, SPACING, SHAPE)
        np.testing.assert_array_equal(inside_of([stroke], WHOLE), near & (is_ball | (VOXELS[..., axis] == start[axis])))


@pytest.mark.parametrize("seed", range(5))
def test_any_run_of_edits_is_that_of_a_whole_array_and_can_be_undone(seed):
    rng = np.random.default_rng(seed)
    values = blobs(rng)
    label, earlier = label_of(values), []
    for tool in rng.choice(["paint", "erase", "remove", "relabel", "take", "take all"], 30):
        value, voxel, before = int(rng.integers(1, 4)), anywhere(rng), values.copy()
        stroke = ball(voxel, rng.uniform(0, 7))
        covered = inside_of([stroke], WHOLE)
        if tool == "paint":
            flips = tools.paint(label, value, stroke, voxel)
            values[covered & np.isin(values, [0, values[voxel]])] = value
        elif tool == "erase":
            flips = tools.erase(label, [value, 1], stroke)
            values[covered & np.isin(values, [value, 1])] = 0
        elif tool == "remove":
            flips = tools.remove_pieces(label, value, stroke)
            pieces = ndimage.label(values == value, np.ones((3, 3, 3)))[0]
            values[np.isin(pieces, pieces[covered]) & (pieces > 0)] = 0
        elif tool == "relabel":
            source = values[voxel]
            flips = tools.relabel_piece(label, source, value, ball(voxel, 0)) if source else []
            pieces = ndimage.label(values == source, np.ones((3, 3, 3)))[0]
            values[(pieces == pieces[voxel]) & (values > 0)] = value
        else:
            other = blobs(rng)
            flips = tools.take(label, [value] if tool == "take" else None, label_of(other).masks)
            values = np.where(other == value, value, values * (values != value)) if tool == "take" else other
        label = label.flipped(flips)
        np.testing.assert_array_equal(as_label(label.masks, SHAPE), values)
        assert sum(mask.inside.sum() for mask in label.masks) == np.count_nonzero(values)
        assert bool(flips) == (values != before).any()
        earlier.append((flips, before))
    for flips, before in reversed(earlier):
        label = label.flipped(flips)
        np.testing.assert_array_equal(as_label(label.masks, SHAPE), before)


def test_the_nearest_structure_is_measured_in_mm():
    rng = np.random.default_rng(0)
    values = blobs(rng) * (rng.random(SHAPE) < 0.03)
    distances = {value: ndimage.distance_transform_edt(values != value, SPACING) for value in (1, 2, 3)}
    for voxel in (anywhere(rng) for _ in range(60)):
        nearest = label_of(values).nearest([1, 2, 3], voxel, SPACING)
        assert distances[nearest][voxel] == pytest.approx(min(own[voxel] for own in distances.values()))
    assert label_of(values).nearest([7], (0, 0, 0), SPACING) is None


def test_a_nested_region_grows_within_the_outer_one_and_gives_its_voxels_back_to_it():
    values = np.zeros(SHAPE, np.uint8)
    values[2:14, 2:12], values[5:11, 4:10], values[7:9, 6:8] = 1, 2, 3
    label, stroke = label_of(values, {1: [1, 2, 3], 2: [2, 3]}), ball((5, 6, 4), 3)
    covered = inside_of([stroke], WHOLE)
    for flips, expected in [
        (tools.erase(label, [2], stroke), np.where(covered & (values > 1), 1, values)),
        (tools.erase(label, [1], stroke), np.where(covered, 0, values)),
        (tools.erase(label, [1, 2, 3], stroke), np.where(covered, 0, values)),
        (tools.paint(label, 2, stroke, (5, 6, 4)), np.where(covered & (values < 2), 2, values)),
        (tools.paint(label, 1, stroke, (5, 6, 4)), np.where(covered & (values == 0), 1, values)),
    ]:
        np.testing.assert_array_equal(as_label(label.flipped(flips).masks, SHAPE), expected)


def test_structures_with_channels_of_their_own_take_nothing_from_each_other():
    organ = Mask(1, box_around([(8, 7, 4)], 3, SHAPE), np.ones((7, 7, 7), dtype=bool))
    label, stroke = Label([organ], SHAPE, True, {}), ball((4, 7, 4), 3)
    kept, painted = label.flipped(tools.paint(label, 2, stroke, (4, 7, 4))).masks
    assert kept is organ
    np.testing.assert_array_equal(inside_of([painted], WHOLE), inside_of([stroke], WHOLE))
