import pytest
import torch
from helpers import dropout_net
from monai.data import decollate_batch
from torch import nn

from monai_uq import InputError, MCDropoutInferer, SamplingError, UnpackUncertaintyd

IMAGE = torch.randn(2, 1, 6, 7, 8, generator=torch.Generator().manual_seed(1))


class Wrapped(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.net, self.finish = dropout_net(), finish

    def forward(self, image):
        return self.finish(self.net(image))


@pytest.mark.parametrize("shape", [(2, 1, 9, 8), (2, 1, 5, 6, 7)])
def test_maps_are_the_moments_of_the_networks_own_samples(shape):
    network, outputs = dropout_net(len(shape) - 2), []
    network.register_forward_hook(lambda _, __, output: outputs.extend(output.clone().split(2)))
    result = MCDropoutInferer(7, smooth_epistemic=False).predict(torch.randn(shape), network)
    p = torch.stack(outputs).softmax(dim=2)
    assert len(p) == 7
    torch.testing.assert_close(result.mean, p.mean(dim=0))
    torch.testing.assert_close(result.aleatoric, (p * (1 - p)).mean(dim=0))
    torch.testing.assert_close(result.epistemic, p.var(dim=0, correction=0))


def test_a_classifier_gives_one_variance_a_class():
    network = nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(336, 4))
    result = MCDropoutInferer(5, entropy=True).predict(IMAGE, network)
    assert result.epistemic.shape == (2, 4)
    assert result.mutual_information.shape == (2, 1)
    assert (result.epistemic > 0).all()
    items = decollate_batch({"pred": MCDropoutInferer(5, entropy=True)(IMAGE, network)})
    assert UnpackUncertaintyd()(items[1])["epistemic"].shape == (1,)


@pytest.mark.parametrize(("activation", "activate"), [("softmax", nn.Softmax(dim=1)), ("sigmoid", nn.Sigmoid())])
def test_the_usual_activation_of_the_output_is_the_mean_probability(activation, activate):
    inferer, network = MCDropoutInferer(4, activation=activation, seed=0), dropout_net()
    torch.testing.assert_close(activate(inferer(IMAGE, network).as_tensor()), inferer.predict(IMAGE, network).mean)


def test_a_network_that_gives_probabilities_is_not_activated_twice():
    network = Wrapped(lambda logits: logits.softmax(dim=1))
    with pytest.raises(InputError, match="from_logits=False"):
        MCDropoutInferer(3)(IMAGE, network)
    expected = MCDropoutInferer(3, seed=0).predict(IMAGE, network.net).mean
    torch.testing.assert_close(MCDropoutInferer(3, seed=0, from_logits=False)(IMAGE, network).as_tensor(), expected)


def test_a_final_sigmoid_under_the_default_softmax_is_refused():
    with pytest.raises(InputError, match="as after a sigmoid"):
        MCDropoutInferer(3)(IMAGE, Wrapped(torch.sigmoid))


def test_a_seed_repeats_and_no_seed_does_not():
    def epistemic(seed):
        return MCDropoutInferer(3, seed=seed).predict(IMAGE, dropout_net()).epistemic

    assert torch.equal(epistemic(4), epistemic(4))
    assert not torch.equal(epistemic(4), epistemic(5))
    assert not torch.equal(epistemic(None), epistemic(None))


@pytest.mark.parametrize(
    ("finish", "output_key"),
    [
        (lambda logits: (logits, None), None),
        (lambda logits: [logits * 0, logits], 1),
        (lambda logits: {"extra": logits * 0, "logits": logits}, "logits"),
    ],
)
def test_one_of_several_outputs_is_used(finish, output_key):
    network = Wrapped(finish)
    result = MCDropoutInferer(3, seed=0, output_key=output_key).predict(IMAGE, network)
    assert torch.equal(result.epistemic, MCDropoutInferer(3, seed=0).predict(IMAGE, network.net).epistemic)


def test_ambiguous_outputs_are_refused_with_the_choices():
    with pytest.raises(SamplingError, match=r"output_key, one of \['a', 'b'\]"):
        MCDropoutInferer(3)(IMAGE, Wrapped(lambda logits: {"a": logits, "b": logits}))


def test_saturated_logits_are_certain_and_no_error():
    result = MCDropoutInferer(3).predict(IMAGE, Wrapped(lambda x: x + torch.tensor([1e4, 0, 0]).view(3, 1, 1, 1)))
    assert result.total.max() == 0


def test_a_nan_output_is_reported():
    with pytest.raises(SamplingError, match="NaN or infinite"):
        MCDropoutInferer(3)(IMAGE, Wrapped(lambda logits: logits.log()))


@pytest.mark.parametrize("num_samples", [1, 0, 2.5, "20"])
def test_too_few_samples_are_refused(num_samples):
    with pytest.raises(InputError, match="at least 2"):
        MCDropoutInferer(num_samples)
