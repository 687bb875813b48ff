import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import noise, oblique_affine, save
from monai.data import ITKWriter

from monai_uq import InputError, LoadCased, StandardizeIntensity

SHAPE = (6, 7, 8)


@pytest.fixture
def image(tmp_path):
    return save(tmp_path / "scan.nii.gz", noise(*SHAPE), oblique_affine())


@pytest.mark.parametrize("ending", [".nii", ".NII.GZ", ".nrrd", ".mha"])
def test_every_format_gives_the_same_image(image, ending):
    path = image.with_name(f"copy{ending}")
    if "nii" in ending.lower():
        save(path, noise(*SHAPE)[..., None], oblique_affine())
    else:
        writer = ITKWriter()
        writer.set_data_array(noise(*SHAPE), channel_dim=None)
        writer.set_metadata({"affine": oblique_affine()}, resample=False)
        writer.write(path)
    loaded = LoadCased(["MRI"])({"image": path})["image"]
    np.testing.assert_array_equal(loaded[0], noise(*SHAPE))
    np.testing.assert_allclose(loaded.affine, oblique_affine(), atol=1e-4)


def test_label_values_become_class_indices_even_from_floats(image):
    values = np.random.default_rng(0).choice([0, 2, 7], SHAPE)
    label = save(image.with_name("label.nii.gz"), (values + 1e-4).astype(np.float32), oblique_affine())
    loaded = LoadCased(["MRI"], [0, 7, 2])({"image": image, "label": label})["label"]
    np.testing.assert_array_equal(loaded[0], np.searchsorted([0, 2, 7], values))


def test_sequences_are_matched_in_world_space(image):
    flipped = nib.load(image).as_reoriented([[1, -1], [0, 1], [2, -1]])
    nib.save(flipped, image.with_name("other.nii.gz"))
    loaded = LoadCased(["a", "b"])({"image": [image, image.with_name("other.nii.gz")]})["image"]
    np.testing.assert_allclose(loaded[1], loaded[0], atol=1e-2)


@pytest.mark.parametrize(
    ("key", "array", "affine", "cause"),
    [
        ("image", noise(*SHAPE, 2), oblique_affine(), "has 2 channel.*takes 1"),
        ("image", np.full(SHAPE, np.nan, np.float32), oblique_affine(), "NaN or infinite"),
        ("image", np.full(SHAPE, 0.1, np.float32), oblique_affine(), "every voxel has one value"),
        ("label", np.zeros((6, 7, 9), np.uint8), oblique_affine(), "grid.*differs from that of its image"),
        ("label", np.zeros(SHAPE, np.uint8), np.eye(4), "grid.*differs from that of its image"),
        ("label", np.full(SHAPE, 3, np.uint8), oblique_affine(), r"label value\(s\) 3"),
    ],
)
def test_bad_files_are_named_with_the_cause(image, key, array, affine, cause):
    with pytest.raises(InputError, match=f"bad.nii.gz.*{cause}"):
        LoadCased(["MRI"])({"image": image, key: save(image.with_name("bad.nii.gz"), array, affine)})


def test_a_truncated_file_is_named(image):
    image.write_bytes(image.read_bytes()[:-300])
    with pytest.raises(InputError, match=r"scan\.nii\.gz: cannot be read"):
        LoadCased(["MRI"])({"image": image})


def test_unregistered_sequences_are_refused(image):
    with pytest.raises(InputError, match=r"far\.nii\.gz.*Register"):
        LoadCased(["a", "b"])({"image": [image, save(image.with_name("far.nii.gz"), noise(*SHAPE))]})


@pytest.mark.parametrize("nonzero", [False, True])
def test_standardised_intensities_do_not_depend_on_units(nonzero):
    channel = torch.from_numpy(noise(*SHAPE) * (noise(*SHAPE, seed=1) > 90))
    output = StandardizeIntensity(nonzero)(torch.stack([channel, channel * 1e-6, channel * 1e6])).as_tensor()
    torch.testing.assert_close(output[1:], output[:1].expand(2, *SHAPE))
    used = output[0][channel != 0] if nonzero else output[0]
    assert (used.mean().item(), used.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)
    assert bool((output[0][channel == 0] == 0).all()) == nonzero
