import copy

import pytest
import torch
from helpers import dropout_net
from monai.networks import nets
from monai.networks.blocks import SABlock
from torch import nn

from monai_uq import Augmentation, AugmentationInferer, MCDropoutInferer, SamplingError, find_dropout

# Untrained networks know no flips, and their logits can be small.
pytestmark = pytest.mark.filterwarnings("ignore:Flipping axis", "ignore:The values all lie")
IMAGE = torch.randn(1, 1, 64, 64, generator=torch.Generator().manual_seed(0))
DYNUNET = (2, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, [4, 4, 8, 8])


SWIN = {"feature_size": 12, "spatial_dims": 2, "depths": (1, 1, 1, 1)}
HIGHRES = [{"name": "conv_0", "n_features": 4, "kernel_size": 3}] + [{"n_features": 4, "kernel_size": 1}] * 2


class Tokens(nn.Module):
    """Lets a transformer block see every fourth pixel."""

    def __init__(self, block):
        super().__init__()
        self.embed, self.block, self.out = nn.Conv2d(1, 8, 4, 4), block, nn.ConvTranspose2d(8, 2, 4, 4)

    def forward(self, image):
        grid = self.embed(image)
        return self.out(self.block(grid.flatten(2).mT).mT.reshape(grid.shape))


def attention_only():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    layer.self_attn.dropout = 0.5
    return Tokens(layer)


class Functional(nn.Conv2d):
    def forward(self, image):
        return super().forward(nn.functional.dropout(image, 0.5, self.training, inplace=True))


class Guarded(nn.Conv2d):
    def forward(self, image):
        return super().forward(nn.functional.dropout(image, 0.5) if self.training else image)


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.never_called = nn.Conv2d(1, 2, 1), nn.Dropout(0.5)

    def forward(self, image):
        return self.conv(image)


WITH_DROPOUT = {
    "UNet": lambda: nets.UNet(2, 1, 2, (4, 8), (2,), num_res_units=1, dropout=0.2),
    "BasicUNet": lambda: nets.BasicUNet(2, 1, 2, (4,) * 6, dropout=0.2),
    "BasicUNetPlusPlus": lambda: nets.BasicUNetPlusPlus(2, 1, 2, (4,) * 6, dropout=0.2),
    "AttentionUnet": lambda: nets.AttentionUnet(2, 1, 2, (4, 8), (2,), dropout=0.2),
    "HighResNet": lambda: nets.HighResNet(2, 1, 2, dropout_prob=0.2, layer_params=HIGHRES),
    "DynUNet": lambda: nets.DynUNet(*DYNUNET, dropout=0.2, deep_supervision=True),
    "SegResNet": lambda: nets.SegResNet(2, 8, 1, 2, dropout_prob=0.5),
    "SegResNetVAE": lambda: nets.SegResNetVAE((64, 64), spatial_dims=2, dropout_prob=0.5),
    "VNet": lambda: nets.VNet(2, 1, 2, dropout_dim=2),
    "FlexibleUNet": lambda: nets.FlexibleUNet(1, 2, "efficientnet-b0", spatial_dims=2, dropout=0.2),
    "UNETR": lambda: nets.UNETR(1, 2, 64, 4, 8, 8, 2, dropout_rate=0.2, spatial_dims=2),
    "SwinUNETR drop path": lambda: nets.SwinUNETR(1, 2, dropout_path_rate=0.6, **SWIN),
    "SwinUNETR attention": lambda: nets.SwinUNETR(1, 2, attn_drop_rate=0.3, **SWIN),
    "flash attention": lambda: Tokens(SABlock(8, 2, 0.3, use_flash_attention=True)),
    "TransformerEncoderLayer": lambda: Tokens(nn.TransformerEncoderLayer(8, 2, 8, dropout=0.3, batch_first=True)),
    "MultiheadAttention": attention_only,
    "functional": lambda: Functional(1, 2, 1),
    "scripted": lambda: torch.jit.script(dropout_net(2, out_channels=2)),
}
WITHOUT_DROPOUT = {
    "UNet": (lambda: nets.UNet(2, 1, 2, (4, 8), (2,)), "have rate 0.*train it at that rate"),
    "DynUNet": (lambda: nets.DynUNet(*DYNUNET, deep_supervision=True), "DynUNet has no dropout layers"),
    "SegResNetDS": (lambda: nets.SegResNetDS(2, 8, blocks_down=(1, 1, 1), dsdepth=2), "has no dropout layers"),
    "MedNeXt": (lambda: nets.MedNeXt(2, 4, kernel_size=3, deep_supervision=True), "has no dropout layers"),
    "SwinUNETR": (lambda: nets.SwinUNETR(1, 2, **SWIN), "have rate 0"),
    "AHNet": (lambda: nets.AHNet((1, 1, 1, 1), 2, 1, 2, psp_block_num=1), "has no dropout layers"),
    "unused": (Unused, "identical, although never_called was switched on"),
    "guarded": (lambda: Guarded(1, 2, 1), "replace those calls with torch.nn.Dropout modules"),
    "traced": (lambda: torch.jit.trace(dropout_net(2, out_channels=2), IMAGE), "traced or frozen"),
    "frozen": (lambda: torch.jit.freeze(torch.jit.script(dropout_net(2, out_channels=2))), "traced or frozen"),
    "function": (lambda: lambda image: torch.cat([image, -image], dim=1), "Pass the torch.nn.Module itself"),
}


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_networks_are_sampled_whatever_they_call_their_dropout(name):
    network, image = WITH_DROPOUT[name](), IMAGE.clone()
    weights = copy.deepcopy(network.state_dict())
    result = MCDropoutInferer(3, seed=0).predict(image, network)
    assert result.epistemic.shape == (1, 2, 64, 64)
    assert result.epistemic.max() > 0
    assert torch.equal(image, IMAGE)
    assert all(torch.equal(weights[key], tensor) for key, tensor in network.state_dict().items())


@pytest.mark.parametrize("name", WITHOUT_DROPOUT)
def test_networks_without_dropout_are_refused_with_a_way_forward_that_works(name):
    build, advice = WITHOUT_DROPOUT[name]
    network = build()
    with pytest.raises(SamplingError, match=advice):
        MCDropoutInferer(3)(IMAGE, network)
    result = AugmentationInferer(2, augmentation=Augmentation([0])).predict(IMAGE, network)
    assert result.epistemic.shape == (1, 2, 64, 64)
    assert result.epistemic.max() > 0


def test_sampled_layers_behave_as_in_training():
    network = nn.Sequential(nn.Conv2d(1, 4, 1), nn.Dropout2d(0.3), Functional(4, 4, 1), nn.AlphaDropout(0.2))
    torch.manual_seed(5)
    expected = torch.stack([network(IMAGE).softmax(dim=1) for _ in range(4)]).detach()
    result = MCDropoutInferer(4, lambda image, network: network(image), seed=5, stratified=False).predict(
        IMAGE, network.eval()
    )
    torch.testing.assert_close(result.epistemic, expected.var(dim=0, correction=0))


def test_dynunets_logits_are_not_dropped():
    network = nets.DynUNet(*DYNUNET, dropout=0.2)
    network.output_block.conv.conv.bias.data[:] = torch.tensor([40.0, 0])
    assert MCDropoutInferer(5, seed=0).predict(IMAGE, network).total.max() < 1e-6


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_network_gives_the_maps_of_the_original(in_place):
    network = dropout_net(2)
    expected = MCDropoutInferer(3, seed=0).predict(IMAGE, network).epistemic
    compiled = network.compile(backend="eager") or network if in_place else torch.compile(network, backend="eager")
    with torch.no_grad():
        before = compiled(IMAGE)
        assert torch.equal(MCDropoutInferer(3, seed=0).predict(IMAGE, compiled).epistemic, expected)
        assert torch.equal(compiled(IMAGE), before)


def test_a_distributed_network_is_sampled_without_its_other_ranks(tmp_path):
    network = dropout_net(2)
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "group").as_uri(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(network)
        wrapped.register_forward_pre_hook(lambda *_: pytest.fail("The wrapper would wait for other ranks."))
        result = MCDropoutInferer(3, seed=0).predict(IMAGE, wrapped)
    finally:
        torch.distributed.destroy_process_group()
    assert torch.equal(result.epistemic, MCDropoutInferer(3, seed=0).predict(IMAGE, network).epistemic)


def test_the_sampled_layers_and_rates_can_be_listed():
    assert find_dropout(nn.Sequential(nn.Dropout(0), nn.ReLU(), nn.Dropout3d(0.25))) == {"2": 0.25}
    assert set(find_dropout(nets.VNet(2, dropout_dim=2)).values()) == {0.5}


@pytest.mark.parametrize("idle_layer", [True, False])
def test_added_dropout_is_that_of_a_network_built_with_it_and_is_labelled(idle_layer):
    network = dropout_net(2, rate=0)
    if not idle_layer:
        del network[3]
    result = MCDropoutInferer(4, seed=0, added_dropout=0.3).predict(IMAGE, network)
    assert torch.equal(result.epistemic, MCDropoutInferer(4, seed=0).predict(IMAGE, dropout_net(2)).epistemic)
    assert result.source == "added_dropout=0.3"
    assert not find_dropout(network)
