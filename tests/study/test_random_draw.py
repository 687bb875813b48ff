"""The reviewed random draw as the labels of a study and of a calibration."""

import html
import json
import shutil

import numpy as np
import pytest
from helpers import read_table, refusal, save

import monai_uq
from monai_uq.cases.lots import draw_patients
from monai_uq.io.tables import csv_text
from monai_uq.runs.corrections import save_correction
from monai_uq.runs.draw import Draw
from monai_uq.runs.masks import masks_of
from monai_uq.runs.reader import Run

pytestmark = pytest.mark.usefixtures("without_page")
AFFINE, SHAPE = np.diag([10.0, 10, 10, 1]), (7, 7, 7)
# In the order of the draw. The model finds 4 ml too little in every other case.
CASES = draw_patients([f"p{number}" for number in range(10, 46)], 36)
TRUE = {case: 30 + number * 7 % 13 for number, case in enumerate(CASES)}
MODEL = {case: size - 4 * (number % 2) for number, (case, size) in enumerate(TRUE.items())}
ARM = {case: "ab"[number // 2 % 2] for number, case in enumerate(CASES)}
FLATTER = "began as a model's outline"


def label(size):
    return np.pad((np.arange(125) < size).reshape(5, 5, 5), 1).astype(np.uint8)


def write_list(path, cases, labels=()):
    rows = [{"case": case, "image": path.parent / f"images/{case}.nii.gz", "arm": ARM[case]} for case in cases]
    path.write_text(csv_text([row | ({"label": labels.get(row["case"], "")} if labels else {}) for row in rows]))
    return path


@pytest.fixture(scope="module")
def predicted(tmp_path_factory):
    root = tmp_path_factory.mktemp("draw")
    for number, case in enumerate(CASES):
        save(root / "images" / f"{case}.nii.gz", np.random.default_rng(number).random(SHAPE, np.float32), AFFINE)
        save(root / "saved" / f"{case}.nii.gz", label(MODEL[case]), AFFINE)
    monai_uq.predict(root / "saved", write_list(root / "list.csv", CASES), root / "out", labels=["liver"])
    return root


@pytest.fixture
def out(predicted, tmp_path):
    return shutil.copytree(predicted / "out", tmp_path / "out")


def mark(out, case, word):
    run = Run(out)
    run.mark_book.change(case, "", {"mark": word, "outline": f"{run.outline_of(case).checksum}:"})


def review(out, cases):
    """Correct each wrong outline, and accept the others."""
    run = Run(out)
    for case in cases:
        if MODEL[case] == TRUE[case]:
            mark(out, case, "accepted")
        else:
            save_correction(run, case, masks_of(label(TRUE[case])[..., None]), run.outline_of(case).checksum)


def study(out, **options):
    return monai_uq.study(out, out.parent / "study", **options)


def mean(sizes, cases):
    return np.mean([sizes[case] for case in cases])


def of_arm(arm, cases=CASES):
    return [case for case in cases if ARM[case] == arm]


def test_a_finished_draw_gives_the_labels_and_chosen_cases_give_only_their_sizes(out):
    drawn = CASES[:12]
    review(out, drawn)
    before = study(out)
    review(out, [CASES[31]])
    mark(out, CASES[34], "rejected")
    found = study(out)
    for row, earlier in zip(found.groups.itertuples(), before.groups.itertuples(), strict=True):
        own, labelled = set(of_arm(row.group)) - {CASES[34]}, of_arm(row.group, drawn)
        assert (row.method, row.n, row.n_labelled) == ("corrected", len(own), 6)
        bias = mean(MODEL, labelled) - mean(TRUE, labelled)
        assert row.mean == pytest.approx(mean(MODEL | {CASES[31]: TRUE[CASES[31]]}, own) - bias)
        assert row.uncorrected_mean == pytest.approx(
            mean(MODEL | {case: TRUE[case] for case in [*drawn, CASES[31]]}, own)
        )
        assert "began as the model's outline" in row.reason
        # The intervals from before the chosen work are valid however the reader chose.
        assert row.low <= earlier.low < earlier.high <= row.high
    assert (
        found.differences["low"][0]
        <= before.differences["low"][0]
        < before.differences["high"][0]
        <= found.differences["high"][0]
    )
    assert found.agreement[["of", "n", "bias"]].to_numpy().tolist() == [
        ["model - reviewed outline", 12, pytest.approx(-2)]
    ]
    assert all(words in " ".join(found.notes) for words in (f"12 label(s) {FLATTER}", "2 scan(s) outside the random"))
    assert not set(found.to_label["case"]) & set(drawn)


@pytest.mark.parametrize("way", ["worst", "skipped", "rejected", "flagged"])
def test_cases_that_were_chosen_or_skipped_are_no_random_sample(predicted, out, way):
    review(out, {"worst": CASES[1:30:2], "skipped": CASES[:11] + CASES[12:30]}.get(way, CASES[:11]))
    if way in ("rejected", "flagged"):
        mark(out, CASES[11], way)
    found = study(out)
    assert (set(found.groups["method"]), found.groups["n_labelled"].sum()) == ({"uncorrected"}, 0)
    first_gap = CASES[0 if way == "worst" else 11]
    assert f"gap at {first_gap}" in refusal(monai_uq.calibrate, predicted / "saved", out, out.parent / "fit")
    # The study's own draw does not pass over it either.
    assert first_gap in set(found.to_label["case"])


def test_a_studys_own_draw_comes_first_in_the_viewer_and_counts_once_it_is_whole(out):
    drawn = list(study(out).to_label["case"])
    assert Draw.of(Run(out)).cases == drawn == of_arm("a")[:10] + of_arm("b")[:10]
    hard = of_arm("b")[7]
    review(out, set(drawn) - {hard})
    found = study(out)
    assert (found.groups["n_labelled"].sum(), list(found.to_label["case"])) == (0, drawn)
    assert "1 of the 20 random cases are neither" in " ".join(found.notes)
    review(out, [hard])
    progress = Draw.of(Run(out)).progress(Run(out).marks)
    assert (sum(map(bool, progress.states.values())), list(progress.states)) == (20, drawn + CASES[20:30])
    for _ in range(2):
        found = study(out)
        assert (found.groups["n_labelled"].tolist(), len(found.to_label)) == ([10, 10], 0)


def test_once_all_to_review_are_dealt_with_the_rejected_are_left_out(out):
    review(out, CASES[:-1])
    mark(out, CASES[-1], "rejected")
    row = study(out, by=[]).groups.iloc[0]
    assert (row["method"], row["n"], row["n_left_out"], row["n_labelled"]) == ("corrected", 35, 1, 30)
    assert row["uncorrected_mean"] == pytest.approx(mean(TRUE, CASES[:-1])) == row["mean"]


def test_a_comparison_takes_the_sizes_after_review(predicted, out):
    review(out, CASES[1:2])
    mark(out, CASES[0], "rejected")
    compared = monai_uq.compare([predicted / "out", out], out.parent / "compared", ["model", "reviewed"])
    (row,) = compared.differences.itertuples()
    assert (row.n, row.difference) == (35, pytest.approx(4 / 35))
    assert "1 case(s) are corrected, and 1 with a rejected" in " ".join(compared.notes)


def test_a_calibration_takes_the_draw_from_the_run_and_says_where_its_labels_began(predicted, out, caplog):
    review(out, CASES[:20] + CASES[33:])
    fitted = monai_uq.calibrate(predicted / "saved", out, out.parent / "fit", labels=["liver"]).calibration
    errors = {
        row["case"]: float(row["volume_1_signed_error"])
        for row in read_table(fitted.with_name("calibration_cases.csv"))
    }
    assert errors == pytest.approx({case: MODEL[case] - TRUE[case] for case in CASES[:20]})
    assert json.loads(fitted.read_bytes())["num_began_as_outline"] == 20
    assert f"20 label(s) of the calibration {FLATTER}" in caplog.text
    assert "equal the model's outline" not in caplog.text
    scans = [predicted / "images" / f"{case}.nii.gz" for case in CASES[21:23]]
    run = monai_uq.predict(predicted / "saved", scans, out.parent / "new", fitted, labels=["liver"])
    assert FLATTER in Run(run.output_dir).caveats[0]
    assert FLATTER in html.unescape((run.output_dir / "report.html").read_text(encoding="utf-8"))
    assert FLATTER in " ".join(study(run.output_dir).notes)


def test_a_calibration_on_outlines_that_were_all_accepted_says_what_it_is_worth(predicted, out, caplog):
    for case in CASES[:5]:
        mark(out, case, "accepted")
    monai_uq.calibrate(predicted / "saved", out, out.parent / "fit")
    assert "5 of the 5 labels equal the model's outline" in caplog.text


def test_chosen_labels_are_known_in_a_list_and_in_an_export(predicted, out):
    chosen = CASES[1:20:2]
    review(out, chosen)
    labels = {case: out / case / f"{case}_corrected.nii.gz" for case in chosen}
    listed = write_list(predicted / "chosen.csv", chosen, labels)
    monai_uq.export_reviewed(out, out.parent / "exported")
    for data in (listed, out.parent / "exported"):
        assert "only for random cases" in refusal(monai_uq.calibrate, predicted / "saved", data, out.parent / "fit")
    run = monai_uq.evaluate(predicted / "saved", listed, out.parent / "scored")
    assert json.loads((run.output_dir / "summary.json").read_bytes())["num_began_as_outline"] == 10
    assert "A reader chose 10 of the labelled cases" in run.caveats[1]
    refused = refusal(monai_uq.cross_validate, "hippocampus_uq", out.parent / "exported", out.parent / "folds")
    assert "only for random cases" in refused
    partly = write_list(predicted / "partly.csv", CASES[:20], labels)
    found = study(monai_uq.predict(predicted / "saved", partly, out.parent / "partly").output_dir)
    assert set(found.groups["method"]) == {"uncorrected"}
    assert "no random sample" in found.groups["reason"][0]


def test_only_the_draw_calibrates_in_an_export_and_in_a_list_that_mixes_its_labels(predicted, out):
    def taken(command, data):
        return {case.name for case in command(predicted / "saved", data, out.parent / "fit", dry_run=True).cases}

    review(out, CASES[:6] + CASES[33:])
    assert len(monai_uq.export_reviewed(out, out.parent / "exported")) == 9
    labels = {case: save(out.parent / f"{case}.nii.gz", label(9), AFFINE) for case in CASES[:6:2]}
    labels |= {case: out / case / f"{case}_corrected.nii.gz" for case in CASES[1:6:2]}
    for data in (out.parent / "exported", write_list(predicted / "mixed.csv", CASES[:6], labels)):
        assert taken(monai_uq.calibrate, data) == set(CASES[:6])
    assert taken(monai_uq.evaluate, out) == set(CASES[:6])
    assert "another output_dir" in refusal(monai_uq.calibrate, predicted / "saved", out, out)


def test_a_list_to_label_may_end_early_but_has_no_gap(predicted, out):
    def calibrate(cases):
        rows = [{"case": case, "image": predicted / f"images/{case}.nii.gz"} for case in cases]
        rows = [row | {"label": save(out.parent / f"{row['case']}.nii.gz", label(9), AFFINE)} for row in rows]
        (out / "to_label.csv").write_text(csv_text(rows))
        return monai_uq.calibrate(predicted / "saved", out / "to_label.csv", out.parent / "fit", dry_run=True)

    assert len(calibrate(CASES[:6]).cases) == 6
    assert "without its hard cases" in refusal(calibrate, CASES[:3] + CASES[4:7])
