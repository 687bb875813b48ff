"""Models, labels and descriptions as other tools leave them."""

import json
import zipfile

import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import load, oblique_affine, read_table, refusal, save

import monai_uq
from monai_uq.io.images import image_stem, read_image
from monai_uq.io.labels import read_label_on

ORGAN = np.zeros((12, 10, 10), np.uint8)
ORGAN[3:8, 2:7, 2:8] = 1


@pytest.mark.parametrize("ending", [".mgz", ".mgh"])
def test_freesurfers_scans_and_labels_give_what_their_nifti_copies_give(tmp_path, ending):
    scan, affine = (100 * ORGAN + np.arange(10)).astype(np.int16), oblique_affine()
    for folder, values in (("images", scan), ("saved", ORGAN), ("labels", np.roll(ORGAN, 1, axis=0))):
        save(tmp_path / "nifti" / folder / "a.nii.gz", values, affine)
        (tmp_path / "own" / folder).mkdir(parents=True)
        nib.save(nib.MGHImage(values, affine), tmp_path / "own" / folder / f"a{ending}")

    for name in ("nifti", "own"):
        monai_uq.evaluate(tmp_path / name / "saved", tmp_path / name, tmp_path / f"{name}_out")

    (expected,), (row,) = (read_table(tmp_path / f"{name}_out" / "structures.csv") for name in ("nifti", "own"))
    assert float(row["dice"]) == 0.8
    assert float(row["volume_ml"]) == pytest.approx(float(expected["volume_ml"]), rel=1e-5)
    written = tmp_path / "own_out" / "a" / "a_seg.nii.gz"
    np.testing.assert_array_equal(load(written), ORGAN)
    np.testing.assert_allclose(nib.load(written).affine, affine, atol=1e-4)


def test_the_ignore_label_is_left_out_of_the_dice_and_gives_no_true_size(tmp_path):
    label, predicted = ORGAN.copy(), ORGAN.copy()
    label[:, :, 1::2], predicted[3, :, 2], predicted[9:, :, 1] = 2, 0, 1
    for name, truth in (("partly", label), ("wholly", ORGAN)):
        save(tmp_path / "imagesTr" / f"{name}_0000.nii.gz", ORGAN + np.float32(len(np.unique(truth))))
        save(tmp_path / "labelsTr" / f"{name}.nii.gz", truth)
        save(tmp_path / "saved" / f"{name}.nii.gz", np.stack([0.9 - 0.8 * predicted, 0.1 + 0.8 * predicted], axis=3))
    labels = {"background": 0, "organ": 1, "ignore": 2}
    (tmp_path / "dataset.json").write_text(json.dumps({"modality": {"0": "T1"}, "labels": labels}))

    run = monai_uq.evaluate(tmp_path / "saved", tmp_path, tmp_path / "out", lesions=True)

    partly, wholly = run.table("structures").sort_values("case").to_dict("records")
    assert partly["dice"] == pytest.approx(2 * 70 / (70 + 75), abs=1e-6)
    assert np.isnan([partly["true_volume_ml"], partly["hd95_mm"]]).all()
    assert wholly["dice"] == pytest.approx(2 * 145 / (175 + 150), abs=1e-6)
    assert wholly["true_volume_ml"] > 0
    message = refusal(monai_uq.calibrate, tmp_path / "saved", tmp_path, tmp_path / "fit")
    assert "partly.nii.gz: has voxels with the ignore label" in message


def test_nnunets_list_of_cases_is_read_with_its_variables(tmp_path, monkeypatch):
    files = [save(tmp_path / "elsewhere" / name, ORGAN) for name in ("t1.nii", "t2.nii", "mask.nii")]
    monkeypatch.setenv("SCANS", str(tmp_path / "elsewhere"))
    entry = {"images": ["$SCANS/t1.nii", "elsewhere/t2.nii"], "label": str(files[2])}
    description = {"channel_names": {"0": "T1", "1": "T2"}, "labels": {"background": 0, "organ": 1}}
    (tmp_path / "dataset.json").write_text(json.dumps(description | {"dataset": {"a": entry}}))

    (case,) = monai_uq.read_decathlon(tmp_path).cases

    assert (case.name, [*case.images, *case.labels]) == ("a", files)
    (tmp_path / "dataset.json").write_text(json.dumps(description | {"dataset": {"../a": entry}}))
    assert "cannot name a folder" in refusal(monai_uq.read_decathlon, tmp_path)


def test_a_label_of_another_series_with_the_same_matrix_is_placed_in_world_space(tmp_path):
    fine, coarse = np.diag([1.5, 1.5, 2, 1]), np.diag([3.0, 1.5, 2, 1])
    fine[:3, 3], coarse[:3, 3] = (10, 20, 30), (10 - 6 + 0.75, 20, 30)
    image = read_image(save(tmp_path / "scan.nii", ORGAN, fine))

    placed = read_label_on([image], save(tmp_path / "label.nii", ORGAN, coarse))[0].numpy()

    np.testing.assert_array_equal(placed, ORGAN.repeat(2, axis=0)[4:16])
    for origin in (0, fine[:3, 3]):
        coarse[:3, 3] = origin
        assert "differs from that of its image" in refusal(
            read_label_on, [image], save(tmp_path / "b.nii", ORGAN, coarse)
        )


def test_a_uid_and_a_folder_have_no_extension(tmp_path):
    (tmp_path / "visit.b").mkdir()
    names = ["1.2.826.101", "1.2.826.101.dcm", "visit.b", "a.1.nii.gz"]
    assert [image_stem(tmp_path / name) for name in names] == ["1.2.826.101", "1.2.826.101", "visit.b", "a.1"]


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("m.zip", ["D1/T__P__2d/plans.json"], "exported nnU-Net. Unzip it, and give its folder D1/T__P__2d."),
        ("m.zip", ["3d/Task1/T/plans.pkl"], "archive of nnU-Net v1"),
        ("m.zip", ["spleen/configs/inference.json"], "archive of a bundle. Unzip it, and give its folder spleen."),
        ("m", ["plans.pkl", "fold_0/model_final_checkpoint.model", "fold_0/progress.png"], "model of nnU-Net v1"),
        ("m", ["segresnet_0/configs/hyper_parameters.yaml"], "Auto3DSeg"),
    ],
)
def test_a_model_in_another_form_is_named_with_its_fix(tmp_path, name, files, message):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        for file in files:
            archive.writestr(file, "")
        archive.extractall(tmp_path / "m")
    assert message in refusal(monai_uq.open_model, tmp_path / name)


def test_torchscript_and_the_softmax_of_the_first_nnunet_are_named(tmp_path):
    torch.jit.script(torch.nn.Conv3d(1, 2, 1)).save(tmp_path / "model.ts")
    assert "is a TorchScript program" in refusal(
        monai_uq.open_model, "hippocampus_uq", checkpoint=tmp_path / "model.ts"
    )
    scan = save(tmp_path / "scans" / "a.nii.gz", ORGAN)
    np.savez(save(tmp_path / "saved" / "a.nii.gz", ORGAN).with_name("a.npz"), softmax=np.zeros((2, 4, 4, 4)))
    assert "a.npz: is the softmax of nnU-Net v1" in refusal(monai_uq.assess, tmp_path / "saved", scan)
