import csv
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import read_table, save
from viewer_runs import AFFINES, KIDNEY, evaluate_volumes, label, probabilities, serving

KIDNEY_NAME = "<b>kidney</b>"
NOTES = ["=cmd|' /C calc'!A0", "ok;=1+1", "'+typed so", 'Zoë said "no", twice', "- first\n- second", "-5"]


def test_marks_are_saved_at_once_and_survive_a_restart(client, out):
    client.mark("las", mark="rejected")
    client.mark("las", note="too small")
    client.mark("las", structure="liver", mark="flagged")
    rows = [(row["case"], row["structure"], row["mark"], row["note"]) for row in read_table(out / "review.csv")]
    assert rows == [("las", "", "rejected", "too small"), ("las", "liver", "flagged", "")]
    with serving(out) as second:
        assert second.mark("las", structure="liver", mark="") == {
            "": {"mark": "rejected", "note": "too small", "stale": False}
        }
    assert len(read_table(out / "review.csv")) == 1


def test_two_viewers_lose_no_mark_of_each_other(client, out):
    targets = [(case, structure) for case in AFFINES for structure in ("", "liver", KIDNEY_NAME)]
    with serving(out) as second, ThreadPoolExecutor(len(targets)) as pool:
        clients = [client, second] * len(targets)
        list(pool.map(lambda one, at: one.mark(at[0], structure=at[1], mark="accepted"), clients, targets))
    assert len(read_table(out / "review.csv")) == len(targets)
    assert sorted(client.listed(mark="accepted")) == sorted(AFFINES)


def test_after_a_rerun_only_marks_on_changed_outlines_are_stale(client, out):
    for case in ("las", "oblique"):
        for structure in ("", "liver", KIDNEY_NAME):
            client.mark(case, structure=structure, mark="accepted")
    seen, changed = client.source("las"), label()
    changed[KIDNEY][0, 0, 0] = 0
    for member in range(2):
        save(out.parent / "saved" / str(member) / "las.nii.gz", probabilities(member, changed), AFFINES["las"])
    evaluate_volumes(out.parent)

    assert client.fetch("mark", seen | {"mark": "accepted"})[0] == 409
    marks = client.mark("las", note="a note is no new look")
    assert {name: mark["stale"] for name, mark in marks.items()} == {"": True, "liver": False, KIDNEY_NAME: True}
    assert (client.listed(mark="accepted"), client.listed(mark="stale")) == (["oblique"], ["las"])
    assert "las" in client.listed(mark="none")
    assert client.mark("las", mark="accepted")[""]["stale"] is False


def test_names_and_notes_stay_text_in_the_file_and_the_export(client, out):
    case = "=1+1 <img src=x>"
    for note in NOTES:
        assert client.mark(case, mark="flagged", note=note)[""]["note"] == note
        for text in ((out / "review.csv").read_text(encoding="utf-8"), client.fetch("worklist.csv")[1].decode()):
            cells = [cell for sign in ",;\t" for row in csv.reader(io.StringIO(text), delimiter=sign) for cell in row]
            assert not [cell for cell in cells if cell.startswith(("=", "+", "@", "- "))]


def test_a_table_from_a_spreadsheet_keeps_its_marks_and_its_own_column(client, out):
    client.mark("las", mark="accepted", note="süß")
    (row,) = read_table(out / "review.csv")
    lines = [[*row, "second reader"], [*(row | {"mark": "Accepted "}).values(), "agrees"], [""] * 8]
    (out / "review.csv").write_text("".join(";".join(line) + "\r\n" for line in lines), encoding="utf-8-sig")
    client.mark("oblique", mark="flagged")
    assert client.listed(mark="accepted", search="SÜSS") == ["las"]
    assert [row["second reader"] for row in read_table(out / "review.csv")] == ["agrees", ""]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("case,my notes\nlas,fine\n", "has no column 'structure'"),
        ("case,structure,mark,note,time,outline,format_version\nlas,,good,,,,1\n", "marks las as 'good'"),
        ("case,structure,mark,note,time,outline,format_version\nlas,,accepted,,,,2\n", "Upgrade"),
    ],
)
def test_a_table_that_is_not_understood_is_never_replaced(client, out, content, cause):
    (out / "review.csv").write_text(content)
    status, message = client.fetch("mark", client.source("las") | {"mark": "accepted"})
    assert (status, (out / "review.csv").read_text()) == (422, content)
    assert cause in message.decode()
    assert cause in client.get("worklist")["notice"]


@pytest.mark.parametrize("has_receipt", [True, False])
def test_a_changed_outline_is_exported_with_its_new_size_and_no_old_figure(client, out, has_receipt):
    changed = label()
    changed[KIDNEY][0] = 0
    save(out / "las" / "las_seg.nii.gz", changed, AFFINES["las"])
    if not has_receipt:
        (out / ".records" / "las.json").unlink()
    for structure in ("", "liver", KIDNEY_NAME):
        client.mark("las", structure=structure, mark="accepted")
    sizes = pytest.approx([9 * 9 * 5 * 0.0045, 6 * 7 * 5 * 0.0045])
    (row,) = client.exported(mark="accepted")
    assert [float(row["volume_ml_1"]), float(row["volume_ml_2"])] == sizes
    assert [row[name] for name in ("review_edited", "confidence", "confidence_2")] == ["True", "", ""]
    rows = sorted(client.exported(mark="accepted", by="structure"), key=lambda row: row["label"])
    assert [float(row["volume_ml"]) for row in rows] == sizes
    assert [(row["review_edited"], bool(row["dice"])) for row in rows] == [("False", True), ("True", False)]
    assert [one["size"]["value"] for one in client.get("summary", case="las")["structures"]] == sizes


@pytest.mark.parametrize("doubt", ["rejected", "flagged"])
def test_the_accepted_structures_of_a_rejected_case_are_not_exported(client, doubt):
    for case in ("las", "oblique"):
        client.mark(case, structure="liver", mark="accepted")
    client.mark("las", mark=doubt)
    assert [row["case"] for row in client.exported(by="structure", mark="accepted")] == ["oblique"]
    assert [row["case"] for row in client.exported(by="structure", mark=doubt)] == ["las", "las"]
