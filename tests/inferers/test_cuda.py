import warnings

import pytest
import torch
from helpers import TINY_HIPPOCAMPUS, dropout_net, load, run_bundle
from monai.inferers import SlidingWindowInferer

from monai_uq import Augmentation, AugmentationInferer, MCDropoutInferer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("amp", [False, True])
def test_the_gpu_agrees_with_the_cpu_and_keeps_its_random_state(amp):
    image, network = torch.randn(1, 1, 16, 16, 16), dropout_net()
    inferer = MCDropoutInferer(50, SlidingWindowInferer(8, sw_batch_size=8), seed=0)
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


def test_weights_trained_on_the_gpu_predict_on_both_devices(organ_data, tmp_path):
    run_bundle("hippocampus_uq", "train", dataset_dir=organ_data, output_dir=tmp_path, max_epochs=1, **TINY_HIPPOCAMPUS)
    maps = []
    for device in ("cuda", "cpu"):
        options = {"checkpoint": tmp_path / "model.pt", "output_dir": tmp_path / device, "device": device}
        run_bundle("hippocampus_uq", "inference", dataset_dir=organ_data, **options)
        maps.append(load(tmp_path / device / "phantom_000" / "phantom_000_prob.nii.gz"))
    assert abs(maps[0] - maps[1]).mean() < 0.02


def test_the_sample_loop_never_waits_for_the_gpu():
    network, image = dropout_net().cuda(), torch.randn(1, 1, 16, 16, 16, device="cuda")

    def waits(num_samples):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                MCDropoutInferer(num_samples, SlidingWindowInferer(8), sample_batch_size=2).predict(image, network)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(it.message) for it in caught)

    waits(2)
    assert waits(20) == waits(4)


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
