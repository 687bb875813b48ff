import weakref

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from scipy.special import softmax
from scipy.stats import entropy

from monai_uq import InputError, SamplingError, SoftmaxVarianceDecomposition, SoftmaxVarianceDecompositiond


def equation_4(probabilities):
    """The paper's two sums for one voxel's (T, K) samples."""
    mean = probabilities.mean(axis=0)
    aleatoric = np.mean([np.diag(p) - np.outer(p, p) for p in probabilities], axis=0)
    epistemic = np.mean([np.outer(p - mean, p - mean) for p in probabilities], axis=0)
    return aleatoric, epistemic


def logits(*shape, seed=0, scale=2.0):
    return scale * torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize(("num_samples", "num_classes"), [(2, 2), (5, 3), (30, 7)])
def test_matrices_diagonal_and_trace_match_the_paper(num_samples, num_classes):
    samples = logits(num_samples, num_classes, 6, seed=num_classes)
    full, diagonal, trace = (
        SoftmaxVarianceDecomposition(reduction=reduction)(samples) for reduction in ("full", "diagonal", "trace")
    )
    for voxel in range(6):
        expected = equation_4(softmax(samples[..., voxel].numpy(), axis=1))
        for name, matrix in zip(("aleatoric", "epistemic"), expected, strict=True):
            np.testing.assert_allclose(getattr(full, name)[..., voxel], matrix, atol=1e-12)
            np.testing.assert_allclose(getattr(diagonal, name)[..., voxel], np.diag(matrix), atol=1e-12)
            np.testing.assert_allclose(getattr(trace, name)[..., voxel], [np.trace(matrix)], atol=1e-12)


def test_a_case_worked_by_hand():
    result = SoftmaxVarianceDecomposition(from_logits=False)(np.array([[0.9, 0.1], [0.5, 0.5]]))
    assert result.mean.tolist() == pytest.approx([0.7, 0.3])
    assert result.aleatoric.tolist() == pytest.approx([0.17, 0.17])
    assert result.epistemic.tolist() == pytest.approx([0.04, 0.04])


def test_identical_samples_have_no_epistemic_variance():
    result = SoftmaxVarianceDecomposition(from_logits=False)(torch.tensor([[0.99, 0.01]] * 5))
    assert result.epistemic.tolist() == [0, 0]


def test_a_sigmoid_equals_a_two_class_softmax():
    samples = logits(8, 1, 4, 4)
    options = {"reduction": "summary", "entropy": True}
    one = SoftmaxVarianceDecomposition("sigmoid", **options)(samples)
    two = SoftmaxVarianceDecomposition("softmax", **options)(torch.cat([torch.zeros_like(samples), samples], dim=1))
    for name, map_ in one.maps().items():
        torch.testing.assert_close(map_, two.maps()[name][-1:])


def test_sigmoid_channels_are_correlated_only_through_the_weights():
    samples = logits(9, 3, 1)
    result = SoftmaxVarianceDecomposition("sigmoid", "full")(samples)
    p = samples.sigmoid()[..., 0].numpy()
    np.testing.assert_allclose(result.aleatoric[..., 0], np.diag((p * (1 - p)).mean(axis=0)), atol=1e-12)
    np.testing.assert_allclose(result.epistemic[..., 0], np.cov(p.T, bias=True), atol=1e-12)


def test_entropies_match_scipy():
    samples = logits(7, 4, 5)
    p = softmax(samples.numpy(), axis=1)
    result = SoftmaxVarianceDecomposition(entropy=True)(samples)
    predictive, expected = entropy(p.mean(axis=0), axis=0), entropy(p, axis=1).mean(axis=0)
    np.testing.assert_allclose(result.predictive_entropy[0], predictive)
    np.testing.assert_allclose(result.expected_entropy[0], expected)
    np.testing.assert_allclose(result.mutual_information[0], predictive - expected)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scale", [1e-3, 10, 1e5])
def test_maps_are_finite_never_negative_and_add_up(activation, dtype, scale):
    samples = logits(6, 3, 200, scale=scale).to(dtype)
    result = SoftmaxVarianceDecomposition(activation, entropy=True, from_logits=True)(samples)
    for map_ in result.maps().values():
        assert map_.dtype == torch.float32
        assert map_.isfinite().all()
        assert (map_ >= 0).all()
    torch.testing.assert_close(result.total, result.mean * (1 - result.mean))
    torch.testing.assert_close(result.expected_entropy + result.mutual_information, result.predictive_entropy)


def test_a_tiny_variance_beside_a_large_mean_survives_float32():
    p = (0.9 + 1e-4 * logits(50, 1, 100, scale=1)).float()
    result = SoftmaxVarianceDecomposition("sigmoid", from_logits=False)(p)
    np.testing.assert_allclose(result.epistemic, p.double().var(dim=0, correction=0), rtol=1e-2)


def test_a_generator_of_samples_is_not_held_in_memory():
    references, most_alive = [], []

    def stream():
        for seed in range(20):
            sample = logits(3, 4, seed=seed)
            references.append(weakref.ref(sample))
            most_alive.append(sum(reference() is not None for reference in references))
            yield sample

    SoftmaxVarianceDecomposition()(stream())
    assert max(most_alive) <= 3


def test_the_dictionary_form_keeps_geometry_and_its_input():
    affine = torch.diag(torch.tensor([2.0, 3, 4, 1], dtype=torch.float64))
    samples = [MetaTensor(logits(3, 2, 2, 2, seed=seed), affine=affine) for seed in range(3)]
    before = torch.stack(samples).clone()
    output = SoftmaxVarianceDecompositiond("pred")({"pred": samples})
    assert set(output) == {"pred", "pred_mean", "pred_aleatoric", "pred_epistemic"}
    assert torch.equal(output["pred_epistemic"].affine, affine)
    assert torch.equal(torch.stack(samples), before)


@pytest.mark.parametrize(
    ("options", "samples", "advice"),
    [
        ({}, logits(1, 3, 4), "at least 2 samples"),
        ({}, logits(4, 1, 4), 'activation="sigmoid"'),
        ({}, logits(4, 3, 4).softmax(dim=1), "from_logits=False"),
        ({"from_logits": False}, logits(4, 3, 4), "not softmax probabilities"),
        ({}, [logits(3, 4), logits(3, 5)], "differ in shape"),
    ],
)
def test_samples_that_would_give_a_wrong_map_are_refused(options, samples, advice):
    with pytest.raises(InputError, match=advice):
        SoftmaxVarianceDecomposition(**options)(samples)


def test_nan_is_reported():
    samples = logits(3, 2, 4)
    samples[1, 0, 2] = torch.nan
    with pytest.raises(SamplingError, match="NaN"):
        SoftmaxVarianceDecomposition()(samples)
