import math

import pytest
import torch
from scipy.special import expit
from scipy.stats import norm

from monai_uq import InputError, KendallGalHead, KendallGalLoss


def constant_output(means, stds, size=4000):
    return torch.tensor([*means, *map(math.log, stds)]).view(1, -1, 1).expand(1, -1, size)


@pytest.mark.parametrize(("mean", "std"), [(1.5, 0.5), (-1.0, 2.0), (0.3, 4.0)])
def test_both_estimators_match_quadrature(mean, std):
    torch.manual_seed(0)
    output, target = constant_output([mean], [std]), torch.ones(1, 1, 4000)
    averaged = KendallGalLoss("sigmoid", num_draws=300)(output, target)
    assert averaged.item() == pytest.approx(-math.log(norm(mean, std).expect(expit)), rel=0.01)
    one_draw = torch.stack([KendallGalLoss("sigmoid", "one_draw")(output, target) for _ in range(50)]).mean()
    expected = norm(mean, std).expect(lambda logit: -math.log(expit(logit)), lb=-50, ub=50)
    assert one_draw.item() == pytest.approx(expected, rel=0.01)


def test_softmax_matches_quadrature_over_the_difference_of_two_logits():
    torch.manual_seed(0)
    loss = KendallGalLoss(num_draws=300)(constant_output([0.5, -0.5], [1.2, 1.6]), torch.ones(1, 1, 4000))
    assert loss.item() == pytest.approx(-math.log(norm(-1, 2).expect(expit)), rel=0.01)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_huge_wrong_logits_give_a_finite_loss_and_gradient(activation):
    output = torch.tensor([3e4, -3e4, 100, -100], dtype=torch.float16).view(1, 4, 1).requires_grad_()
    target = torch.ones(1, 1, 1) if activation == "softmax" else torch.tensor([[[0.0], [1.0]]])
    loss = KendallGalLoss(activation)(output.float().clamp(max=3e4), target)
    assert loss.isfinite()
    assert not torch.autograd.grad(loss, output)[0].isnan().any()


def learned_std(estimator):
    """Fit only the noise of an overconfident logit, to labels that contradict it three times in ten."""
    torch.manual_seed(0)
    log_std, target = torch.zeros(1, 1, 1, requires_grad=True), (torch.rand(1, 1, 500) < 0.7).float()
    optimizer = torch.optim.Adam([log_std], lr=0.1, betas=(0.9, 0.9))
    for _ in range(100):
        optimizer.zero_grad()
        output = torch.cat([torch.full_like(log_std, 3), log_std], dim=1).expand(1, 2, 500)
        KendallGalLoss("sigmoid", estimator)(output, target).backward()
        optimizer.step()
    return log_std.exp().item()


def test_only_the_one_draw_loss_collapses_the_variance():
    assert learned_std("one_draw") < 0.2
    assert learned_std("log_mean_exp") > 3


def test_the_head_fits_any_backbone_and_a_wrong_target_is_refused():
    output = KendallGalHead(2, 5, 3)(torch.zeros(1, 5, 4, 4))
    assert output.shape == (1, 6, 4, 4)
    with pytest.raises(InputError, match=r"needs \(1, 1, 4, 4\)"):
        KendallGalLoss()(output, torch.zeros(1, 3, 4, 4))
