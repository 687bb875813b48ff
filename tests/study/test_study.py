import json
import re

import numpy as np
import pytest
from browser import chromium

import monai_uq
from monai_uq import InputError
from monai_uq.cli import main
from monai_uq.io.tables import read_csv, write_csv


def pairs(count, noise=0.01, shrunk=1.0, labelled=False, **columns):
    """Each patient's two visits share a large bias."""
    rng, rows = np.random.default_rng(count), []
    for patient in range(count):
        true, bias = rng.uniform(50, 150), rng.normal(1, 0.1)
        for visit, size in enumerate((true, true * shrunk), start=1):
            row = {"patient": f"p{patient}", "visit": visit, "size": size * bias * rng.normal(1, noise)}
            rows.append(row | ({"true": size} if labelled else {}) | columns)
    return rows


def two_groups(labelled, count=60):
    """They do not differ, but the model adds 20 ml in one."""
    rng, rows = np.random.default_rng(0), []
    for number in range(2 * count):
        true, is_treated = rng.normal(100, 10), number % 2
        row = {"patient": f"p{number}", "Arm": ["Control", "Treated"][is_treated], "confidence": rng.random()}
        row["size"] = true + 20 * is_treated + rng.normal(0, 4)
        rows.append(row | ({"true": true} if number < 2 * labelled else {}))
    return rows


@pytest.mark.usefixtures("without_page")
class TestTables:
    def test_labels_take_out_a_difference_that_only_the_model_makes(self, write_run, tmp_path):
        plain = monai_uq.study(write_run(two_groups(0)), tmp_path / "plain")
        assert {*plain.groups["method"], *plain.differences["method"]} == {"uncorrected"}
        assert plain.differences["low"][0] > 10
        main(["study", str(write_run(two_groups(10))), "--by", "arm", "--output_dir", str(tmp_path / "study")])
        path = tmp_path / "study" / "groups.csv"
        assert path.read_text().startswith("group,structure,n,n_labelled,mean,low,high,unit,")
        assert "Treated,liver,60,10," in path.read_text()
        difference = (tmp_path / "study" / "differences.csv").read_text().splitlines()[1].split(",")
        assert difference[:5] == ["Treated", "Control", "liver", "120", "20"]
        low, high = map(float, difference[6:8])
        # Ten labels a group alone give 2.1 standard errors on either side.
        assert low < 0 < high < low + 2 * 2.1 * 10 * np.sqrt(2 / 10)

    def test_a_group_with_too_few_labels_leaves_the_difference_uncorrected(self, write_run, tmp_path):
        rows = [
            row | {"true": np.nan} if row["Arm"] == "Treated" and n > 5 else row for n, row in enumerate(two_groups(10))
        ]
        found = monai_uq.study(write_run(rows), tmp_path / "study")
        assert list(found.groups["method"]) == ["corrected", "uncorrected"]
        assert "needs 4 labelled patients with this structure, and a group has 3" in found.differences["reason"][0]
        assert found.differences["mean"][0] == pytest.approx(np.diff(found.groups["uncorrected_mean"])[0])
        assert list(found.to_label["group"]) == ["Treated"] * 7

    def test_labels_of_the_cases_to_review_correct_nothing(self, write_run, tmp_path):
        rows = [row | {"true": row["true"] if row["confidence"] < 0.2 else np.nan} for row in two_groups(60)]
        found = monai_uq.study(write_run(rows), tmp_path / "study")
        assert set(found.groups["method"]) == {"uncorrected"}
        assert "no random sample" in found.notes[0]

    def test_the_drawn_labels_give_the_wanted_width(self, write_run, tmp_path):
        first = monai_uq.study(write_run(two_groups(10, 200)), tmp_path / "study", width="3.8%")
        assert (first.groups["high"] - first.groups["low"] > 4.5).all()
        assert list(first.to_label.groupby("group").size()) == list(first.groups["more_labels"])
        known = {f"p{number}" for number in range(20)}
        assert not known & set(first.to_label["patient"])
        known |= set(first.to_label["patient"])
        rows = [row | {"true": row["true"] if row["patient"] in known else np.nan} for row in two_groups(200, 200)]
        then = monai_uq.study(write_run(rows), tmp_path / "study", width=0.5)
        assert list(then.groups["high"] - then.groups["low"]) == pytest.approx([3.8, 3.8], rel=0.2)
        assert "needs more patients" in then.groups["reason"][0]

    def test_rescans_find_a_shrinkage_that_the_bias_would_hide(self, write_run, tmp_path):
        rows = pairs(12, shrunk=0.9)
        rows[1]["familiarity"], rows[3]["size"] = 0.02, 0
        run, rescans = write_run(rows), write_run(pairs(20), "rescans")
        changes = monai_uq.study(run, tmp_path / "study", rescans=rescans).changes.set_index("patient")
        assert changes.loc[["p0", "p1"], ["low", "high", "exceeds", "smallest_detectable_change"]].isna().all(axis=None)
        assert "unfamiliar" in changes["reason"]["p0"]
        assert "not found" in changes["reason"]["p1"]
        others = changes.drop(["p0", "p1"])
        assert others["exceeds"].all()
        assert (others["high"] < 0).all()
        assert set(others["basis"]) == {"rescans"}

    def test_simulated_rescans_give_a_floor_and_no_interval(self, write_run, tmp_path):
        simulated = write_run([row | {"simulated_from": row["patient"]} for row in pairs(20)], "simulated")
        changes = monai_uq.study(write_run(pairs(3, shrunk=0.9)), tmp_path / "study", rescans=simulated).changes
        assert set(changes["basis"]) == {"simulated floor"}
        assert changes["exceeds"].all()
        assert changes[["low", "high", "interval_level"]].isna().all(axis=None)

    def test_a_runs_own_labelled_pairs_serve_and_too_few_give_no_claim(self, write_run, tmp_path):
        rows = pairs(30, shrunk=0.8, labelled=True)
        found = monai_uq.study(write_run(rows[:18] + [row | {"true": np.nan} for row in rows[18:]]), tmp_path / "study")
        assert set(found.changes["basis"]) == {"labelled pairs"}
        true_mean = np.mean([later["true"] - first["true"] for first, later in zip(rows[::2], rows[1::2], strict=True)])
        assert found.group_changes["low"][0] < true_mean < found.group_changes["high"][0]
        few = monai_uq.study(write_run(rows[:16]), tmp_path / "study").changes
        assert few["exceeds"].isna().all()
        assert "too few" in few["reason"][0]

    def test_pairs_that_cannot_serve_are_refused(self, write_run, tmp_path):
        run, few = write_run(pairs(3)), write_run(pairs(10), "few")
        with pytest.raises(InputError, match=r"need 16 patients .* but it has 10"):
            monai_uq.study(run, tmp_path / "study", rescans=few)
        with pytest.raises(InputError, match=r"labelled scans .* but it has 0"):
            monai_uq.study(run, tmp_path / "study", labelled_pairs=few)
        for folder, weights in ((run, "a"), (few, "b")):
            (folder / "run.json").write_text(
                json.dumps({"format_version": 1, "status": "finished", "network_sha256": weights})
            )
        with pytest.raises(InputError, match="was made with other weights"):
            monai_uq.study(run, tmp_path / "study", rescans=few)

    def test_a_table_that_a_spreadsheet_has_saved_gives_the_same(self, write_run, tmp_path):
        run = write_run([row | {"Arm": row["Arm"].replace("Control", "=Contrôle")} for row in two_groups(10)])
        before = monai_uq.study(run, tmp_path / "study").groups
        for name in ("cases.csv", "structures.csv"):
            text = (run / name).read_text(encoding="utf-8").replace(",", ";").replace(".", ",").replace("True", "TRUE")
            (run / name).write_text(text.replace("Treated", "treated ", 1), encoding="cp1252")
        assert monai_uq.study(run, tmp_path / "study").groups.equals(before)
        assert before["group"][0] == read_csv(run / "cases.csv")[0]["Arm"] == "=Contrôle"

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({"by": "sex"}, "has no column 'sex'. Its list's columns are: patient, Arm"),
            ({"by": "patient"}, "would make 120 groups"),
            ({"structures": ["spleen"]}, "has no 'spleen', but: liver"),
            ({"width": "narrow"}, "width is 'narrow'"),
        ],
    )
    def test_a_mistaken_option_is_named(self, write_run, tmp_path, options, cause):
        with pytest.raises(InputError, match=cause):
            monai_uq.study(write_run(two_groups(0)), tmp_path / "study", **options)

    def test_a_folder_without_a_whole_run_is_refused(self, write_run, tmp_path):
        with pytest.raises(InputError, match=r"holds no cases.csv"):
            monai_uq.study(tmp_path, tmp_path / "study")
        path = write_run(two_groups(0)) / "structures.csv"
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
        with pytest.raises(InputError, match="lacks the size of liver in c119"):
            monai_uq.study(path.parent, tmp_path / "study")


def test_the_page_gives_the_report_id_of_a_change_as_written_although_a_case_has_failed(write_run, tmp_path):
    run = write_run([row | {"error": ""} for row in pairs(2, shrunk=0.8)])
    rows = read_csv(run / "cases.csv")
    write_csv([*rows, {"case": "broken", "error": "It cannot be read."}], run / "cases.csv")
    page = monai_uq.study(run, tmp_path / "study", rescans=write_run(pairs(20), "rescans")).page
    assert sorted(re.findall(r"<td>(10000000.*?)</td>", page.read_text(encoding="utf-8"))) == ["100000001", "100000003"]


def drifting_study():
    rng, rows = np.random.default_rng(0), pairs(80, shrunk=0.9, labelled=True)
    for number, row in enumerate(rows):
        is_late = number >= 100
        row |= {"case": f"Smith_{number}", "patient": f"Jones{number // 2}", "Full name": "Ann Brown"}
        row |= {
            "date": f"{2020 + number // 40}-{number // 4 % 10 + 1 + number % 2:02}-17",
            "group": f"<b>${number // 2 % 2}^$",
        }
        row |= {"scanner": "Dr Miller's" if number < 2 else "new" if is_late else "old"}
        row["familiarity"] = rng.integers(2, 5 if is_late else 21) / 20
    return rows


@pytest.mark.slow
def test_the_page_raises_the_alarm_and_names_nobody(write_run, tmp_path):
    found = monai_uq.study(write_run(drifting_study()), tmp_path / "study")
    page = found.page.read_text(encoding="utf-8")
    assert "become less familiar. That was clear in 202" in found.alarm
    assert found.alarm in page
    by_scanner = found.monitoring.query("column == 'scanner'").set_index("value")["familiarity"]
    assert by_scanner["new"] < 0.25 < by_scanner["old"]
    words = "".join(part.partition('"')[2] for part in page.split("base64,"))
    for private in ("Smith", "Jones", "Brown", "Miller", str(tmp_path), "<b>"):
        assert private not in words
    assert not re.search(r"\d{4}-\d\d-\d\d", words)


@pytest.mark.slow
def test_the_page_fits_a_narrow_window_and_can_show_names(write_run, tmp_path):
    page = monai_uq.study(write_run(drifting_study()), tmp_path / "study", report_names=True).page
    with chromium() as browser:
        browser.set_window_size(800, 900)
        browser.get(page.as_uri())
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
        assert browser.execute_script("return [...document.images].filter(image => image.naturalWidth).length") == 5
        text = browser.execute_script("return document.body.innerText")
    assert "Jones" in text
    assert "<b>$1^$" in text
