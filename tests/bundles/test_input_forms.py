"""One scan in several forms, through MONAI's runner."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import (
    TINY_HIPPOCAMPUS,
    TINY_STROKE,
    TINY_SURFACE,
    load,
    noise,
    oblique_affine,
    read_table,
    refusal,
    run_bundle,
)
from scan_files import FORMS, write_dicom

import monai_uq

HEART, MESH = "cardiac_contour_ppca", "hippocampus_surface_ppca"
TINY = {
    "hippocampus_uq": TINY_HIPPOCAMPUS,
    "stroke_lesion_uq": TINY_STROKE,
    MESH: TINY_SURFACE | {"subdivisions": 1},
    HEART: TINY_SURFACE,
}


@pytest.fixture(scope="module")
def mesh_weights(organ_data, tmp_path_factory):
    """The shipped ones find no hippocampus in a phantom."""
    folder = tmp_path_factory.mktemp("mesh_training")
    run_bundle(MESH, "train", dataset_dir=organ_data, output_dir=folder, **TINY[MESH] | {"max_epochs": 1})
    return folder / "model.pt"


def phantom(request, bundle):
    """The arrays of one case by their columns in a list, an oblique affine, and the options of a quick run."""
    options = {"num_samples": 2} | ({"figures": False} if bundle.endswith("_ppca") else {})
    if bundle == "stroke_lesion_uq":
        files = {it.name.split(".")[0]: it for it in (request.getfixturevalue("lesion_data") / "phantom_001").iterdir()}
        files["label"], options["checkpoint"] = files.pop("lesions"), request.getfixturevalue("lesion_weights")
    elif bundle == HEART:
        files = monai_uq.read_short_axis_cases(request.getfixturevalue("heart_data"))[0]
    else:
        files = monai_uq.read_decathlon(request.getfixturevalue("organ_data")).cases[0]
    arrays = {key: load(files[key]).round().astype(np.float32) for key in files if key not in ("case", "patient")}
    if bundle == "stroke_lesion_uq":
        arrays = {key: array[12:26, 12:28, 12:24] for key, array in arrays.items()}
    elif bundle != HEART:
        options["checkpoint"] = request.getfixturevalue("mesh_weights" if bundle == MESH else "organ_weights")
    # Each of these voxel sizes resamples to a size on the edge of rounding.
    spacing = {HEART: (1.5, 1.5, 10), "stroke_lesion_uq": (1, 2, 3)}.get(bundle, (0.5, 1, 1.5))
    return arrays, oblique_affine(spacing), options


def write_list(root, forms, arrays, affine):
    """A case for each form, listed as a spreadsheet on Windows saves it. Labels are turned floats."""
    rows = [["Case", *arrays]]
    for form in forms:
        paths = [FORMS["turned" if key == "label" else form](root / form / key, arrays[key], affine) for key in arrays]
        rows.append([f"é {form}", *(str(path.relative_to(root)).replace("/", "\\") for path in paths)])
    (root / "cases.csv").write_bytes("".join(";".join(row) + "\r\n" for row in rows).encode("cp1252"))
    return root / "cases.csv"


def canonical(folder, name):
    image = nib.as_closest_canonical(nib.load(folder / f"{folder.name}_{name}.nii.gz"))
    return image.get_fdata(), image.affine


def contours(folder):
    entries = json.loads((folder / f"{folder.name}_contours.json").read_bytes())["contours"]
    return [np.array([entry[key] for entry in entries]) for key in ("mean", "covariance", "slice")]


@pytest.mark.parametrize(
    "forms", [["nii.gz", "turned"], pytest.param(["nii.gz", "nrrd", "turned MHA", "dicom"], marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("bundle", TINY)
def test_every_form_gives_the_same_answer(request, tmp_path, bundle, forms):
    arrays, affine, options = phantom(request, bundle)
    cases, out = write_list(tmp_path / "données brutes", forms, arrays, affine), tmp_path / "out"
    # The figures of a voxel bundle's evaluation take seconds.
    overlays = ["evaluate"] if bundle == HEART or "dicom" in forms else []
    run_bundle(bundle, "inference", *overlays, dataset_dir=cases, output_dir=out, **options)
    first, *others = (out / f"é {form}" for form in forms)
    assert canonical(first, "seg")[0].any()
    for other in others:
        for name in ("seg",) if bundle.endswith("_ppca") else ("seg", "prob", "aleatoric", "epistemic"):
            (expected, expected_affine), (found, found_affine) = canonical(first, name), canonical(other, name)
            np.testing.assert_allclose(found_affine, expected_affine, atol=1e-3)
            assert np.mean(np.abs(found - expected) > 1e-3 * expected.max()) < 1e-4
        if bundle == HEART:
            for found, expected in zip(contours(other)[:2], contours(first), strict=False):
                np.testing.assert_allclose(found, expected, atol=1e-2)
    for table in ("cases.csv", "scores.csv") if overlays else ("cases.csv",):
        expected, *rows = (
            {key: float(cell) for key, cell in row.items() if cell[:1].isdigit() and key != "rank"}
            for row in read_table(out / table)
        )
        assert rows == [pytest.approx(expected, rel=5e-3, abs=1e-6)] * len(others)
    if bundle == HEART and "turned" in forms:
        assert (contours(out / "é turned")[2] == arrays["image"].shape[2] - 1 - contours(first)[2]).all()


@pytest.mark.slow
@pytest.mark.parametrize("bundle", TINY)
def test_training_on_a_list_of_mixed_forms_sees_the_same_data(request, tmp_path, bundle):
    arrays, affine, _ = phantom(request, bundle)
    weights = []
    for forms in (["nii.gz", "nii.gz", "nii.gz"], ["turned MHA", "dicom", "nrrd"]):
        root = tmp_path / forms[0]
        rows = [",".join(arrays)]
        for number, form in enumerate(forms):
            paths = [FORMS[form](root / f"p{number + 1}" / key, array, affine) for key, array in arrays.items()]
            rows.append(",".join(map(str, paths)))
        (root / "cases.csv").write_text("\n".join(rows))
        options = TINY[bundle] | {"max_epochs": 1, "learning_rate": 1e-4}
        run_bundle(bundle, "train", dataset_dir=root / "cases.csv", output_dir=root / "out", **options)
        weights.append(torch.load(root / "out" / "model.pt", weights_only=True))
    # Adam turns a gradient of nearly 0 into a whole step of either sign, so compare what the layers have seen.
    for name, tensor in weights[0].items():
        if "running_" in name or name.endswith("shape_model.mean"):
            np.testing.assert_allclose(weights[1][name], tensor, atol=1e-2, err_msg=name)
    assert any("running_" in name for name in weights[0])


@pytest.mark.parametrize("bundle", TINY)
def test_each_bundle_refuses_a_resampling_over_the_limit(request, tmp_path, bundle, monkeypatch):
    arrays, affine, options = phantom(request, bundle)
    cases = write_list(tmp_path, ["nii.gz"], arrays, affine @ np.diag([3, 3, 3, 1]))
    monkeypatch.setenv("MONAI_UQ_MAX_VOXELS", str(4.5 * arrays["label"].size))
    message = refusal(run_bundle, bundle, "inference", dataset_dir=cases, output_dir=tmp_path / "out", **options)
    assert "resampled from" in message


def test_the_phases_of_a_dicom_cine_give_an_ejection_fraction(real_data, tmp_path):
    paths = sorted((real_data / "ACDC" / "training" / "patient005").glob("*frame??.nii.gz"))
    phases = [load(path).round() for path in paths]
    write_dicom(tmp_path / "in" / "cine", np.stack(phases, axis=3), oblique_affine((1.5, 1.5, 10)))
    run_bundle(HEART, "inference", dataset_dir=tmp_path / "in", output_dir=tmp_path, num_samples=2, figures=False)
    rows = read_table(tmp_path / "cases.csv")
    low, high = sorted(float(row["volume_ml_3"]) for row in rows)
    assert float(rows[0]["ejection_fraction_percent"]) == pytest.approx(100 * (1 - low / high), abs=0.01)


def test_a_damaged_series_fails_alone_and_a_changed_one_is_predicted_again(organ_weights, tmp_path):
    scan, folder, out = noise(8, 8, 4).round(), tmp_path / "in", tmp_path / "out"
    for name in "ab":
        write_dicom(folder / "study", scan, np.eye(4), name + "{}", SeriesDescription=name)
    options = {"dataset_dir": folder, "output_dir": out, "checkpoint": organ_weights, "num_samples": 2}
    run_bundle("hippocampus_uq", "inference", **options)
    path = folder / "study" / "a3"
    path.write_bytes(path.read_bytes()[:-20])
    assert "a3: cannot be read" in refusal(run_bundle, "hippocampus_uq", "inference", **options)
    assert [path.parent.name for path in out.glob("*/*_seg.nii.gz")] == ["study_b"]
