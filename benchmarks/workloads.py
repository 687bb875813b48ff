"""The networks, images and windows that the benchmarks of speed share."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from monai.bundle import ConfigWorkflow
from monai.inferers import SlidingWindowInferer
from monai.networks.nets import BasicUNet, DynUNet, SegResNet, UNet
from monai.transforms import CenterSpatialCrop

import monai_uq
from monai_uq.inferers.dropout import find_logit_dropout

LESION_WEIGHTS = Path(__file__).resolve().parent / "weights" / "ms_lesions.pt"


@dataclass
class Workload:
    """``batch_sizes`` are the numbers of windows a pass that are worth a try. Errors need ``error_size``."""

    network: torch.nn.Module
    image: torch.Tensor
    roi_size: tuple
    error_size: tuple
    batch_sizes: tuple
    activation: str = "softmax"
    overlap: float = 0.25

    def windows(self, batch_size):
        return SlidingWindowInferer(self.roi_size, batch_size, self.overlap, mode="gaussian")

    def ours(self, num_samples, **options):
        windows = self.windows(self.batch_sizes[len(self.batch_sizes) // 2] if self.activation == "sigmoid" else 1)
        return monai_uq.MCDropoutInferer(
            num_samples, windows, self.activation, **{"seed": 0} | options, from_logits=True
        )


def open_bundle(name, *configs, **options):
    """A function that builds any part of the bundle by its id."""
    files = [str(monai_uq.bundle_path(name) / "configs" / f"{config}.json") for config in ("inference", *configs)]
    workflow = ConfigWorkflow(files, logging_file=False, **options)
    workflow.initialize()
    return workflow.parser.get_parsed_content


def hippocampus(data, device):
    part = open_bundle("hippocampus_uq", dataset_dir=data and f"{data}/Task04_Hippocampus", device=device)
    image = part("dataset")[0]["image"].as_tensor() if data else torch.randn(1, 36, 50, 36)
    network = part("model").first_fold().network
    return Workload(network.eval(), image[None].to(device), part("windows").roi_size, (24, 32, 24), (1,))


def lesion_bundle(data, patient="patient26", **options):
    folder = data and f"{data}/ms_lesions/{patient}"
    return open_bundle("stroke_lesion_uq", dataset_dir=folder, checkpoint=str(LESION_WEIGHTS), **options)


def lesions(data, device, patient="patient26"):
    part = lesion_bundle(data, patient, device=device)
    image = part("dataset")[0]["image"].as_tensor() if data else torch.randn(len(part("spec").channels), 64, 76, 64)
    sizes = (4, 8, 16) if device == "cpu" else (16, 64, 256)
    return Workload(
        part("network").eval(),
        image[None].to(device),
        part("windows").roi_size,
        (16,) * 3,
        sizes,
        "sigmoid",
        part("windows").overlap,
    )


def lesion_block(data, device):
    """The middle of the case, small enough to repeat every method on."""
    whole = lesions(data, device)
    side = 40 if device == "cpu" else 64
    return replace(whole, image=CenterSpatialCrop(side)(whole.image[0]).as_tensor()[None].contiguous())


def stock(build, side, error_side):
    """An untrained network on two windows or, on a GPU, on eight of 96 voxels a side."""

    def workload(data, device):
        torch.manual_seed(0)
        window = side if device == "cpu" else 96
        shape = (window * 7 // 4, window, window) if device == "cpu" else (window * 7 // 4,) * 3
        image, sizes = torch.randn(1, 1, *shape, device=device), (1, 2) if device == "cpu" else (1, 4, 8)
        return Workload(build().to(device).eval(), image, (window,) * 3, (error_side,) * 3, sizes)

    return workload


def dynunet():
    """Without its dropout on the logits, which the peers would sample and we would not."""
    network = DynUNet(3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, [16, 32, 64, 128], dropout=0.1)
    for name in find_logit_dropout(network):
        network.get_submodule(name).p = 0.0
    return network


def picture(data, device):
    """An untrained 2D network with max pooling, on two windows or, on a GPU, on nine."""
    torch.manual_seed(0)
    network = BasicUNet(2, 3, 4, dropout=0.2).to(device).eval()
    image, sizes = torch.randn(1, 3, *((448, 256) if device == "cpu" else (640, 640)), device=device), (1, 2)
    return Workload(network, image, (256, 256), (64, 64), sizes if device == "cpu" else (1, 3, 9))


# Nothing in the sampler was tuned to this one.
UNTUNED = "BasicUNet_2D"
WORKLOADS = {
    "hippocampus": hippocampus,
    "lesion_block": lesion_block,
    "UNet": stock(lambda: UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, dropout=0.1), 64, 32),
    "SegResNet": stock(lambda: SegResNet(dropout_prob=0.2), 48, 16),
    "DynUNet": stock(dynunet, 40, 16),
    UNTUNED: picture,
}
