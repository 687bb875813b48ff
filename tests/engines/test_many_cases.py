"""What keeps a run of very many cases small, tried on a few with the limits lowered."""

from helpers import read_table
from worker_runs import results_in, study_in

import monai_uq
from monai_uq.report import review
from monai_uq.workflow import ledger


def test_notes_in_a_temporary_file_give_the_same_tables(tmp_path, monkeypatch):
    study = study_in(tmp_path, 3)
    monai_uq.predict(study / "saved", study / "images", tmp_path / "in_memory")
    monkeypatch.setattr(ledger, "_BYTES_IN_MEMORY", 1)
    monai_uq.predict(study / "saved", study / "images", tmp_path / "in_file")
    assert results_in(tmp_path / "in_file") == results_in(tmp_path / "in_memory")


def test_the_page_shows_the_worst_cases_and_says_that_there_are_more(tmp_path, monkeypatch):
    study = study_in(tmp_path, 3)

    def cases_on_page():
        monai_uq.predict(study / "saved", study / "images", tmp_path / "out", report_names=True)
        page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
        return page, [part.partition("</tbody>")[0] for part in page.split('<tbody class="case">')[1:]]

    whole_page, all_cases = cases_on_page()
    monkeypatch.setattr(review, "_MAX_CASES", 2)
    page, shown = cases_on_page()
    assert shown == all_cases[:2]
    assert all("<img" in case for case in shown)
    assert "only the first 2 of the 3 cases" in page
    assert "only the first" not in whole_page
    assert len(read_table(tmp_path / "out" / "cases.csv")) == 3
