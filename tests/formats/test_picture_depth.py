"""The values that a picture stores reach the model, whatever their depth."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from helpers import refusal
from PIL import Image

import monai_uq
from monai_uq.io.images import read_image
from monai_uq.io.labels import read_label

LEVELS = np.random.default_rng(0).integers(0, 30_000, (20, 24, 4))


def loaded(path, num_channels):
    """As (rows, columns, channels)."""
    load = monai_uq.LoadPictured([str(channel) for channel in range(num_channels)], {0: "background", 1: "cell"})
    return load({"image": path})["image"].numpy().T


@pytest.mark.parametrize("dtype", ["uint16", "int16", "uint32", "float16", "float32", "float64"])
@pytest.mark.parametrize("options", [{}, {"compression": "lzw", "byteorder": ">"}, {"tile": (16, 16), "bigtiff": True}])
def test_tiff(tmp_path, dtype, options):
    pixels, path = (LEVELS / 7 if "float" in dtype else LEVELS).astype(dtype), tmp_path / "a.tif"
    expected = pixels.astype(np.float32)
    for stored, form, num_channels in [
        (pixels[..., 0], {}, 1),
        (pixels[..., :3], {"photometric": "rgb"}, 3),
        (pixels, {"photometric": "rgb", "extrasamples": ["unassalpha"]}, 3),
        (np.moveaxis(pixels, 2, 0), {"photometric": "minisblack", "planarconfig": "separate"}, 4),
    ]:
        tifffile.imwrite(path, stored, **form, **options)
        np.testing.assert_array_equal(loaded(path, num_channels), expected[..., :num_channels])


@pytest.mark.parametrize(("stored", "shown"), [(1, 1), (2, 1), (3, 3), (4, 3)])
def test_png_of_16_bits(tmp_path, stored, shown):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.uint16(LEVELS[..., :stored]).squeeze().copy()))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png").numpy()[..., 0].T, LEVELS[..., :stored])
    np.testing.assert_array_equal(loaded(tmp_path / "a.png", shown), LEVELS[..., :shown])


def test_masks_keep_their_values(tmp_path):
    label = np.uint16(LEVELS[..., 0] % 3)
    (tmp_path / "colour.png").write_bytes(imagecodecs.png_encode(np.dstack([label] * 3)))
    tifffile.imwrite(tmp_path / "float.tif", np.float64(label))
    tifffile.imwrite(tmp_path / "palette.tif", np.uint8(label), colormap=np.uint16(np.arange(768).reshape(3, 256) * 80))
    # ImageJ's masks, and tifffile's of one bit, are marked to be shown inverted.
    tifffile.imwrite(tmp_path / "inverted.tif", np.uint8(label), photometric="miniswhite")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_label(path).numpy().squeeze().T, label, path.name)
    tifffile.imwrite(tmp_path / "bits.tif", label > 0)
    np.testing.assert_array_equal(read_label(tmp_path / "bits.tif").numpy().squeeze().T, label > 0)
    (tmp_path / "white.png").write_bytes(imagecodecs.png_encode(np.uint16(65535 * np.dstack([label > 0] * 3))))
    np.testing.assert_array_equal(read_label(tmp_path / "white.png").numpy().squeeze().T, 255 * (label > 0))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_monais_reader_turns_it(tmp_path, orientation):
    tag = ("Orientation", "H", 1, orientation)
    tifffile.imwrite(tmp_path / "a.tif", np.uint8(LEVELS[..., :3] % 256), extratags=[tag], compression="zlib")
    with Image.open(tmp_path / "a.tif") as picture:
        np.testing.assert_array_equal(loaded(tmp_path / "a.tif", 3), np.asarray(picture))


def test_a_thumbnail_is_passed_over_and_a_stack_is_refused(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(np.uint16(LEVELS[..., 0]))
        tiff.write(np.uint16(LEVELS[::4, ::4, 0]), subfiletype=1)
    np.testing.assert_array_equal(loaded(tmp_path / "a.tif", 1), LEVELS[..., :1])
    tifffile.imwrite(tmp_path / "b.tif", np.float32(LEVELS.T), photometric="minisblack")
    assert "is a stack of pictures" in refusal(read_image, tmp_path / "b.tif")


def test_a_network_sees_the_floats_of_a_colour_tiff(tmp_path):
    picture = np.full((28, 36, 3), 100, dtype=np.float32)
    picture[5:15, 8:28, 0] = 900
    tifffile.imwrite(tmp_path / "a.tif", picture, photometric="rgb")
    network = torch.nn.Sequential(torch.nn.Dropout(0.01), torch.nn.Conv2d(3, 2, 1))
    network[1].weight.data[..., 0, 0] = torch.tensor([[0.0, 0, 0], [1, 0, 0]])
    network[1].bias.data = torch.tensor([500.0, 0])
    (row,) = monai_uq.predict(network, tmp_path / "a.tif", tmp_path / "out").rows
    assert row["pixels_1"] == 200
