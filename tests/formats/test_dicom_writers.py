"""Labels that highdicom, dcmqi and rt-utils have written must give back the very voxels that went in."""

import json
import subprocess

import numpy as np
import pytest
from archives import needs
from dicom_labels import OF_THE_STUDY, read_masks, write_segmentation
from helpers import noise, oblique_affine, save
from scan_files import turned, write_nrrd, write_series
from scipy import ndimage

pytestmark = pytest.mark.slow

# A frame's bits do not fill whole bytes. The pixels are square, since rt-utils exchanges their two sides.
SHAPE = (21, 19, 12)
AFFINE = oblique_affine((0.7, 0.7, 2.5)) @ np.diag([-1, 1, 1, 1])


def awkward_masks():
    names = ("thin", "sparse", "rings", "core", "rim", "nothing", "speckles", "sponge", "blobs")
    masks = {name: np.zeros(SHAPE, dtype=bool) for name in names}
    x, y = np.indices(SHAPE[:2])
    # A lone voxel, two, a row, a diagonal, and a line along the border.
    masks["thin"][3, 3, 0] = masks["thin"][5:7, 3, 1] = masks["thin"][2:15, 8, 2] = masks["thin"][0, :, 11] = True
    masks["thin"][..., 3] = x == y
    masks["sparse"][4:9, 4:9, 2::4] = True
    # Walls of one voxel, and a hole with an island that has a hole.
    masks["rings"][..., 4] = abs(x - 10) + abs(y - 9) == 5
    masks["rings"][..., 5] = np.maximum(abs(x - 10), abs(y - 9)) == 5
    masks["rings"][..., 6] = np.isin(np.maximum(abs(x - 10), abs(y - 9)), (1, 2, 5, 6, 7))
    # They touch each other, and overlap the rest.
    masks["core"][5:12, 5:12, 3:8] = masks["rim"][3:14, 3:14, 3:8] = True
    masks["rim"] &= ~masks["core"]
    rng = np.random.default_rng(0)
    masks["speckles"], masks["sponge"] = rng.random(SHAPE) < 0.35, rng.random(SHAPE) < 0.7
    masks["blobs"] = ndimage.gaussian_filter(rng.normal(size=SHAPE), 1) > 0
    return masks


MASKS = awkward_masks()
DRAWN = {name: mask for name, mask in MASKS.items() if mask.any()}
EXCLUSIVE = {"core": MASKS["core"], "rim": MASKS["rim"], "sparse": MASKS["sparse"] & ~(MASKS["core"] | MASKS["rim"])}


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return write_series(tmp_path_factory.mktemp("scan"), noise(*SHAPE).round(), AFFINE, **OF_THE_STUDY)


def assert_read_back(label, series, masks):
    """On the series, and on a copy of it as NIfTI with other axes."""
    converted = save(label.with_name("converted.nii"), *turned(noise(*SHAPE), AFFINE))
    on_series, on_copy = read_masks(label, series), read_masks(label, converted)
    assert on_series.keys() == masks.keys()
    for name, mask in masks.items():
        np.testing.assert_array_equal(on_series[name], mask, name)
        np.testing.assert_array_equal(on_copy[name], turned(np.uint8(mask), AFFINE)[0], name)


@pytest.mark.parametrize("masks", [MASKS, {"sparse": MASKS["sparse"]}], ids=["all", "sparse alone"])
@pytest.mark.parametrize("approximate", [True, False])
def test_rt_utils(series, tmp_path, masks, approximate):
    structure_set = pytest.importorskip("rt_utils").RTStructBuilder.create_new(str(series))
    for name, mask in masks.items():
        structure_set.add_roi(mask.swapaxes(0, 1), name=name, approximate_contours=approximate)
    structure_set.save(str(tmp_path / "plan.dcm"))
    assert_read_back(tmp_path / "plan.dcm", series, masks)


@pytest.mark.parametrize(
    ("kind", "masks", "options"),
    [
        ("BINARY", MASKS, {}),
        ("BINARY", {"sparse": MASKS["sparse"]}, {}),
        ("BINARY", EXCLUSIVE, {"omit_empty_frames": False}),
        ("FRACTIONAL", EXCLUSIVE, {}),
        ("FRACTIONAL", {"sparse": MASKS["sparse"]}, {"max_fractional_value": 1}),
        ("LABELMAP", EXCLUSIVE, {}),
        ("LABELMAP", {"sparse": MASKS["sparse"]}, {}),
    ],
)
def test_highdicom(series, tmp_path, kind, masks, options):
    assert_read_back(write_segmentation(tmp_path / "seg.dcm", series, masks, kind, **options), series, masks)


@pytest.mark.parametrize(
    ("kind", "masks"), [("binary", DRAWN), ("binary", {"sparse": MASKS["sparse"]}), ("labelmap", EXCLUSIVE)]
)
def test_dcmqi(series, tmp_path, kind, masks):
    tissue = {"CodeValue": "85756007", "CodingSchemeDesignator": "SCT", "CodeMeaning": "Tissue"}
    codes = {"SegmentedPropertyCategoryCodeSequence": tissue, "SegmentedPropertyTypeCodeSequence": tissue}
    segments, files = [], []
    for value, (name, mask) in enumerate(masks.items(), start=1):
        segments.append([{"labelID": value, "SegmentLabel": name, "SegmentAlgorithmType": "MANUAL"} | codes])
        files.append(str(write_nrrd(tmp_path / f"{name}.nrrd", value * mask, AFFINE)))
    about = {"SeriesNumber": "3", "InstanceNumber": "1", "ContentCreatorName": "a^", "segmentAttributes": segments}
    (tmp_path / "about.json").write_text(json.dumps(about))
    command = [needs("itkimage2segimage"), "--inputImageList", ",".join(files), "--inputDICOMDirectory", series]
    command += ["--inputMetadata", tmp_path / "about.json", "--outputDICOM", tmp_path / "seg.dcm"]
    subprocess.run([*command, "--segmentationType", kind], check=True)
    assert_read_back(tmp_path / "seg.dcm", series, masks)
