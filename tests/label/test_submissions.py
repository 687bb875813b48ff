from pathlib import Path

import numpy as np
import pytest
from helpers import noise, oblique_affine, refusal, save
from label_apps import ohif_segments, slicer_segments
from nibabel.affines import from_matvec
from scan_files import write_segments

from monai_uq.io.images import read_image
from monai_uq.label.files import write_label
from monai_uq.label.prediction import BANDS
from monai_uq.label.served import ServedBundle
from monai_uq.label.submissions import read_submission

BUNDLE = ServedBundle(Path(), "theirs", {0: "background", 1: "core", 4: "Ödem"}, None)
# 1 is the core and 2 the oedema.
PLACES = np.zeros((8, 7, 6), dtype=np.uint8)
PLACES[2:4, 1:3, 2], PLACES[4:7, 2:5, 1:4] = 1, 2
EXPECTED = np.array([0, 1, 4])[PLACES]


@pytest.fixture
def image(tmp_path):
    return str(save(tmp_path / "scan.nii.gz", noise(*PLACES.shape), oblique_affine()))


@pytest.fixture
def submit(image, tmp_path):
    def submit(values, info, affine=None):
        path = save(tmp_path / "label.nii.gz", values, oblique_affine() if affine is None else affine)
        return read_submission(BUNDLE, str(path), info, image).numpy()[0]

    return submit


def numbered(**numbers):
    return {"label_info": [{"name": name, "idx": number} for name, number in numbers.items()]}


@pytest.mark.parametrize(
    ("values", "info"),
    [
        ([0, 1, 2], slicer_segments("core", "Ödem")),
        ([0, 2, 1], slicer_segments(" ödem", "Core")),
        ([0, 4, 5], slicer_segments(*BANDS, "core", "Ödem", "Segment_7")),
        ([0, 1, 2], numbered(core=2, Ödem=3)),
        ([0, 1, 4], numbered(core=1, Ödem=4)),
        ([0, 2, 1], numbered(core=2, Ödem=1)),
        ([0, 1, 4], {}),
        ([0, 1, 2], {"params": {"label_names": {"core": 1, "Ödem": 2}}}),
    ],
)
def test_segments_are_matched_by_name(submit, values, info):
    np.testing.assert_array_equal(submit(np.uint8(values)[PLACES], info), EXPECTED)


@pytest.mark.parametrize(
    ("values", "info", "cause"),
    [
        ([0, 1, 3], slicer_segments("core", "Ödem", *BANDS), "Remove the uncertainty segments"),
        ([0, 1, 1], {"params": {"label_names": {BANDS[0]: 1}}}, "Remove the uncertainty segments"),
        ([0, 1, 2], slicer_segments("core", "liver"), "the segment 'liver'"),
        ([0, 1, 2], {}, "the value 2"),
        ([0, 0, 2], numbered(core=2, Ödem=3), "may mean"),
        ([0, 0.5, 1], {}, "fractions"),
    ],
)
def test_what_is_not_the_anatomy_is_refused(submit, values, info, cause):
    assert cause in refusal(submit, np.float32(values)[PLACES], info)


def test_a_cropped_and_reversed_label_is_put_back(submit):
    affine = oblique_affine() @ from_matvec(np.diag([-1, 1, 1]), [6, 1, 1])
    np.testing.assert_array_equal(submit(PLACES[6:1:-1, 1:5, 1:4], slicer_segments("core", "Ödem"), affine), EXPECTED)
    shifted = oblique_affine() @ from_matvec(np.eye(3), [0.4, 0, 0])
    assert "differs from that of its image" in refusal(submit, PLACES, {}, shifted)


@pytest.mark.parametrize("ending", [".nii.gz", ".nii", ".nrrd"])
def test_a_served_file_comes_back_unless_it_holds_bands(image, ending, tmp_path):
    if ending == ".nrrd":
        pytest.importorskip("nrrd")
    label, path = read_image(image), tmp_path / f"served{ending}"
    label[0] = label.new_tensor(EXPECTED)
    write_label(label.long(), path)
    np.testing.assert_array_equal(read_submission(BUNDLE, str(path), {}, image)[0], EXPECTED)
    write_label(label.long(), path, are_bands=True)
    assert "bands, not anatomy" in refusal(read_submission, BUNDLE, str(path), {}, image)


def test_bands_in_a_layer_of_their_own_are_left_out(image, tmp_path):
    nrrd = pytest.importorskip("nrrd")
    lps, path = np.diag([-1, -1, 1, 1]) @ oblique_affine(), tmp_path / "label.seg.nrrd"
    header = {"space": "left-posterior-superior", "kinds": ["list", *["domain"] * 3], "space origin": lps[:3, 3]}
    header["space directions"] = np.vstack([np.full(3, np.nan), lps[:3, :3].T])
    for number, (name, layer, value) in enumerate([("core", 0, 1), (BANDS[2], 1, 1), ("OEdem", 0, 2)]):
        header |= {
            f"Segment{number}_{key}": it for key, it in {"Name": name, "Layer": layer, "LabelValue": value}.items()
        }
    nrrd.write(str(path), np.stack([PLACES, np.ones_like(PLACES)]), header)
    path.write_bytes(path.read_bytes().replace(b"OEdem", "Ödem".encode()))
    np.testing.assert_array_equal(read_submission(BUNDLE, str(path), {}, image)[0], EXPECTED)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_ohifs_bare_voxels_go_by_their_segments_numbers(image, tmp_path, dtype):
    path, info = tmp_path / "label.bin", ohif_segments(core=2, Ödem=3)
    np.array([0, 2, 3], dtype)[PLACES].ravel("F").tofile(path)
    np.testing.assert_array_equal(read_submission(BUNDLE, str(path), info, image)[0], EXPECTED)
    info["label_info"][1]["labelmapIndex"] = 1
    assert "several label maps" in refusal(read_submission, BUNDLE, str(path), info, image)
    path.write_bytes(path.read_bytes()[:-56])
    assert "336 voxels" in refusal(read_submission, BUNDLE, str(path), info, image)


def test_of_overlapping_segments_the_smaller_stays(image, tmp_path):
    layers = np.stack([PLACES == 1, PLACES > 0], axis=3)
    path = write_segments(tmp_path / "label.seg.nrrd", layers, oblique_affine(), [("core", 1, 0), ("Ödem", 1, 1)])
    np.testing.assert_array_equal(read_submission(BUNDLE, str(path), {}, image)[0], EXPECTED)
