from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine
from PIL import Image, ImageOps

from monai_uq.report.planes import Plane, slice_axis, upright_affine

# For each thick axis: the letters, and a step in RAS that must lead left and one that must lead up in the picture.
VIEWS = {2: ("RLAP", [1, 0, 0], [0, 1, 0]), 1: ("RLSI", [1, 0, 0], [0, 0, 1]), 0: ("APSI", [0, 1, 0], [0, 0, 1])}


@pytest.mark.parametrize("thick", VIEWS)
def test_every_storage_order_gives_one_picture_with_true_sides_and_aspect(thick):
    spacing = np.roll([5, 1, 2], thick)
    image = nib.Nifti1Image(np.random.default_rng(0).random((9, 9, 9)), np.diag([*spacing, 1]))
    image.dataobj[4, 4, 4] = 2
    letters, left, up = VIEWS[thick]
    pictures = []
    for order, signs in product(permutations(range(3)), product([1, -1], repeat=3)):
        stored = image.as_reoriented(np.column_stack([order, signs]))
        volume = stored.get_fdata()
        whole = Plane.whole(volume.shape, stored.affine, slice_axis(stored.affine, volume.shape), 4)
        plane = whole.around(np.argwhere(volume == 2))
        pictures.append(plane.picture(volume))
        np.testing.assert_allclose(plane.picture(image.get_fdata(), image.affine), pictures[-1], atol=1e-9)
        marker = plane.project(apply_affine(image.affine, [4, 4, 4]) + np.array([[0, 0, 0], left, up]))
        np.testing.assert_allclose(marker[1:] - marker[0], [[-1, 0, 0], [0, -1, 0]], atol=1e-9)
        column, row = (marker[0, :2] / plane.pixel_mm).astype(int)
        assert (pictures[-1][row, column], plane.letters) == (2, letters)
        assert plane.size_mm == pytest.approx([14, 14])
    # An even number of pixels may put the marker to either side of the middle.
    cut = [it[np.ix_(*(np.arange(-2, 3) + at for at in np.argwhere(it == 2)[0]))] for it in pictures]
    assert all(np.array_equal(it, cut[0]) for it in cut)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_as_its_exif_says(orientation, tmp_path):
    rows, exif = np.arange(12, dtype=np.uint8).reshape(3, 4), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(rows).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as picture:
        shown = np.asarray(ImageOps.exif_transpose(picture))
    for rows_first, stored in ((False, rows.T[..., None]), (True, rows[..., None])):
        plane = Plane.whole(stored.shape, np.eye(4), 2, 0, upright_affine(tmp_path / "a.png", rows_first))
        np.testing.assert_array_equal(plane.picture(stored), shown)
