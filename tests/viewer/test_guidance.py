"""What the viewer puts first, where it leads, and what it says of what is missing."""

import json

import numpy as np
import pytest
from audits import balls, short_training, write_cohort
from helpers import load, read_table, save
from viewer_runs import SECOND, label, predict_masks, saved, scan, serving

import monai_uq
from monai_uq.cases.lots import draw_patients
from monai_uq.io.tables import csv_text
from monai_uq.uncertainty.clicks import correct_outline


def rewrite(path, change):
    path.write_text(csv_text([row | change(row) for row in read_table(path)]), encoding="utf-8", newline="")


def test_a_structure_that_was_not_found_is_sought_where_a_sample_has_it(tmp_path):
    save(tmp_path / "images" / "a.nii.gz", scan())
    for member in range(3):
        save(tmp_path / "saved" / str(member) / "a.nii.gz", label() * ((label() == 1) | (member == 0)))
    out = monai_uq.predict(tmp_path / "saved", tmp_path / "images", tmp_path / "out").output_dir
    with serving(out) as client:
        assert client.get("summary", case="a")["structures"][0]["size"]["value"] == 0
        view = client.get("place", **client.source("a"), structure="label 2")
    assert (label()[tuple(view["voxel"])], "likeliest" in view["remark"]) == (2, True)
    (out / "a" / "a_prob.nii.gz").unlink()
    for number, values in enumerate((label() == 1, np.roll(label(), 8, 1)), start=1):
        save(out / "a" / f"a_outline_{number}.nii.gz", values.astype(np.uint8))
    with serving(out) as client:
        view = client.get("place", **client.source("a"), structure="label 2")
    assert (values[tuple(view["voxel"])], "plausible outline 2" in view["remark"]) == (2, True)


def test_a_case_has_one_state_and_its_export_has_its_structures_notes(client):
    client.mark("las", structure="liver", mark="rejected", note="größer als 383")
    states = ("none", "accepted", "rejected", "flagged")
    assert [state for state in states if "las" in client.listed(mark=state)] == ["rejected"]
    client.mark("las", mark="flagged")
    assert [state for state in states if "las" in client.listed(mark=state)] == ["rejected"]
    assert client.fetch("worklist.csv")[1].startswith(b"\xef\xbb\xbfcase,")
    (row,) = client.exported(search="383")
    assert (row["review_mark"], row["review_of_structures"]) == ("rejected", 'liver: rejected, "größer als 383"')
    assert client.get("worklist")["num_marked"] == 1


def test_a_case_is_accepted_with_its_last_structure_and_leaves_those_to_review(client):
    client.edit("oblique", "eraser", SECOND)
    for structure, accepted, num_left in (("liver", [], 2), ("<b>kidney</b>", ["las"], 1)):
        client.mark("las", structure=structure, mark="accepted")
        assert [row["case"] for row in client.exported() if row["review_mark"] == "accepted"] == accepted
        assert (client.listed(mark="accepted"), client.get("worklist")["num_left"]) == (accepted, num_left)


def test_a_search_finds_a_hidden_id_only_as_a_whole(client, out):
    ids = {"las": "120383456", "oblique": "555000111"}
    rewrite(out / "cases.csv", lambda row: {"report_id": ids.get(row["case"], "9")})
    assert (client.listed(search="120383"), client.listed(search="120383456")) == ([], ["las"])


def test_missing_margins_and_uncalibrated_ellipses_get_their_true_reason(client, out):
    def remarks(case):
        return client.get("layout", case=case)["remarks"]

    assert "need a calibration" in remarks("las")["margins"]
    rewrite(out / "cases.csv", lambda row: {"interval_level": 0.9, "void": row["case"] == "las"})
    assert "nothing is promised for this case" in remarks("las")["margins"]
    assert "predict with --margins" in remarks("oblique")["margins"]
    for case, is_calibrated in (("las", False), ("oblique", True)):
        contours = [{"mean": [[1, 2, 3]], "covariance": [np.eye(3).tolist()]}]
        stored = {"calibrated": is_calibrated, "radii": {"0.95": 2.4}, "contours": contours}
        (out / case / f"{case}_contours.json").write_text(json.dumps(stored))
    (out / "cases.csv").touch()
    assert ("uncalibrated" in remarks("las")["ellipses"], "ellipses" in remarks("oblique")) == (True, False)


def test_the_random_draw_comes_first_on_request_and_counts_corrected_and_confirmed_cases(tmp_path):
    names = [f"patient{number}" for number in range(6)]
    with serving(predict_masks(tmp_path, dict.fromkeys(names, label()))) as client:
        drawn = draw_patients(names, 6)
        assert client.listed() == names != drawn
        assert client.listed(draw_first="on") == client.listed(draw_first="on", sort="size") == drawn
        client.mark(drawn[0], mark="accepted")
        client.edit(drawn[1], "eraser", SECOND)
        client.mark(drawn[2], mark="rejected")
        listed = client.get("worklist", draw_first="on")
        assert listed["of_draw"].startswith("2 of the 6 random cases are done")
        assert [row["drawn"]["state"] for row in listed["rows"]] == ["confirmed", "corrected", "", "", "", ""]
        assert saved(tmp_path / "out", drawn[0]) is None


@pytest.mark.slow
def test_an_audit_is_ordered_by_suspicion_and_leads_to_the_disagreement(tmp_path):
    # One mask lacks the half of its bright ball.
    write_cohort(tmp_path, range(12), lambda seed, values: values * ((seed != 7) | (np.arange(24) > 6))[:, None, None])
    truth, mask = balls(7)[1], (tmp_path / "masks" / "case07.nii").read_bytes()
    with short_training():
        out = monai_uq.audit(tmp_path / "data" / "images", tmp_path / "out", tmp_path / "masks").output_dir
    with serving(out) as client:
        rows, layout = client.get("worklist")["rows"], client.get("layout", case="case07")
        assert [row["suspicion"] for row in rows] == sorted((row["suspicion"] for row in rows), reverse=True)
        assert (rows[0]["case"], "label 1" in rows[0]["reason"]) == ("case07", True)
        assert (layout["layers"], layout["ticks"]) == (["disagreement", "outline", "opinion"], [0, 0.5, 1])
        place = tuple(layout["places"][0])
        assert (truth[place], place[0] <= 6) == (1, True)
        source = client.source("case07")
        assert client.get("voxel", **source, **dict(zip("ijk", place, strict=True)))["disagreement"] > 0.5
        # A click follows the dispute, and so mends more than it could from the mask alone.
        alone = correct_outline(load(tmp_path / "masks" / "case07.nii") == 1, [(place, True)])
        client.edit("case07", "inside", place, structure="label 1")
        assert ((saved(out, "case07") == 1) != (truth == 1)).sum() < (alone != (truth == 1)).sum()
        client.edit("case07", "undo")
        client.edit("case07", "take", structure="label 1")
    assert saved(out, "case07")[place] == 1
    assert (tmp_path / "masks" / "case07.nii").read_bytes() == mask
