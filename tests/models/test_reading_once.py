"""A run on hard masks reads the voxels of each file once, and holds them in few bytes."""

import hashlib
import json
from collections import Counter
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import load, noise, oblique_affine, save, volume

import monai_uq
from monai_uq.io import nifti
from monai_uq.io.arrays import in_c_order, in_file_order, join_blocks
from monai_uq.io.fingerprints import fingerprint
from monai_uq.io.images import read_compact, read_image
from monai_uq.models import saved_labels
from monai_uq.prediction.label_runs import LabelRuns

SHAPE, CASES = (14, 12, 10), "abc"


@pytest.fixture
def reads(monkeypatch):
    """How often the voxels of each NIfTI file are taken from it, by our reader or by nibabel's."""
    counts, start = Counter(), nifti.ArrayProxy.__init__

    def counting(self, file_like, spec, **options):
        # A proxy that is reshaped from another has a tuple for its header.
        counts[Path(getattr(file_like, "name", file_like))] += not isinstance(spec, tuple)
        start(self, file_like, spec, **options)

    monkeypatch.setattr(nifti.ArrayProxy, "__init__", counting)
    return counts


@pytest.fixture
def data(tmp_path):
    """A data set with an ignore label, and its masks in one file a case and in one a structure."""
    for seed, case in enumerate(CASES):
        label = np.zeros(SHAPE, np.uint8)
        label[2:7, 3:9, 2:8], label[8 : 11 + seed, 3:9, 2:8] = 1, 2
        image = np.random.default_rng(seed).integers(-1000, 1000, SHAPE, np.int16)
        save(tmp_path / "data" / "imagesTr" / f"{case}_0000.nii.gz", image, oblique_affine())
        save(tmp_path / "one" / f"{case}.nii.gz", label, oblique_affine())
        for value, name in enumerate(("liver", "spleen"), start=1):
            save(tmp_path / "several" / case / f"{name}.nii.gz", (label == value).view(np.uint8), oblique_affine())
        label[0] = 3 * (case == "a")
        save(tmp_path / "data" / "labelsTr" / f"{case}.nii.gz", label, oblique_affine())
    labels = {"background": 0, "liver": 1, "spleen": 2, "ignore": 3}
    description = {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"}
    (tmp_path / "data" / "dataset.json").write_text(json.dumps(description))
    return tmp_path / "data"


@pytest.mark.parametrize("masks", ["one", "several"])
@pytest.mark.parametrize("command", ["predict", "evaluate", "calibrate"])
def test_a_run_reads_each_file_once(command, masks, data, reads, tmp_path):
    if command == "calibrate":
        # It takes no case with an ignore label.
        (data / "labelsTr" / "a.nii.gz").write_bytes((tmp_path / "one" / "a.nii.gz").read_bytes())
    cases = data / "imagesTr" if command == "predict" else data
    getattr(monai_uq, command)(tmp_path / masks, cases, tmp_path / "out", jobs=1)
    assert reads == dict.fromkeys([*cases.rglob("*.nii.gz"), *(tmp_path / masks).rglob("*.nii.gz")], 1)


def test_masks_beyond_the_memory_of_the_survey_give_the_same_results(data, monkeypatch, tmp_path):
    monai_uq.predict(tmp_path / "one", data / "imagesTr", tmp_path / "kept", jobs=1)
    monkeypatch.setattr(saved_labels, "_MAX_KEPT_BYTES", 10_000)
    monai_uq.predict(tmp_path / "one", data / "imagesTr", tmp_path / "read", jobs=1)
    assert (tmp_path / "kept" / "structures.csv").read_text() == (tmp_path / "read" / "structures.csv").read_text()


def test_a_mask_that_changes_after_the_survey_is_read_again(data, tmp_path):
    assignment = monai_uq.open_model(tmp_path / "one").cases_to_predict(data / "imagesTr")
    save(tmp_path / "one" / "a.nii.gz", np.ones(SHAPE, np.uint8), oblique_affine())
    model = assignment.model
    assert len(model.predict(model.load(assignment.cases[0])).regions[0].voxels) == np.prod(SHAPE)


@pytest.mark.parametrize(
    ("stored", "low", "high", "slope", "intercept", "held"),
    [
        (">i2", -1024, 3000, 1, 0, np.int16),
        ("u2", 0, 4000, 1, -1024, np.int16),
        ("u2", 0, 60_000, 1, 0, np.float32),
        ("f8", 0, 105, 1, 0, np.uint8),
        ("i1", -100, 100, 1, 0, np.int16),
        ("i2", -50, 50, 0.37, 2, np.float32),
    ],
)
def test_a_compact_image_has_nibabels_values_and_the_released_fingerprint(
    stored, low, high, slope, intercept, held, tmp_path
):
    header = nib.Nifti1Header(endianness=">" if stored[0] == ">" else "<")
    header.set_data_dtype(stored)
    # Only its last slices need the wider type, and it takes several blocks.
    values = np.random.default_rng(0).integers(low, high, (128, 128, 70)) * (np.arange(70) > 65)
    image = nib.Nifti1Image(values.astype(stored), np.eye(4), header)
    image.header.set_slope_inter(slope, intercept)
    image.to_filename(path := tmp_path / "a.nii")
    expected, compact = load(path).astype(np.float32), read_compact(path)
    assert compact.numpy().dtype == held
    assert np.array_equal(compact.numpy()[0], expected)
    assert np.array_equal(read_image(path).numpy()[0], expected)
    released = hashlib.sha256(np.sort(expected[expected != 0]).tobytes()).hexdigest()
    assert fingerprint(compact) == fingerprint(read_image(path)) == released


def test_a_later_block_widens_those_before_it():
    blocks = [np.array([1.0, 200]), np.array([-3.0, 4]), np.array([0.5, np.inf])]
    assert join_blocks(blocks, 6).tolist() == [1, 200, -3, 4, 0.5, np.inf]


@pytest.mark.parametrize("shape", [(1, 1, 1), (7,), (5, 1, 6), (6, 7, 1), (1, 4, 5, 3), (90, 70, 50)])
def test_a_labels_runs_give_its_voxels_however_it_lies_in_memory(shape):
    rng = np.random.default_rng(0)
    for _ in range(4):
        label = np.repeat(rng.integers(0, 4, np.prod(shape)), 3)[: np.prod(shape)].reshape(shape)
        order = rng.permutation(len(shape))
        laid_out = np.flip(np.flip(label, 0).transpose(order).copy().transpose(np.argsort(order)), 0)
        runs = LabelRuns.of(laid_out)
        assert np.array_equal(runs.as_array(), label)
        expected = {value: np.flatnonzero(label == value) for value in np.unique(label) if value}
        np.testing.assert_equal(runs.by_value(), expected)


def test_another_order_in_memory_keeps_every_value():
    volumes = np.random.default_rng(0).integers(0, 99, (2, 130, 45, 120))
    turned = in_file_order(volumes, np.int16)
    assert turned[1].flags.f_contiguous
    assert np.array_equal(turned, volumes)
    assert in_c_order(turned, np.float32).tobytes() == volumes.astype(np.float32).tobytes()


def test_an_image_that_is_read_from_memory_is_a_copy():
    tensor = volume(noise(6, 7, 8))
    monai_uq.Case("a", tensor).read_image().zero_()
    assert np.array_equal(tensor[0], noise(6, 7, 8))
