"""Edits through the real server, with assertions on the voxels that it saves."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
from helpers import read_table, save
from viewer_runs import (
    AFFINES,
    CANDIDATE,
    DOUBTFUL,
    KIDNEY,
    LIVER,
    SECOND,
    SHAPE,
    SPOT,
    SURE,
    evaluate_volumes,
    label,
    predict_lesions,
    predict_masks,
    saved,
    serving,
)

from monai_uq.uncertainty.clicks import correct_outline

KIDNEY_NAME, SPACING = "<b>kidney</b>", (1, 1.5, 3)
CLICKS = [((13, 18, 8), True), ((4, 15, 7), False), ((14, 21, 7), False), ((12, 15, 9), True)]


def read(out, case, name):
    return np.asarray(nib.load(out / case / f"{case}_{name}.nii.gz").dataobj)


def click(client, case, voxel, is_inside, **more):
    return client.edit(case, "inside" if is_inside else "outside", voxel, **more)


def test_clicks_give_the_outline_of_correct_outline_and_leave_the_models_label(client, out):
    model, probability = (out / "las" / "las_seg.nii.gz").read_bytes(), read(out, "las", "prob")[..., 1]
    results = [label()]
    for count, (voxel, is_inside) in enumerate(CLICKS, start=1):
        answer = click(client, "las", voxel, is_inside)
        results.append(saved(out, "las"))
        expected = correct_outline(probability, CLICKS[:count], SPACING, blocked=label() == 2)
        np.testing.assert_array_equal(results[-1], np.where(label() == 2, 2, expected))
        assert all((results[-1][voxel] == 1) == is_inside for voxel, is_inside in CLICKS[:count])
        changed = np.argwhere(results[-1] != results[-2])
        assert not len(changed) or answer["changed"]["box"] == np.c_[changed.min(0), changed.max(0) + 1].tolist()
    assert len(np.unique(np.argwhere(results[1] != results[0])[:, 2])) > 1
    assert (out / "las" / "las_seg.nii.gz").read_bytes() == model

    for expected in results[-2:0:-1]:
        client.edit("las", "undo")
        np.testing.assert_array_equal(saved(out, "las"), expected)
    # A click after an undo is weighed as if the undone ones had never been made.
    click(client, "las", *CLICKS[1])
    np.testing.assert_array_equal(saved(out, "las"), results[2])
    assert client.edit("las", "redo")["changed"]["step"] == ""
    assert [client.edit("las", "undo")["is_corrected"] for _ in range(3)] == [True, False, False]
    assert saved(out, "las") is None
    client.edit("las", "redo")
    np.testing.assert_array_equal(saved(out, "las"), results[1])


def test_a_click_on_a_hard_mask_spares_a_neighbour_unless_it_lies_in_it(tmp_path):
    values = np.zeros(SHAPE, np.uint8)
    values[3:12, 5:15, 2:10], values[12:22, 5:20, 2:10] = 1, 2
    with serving(predict_masks(tmp_path, {"a": values})) as client:
        click(client, "a", (11, 16, 6), True, structure="label 1")
        first = saved(tmp_path / "out", "a")
        np.testing.assert_array_equal(
            first == 1, correct_outline(values == 1, [((11, 16, 6), True)], SPACING, blocked=values == 2)
        )
        np.testing.assert_array_equal(first == 2, values == 2)
        assert (first == 1).sum() > (values == 1).sum() + 10

        click(client, "a", (15, 12, 5), True, structure="label 2")
        answer = click(client, "a", (14, 9, 5), True, structure="label 1")
        second = saved(tmp_path / "out", "a")
        assert [second[voxel] for voxel in ((11, 16, 6), (14, 9, 5), (15, 12, 5))] == [1, 1, 2]
        assert (second[values == 2] > 0).all()
        assert [(one["added"]["value"], one["removed"]["value"]) for one in answer["changed"]["structures"]] == [
            pytest.approx(
                [0.0045 * ((now == value) & (then != value)).sum() for now, then in ((second, first), (first, second))]
            )
            for value in (1, 2)
        ]


def test_a_click_at_one_end_of_a_long_structure_leaves_the_other_end_as_it_was_corrected(tmp_path):
    values = np.zeros((300, 20, 8), np.uint8)
    values[5:295, 4:10, 2:6] = 1
    with serving(predict_masks(tmp_path, {"a": values})) as client:
        click(client, "a", (20, 12, 4), True)
        first = saved(tmp_path / "out", "a")
        click(client, "a", (280, 12, 4), True)
        second = saved(tmp_path / "out", "a")
        assert len(click(client, "a", (26, 11, 4), False)["clicks"]) == 3
    third = saved(tmp_path / "out", "a")
    np.testing.assert_array_equal(second[:150], first[:150])
    np.testing.assert_array_equal(third[150:], second[150:])
    assert (third[20, 12, 4], third[280, 12, 4], first[26, 11, 4], third[26, 11, 4]) == (1, 1, 1, 0)


def test_a_correction_and_its_clicks_outlast_a_restart_and_a_new_prediction(client, out):
    click(client, "las", (13, 18, 8), True)
    client.edit("las", "brush", (20, 20, 1), (26, 20, 1), structure="liver")
    before = saved(out, "las")
    evaluate_volumes(out.parent)
    with serving(out) as later:
        assert later.get("voxel", **later.source("las"), i=23, j=20, k=1)["structures"] == ["liver"]
        np.testing.assert_array_equal(saved(out, "las"), before)
        assert len(click(later, "las", (12, 18, 8), False)["clicks"]) == 2
    after = saved(out, "las")
    assert (after[13, 18, 8], after[12, 18, 8], after[20:27, 20, 1].all()) == (1, 0, True)


def test_the_brush_overrules_a_click(client, out):
    click(client, "las", (13, 18, 8), True)
    assert client.edit("las", "eraser", (13, 18, 8), radius=1)["clicks"] == []
    click(client, "las", (3, 14, 6), False)
    assert saved(out, "las")[13, 18, 8] == 0


def test_a_piece_is_removed_and_an_outline_is_taken_for_one_structure_or_all(client, out):
    client.edit("las", "brush", (20, 20, 1), structure="liver", radius=2)
    client.edit("las", "remove", SPOT)
    assert (saved(out, "las")[LIVER].any(), saved(out, "las")[20, 20, 1]) == (False, 1)
    other = np.roll(label(), 2, axis=0)
    save(out / "las" / "las_outline_2.nii.gz", other, AFFINES["las"])
    # The liver's only piece is new, since the reader has just removed the one that lay there.
    assert client.edit("las", "take", number=2, structure="liver")["changed"]["num_new_pieces"] == 1
    np.testing.assert_array_equal(saved(out, "las"), (other == 1) + 2 * (label() == 2))
    assert client.edit("las", "take", number=2)["changed"]["num_new_pieces"] == 0
    np.testing.assert_array_equal(saved(out, "las"), other)
    client.edit("las", "revert", structure="liver")
    np.testing.assert_array_equal(saved(out, "las"), (label() == 1) + 2 * (other == 2))
    (out / "las" / "las_outline_1.nii.gz").write_bytes(b"damaged")
    assert client.fetch("edit", client.source("las") | {"tool": "take", "number": 1})[0] == 422
    assert client.edit("las", "revert")["is_corrected"] is False


def test_a_reverted_correction_is_kept_in_a_copy_and_an_overwritten_model_is_not_gone_back_to(client, out):
    client.edit("las", "eraser", SPOT)
    client.edit("las", "revert")
    (copy,) = (out / "las").glob("las_corrected.nii.gz.replaced_*")
    assert client.listed(mark="corrected") == []
    copy.rename(copy.with_suffix(""))
    assert (client.listed(mark="corrected"), saved(out, "las")[SPOT]) == (["las"], 0)
    save(out / "oblique" / "oblique_seg.nii.gz", (label() == 1).astype(np.uint8), AFFINES["oblique"])
    status, message = client.fetch("edit", client.source("oblique") | {"tool": "revert"})
    assert (status, b"the model's outline is gone" in message) == (422, True)


def test_a_correction_that_cannot_be_read_is_not_listed_as_done(client, out):
    (out / "las" / "las_corrected.nii.gz").write_bytes(b"damaged")
    (row,) = client.get("worklist", search="las")["rows"]
    assert (row["is_corrected"], row["decision"], "cannot be read" in row["reason"]) == (False, "review", True)


def test_two_structures_that_have_changed_places_are_relabelled(client, out):
    for wrong in ({"structure": ""}, {"structure": "liver"}):
        assert client.fetch("edit", client.source("las") | {"tool": "relabel", "voxels": [SPOT]} | wrong)[0] == 422
    client.edit("las", "relabel", SPOT, structure=KIDNEY_NAME)
    client.edit("las", "relabel", SECOND, structure="liver")
    np.testing.assert_array_equal(saved(out, "las"), np.array([0, 2, 1])[label()])


def test_an_edit_or_a_mark_from_a_tab_that_shows_an_earlier_outline_is_refused(client, out):
    seen = client.source("las")
    with serving(out) as second:
        second.edit("las", "eraser", SPOT)
    theirs = saved(out, "las")
    for path, body in (("edit", {"tool": "eraser", "voxels": [SECOND]}), ("mark", {"mark": "accepted"})):
        assert client.fetch(path, seen | body)[0] == 409
    np.testing.assert_array_equal(saved(out, "las"), theirs)
    client.edit("las", "eraser", SECOND)
    assert np.argwhere(saved(out, "las") != label()).tolist() == [list(SPOT), list(SECOND)]
    # Undo would take back what another program has saved since.
    save(out / "las" / "las_corrected.nii.gz", (label() == 1).astype(np.uint8), AFFINES["las"])
    assert client.edit("las", "undo")["changed"]["step"] == ""
    np.testing.assert_array_equal(saved(out, "las"), label() == 1)


def test_of_edits_at_the_same_moment_each_is_saved_or_refused(client, out):
    seen, voxels = client.source("las"), [(index, 1, 0) for index in range(6)]
    with serving(out) as second, ThreadPoolExecutor(6) as pool:
        statuses = list(
            pool.map(
                lambda one, voxel: one.fetch("edit", seen | {"tool": "brush", "voxels": [voxel]})[0],
                [client, second] * 3,
                voxels,
            )
        )
    assert sorted(statuses) == [200] + [409] * 5
    assert np.argwhere(saved(out, "las") != label()).tolist() == [list(voxels[statuses.index(200)])]


def test_an_edit_that_cannot_be_written_changes_nothing(client, out):
    (out / "las" / "las_corrected.nii.gz").mkdir()
    status, message = client.fetch("edit", client.source("las") | {"tool": "eraser", "voxels": [SPOT]})
    assert (status, b"cannot be written" in message) == (422, True)
    assert client.get("voxel", **client.source("las"), **dict(zip("ijk", SPOT, strict=True)))["structures"] == ["liver"]
    assert client.get("summary", case="las")["undo"] == ""


def test_edits_pass_the_same_guards_and_write_only_into_the_run(client, out):
    good, root = client.source("las") | {"tool": "brush", "voxels": [(1, 1, 1)]}, client.address.rsplit("/", 2)[0]
    files = sorted(out.parent.rglob("*"))
    assert client.fetch(f"{root}/{'0' * 32}/edit", good)[0] == 403
    for headers in ({"Host": "example.org"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}):
        assert client.fetch("edit", good, headers)[0] == 403
    assert client.fetch("edit", good, {"Content-Type": "text/plain"})[0] == 415
    assert client.fetch("edit", **good)[0] == 405
    assert client.fetch("edit", good | {"voxels": [(1, 1, 1)] * 10_000})[0] == 413
    for wrong in ({"tool": "fill"}, {"voxels": [(1, 1)]}, {"voxels": [(1.5, 1, 1)]}, {"axis": 3}):
        assert client.fetch("edit", good | wrong)[0] == 400
    for wrong in (
        *({"voxels": voxels} for voxels in ([], [(-1, 1, 1)], [SHAPE], [(10**30, 1, 1)], [(1, 1, 1), (1, 1, 2)])),
        *({"radius": radius} for radius in (-1, 1e9, float("nan"))),
        *({"case": "../images"}, {"structure": "spleen"}, {"version": ""}, {"tool": "take", "number": 3}),
    ):
        assert client.fetch("edit", good | wrong)[0] == 422, wrong
    assert sorted(out.parent.rglob("*")) == files

    truth = out.parent / "labels" / "las.nii.gz"
    content = truth.read_bytes()
    (out / "las" / "las_corrected.nii.gz").symlink_to(truth)
    assert client.fetch("edit", good)[0] == 422
    assert truth.read_bytes() == content


def test_corrected_sizes_are_marked_in_the_list_and_its_exports(client, out):
    client.mark("las", structure=KIDNEY_NAME, mark="rejected")
    client.edit("las", "eraser", SECOND, radius=3, is_ball=True)
    size = pytest.approx((saved(out, "las") == 2).sum() * 0.0045)
    (row,) = client.get("worklist", mark="corrected")["rows"]
    assert (row["case"], row["is_corrected"], row["mark"]) == ("las", True, "")
    assert [one["is_corrected"] for one in row["structures"]] == [False, True]
    assert row["structures"][1]["size"]["value"] == size
    client.mark("las", mark="accepted")
    (row,) = client.exported(mark="accepted")
    assert (float(row["volume_ml_2"]), row["review_edited"], row["confidence"]) == (size, "True", "")
    (row,) = client.exported(by="structure", mark="corrected")
    assert (row["structure"], float(row["volume_ml"]), row["dice"]) == (KIDNEY_NAME, size, "")


def test_a_structure_that_the_model_has_missed_is_drawn_listed_and_exported(tmp_path):
    without = label()
    without[KIDNEY] = 0
    with serving(predict_masks(tmp_path, {"a": label(), "b": without})) as client:
        assert "No saved map or outline" in client.get("place", **client.source("b"), structure="label 2")["remark"]
        client.edit("b", "brush", SECOND, structure="label 2", radius=1)
        assert np.argwhere(saved(tmp_path / "out", "b") == 2).tolist() == [[22, 6, 3], [23, 6, 3], [24, 6, 3]]
        (row,) = client.exported(by="structure", mark="corrected")
        assert (row["case"], row["label"], float(row["volume_ml"])) == ("b", "2", pytest.approx(3 * 0.0045))


@pytest.fixture(scope="module")
def lesion_run(tmp_path_factory):
    return predict_lesions(tmp_path_factory.mktemp("lesions"))


def test_a_rejected_lesion_leaves_the_outline_and_an_accepted_candidate_enters_it(lesion_run, tmp_path):
    out = shutil.copytree(lesion_run, tmp_path / "out")

    def pieces():
        values = saved(out, "ms")
        return values is not None and [float(values[piece].mean()) for piece in (SURE, DOUBTFUL, CANDIDATE)]

    def marks():
        return {row["structure"]: row["mark"] for row in read_table(out / "review.csv")}

    with serving(out) as client:
        lesions = client.get("layout", case="ms")["lesions"]
        assert [(one["lesion"], one["is_candidate"]) for one in lesions] == [(2, False), (3, True), (1, False)]
        assert [row["lesion"] for row in client.get("worklist", by="lesion")["rows"]] == [2, 3, 1]
        for number, piece in enumerate((SURE, DOUBTFUL, CANDIDATE), start=1):
            voxel = client.get("place", **client.source("ms"), lesion=number)["voxel"]
            assert all(side.start <= index < side.stop for index, side in zip(voxel, piece, strict=True))
        client.mark("ms", lesion=1, mark="accepted")
        assert pieces() is False
        # What the reader has added to a lesion goes with it.
        client.edit("ms", "brush", (23, 6, 8))
        client.mark("ms", lesion=2, mark="rejected")
        client.mark("ms", lesion=3, mark="accepted")
        assert (pieces(), saved(out, "ms").sum()) == ([1, 0, 1], 144 + 24)
        assert [(row["lesion"], row["review_mark"]) for row in client.exported(by="lesion", mark="rejected")] == [
            ("2", "rejected")
        ]
        (row,) = client.exported(mark="none")
        assert float(row["volume_ml_1"]) == pytest.approx(168 * 0.0045)
        client.edit("ms", "undo")
        assert (pieces(), marks()) == ([1, 0, 0], {"lesion #1": "accepted", "lesion #2": "rejected"})
        client.edit("ms", "redo")
        client.mark("ms", lesion=2, mark="")
        assert pieces() == [1, 1, 1]
        client.edit("ms", "revert")
        assert (pieces(), marks()) == (False, {})
        assert client.fetch("mark", client.source("ms") | {"lesion": 4, "mark": "accepted"})[0] == 422
