"""What holds for every source of samples, and for their combinations."""

import copy
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import dropout_net, load, noise, oblique_affine, save
from monai import inferers
from monai.data import DataLoader, Dataset, MetaTensor, decollate_batch
from monai.engines import SupervisedEvaluator
from monai.transforms import Activationsd, AsDiscreted, Compose, LoadImaged, Spacingd
from torch import nn

import monai_uq
from monai_uq import Augmentation, AugmentationInferer, EnsembleInferer, MCDropoutInferer

# Untrained networks know no flips.
pytestmark = pytest.mark.filterwarnings("ignore:Flipping axis")
IMAGE = torch.randn(2, 1, 6, 7, 8, generator=torch.Generator().manual_seed(1))
FLIPS = {"augmentation": Augmentation([0, 1])}
# The inferer, its own arguments, and the number of networks.
SOURCES = {
    "dropout": (MCDropoutInferer, {"num_samples": 4}, 1),
    "added_dropout=0.2": (MCDropoutInferer, {"num_samples": 4, "added_dropout": 0.2}, 1),
    "augmentation": (AugmentationInferer, {"num_samples": 4, **FLIPS}, 1),
    "ensemble": (EnsembleInferer, {}, 4),
    "augmentation+ensemble": (AugmentationInferer, {"num_samples": 2, **FLIPS}, 2),
    "dropout+augmentation+ensemble": (MCDropoutInferer, {"num_samples": 2, **FLIPS}, 2),
}
WINDOWS = {
    "gaussian": lambda: inferers.SlidingWindowInferer(4, 3, overlap=0.5, mode="gaussian"),
    "buffered": lambda: inferers.SlidingWindowInferer(4, 3, buffer_steps=1, sw_device="cpu", device="cpu"),
    "adapt": lambda: inferers.SlidingWindowInfererAdapt(4, 3),
    "slices": lambda: inferers.SliceInferer(2, (4, 4), 16),
    "patches": lambda: inferers.PatchInferer(inferers.SlidingWindowSplitter(4, 0.5), batch_size=3),
    "unknown": lambda: lambda image, network: network(image.transpose(2, 3)).transpose(2, 3),
}


class Source:
    def __init__(self, name):
        self.name = name
        self.kind, self.options, self.num_networks = SOURCES[name]

    def inferer(self, **options):
        return self.kind(**{"seed": 0} | self.options | options)

    def network(self, *args, **kwargs):
        members = [dropout_net(*args, seed=seed, **kwargs) for seed in range(self.num_networks)]
        return nn.ModuleList(members).eval() if len(members) > 1 else members[0]


@pytest.fixture(params=SOURCES)
def source(request):
    return Source(request.param)


def members_of(network):
    return network if isinstance(network, nn.ModuleList) else [network]


def test_maps_are_the_moments_of_the_samples(source):
    network, image, samples = source.network(), torch.arange(1.0, 337).view(1, 1, 6, 7, 8) / 100, []

    def record(_, inputs, output):
        # The image rises along every axis, which shows how it was flipped.
        for view, sample in zip(inputs[0].split(1), output.split(1), strict=True):
            samples.append(sample.flip([axis for axis in (2, 3) if view.diff(dim=axis).mean() < 0]))

    for member in members_of(network):
        member.register_forward_hook(record)
    exact = {"smooth_epistemic": False} if "dropout" in source.name else {}
    result = source.inferer(entropy=True, **exact).predict(image, network)
    # This network was trained with no flip. Four more passes find that out, and are no samples.
    assert (len(samples), result.source) == (8 if source.name == "augmentation" else 4, source.name)
    p = torch.stack(samples[:4]).softmax(dim=2)
    torch.testing.assert_close(result.mean, p.mean(dim=0))
    torch.testing.assert_close(result.aleatoric, (p * (1 - p)).mean(dim=0))
    torch.testing.assert_close(result.epistemic, p.var(dim=0, correction=0))
    torch.testing.assert_close(result.expected_entropy[:, 0], -(p * p.log()).sum(dim=2).mean(dim=0))
    assert result.epistemic.mean() > 1e-6


@pytest.mark.parametrize("windows", WINDOWS)
def test_windows_do_not_change_the_variance(source, windows):
    image = torch.randn(2, 1, 8, 8, 8, generator=torch.Generator().manual_seed(0))
    whole = source.inferer().predict(image, source.network(kernel_size=1))
    network = source.network(2 if windows == "slices" else 3, kernel_size=1)
    result = source.inferer(inferer=WINDOWS[windows]()).predict(image, network)
    assert result.epistemic.mean().item() == pytest.approx(whole.epistemic.mean().item(), rel=0.12)
    assert (result.mean - whole.mean).abs().mean() < 0.05
    torch.testing.assert_close(result.total, result.mean * (1 - result.mean))


def test_it_replaces_the_inferer_of_a_stock_evaluator(source):
    steps = [monai_uq.UnpackUncertaintyd(reduction="diagonal"), Activationsd("pred", softmax=True)]
    images = [{"image": MetaTensor(image, affine=torch.eye(4) * (index + 1))} for index, image in enumerate(IMAGE)]
    inferer, network, post = source.inferer(), source.network(), Compose([*steps, AsDiscreted("pred", argmax=True)])
    evaluator = SupervisedEvaluator(
        "cpu", DataLoader(images, batch_size=2), network, inferer=inferer, postprocessing=post
    )
    evaluator.run()
    expected = inferer.predict(IMAGE, network)
    for index, item in enumerate(evaluator.state.output):
        assert torch.equal(item["pred"][0], expected.mean[index].argmax(dim=0).float())
        assert torch.equal(item["epistemic"], expected.epistemic[index])
        assert item["epistemic"].affine[0, 0] == index + 1


def test_a_plain_loop_saves_maps_that_name_their_source(source, tmp_path):
    cases = [{"image": save(tmp_path / f"{name}.nii", noise(9, 8, 7) / 100, oblique_affine())} for name in "ab"]
    preprocessing = Compose([LoadImaged("image", ensure_channel_first=True), Spacingd("image", 1.5)])
    for batch in DataLoader(Dataset(cases, preprocessing), batch_size=2):
        batch["pred"] = source.inferer()(batch["image"], source.network())
        for item in decollate_batch(batch):
            monai_uq.SaveUncertaintyd(preprocessing, tmp_path / "maps")(item)
    for case in monai_uq.read_run(tmp_path / "maps"):
        assert load(case.prediction).shape == load(case.epistemic).shape == (9, 8, 7)
        assert nib.load(case.epistemic).header["descrip"].item().decode() == f"monai_uq 1 variance {source.name}"


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_networks_and_random_state_are_left_as_found(source, training, fails):
    network = source.network().train(training)
    last = members_of(network)[-1]
    last[2].train(not training)
    last.register_forward_hook(lambda *_: 1 / 0 if fails else None)
    attributes, weights = [dict(vars(module)) for module in network.modules()], copy.deepcopy(network.state_dict())
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    if fails:
        with pytest.raises(ZeroDivisionError):
            source.inferer()(IMAGE, network)
    else:
        source.inferer()(IMAGE, network)
    assert [vars(module) for module in network.modules()] == attributes
    assert all(torch.equal(weights[name], tensor) for name, tensor in network.state_dict().items())
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all()
    assert random.getstate() == states[2]


def test_two_threads_sample_one_network(source):
    inferer, network = source.inferer(), source.network()
    expected = inferer.predict(IMAGE, network).epistemic
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: inferer.predict(IMAGE, network), range(6)))
    assert all(torch.equal(result.epistemic, expected) for result in results)


def test_another_thread_predicts_as_usual_in_the_middle_of_sampling(source):
    inferer, network, outputs = source.inferer(), source.network(), []
    member, sampler = members_of(network)[0], threading.get_ident()
    usual, expected = member(IMAGE), inferer.predict(IMAGE, network).epistemic

    def interrupt(*_):
        if threading.get_ident() == sampler:
            with ThreadPoolExecutor(1) as pool:
                outputs.append(pool.submit(lambda: member.eval()(IMAGE)).result(timeout=20))

    member[1].register_forward_hook(interrupt)
    assert torch.equal(inferer.predict(IMAGE, network).epistemic, expected)
    assert outputs
    assert all(torch.equal(output, usual) for output in outputs)


def test_samples_are_not_kept(source):
    storages, alive = [], []

    def count(_, __, output):
        storages.append(weakref.ref(output.untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))

    source.num_networks *= 3 if source.num_networks > 1 else 1
    network = source.network()
    for member in members_of(network):
        member.register_forward_hook(count)
    source.inferer(**{"num_samples": 48} if source.options else {})(IMAGE, network)
    assert len(alive) >= 12
    assert max(alive) <= 3


def test_mixed_precision_gives_float32_maps(source):
    with torch.autocast("cpu", torch.bfloat16):
        result = source.inferer().predict(IMAGE, source.network())
    assert result.epistemic.dtype == torch.float32
    torch.testing.assert_close(result.mean.sum(dim=1), torch.ones(2, 6, 7, 8))


def test_a_classifier_gives_one_variance_a_class(source):
    members = [nn.Sequential(it, nn.AdaptiveMaxPool3d(1), nn.Flatten()) for it in members_of(source.network())]
    epistemic = source.inferer().predict(IMAGE, members).epistemic
    assert epistemic.shape == (2, 3)
    assert (epistemic > 0).all()


def test_a_second_sigmoid_on_saturated_probabilities_is_refused():
    network = torch.nn.Sequential(dropout_net(out_channels=1), torch.nn.Sigmoid())
    with pytest.raises(monai_uq.InputError, match="from_logits=False"):
        monai_uq.MCDropoutInferer(2, activation="sigmoid").predict(500 * torch.randn(1, 1, 6, 6, 6), network)
