import errno
import hashlib
import json
import os
import shutil
from pathlib import Path

import monai
import numpy as np
import pytest
import torch
from helpers import config_files, dropout_net, load, noise, read_table, refusal, run_bundle, save
from ignite.engine import Events
from monai.bundle import ConfigWorkflow, run
from monai.data import DataLoader, Dataset
from monai.transforms import Compose

import monai_uq
from monai_uq.io.runs import map_path
from monai_uq.io.writer import new_file

BUNDLE = "hippocampus_uq"


@pytest.fixture
def images(tmp_path):
    for seed, name in enumerate("ab"):
        save(tmp_path / "images" / f"{name}.nii", noise(8, 8, 8, seed=seed))
    return tmp_path / "images"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def predict(images, out, organ_weights):
    """Run the bundle, and return the number of cases that were kept."""

    def predict(*overlays, **overrides):
        options = {"dataset_dir": str(images), "output_dir": str(out), "checkpoint": str(organ_weights)}
        options |= {"num_samples": 8, "roi_size": 8} | overrides
        run(config_file=[*config_files(BUNDLE, "inference"), *map(str, overlays)], **options)
        return record_of(out)["cases"]["kept"]

    return predict


def record_of(out):
    return json.loads((out / "run.json").read_bytes())


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def evaluate(names, out, network=None, after=lambda item: item):
    """Cases fail where their names say. Returns each row's error, the final message, and the loaded names."""
    loaded = []

    def read(item):
        loaded.append(item["case"])
        if item["case"] == "loading":
            raise OSError("unplugged")
        return {**item, "image": monai.data.MetaTensor(torch.rand(1 + (item["case"] == "network"), 4, 4, 4))}

    def check(item):
        if item["case"] == "postprocessing":
            raise ZeroDivisionError("empty")
        return after(item)

    def handle(evaluator):
        if evaluator.state.batch[0]["case"] == "handler":
            raise KeyError("no such column")

    steps = [monai_uq.SaveUncertaintyd(None, out, maps="aleatoric"), check]
    evaluator = monai_uq.BatchEvaluator(
        "cpu",
        DataLoader(Dataset([{"case": name} for name in names], read)),
        network or dropout_net(),
        out,
        inferer=monai_uq.MCDropoutInferer(2),
        postprocessing=Compose(steps),
    )
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, handle)
    message = refusal(evaluator.run)
    rows = read_table(out / "cases.csv") if (out / "cases.csv").exists() else []
    return {row["case"]: row["error"] for row in rows}, message, loaded


def test_a_failure_at_any_stage_costs_only_its_case(out):
    bad = ["handler", "loading", "network", "postprocessing"]
    errors, message, _ = evaluate(["first", *bad, "last"], out)
    assert (errors.pop("first"), errors.pop("last")) == ("", "")
    assert list(errors) == bad
    assert errors["postprocessing"] == "ZeroDivisionError: empty"
    assert message.startswith("4 of 6 case(s) failed:")
    assert "loading: OSError: unplugged" in message
    assert sorted(path.parent.name for path in out.glob("*/*.nii.gz")) == ["first", "last"]
    assert (record_of(out)["status"], record_of(out)["errors"]) == ("failed", errors)


def test_a_network_that_cannot_be_sampled_is_given_up(out):
    errors, message, loaded = evaluate("abcdefgh", out, dropout_net(rate=0))
    assert loaded == ["a", "b", "c"]
    assert len(errors) == 8
    assert "a and 2 more: " in message
    assert "d and 4 more: Not tried" in message


def test_equal_failures_that_do_not_blame_the_network_stop_nothing(out):
    def only_the_last(item):
        assert item["case"] == "e", "too large"
        return item

    assert [case for case, error in evaluate("abcde", out, after=only_the_last)[0].items() if not error] == ["e"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a full device")
def test_a_full_disk_ends_the_batch(out):
    def fill(item):
        with new_file(out / "large"):
            Path("/dev/full").write_bytes(b"0")

    _, message, loaded = evaluate("abc", out, after=fill)
    assert os.strerror(errno.ENOSPC) in message
    assert loaded == ["a"]


def test_an_unwritable_folder_is_named_before_any_case_is_read(tmp_path):
    # Permissions do not stop root, but nobody can make a folder in a file.
    (tmp_path / "file").touch()
    loader = DataLoader(Dataset([{"case": "a"}], lambda _: pytest.fail("A case was read.")))
    evaluator = monai_uq.BatchEvaluator("cpu", loader, dropout_net(), tmp_path / "file" / "out")
    assert "out: cannot be written" in refusal(evaluator.run)


@pytest.mark.skipif(os.name != "posix", reason="needs file permissions")
def test_so_is_a_read_only_one(out):
    out.mkdir(mode=0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        message = refusal(monai_uq.BatchEvaluator("cpu", DataLoader(Dataset([{"case": "a"}])), dropout_net(), out).run)
    finally:
        os.seteuid(user)
    assert os.strerror(errno.EACCES) in message
    assert "Choose a writable output_dir" in message


def test_a_metric_that_has_seen_no_case_does_not_hide_the_failures(out):
    metric = {"brier": monai_uq.UncertaintyMetric(monai_uq.BrierScoreMetric())}
    loader = DataLoader(Dataset([{"case": "a"}]))
    evaluator = monai_uq.BatchEvaluator("cpu", loader, dropout_net(), out, key_val_metric=metric)
    assert refusal(evaluator.run).startswith("1 of 1 case(s) failed")
    assert evaluator.state.metrics == {}


def test_the_record_holds_versions_seed_settings_and_the_weights_checksum(predict, out, organ_weights):
    predict(seed=7, roi_size="$4 * 2")
    record = record_of(out)
    assert (record["format_version"], record["status"], record["seed"]) == (1, "finished", 7)
    assert (record["versions"]["monai"], record["versions"]["monai_uq"]) == (monai.__version__, monai_uq.__version__)
    assert record["checkpoints"] == {os.path.relpath(organ_weights, out): sha256(organ_weights)}
    assert (record["settings"]["roi_size"], record["config"]["roi_size"]) == (8, "$4 * 2")
    assert record["overrides"]["num_samples"] == 8


@pytest.mark.parametrize(("bundle", "data"), [(BUNDLE, "organ_data"), ("cardiac_contour_ppca", "heart_data")])
def test_an_equal_run_keeps_its_cases_and_its_tables(bundle, data, request, organ_weights, out):
    options = {"dataset_dir": request.getfixturevalue(data), "output_dir": out, "section": "all", "num_samples": 2}
    options |= {"checkpoint": organ_weights} if bundle == BUNDLE else {"figures": False}
    options |= {"dataset#data": "$@cases[:2]"}
    if bundle == BUNDLE:
        # The analyses read only the maps, and take seconds to draw.
        options["task"] = "$monai_uq.EvaluateTask(@model, @output_dir)"
    run_bundle(bundle, "inference", "evaluate", **options)
    tables = {name: (out / name).read_bytes() for name in ("cases.csv", "scores.csv", "summary.json", "report.html")}
    written = {path: path.stat().st_mtime_ns for path in out.glob("p*/*")}
    for name in tables:
        (out / name).unlink()
    run_bundle(bundle, "inference", "evaluate", **options)
    assert record_of(out)["cases"] == {"all": 2, "kept": 2, "failed": 0}
    assert record_of(out)["outputs"]["scores.csv"] == sha256(out / "scores.csv")
    assert {name: (out / name).read_bytes() for name in tables} == tables
    assert {path: path.stat().st_mtime_ns for path in written} == written


def test_other_settings_are_never_reused(predict, tmp_path):
    overlay = tmp_path / "mine.json"
    overlay.write_text('{"overlap": 0.25}')
    assert [predict(), predict(overlay), predict(resume="false")] == [0, 2, 0]
    overlay.write_text('{"overlap": 0.5}')
    assert [predict(overlay), predict(overlay, seed=1)] == [0, 0]


def test_other_weights_under_the_same_name_are_never_reused(predict, organ_weights, tmp_path):
    checkpoint = shutil.copyfile(organ_weights, tmp_path / "model.pt")
    predict(checkpoint=str(checkpoint))
    weights = torch.load(checkpoint, weights_only=True)
    next(iter(weights.values())).mul_(2)
    torch.save(weights, checkpoint)
    assert predict(checkpoint=str(checkpoint)) == 0


def test_a_changed_input_or_a_damaged_output_or_record_is_redone(predict, images, out):
    predict()
    before, stamp = load(map_path(out, "a", "prob")), (images / "a.nii").stat()
    save(images / "a.nii", noise(8, 8, 8, seed=5))
    os.utime(images / "a.nii", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert predict() == 1
    assert not np.array_equal(load(map_path(out, "a", "prob")), before)
    map_path(out, "a", "epistemic").unlink()
    map_path(out, "b", "prob").write_bytes(b"edited")
    assert predict() == 0
    assert [path.read_bytes() for path in out.glob("*/*.edited_*")] == [b"edited"]
    (out / ".records" / "b.json").write_text("{")
    assert predict() == 1


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_stale_outputs_go_and_the_users_files_stay(predict, images, out):
    predict(entropy=True)
    probabilities = load(map_path(out, "b", "prob"))
    (out / "a" / "a_notes.txt").write_text("mine")
    map_path(out, "a", "seg").write_bytes(b"corrected in a viewer")
    (images / "a.nii").write_bytes(b"truncated")
    assert "a.nii" in refusal(predict, num_workers=1)
    left = sorted(path.name for path in (out / "a").iterdir() if path.suffix != ".earlier")
    assert left == ["a_corrected.json", "a_corrected.nii.gz", "a_notes.txt", "a_seg.nii.gz"]
    assert map_path(out, "a", "corrected").read_bytes() == b"corrected in a viewer"
    np.testing.assert_array_equal(load(map_path(out, "b", "prob")), probabilities)
    assert not map_path(out, "b", "mutual_information").exists()


def test_a_setting_that_fails_every_case_destroys_no_earlier_result(predict, out):
    predict()
    earlier = map_path(out, "a", "prob").read_bytes()
    for _ in range(2):
        assert "2 of 2 case(s) failed" in refusal(predict, roi_size=[8, 8])
    assert not list(out.glob("*/*.nii.gz"))
    assert (out / "a" / "a_prob.nii.gz.earlier").read_bytes() == earlier
    assert predict() == 0
    assert not list(out.glob("*/*.earlier"))


def test_what_other_runs_have_left_in_the_folder_is_named(predict, images, out):
    predict(lesions=True)
    assert record_of(out)["left_over"] == []
    (images / "b.nii").unlink()
    for _ in range(2):
        predict()
        assert record_of(out)["left_over"] == ["b", "lesions.csv"]


def test_an_edited_script_of_the_users_is_never_reused(predict, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_steps.py").write_text("def keep(item):\n    return item\n")
    step = {"postprocessing": {"_target_": "my_steps.keep", "_mode_": "callable"}}
    assert [predict(**step), predict(**step)] == [0, 2]
    (tmp_path / "my_steps.py").write_text("def keep(item):\n    return dict(item)\n")
    assert predict(**step) == 0


def test_nothing_is_kept_if_a_handler_of_the_users_would_miss_it(predict):
    steps = ["$@evaluator.add_event_handler(monai.engines.workflow.Events.ITERATION_COMPLETED, lambda: None)"]
    assert [predict(run=[*steps, "$@evaluator.run()"]) for _ in range(2)] == [0, 0]


@pytest.mark.slow
def test_calibration_is_refused_while_a_case_fails_and_then_resumes(lenient_weights, out, tmp_path):
    data = monai_uq.write_organ_phantoms(tmp_path / "data", num_cases=3, seed=1)
    label = data / "labelsTr" / "phantom_001.nii.gz"
    whole = label.read_bytes()
    options = {"dataset_dir": data, "section": "all", "level": 0.5, "num_samples": 2, "checkpoint": lenient_weights}
    label.write_bytes(whole[: len(whole) // 2])
    assert "Nothing is calibrated" in refusal(run_bundle, BUNDLE, "inference", "calibrate", output_dir=out, **options)
    assert record_of(out)["status"] == "failed"
    assert not (out / "model.pt").exists()
    label.write_bytes(whole)
    for folder in (out, tmp_path / "unbroken"):
        run_bundle(BUNDLE, "inference", "calibrate", output_dir=folder, **options)
    assert record_of(out)["cases"]["kept"] == 2
    assert monai_uq.read_spec(out / "model.pt") == monai_uq.read_spec(tmp_path / "unbroken" / "model.pt")


def test_nothing_is_kept_if_python_code_may_have_changed_a_setting(predict, images, out, organ_weights):
    predict()
    options = {"dataset_dir": str(images), "output_dir": str(out), "checkpoint": str(organ_weights)}
    workflow = ConfigWorkflow(
        config_files(BUNDLE, "inference"), workflow_type="infer", num_samples=8, roi_size=8, **options
    )
    workflow.initialize()
    workflow.parser.get_parsed_content("inferer").num_samples = 3
    workflow.run()
    assert record_of(out)["cases"]["kept"] == 0
    assert predict() == 0
