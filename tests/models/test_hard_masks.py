"""The label and the lesions that come of saved hard masks."""

import itertools

import numpy as np
import pytest
from helpers import load, noise, read_table, save
from scipy import ndimage

import monai_uq

SHAPE = (24, 24, 24)


def ball(radius, centre=(11.3, 11.6, 12.1)):
    return np.linalg.norm(np.moveaxis(np.indices(SHAPE), 0, -1) - centre, axis=-1) < radius


def predict_from(members, root, name="a.nii", **options):
    """The label that these members give, with the run in ``root / "out"``."""
    for number, member in enumerate(members):
        stored = member if member.dtype.kind == "f" else member.astype(np.uint8)
        save(root / "saved" / f"member{number}" / name, stored)
    image = save(root / "images" / "a.nii", noise(*members[0].shape[:3]))
    monai_uq.predict(root / "saved", image, root / "out", **options)
    return load(root / "out" / "a" / "a_seg.nii.gz")


@pytest.mark.parametrize("name", ["a.nii", "a/organ.nii"])
@pytest.mark.parametrize("radii", [(4, 9), (6, 6.6), (3, 5, 8, 9), (2, 3, 5, 8, 9, 10)])
def test_an_even_number_of_members_gives_the_outline_between_the_middle_two(radii, name, tmp_path):
    members = [ball(radius) for radius in radii]
    label = predict_from(members, tmp_path, name) > 0
    inner, outer = members[len(radii) // 2 - 1 : len(radii) // 2 + 1]
    assert label.sum() == pytest.approx((inner.sum() + outer.sum()) / 2, abs=0.5)
    middle = (label.sum() * 3 / 4 / np.pi) ** (1 / 3)
    assert label[ball(middle - 0.7)].all()
    assert not label[~ball(middle + 0.7)].any()
    assert ndimage.center_of_mass(label) == pytest.approx((11.3, 11.6, 12.1), abs=0.15)


def test_a_border_between_two_organs_lies_midway_in_any_order_of_members(tmp_path):
    members = [np.where(np.indices(SHAPE)[0] < border, 1, 2) for border in (8, 14)]
    for number, ordered in enumerate(itertools.permutations(members)):
        label = predict_from(ordered, tmp_path / str(number))
        np.testing.assert_array_equal(label, np.where(np.indices(SHAPE)[0] < 11, 1, 2))


@pytest.mark.parametrize("num_members", [2, 3, 4])
def test_each_label_gets_its_share_of_the_voxels_that_it_ties_for(num_members, tmp_path):
    members = np.random.default_rng(num_members).integers(0, 4, (num_members, 12, 12, 12))
    label, counts = predict_from(list(members), tmp_path), np.eye(4)[members].sum(axis=0)
    leads = counts == counts.max(axis=3, keepdims=True)
    assert np.take_along_axis(leads, label[..., None].astype(int), axis=3).all()
    fair = (leads / leads.sum(axis=3, keepdims=True)).sum(axis=(0, 1, 2))
    assert np.bincount(label.ravel()) == pytest.approx(fair, abs=2)


def test_every_piece_of_several_masks_is_listed_with_their_agreement(tmp_path):
    agreed, sizes = ball(4, (6, 6, 6)), (2.1, 3.1, 3.1)
    disputed = [ball(radius, (17, 16, 15)) for radius in sizes]
    predict_from([agreed | piece for piece in disputed], tmp_path, lesions=True)
    large, small = read_table(tmp_path / "out" / "lesions.csv")
    assert (int(large["voxels"]), float(large["confidence"]), large["i"]) == (agreed.sum(), 1, "6")
    assert (int(small["voxels"]), [small[axis] for axis in "ijk"]) == (disputed[1].sum(), ["17", "16", "15"])
    pairs = list(itertools.combinations(disputed, 2))
    dice = sum(2 * (a & b).sum() for a, b in pairs) / sum(a.sum() + b.sum() for a, b in pairs)
    assert float(small["confidence"]) == pytest.approx(dice, abs=1e-4)
    assert float(small["volume_ml"]) == pytest.approx(disputed[1].sum() / 1000)


@pytest.mark.parametrize("probability", [None, 0.75])
def test_the_pieces_of_one_member_have_no_confidence(probability, tmp_path):
    pieces = ball(4, (6, 6, 6)), ball(2, (17, 16, 15))
    mask = pieces[0] | pieces[1]
    predict_from([mask if probability is None else mask * np.float32(probability)], tmp_path, lesions=True)
    rows = read_table(tmp_path / "out" / "lesions.csv")
    assert [(int(row["voxels"]), row["confidence"], row["mean_probability"]) for row in rows] == [
        (piece.sum(), "", str(probability or "")) for piece in pieces
    ]
