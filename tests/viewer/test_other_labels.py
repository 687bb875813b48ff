"""Edits of labels that are not one value a voxel from a plain run: channels, regions, and files of others."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import save
from PIL import Image
from viewer_runs import AFFINES, SHAPE, label, saved, scan, serving

import monai_uq

WHOLE, CORE = np.s_[4:24, 4:22, 2:10], np.s_[10:16, 10:16, 4:8]


def predict_nested(root, description=None):
    chances = np.full((*SHAPE, 2), 0.05, np.float32)
    chances[(*WHOLE, 0)], chances[(*CORE, 1)] = 0.9, 0.9
    save(root / "images" / "a.nii.gz", scan(), AFFINES["las"])
    save(root / "saved" / "a.nii.gz", chances, AFFINES["las"])
    if description:
        (root / "saved" / "dataset.json").write_text(json.dumps(description))
    options = {} if description else {"labels": ["whole", "core"]}
    return monai_uq.predict(root / "saved", root / "images", root / "out", **options).output_dir


@pytest.mark.parametrize("description", [None, {"labels": {"whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}])
def test_a_core_is_corrected_within_its_whole_which_stays(tmp_path, description):
    out = predict_nested(tmp_path, description)
    with serving(out) as client:
        client.edit("a", "inside", (18, 12, 5), structure="core")
        client.edit("a", "outside", (10, 12, 5), structure="core")
        sizes = {
            row["structure"]: (float(row["volume_ml"]), row["review_edited"]) for row in client.exported(by="structure")
        }
    values = saved(out, "a")
    whole, core = np.moveaxis(values > 0, 3, 0) if values.ndim == 4 else (values > 0, values == 2)
    assert (whole[WHOLE].all(), whole.sum()) == (True, whole[WHOLE].size)
    assert (core[12:19, 12, 5].all(), core[10, 12, 5]) == (True, False)
    assert sizes == {
        "whole": (pytest.approx(whole.sum() * 0.0045), "False"),
        "core": (pytest.approx(core.sum() * 0.0045), "True"),
    }


def test_a_mask_within_another_of_a_folder_of_masks_is_corrected_alone(tmp_path):
    save(tmp_path / "images" / "a.nii.gz", scan(), AFFINES["las"])
    for name, part in (("whole", WHOLE), ("core", CORE), ("apart", np.s_[26:29, 4:8, 2:4])):
        values = np.zeros(SHAPE, np.uint8)
        values[part] = 1
        save(tmp_path / "saved" / "a" / f"{name}.nii.gz", values, AFFINES["las"])
    with serving(monai_uq.predict(tmp_path / "saved", tmp_path / "images", tmp_path / "out").output_dir) as client:
        client.edit("a", "eraser", (27, 5, 2), structure="apart")
        rows = {
            row["structure"]: (float(row["volume_ml"]), row["review_edited"]) for row in client.exported(by="structure")
        }
    assert rows["apart"] == (pytest.approx(23 * 0.0045), "True")
    assert rows["whole"] == (pytest.approx(20 * 18 * 8 * 0.0045), "False")


def test_the_viewer_goes_on_from_a_label_that_another_program_has_saved(client, out):
    theirs = np.roll(label(), 3, axis=1)
    save(out / "oblique" / "oblique_corrected.nii", theirs, AFFINES["oblique"])
    client.edit("oblique", "brush", (1, 1, 1), structure="liver")
    theirs[1, 1, 1] = 1
    np.testing.assert_array_equal(saved(out, "oblique"), theirs)
    assert client.edit("oblique", "revert")["is_corrected"] is False


@pytest.mark.parametrize(("folder", "case"), [("0.2.0/run", "case90"), ("out", "a")])
def test_a_run_of_an_earlier_release_is_corrected(tmp_path, folder, case):
    out = shutil.copytree(Path(__file__).parents[1] / "released", tmp_path / "released") / folder
    with serving(out) as client:
        voxel = tuple(client.get("layout", case=case)["places"][0])
        name = client.get("summary", case=case)["structures"][0]["structure"]
        client.edit(case, "brush", voxel, structure=name, radius=2)
        assert client.edit(case, "outside", voxel, structure=name)["is_corrected"]
        assert (
            name not in client.get("voxel", **client.source(case), **dict(zip("ijk", voxel, strict=True)))["structures"]
        )
        assert client.listed(mark="corrected") == [case]


def true_sizes(root, data):
    """The size of each structure's truth in the viewer, which must be the one that it was scored against."""
    run = monai_uq.evaluate(root / "saved", data, root / "out", labels=["liver", "kidney"][: 1 + (data != root)])
    with serving(root / "out") as client:
        source, names = client.source("a"), run.table("structures")["structure"]
        return [
            client.get("alternatives", **source, layer="truth", structure=name)[0]["size"]["value"] for name in names
        ]


def test_the_truth_of_a_chosen_structure_is_found_in_a_black_and_white_picture(tmp_path):
    mask = (label()[..., 8] > 0).astype(np.uint8)
    for folder, values in (("images", 100 * mask), ("saved", mask), ("labels", 255 * mask)):
        (tmp_path / folder).mkdir()
        Image.fromarray(values).save(tmp_path / folder / "a.png")
    assert true_sizes(tmp_path, tmp_path) == [81]


@pytest.mark.parametrize("form", ["renumbered", "regions", "folder"])
def test_the_truth_of_a_chosen_structure_is_found_by_its_name(tmp_path, form):
    data, liver, kidney = tmp_path / "data", 405, 245
    save(data / "images" / "a.nii.gz", scan(), np.diag([10, 10, 10, 1]))
    masks = np.stack([label() > 0, label() == 2], axis=3) * np.float32(0.9) if form == "regions" else label()
    save(tmp_path / "saved" / "a.nii.gz", masks, np.diag([10, 10, 10, 1]))
    files = {"a/liver": label() == 1, "a/kidney": label() == 2} if form == "folder" else {"a": (3 - label()) % 3}
    for name, values in files.items():
        save(data / "labels" / f"{name}.nii.gz", values.astype(np.uint8), np.diag([10, 10, 10, 1]))
    if form != "folder":
        names = {"background": 0, "liver": [1, 2] if form == "regions" else 2, "kidney": 1}
        (data / "dataset.json").write_text(json.dumps({"labels": names}))
    assert true_sizes(tmp_path, data) == pytest.approx([liver + kidney * (form == "regions"), kidney])
