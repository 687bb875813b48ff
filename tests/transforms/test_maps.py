import pytest
import torch
from helpers import dropout_net
from monai.data import MetaTensor, decollate_batch, list_data_collate

from monai_uq import InputError, LabelFromProbabilityd, MCDropoutInferer, UnpackUncertaintyd

IMAGE = MetaTensor(torch.randn(1, 4, 5, 6, generator=torch.Generator().manual_seed(0)), affine=2 * torch.eye(4))


@pytest.mark.parametrize(("num_classes", "expected"), [(2, lambda map_: map_[1]), (3, lambda map_: map_.sum(dim=0))])
@pytest.mark.parametrize("collated", [False, True])
def test_the_summary_is_the_foreground_of_two_classes_and_the_trace_of_more(num_classes, expected, collated):
    inferer, network = MCDropoutInferer(3, seed=0), dropout_net(out_channels=num_classes)
    batch = inferer(list_data_collate([IMAGE]) if collated else IMAGE[None], network)
    item = UnpackUncertaintyd()({"pred": decollate_batch(batch)[0] if collated else batch[0]})
    result = inferer.predict(IMAGE.as_tensor()[None], network)
    torch.testing.assert_close(item["epistemic"].as_tensor()[0], expected(result.epistemic[0]))
    torch.testing.assert_close(item["prob"].as_tensor(), result.mean[0])
    assert torch.equal(item["epistemic"].affine, IMAGE.affine)


def test_a_prediction_without_maps_is_refused():
    with pytest.raises(InputError, match="first in the postprocessing"):
        UnpackUncertaintyd()({"pred": IMAGE})


def test_labels_take_the_data_sets_values():
    probabilities = torch.tensor([[0.8, 0.1, 0.2], [0.1, 0.7, 0.3], [0.1, 0.2, 0.5]])
    assert LabelFromProbabilityd(label_values=[0, 4, 2])({"prob": probabilities})["seg"].tolist() == [[0, 2, 4]]
    assert LabelFromProbabilityd(label_values=[0, 9])({"prob": probabilities[:1]})["seg"].tolist() == [[9, 0, 0]]


def test_sigmoid_channels_each_give_a_mask():
    prediction = MCDropoutInferer(3, activation="sigmoid")(IMAGE[None], dropout_net())[0]
    item = LabelFromProbabilityd()(UnpackUncertaintyd()({"pred": prediction}))
    assert torch.equal(item["seg"].bool(), prediction > 0)
