import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import load, oblique_affine, save
from monai import transforms as mt
from monai.data import MetaTensor
from scipy.ndimage import center_of_mass

from monai_uq import InputError, InvertGeometryd
from monai_uq.io.map_files import write_map

SHAPE, CENTRE = (26, 22, 18), (14, 9, 10)
GEOMETRY = {
    "orientation": [mt.Orientationd("image", "PIR", labels=None)],
    "spacing": [mt.Spacingd("image", (1.1, 1.1, 1.1))],
    "spline spacing": [mt.Spacingd("image", (1.3, 1.3, 1.3), mode=3)],
    "nearest spacing": [mt.Spacingd("image", (0.8, 0.8, 0.8), mode="nearest")],
    "resize": [mt.Resized("image", (32, 32, 24))],
    "trilinear resize": [mt.Resized("image", (20, 30, 16), mode="trilinear", align_corners=True)],
    "zoom": [mt.Zoomd("image", 1.3)],
    "rotation": [mt.Rotated("image", (0.2, 0.1, 0))],
    "flip and turn": [mt.Flipd("image", 1), mt.Rotate90d("image")],
    "pad or crop": [mt.ResizeWithPadOrCropd("image", (20, 30, 16))],
    "usual chain": [
        mt.Orientationd("image", "RAS", labels=None),
        mt.Spacingd("image", (1.2, 1.2, 1.2)),
        mt.CropForegroundd("image", "image", select_fn=lambda image: image > 0.01),
        mt.DivisiblePadd("image", 8),
    ],
}
INTENSITY = {
    "normalisation": mt.NormalizeIntensityd("image"),
    "channel-wise normalisation": mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
    "lambda": mt.Lambdad("image", lambda image: image / 7, inv_func=lambda image: image * 7),
    "range": mt.ScaleIntensityRanged("image", 0, 1, -5, 5),
    "type": mt.EnsureTyped("image"),
}


@pytest.fixture
def blob(tmp_path):
    distance = np.linalg.norm(np.moveaxis(np.indices(SHAPE), 0, -1) - CENTRE, axis=-1)
    return save(tmp_path / "blob.nii.gz", np.exp(-(distance**2) / 12).astype(np.float32), oblique_affine())


def preprocess(path, steps, **options):
    chain = mt.Compose([mt.LoadImaged("image", ensure_channel_first=True), *steps], **options)
    return chain, chain({"image": path})["image"]


def invert(chain, image, map_, kind):
    return InvertGeometryd("map", chain, kinds=kind)({"image": image, "map": map_})["map"]


@pytest.mark.parametrize("name", GEOMETRY)
def test_maps_return_to_their_place_and_stay_in_range(blob, name):
    chain, image = preprocess(blob, GEOMETRY[name])
    foreground = image.as_tensor().clamp(0, 1)
    maps = {
        "variance": foreground * 1e-5,
        "label": (foreground > 0.4).to(torch.uint8) * 7,
        "sigmoid": (foreground > 0.4).float(),
        "softmax": torch.cat([1 - foreground, foreground]),
    }
    restored = {kind: invert(chain, image, map_, kind) for kind, map_ in maps.items()}
    for map_ in restored.values():
        assert map_.shape[1:] == SHAPE
        np.testing.assert_allclose(map_.affine, oblique_affine(), atol=1e-5)
        np.testing.assert_allclose(center_of_mass(map_[-1].numpy()), CENTRE, atol=0.3)
        assert map_.min() >= 0
    assert restored["label"].unique().tolist() == [0, 7]
    assert restored["sigmoid"].max() <= 1
    assert 0.7e-5 < restored["variance"].max() <= 1e-5
    np.testing.assert_allclose(restored["softmax"].sum(dim=0), 1, atol=1e-5)


def test_lazy_preprocessing_is_undone(blob):
    steps = [mt.Orientationd("image", "PIR", labels=None), mt.Spacingd("image", (1.1, 1.1, 1.1))]
    chain, image = preprocess(blob, [*steps, mt.CenterSpatialCropd("image", (26, 30, 20))], lazy=True)
    restored = invert(chain, image, image.as_tensor(), "variance")
    np.testing.assert_allclose(restored[0], load(blob), atol=0.12)


@pytest.mark.parametrize("name", INTENSITY)
def test_intensity_steps_are_not_undone(blob, name):
    chain, image = preprocess(blob, [mt.Flipd("image", 0), INTENSITY[name], mt.SpatialPadd("image", 30)])
    restored = invert(chain, image, torch.full((3, 30, 30, 30), 0.25), "variance")
    assert restored.shape == (3, *SHAPE)
    assert restored.unique().tolist() == [0.25]


def test_cropped_space_is_certain_background(blob):
    chain, image = preprocess(blob, [mt.CenterSpatialCropd("image", 6), mt.Spacingd("image", (1, 1, 1))])
    uniform = torch.full((4, *image.shape[1:]), 0.25)
    probabilities, variances = (invert(chain, image, uniform, kind) for kind in ("softmax", "variance"))
    assert probabilities[:, 0, 0, 0].tolist() == [1, 0, 0, 0]
    assert variances[:, 0, 0, 0].tolist() == [0, 0, 0, 0]
    np.testing.assert_allclose(variances[:, 10:16, 8:14, 6:12], 0.25, atol=1e-6)


def test_the_image_keeps_its_history_and_saved_maps_overlay_it(blob, tmp_path):
    chain, image = preprocess(blob, GEOMETRY["usual chain"])
    history = repr(image.applied_operations)
    write_map(invert(chain, image, image.as_tensor() * 1e-5, "variance"), tmp_path, "blob", "map")
    saved = nib.load(tmp_path / "blob" / "blob_map.nii.gz")
    assert repr(image.applied_operations) == history
    assert saved.get_data_dtype() == np.float32
    np.testing.assert_array_equal(saved.affine, nib.load(blob).affine)
    np.testing.assert_allclose(saved.get_fdata(), load(blob) * 1e-5, atol=1.2e-6)


def test_a_history_that_was_erased_is_named(blob):
    chain, image = preprocess(blob, [mt.Flipd("image", 0), mt.ToTensord("image")])
    with pytest.raises(InputError, match="use EnsureTyped"):
        invert(chain, image, torch.rand(1, *SHAPE), "variance")


def test_misuse_is_refused_instead_of_giving_a_wrong_map(blob):
    chain, image = preprocess(blob, [mt.Flipd("image", 0), mt.CenterSpatialCropd("image", 8)])
    map_ = torch.rand(2, 8, 8, 8)
    for arguments, advice in [
        ((chain, image, map_, None), "Say what 'map' holds"),
        ((chain, image, map_ - 3, "softmax"), "not logits"),
        ((chain, image, torch.rand(2, *SHAPE), "variance"), "inverted already"),
        ((mt.Compose(chain.transforms[2:]), image, map_, "variance"), "blob.nii.gz.*whole preprocessing"),
        ((mt.Compose([mt.Flipd("image", 0)]), image, map_, "variance"), "blob.nii.gz.*the very object"),
        ((chain, image.as_tensor(), MetaTensor(map_), "variance"), "has lost its place"),
    ]:
        with pytest.raises(InputError, match=advice):
            invert(*arguments)
