"""A large scan of many classes keeps each voxel's likeliest few, and gives what holding all of them gives."""

import json

import numpy as np
import pytest
import torch
from helpers import load, oblique_affine, read_table, refusal, save
from monai import transforms as t
from monai.inferers import SlidingWindowInferer
from scipy import ndimage
from torch import nn

import monai_uq
from monai_uq.inferers.slabs import Slabs
from monai_uq.inferers.top_tally import TopClassStatistics
from monai_uq.uncertainty.top_classes import TopClasses

NUM_CLASSES = 24


class Atlas(nn.Module):
    """Each intensity is a class. A blur and dropout leave doubt where classes meet."""

    def __init__(self):
        super().__init__()
        self.register_buffer(
            "codes", torch.linalg.qr(torch.randn(32, 32, generator=torch.manual_seed(0)))[0][:NUM_CLASSES]
        )
        self.dropout = nn.Dropout(0.15)

    def forward(self, image):
        features = self.codes[image[:, 0].round().long().clamp(0, NUM_CLASSES - 1)].movedim(-1, 1)
        blurred = nn.functional.avg_pool3d(nn.functional.pad(features, [1] * 6), 3, 1)
        return 16 * torch.einsum("kc,bcxyz->bkxyz", self.codes, self.dropout(features + blurred) / 2)


def write_case(folder, seed):
    rng, shape = np.random.default_rng(seed), (30, 26, 11)
    seeds = np.zeros(shape, dtype=np.int16)
    seeds[tuple(rng.integers(0, shape, (NUM_CLASSES - 3, 3)).T)] = np.arange(1, NUM_CLASSES - 2)
    distances, nearest = ndimage.distance_transform_edt(seeds == 0, return_indices=True)
    label = seeds[tuple(nearest)] * (distances < 6)
    label[:3] = 0
    save(folder / "labels" / f"case_{seed}.nii.gz", np.roll(label, 1, axis=1), oblique_affine())
    return save(
        folder / "images" / f"case_{seed}.nii.gz", label + 0.1 * (np.arange(30) > 2)[:, None, None], oblique_affine()
    )


def pipeline(chain, mode="gaussian"):
    steps = [t.LoadImaged("image", ensure_channel_first=True)]
    if chain != "same grid":
        steps += [
            t.CropForegroundd("image", "image"),
            t.Orientationd("image", "PIL" if chain == "turned" else "RAS", labels=None),
        ]
    if chain not in ("same grid", "turned"):
        steps += [t.Spacingd("image", (1.2, 1.5, 2))]
    before, softmax, argmax = t.Compose(steps), t.Activationsd("pred", softmax=True), t.AsDiscreted("pred", argmax=True)
    nearest, linear = (t.Invertd("pred", before, "image", nearest_interp=it) for it in (True, False))
    after = {
        "argmax first": [softmax, argmax, nearest, t.KeepLargestConnectedComponentd("pred")],
        "nearest": [softmax, nearest, argmax],
        "linear": [softmax, linear, argmax],
        "logits": [linear, argmax],
        "smoothed": [softmax, t.GaussianSmoothd("pred", 1), argmax],
    }.get(chain)
    return Atlas(), before, SlidingWindowInferer(14, 1, 0.3, mode), after and t.Compose(after)


def both_ways(monkeypatch, run):
    dense = run("dense")
    monkeypatch.setattr("monai_uq.uncertainty.top_classes.MAX_DENSE_VALUES", 0)
    return dense, run("top")


@pytest.mark.parametrize(
    ("chain", "options"),
    [
        pytest.param("same grid", {}, marks=pytest.mark.slow),
        pytest.param("turned", {}, marks=pytest.mark.slow),
        ("argmax first", {}),
        pytest.param("nearest", {}, marks=pytest.mark.slow),
        pytest.param("linear", {"tolerance": 0.08}, marks=pytest.mark.slow),
        pytest.param("none", {}, marks=pytest.mark.slow),
    ],
)
def test_the_labels_maps_and_intervals_are_those_of_all_classes(chain, options, tmp_path, monkeypatch):
    image = write_case(tmp_path, 0)
    network, before, windows, after = pipeline(chain, "constant" if chain == "none" else "gaussian")
    # The usual changes of intensity would give every voxel of this atlas another class in each sample.
    views = monai_uq.Augmentation([1], intensity=0, noise=0) if chain == "nearest" else None
    sampler = monai_uq.MCDropoutInferer(4, windows, seed=0, reduction="summary", augmentation=views, **options)
    model = monai_uq.open_model(network, before, sampler, after, lesions=True)
    probabilities = model.predict(model.load(monai_uq.Case("a", image))).map("prob").as_tensor()
    left_out = 1 - probabilities.topk(4, dim=0).values.sum(dim=0).numpy()
    dense, top = both_ways(monkeypatch, lambda name: monai_uq.predict(model, image, tmp_path / name))
    prediction = model.predict(model.load(monai_uq.Case("a", image)))
    assert prediction.probabilities.dense is None
    assert prediction.sampled.way_back.interpolates == (chain not in ("same grid", "turned"))
    for name, tolerance in (("seg", 0), ("epistemic", 0.002), ("aleatoric", 0.002 + left_out)):
        expected, actual = (load(run.output_dir / "case_0" / f"case_0_{name}.nii.gz") for run in (dense, top))
        assert expected.max() > 0.01
        # Half precision may decide a near tie the other way.
        assert (abs(expected.astype(float) - actual) > tolerance).sum() <= (name == "seg") * 2
    tables = [read_table(run.output_dir / "structures.csv") for run in (dense, top)]
    for expected, actual in zip(*tables, strict=True):
        for column in ("confidence", "volume_ml", "volume_ml_spread"):
            assert float(actual[column]) == pytest.approx(float(expected[column]), rel=0.01, abs=0.004)


@pytest.mark.slow
def test_it_is_calibrated_and_scored_alike(tmp_path, monkeypatch):
    for seed in range(3):
        write_case(tmp_path / "data", seed)
    write_case(tmp_path / "test", 3)
    model = monai_uq.open_model(*pipeline("none"), num_samples=4, margins=True, num_outlines=1)

    def run(name):
        options = {"level": 0.5, "confidence": 0.5, "num_copies": 0}
        path = monai_uq.calibrate(model, tmp_path / "data", tmp_path / f"{name}_fit", **options).calibration
        return json.loads(path.read_bytes()), monai_uq.evaluate(model, tmp_path / "test", tmp_path / name, path)

    (dense_fit, dense), (top_fit, top) = both_ways(monkeypatch, run)
    temperatures = [fit["probabilities"]["temperature"] for fit in (dense_fit, top_fit)]
    assert temperatures[0] > 1.2
    assert temperatures[1] == pytest.approx(temperatures[0], rel=0.05)
    for name in ("mean_dice", "brier", "nll", "ece", "error_auroc"):
        assert top.summary[name] == pytest.approx(dense.summary[name], rel=0.05)
    for name in ("aleatoric", "outline_1"):
        expected, actual = (load(run.output_dir / "case_3" / f"case_3_{name}.nii.gz") for run in (dense, top))
        assert actual.sum(dtype=float) == pytest.approx(expected.sum(dtype=float), rel=0.1)
    # A class that a voxel does not keep gets the others' mean probability, which is above that of most of them.
    expected, actual = (load(run.output_dir / "case_3" / "case_3_outer_1.nii.gz") > 0 for run in (dense, top))
    assert actual[expected].mean() > 0.95
    assert expected.sum() < actual.sum() < 4 / 3 * expected.sum()


@pytest.mark.parametrize(("chain", "cause"), [("smoothed", "GaussianSmoothd"), ("logits", "interpolates the logits")])
def test_a_scan_that_needs_every_class_and_cannot_hold_them_is_refused_at_once(chain, cause, tmp_path, monkeypatch):
    model, image = monai_uq.open_model(*pipeline(chain)), write_case(tmp_path, 0)
    monkeypatch.setattr("monai_uq.uncertainty.top_classes.MAX_DENSE_VALUES", 0)
    monkeypatch.setattr("monai_uq.io.limits._BYTES_A_VALUE", 1e9)
    assert cause in refusal(model.predict, model.load(monai_uq.Case("a", image)))
    monkeypatch.setenv("MONAI_UQ_MAX_VOXELS", "1000")
    assert "30x26x11 voxels" in refusal(model.load, monai_uq.Case("a", image))


def test_the_total_variance_errs_by_no_more_than_the_classes_left_out_can_explain():
    probabilities = (8 * torch.randn(2000, 300, generator=torch.manual_seed(0))).softmax(dim=1)
    likeliest, classes = probabilities.topk(4)
    top = TopClasses.empty(2000, 300)
    top.store(slice(None), classes, likeliest)
    error = top.total_variance() - (probabilities * (1 - probabilities)).sum(dim=1)
    # The rest is the rounding of half precision.
    assert (error.abs() < likeliest[:, -1] * (1 - likeliest.sum(dim=1)) + 5e-4).all()


@pytest.mark.parametrize("num_classes", [17, 105, 300])
def test_a_windows_statistics_are_those_of_a_plain_softmax(num_classes):
    samples = 9 * torch.randn(5, 1, num_classes, 7, 9, generator=torch.manual_seed(0)) - 40
    samples[:, :, 3, 0] = -torch.inf
    spare = []
    # The second window gets the memory of the first.
    for window in (samples.flip(2), samples):
        tally = TopClassStatistics(True, spare)
        for sample in window:
            tally.update(sample)
        statistics = tally.statistics()
        del tally
    assert len(spare) == 1
    probabilities = samples.double().softmax(dim=2)
    mean, classes = probabilities.mean(dim=0).topk(8, dim=1)
    assert torch.equal(statistics["classes"].long(), classes)
    assert torch.allclose(statistics["mean"].double(), mean, rtol=1e-5, atol=0)
    assert torch.allclose(statistics["epistemic"][:, 0].double(), probabilities.var(0, correction=0).sum(1), atol=1e-6)
    assert torch.equal(statistics["votes"], (samples.argmax(dim=2, keepdim=True) == classes).sum(dim=0) / 5)


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf])
def test_a_logit_that_is_no_number_shows_in_the_statistics(value):
    logits, tally = torch.randn(1, 20, 9, generator=torch.manual_seed(0)), TopClassStatistics(True)
    logits[0, 11, 4] = value
    tally.update(logits)
    assert tally.statistics()["epistemic"].isnan().flatten().tolist() == [voxel == 4 for voxel in range(9)]


def test_windows_are_blended_as_by_plain_sums_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    generator, shape = torch.manual_seed(0), (9, 8)
    weight = torch.rand(5, 6, generator=generator) + 0.01
    slabs, sums, weights = Slabs(shape, weight, 30), torch.zeros(3, *shape, 30), torch.zeros(*shape, 1)
    # Each voxel has eight classes in all, which every window ranks in its own way.
    of_voxels = torch.rand(*shape, 30, generator=generator).topk(8).indices
    for box in [np.s_[x : x + 5, y : y + 6] for x in (0, 3, 4) for y in (0, 2)]:
        mean, order = (3 * torch.randn(5, 6, 8, generator=generator)).softmax(dim=-1).sort(descending=True)
        classes, values = of_voxels[box].gather(-1, order), torch.stack([mean, mean.sqrt(), 50 * mean])
        slabs.add(box, classes, *values)
        sums[(slice(None), *box)] += (
            torch.zeros(3, 5, 6, 30).scatter(-1, classes.expand_as(values), values) * weight[..., None]
        )
        weights[box] += weight[..., None]
    slabs.finish()
    mean, votes, scores = (sums / weights).flatten(1, 2)
    likeliest, classes = mean.topk(4)
    assert torch.equal(slabs.top.classes.long(), classes)
    assert torch.allclose(slabs.top.log_probabilities[:, :4].float().exp(), likeliest, atol=5e-4)
    assert torch.allclose(slabs.votes.float(), votes.gather(1, classes), atol=5e-4)
    assert torch.allclose(slabs.scores.float(), scores.gather(1, classes), atol=0.02)
