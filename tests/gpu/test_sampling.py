import pytest
import torch
from helpers import dropout_net
from monai.inferers import SlidingWindowInferer

from monai_uq import Augmentation, AugmentationInferer, MCDropoutInferer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cuda")]


@pytest.mark.parametrize("amp", [False, True])
def test_the_gpu_agrees_with_the_cpu_and_keeps_its_random_state(amp):
    image, network = torch.randn(1, 1, 12, 12, 12), dropout_net()
    inferer = MCDropoutInferer(20, SlidingWindowInferer(8, sw_batch_size=8), seed=0)
    on_cpu = inferer.predict(image, network).epistemic
    state = torch.cuda.get_rng_state()
    with torch.autocast("cuda", enabled=amp):
        first, second = (inferer.predict(image.cuda(), network.cuda()).epistemic for _ in range(2))
    assert first.dtype == torch.float32
    assert torch.equal(torch.cuda.get_rng_state(), state)
    torch.testing.assert_close(first, second)
    assert first.mean().item() == pytest.approx(on_cpu.mean().item(), rel=0.05)


def test_windows_run_on_the_gpu_while_the_maps_stay_on_the_cpu():
    windows = SlidingWindowInferer(8, sw_device="cuda", device="cpu")
    members = [dropout_net(seed=seed).cuda() for seed in range(2)]
    inferer = MCDropoutInferer(4, windows, seed=0, augmentation=Augmentation([0]))
    epistemic = inferer.predict(torch.randn(1, 1, 12, 12, 12), members).epistemic
    assert epistemic.device.type == "cpu"
    assert epistemic.mean() > 0


@pytest.mark.parametrize("amp", [False, True])
def test_each_unit_is_dropped_once_in_ten_samples(amp):
    with torch.autocast("cuda", enabled=amp):
        result = MCDropoutInferer(10, activation="sigmoid", from_logits=True).predict(
            torch.full((2, 1, 50, 50), 1.8, device="cuda"), torch.nn.Dropout(0.1)
        )
    expected = 0.1 * 0.5 + 0.9 * torch.tensor(2.0).sigmoid().item()
    assert ((result.mean - expected).abs() < 1e-3).float().mean().item() > 0.999


@pytest.mark.parametrize("options", [{}, {"augmentation": Augmentation([0])}, {"entropy": True, "stratified": False}])
def test_neither_more_samples_nor_more_windows_wait_for_the_gpu(options, cuda):
    network = dropout_net().cuda()

    def waits(num_samples, side):
        inferer = MCDropoutInferer(num_samples, SlidingWindowInferer(8, overlap=0), sample_batch_size=2, **options)
        image = torch.randn(1, 1, 8, 8, side, device="cuda")
        return cuda(lambda: inferer.predict(image, network))

    waits(2, 8)
    assert waits(12, 32) == waits(4, 8) < 25


def test_maps_too_large_for_the_gpu_are_blended_on_the_cpu(monkeypatch, caplog):
    network, image, zeros = dropout_net().cuda(), torch.randn(1, 1, 12, 12, 12, device="cuda"), torch.zeros
    inferer = MCDropoutInferer(4, SlidingWindowInferer(8), seed=0)
    expected = inferer.predict(image, network).epistemic.cpu()

    def small_zeros(*args, **options):
        made = zeros(*args, **options)
        if made.is_cuda and made.shape[-1:] == (12,):
            raise torch.OutOfMemoryError
        return made

    monkeypatch.setattr(torch, "zeros", small_zeros)
    torch.testing.assert_close(inferer.predict(image, network).epistemic, expected)
    assert "blended on the CPU" in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU's own allocator")
def test_a_batch_too_large_for_the_gpu_is_split():
    network, image = dropout_net().cuda(), torch.randn(1, 1, 96, 96, 96, device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(6e8 / torch.cuda.get_device_properties(0).total_memory)
    try:
        result = MCDropoutInferer(40, sample_batch_size=40).predict(image, network)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert result.epistemic.mean() > 0


def test_a_seed_repeats_with_a_function_as_the_network():
    network, image = dropout_net().cuda(), torch.randn(1, 1, 8, 8, 8, device="cuda")
    inferer = AugmentationInferer(4, seed=0, augmentation=Augmentation([0]))
    first, second = (inferer.predict(image, lambda window: network(window)).epistemic for _ in range(2))
    torch.testing.assert_close(first, second)
