import logging
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from audits import AFFINE, NAMES, balls, shifted, short_training, write_cohort
from helpers import load, refusal, save
from PIL import Image
from scipy import ndimage
from scipy.stats import spearmanr

import monai_uq
from monai_uq.auditing import learning
from monai_uq.cli import main
from monai_uq.models.opinion.second_opinion import SecondOpinion, scan_sign

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SHIFTED, SWAPPED, HALVED = "case03", "case07", "case10"


def errs(seed, label):
    halved = np.where((label == 2) & (np.indices(label.shape)[0] > 16), 0, label)
    return {3: shifted(label, 2), 7: np.uint8([0, 2, 1])[label], 10: halved}.get(seed, label)


def scan_at(path):
    return monai_uq.Case("any", (path,)).read_image()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def audit(root, output="out", steps=120, **options):
    with short_training(steps):
        return monai_uq.audit(root / "data/images", root / output, root / "masks", labels=NAMES, **options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_cohort(tmp_path_factory.mktemp("audit"), range(16), errs)
    before = contents(root / "masks")
    audit(root)
    assert contents(root / "masks") == before
    return root


@pytest.fixture
def run(root):
    return monai_uq.Run(root / "out")


def test_the_wrong_masks_come_first_with_their_reason(run):
    ranked = run.table("cases").set_index("case")
    assert ranked["suspicion"].is_monotonic_decreasing
    assert set(ranked.index[:3]) == {SHIFTED, SWAPPED, HALVED}
    assert "disputes dark" in ranked["reason"][HALVED]
    assert "disputes" not in ranked["reason"].iloc[-1]


def test_the_agreement_is_the_dice_of_the_unchanged_mask_with_the_second_opinion(root, run):
    for row in run.table("structures").itertuples():
        mask, opinion = (
            load(run.path_of(row.case, f"{name}.nii.gz")) == int(row.label) for name in ("seg", "second_opinion")
        )
        assert (mask == (load(root / f"masks/{row.case}.nii") == int(row.label))).all()
        assert row.agreement == pytest.approx(2 * (mask & opinion).sum() / (mask.sum() + opinion.sum()), abs=1e-3)


def test_the_map_and_the_named_voxel_lie_on_the_error(run):
    is_wrong, disagreement = errs(10, balls(10)[1]) != balls(10)[1], load(run.path_of(HALVED, "disagreement.nii.gz"))
    assert np.median(disagreement[is_wrong]) > 0.7
    assert disagreement[ndimage.distance_transform_edt(balls(10)[1] == 0) > 2].max() < 0.5
    assert np.median(disagreement[balls(10)[1] == 1]) < 0.1
    row = run.structure_rows[HALVED][1]
    assert is_wrong[tuple(int(float(row[f"disagreement_{axis}"])) for axis in "ijk")]


def test_no_network_judges_a_scan_that_it_has_learnt_from_under_any_name(root, run):
    opinion = SecondOpinion.read(run.output_dir)
    for path in (root / "data/images").iterdir():
        image = scan_at(path)
        sign = scan_sign(image, opinion.folds[0].settings.cohort)
        assert sum(sign in fold.settings.scans for fold in opinion.folds) == 1
        for name in (path.stem, "case00", "new"):
            assert sign not in opinion.fold_for(monai_uq.Case(name), image).settings.scans


def test_a_patients_new_scan_goes_to_the_network_that_does_not_know_them(root, run):
    opinion, known = SecondOpinion.read(run.output_dir), monai_uq.Case("case05")
    stranger = opinion.fold_for(known, scan_at(root / "data/images/case05.nii"))
    for seed in range(90, 96):
        image = scan_at(save(root / "later.nii", balls(seed)[0], AFFINE))
        assert opinion.fold_for(replace(known, name="later", patient="case05"), image) is stranger


def test_a_turned_copy_of_a_scan_gets_the_same_map(root, tmp_path):
    for name, turn in {"as_it_is": [[0, 1], [1, 1], [2, 1]], "turned": [[2, -1], [0, 1], [1, -1]]}.items():
        for folder, values in zip(("data/images", "masks"), balls(50), strict=True):
            turned = nib.Nifti1Image(values, AFFINE).as_reoriented(turn)
            save(tmp_path / folder / f"{name}.nii", turned.dataobj, turned.affine)
    # Both are given to one patient of the audit, and so to one network.
    rows = [f"data/images/{name}.nii,case01" for name in ("as_it_is", "turned")]
    (tmp_path / "list.csv").write_text("\n".join(["image,patient", *rows]))
    run = monai_uq.audit(tmp_path / "list.csv", tmp_path / "out", tmp_path / "masks", second_opinion=root / "out")
    first, second = (
        nib.as_closest_canonical(nib.load(run.path_of(case, "disagreement.nii.gz"))) for case in run.case_rows
    )
    assert first.get_fdata().max() > 0.1
    np.testing.assert_allclose(first.get_fdata(), second.get_fdata(), atol=0.02)


def test_a_run_resumes_with_the_network_that_it_has_finished(tmp_path, monkeypatch):
    write_cohort(tmp_path, range(10))
    train, calls = learning.train_network, []

    def interrupted_once(*arguments):
        calls.append(arguments[-1])
        if len(calls) == 2:
            raise KeyboardInterrupt
        return train(*arguments)

    monkeypatch.setattr(learning, "train_network", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        audit(tmp_path, steps=2)
    assert "only a part of one" in refusal(monai_uq.open_model, tmp_path / "masks", second_opinion=tmp_path / "out")
    first = audit(tmp_path, steps=2).table("cases")
    assert audit(tmp_path, steps=2).table("cases").equals(first)
    assert calls == [0, 1, 1]


def test_bad_scans_get_their_rows_and_the_others_their_second_opinion(tmp_path, caplog):
    write_cohort(tmp_path, range(13))
    (tmp_path / "data/images/case00.nii").write_bytes(b"not a scan")
    (tmp_path / "masks/case01.nii").unlink()
    with pytest.raises(monai_uq.FailedCasesError) as caught:
        audit(tmp_path, steps=2)
    rows = caught.value.run.case_rows
    assert [case for case, row in rows.items() if row["error"]] == ["case00", "case01"]
    assert all(f"goes on without case0{number}" in caplog.text for number in (0, 1))
    assert all(row["suspicion"] for row in rows.values() if not row["error"])


def test_a_small_cohort_gets_the_findings_alone_and_the_reason(tmp_path):
    write_cohort(tmp_path, range(5), lambda seed, label: label * (np.arange(16) != 8 + 99 * (seed != 2)))
    main(["audit", str(tmp_path / "data/images"), "--masks", str(tmp_path / "masks"), "--output_dir", f"{tmp_path}/o"])
    run = monai_uq.Run(tmp_path / "o")
    cases = run.table("cases").set_index("case")
    assert cases["suspicion"].idxmax() == "case02"
    assert cases["reason"].str.contains("needs the masks of 10 patients, and this cohort has 5").all()
    assert run.table("structures")["agreement"].isna().all()


def test_binary_labels_in_a_list_stay_labels_beside_scans_from_0_to_1(tmp_path):
    image, label = balls(0)
    save(tmp_path / "scan.nii", image.clip(0) / image.max(), AFFINE)
    save(tmp_path / "label.nii", label.clip(max=1), AFFINE)
    (tmp_path / "list.csv").write_text("image,label\nscan.nii,label.nii\n")
    (row,) = monai_uq.audit(tmp_path / "list.csv", tmp_path / "out").rows
    assert row["volume_ml_1"] == pytest.approx(0.008 * (label > 0).sum())
    assert np.isnan(row["confidence"])


def test_a_network_that_has_learnt_nothing_says_so(tmp_path, caplog):
    write_cohort(tmp_path, range(10))
    with caplog.at_level(logging.WARNING):
        run = audit(tmp_path, steps=10**6, training_minutes=1e-6)
    assert "hardly ever agrees with 2 structure(s)" in caplog.text
    assert run.table("cases")["reason"].str.contains("says little").all()
    assert "allowed 0% of the second opinion" in run.caveats[0]


def test_a_few_masks_that_are_all_wrong_are_not_ordinary_to_borrowed_networks(root, tmp_path):
    write_cohort(tmp_path, range(30, 33), lambda seed, label: shifted(label, 3))
    run = monai_uq.audit(
        tmp_path / "data/images", tmp_path / "out", tmp_path / "masks", labels=["2=dark"], second_opinion=root / "out"
    )
    assert set(run.table("structures")["structure"]) == {"dark"}
    assert run.table("cases")["suspicion"].min() > 2
    assert "agrees far less with" in run.caveats[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"masks": "nowhere"}, "is no folder"),
        ({}, "give their folder with --masks"),
        ({"masks": "masks", "training_minutes": 0}, "must be above 0"),
        ({"masks": "masks", "second_opinion": "masks"}, "holds no second opinion"),
        ({"masks": "masks", "second_opinion": "out", "labels": ["5=liver"]}, "has learnt"),
    ],
)
def test_a_slip_is_refused_before_anything_is_written(root, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(root)
    assert message in refusal(monai_uq.audit, "data/images", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_results_are_never_written_among_the_masks(root):
    assert "Choose another output_dir" in refusal(audit, root, "masks")


@pytest.mark.slow
def test_a_few_labels_give_new_hard_masks_a_verdict(root, tmp_path):
    write_cohort(tmp_path, range(20, 60), lambda seed, label: label * (np.arange(16) >= 2 * (seed % 4) + 2))
    for kind in ("images", "labels"):
        (tmp_path / "new" / kind).mkdir(parents=True)
        for seed in range(44, 60):
            shutil.move(tmp_path / f"data/{kind}/case{seed}.nii", tmp_path / "new" / kind)
    masks, opinion = str(tmp_path / "masks"), ["--second_opinion", str(root / "out")]
    main(["calibrate", masks, str(tmp_path / "data"), "--output_dir", str(tmp_path / "fit"), *opinion])
    fitted = ["--calibration", str(tmp_path / "fit/calibration.json"), "--min_dice", "0.7"]
    main(["evaluate", masks, str(tmp_path / "new"), "--output_dir", str(tmp_path / "out"), *fitted, *opinion])
    run = monai_uq.Run(tmp_path / "out")
    cases, dice = run.table("cases"), run.table("scores")["mean_dice"]
    assert (cases["expected_dice"] - dice).abs().mean() < 0.4 * (dice - dice.median()).abs().mean()
    # The promise is that at most 5% of all cases are wrongly accepted, on average.
    assert sum(cases["decision"][dice < 0.7] == "accept") <= 1 < sum(dice < 0.7)
    assert "accept" in set(cases["decision"])
    widths = cases["volume_ml_1_high"] - cases["volume_ml_1_low"]
    assert spearmanr(widths, dice).statistic < -0.5
    assert load(run.path_of("case47", "disagreement.nii.gz")).max() > 0.9
    without = ["predict", masks, str(tmp_path / "new/images"), "--output_dir", str(tmp_path / "bare"), *fitted]
    assert "second opinion" in refusal(main, without, kind=SystemExit)


@pytest.mark.slow
def test_a_data_sets_own_pictures_are_judged_in_2d(tmp_path):
    for seed in range(14):
        image, label = (values[:, :, 8].repeat(2, axis=0).repeat(2, axis=1) for values in balls(seed))
        for kind, values in {"images": image.clip(0, 255), "labels": shifted(label, 5 * (seed == 4))}.items():
            (tmp_path / "data" / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values.astype(np.uint8)).save(tmp_path / "data" / kind / f"case{seed:02}.png")
    with short_training():
        run = monai_uq.audit(tmp_path / "data", tmp_path / "out")
    assert run.table("cases").set_index("case")["suspicion"].idxmax() == "case04"
    assert run.table("structures")["agreement"].median() > 0.85


@pytest.mark.slow
def test_many_like_structures_in_a_ct_are_told_apart_by_their_places(tmp_path):
    cells, within = np.divmod(np.indices((32, 32, 16)), 8)
    numbers = (1 + np.ravel_multi_index(cells, (4, 4, 2))).astype(np.uint8)
    for seed in range(10):
        rng = np.random.default_rng(seed)
        label = np.roll(numbers * (within < 6).all(axis=0), rng.integers(0, 3, 3), (0, 1, 2))
        image = rng.normal(np.where(label, 100, -1000), 20).astype(np.int16)
        save(tmp_path / f"data/images/case{seed}.nii", image, AFFINE)
        wrong = np.where(np.isin(label, (4, 29)), 33 - label, label)
        save(tmp_path / f"data/labels/case{seed}.nii", wrong if seed == 6 else label, AFFINE)
    with short_training(60):
        table = monai_uq.audit(tmp_path / "data", tmp_path / "out").table("structures")
    assert table["agreement"].median() > 0.7
    worst = table.nlargest(2, "suspicion")
    assert (set(worst["case"]), set(map(int, worst["label"])), worst["agreement"].max()) == ({"case6"}, {4, 29}, 0)


@pytest.mark.slow
def test_the_benchmark_ranks_spoiled_labels(real_data, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    arguments = [real_data, tmp_path, "--parts", "labels", "--sets", "hippocampi", "--max_cases", 20]
    with short_training(60):
        runpy.run_path(str(BENCHMARKS / "audit.py"))["main"](list(map(str, arguments)))
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("| all | 2 |"))
    assert float(row.split("|")[3]) > 0.9
