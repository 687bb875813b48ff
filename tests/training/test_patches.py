import numpy as np
import pytest
import torch

from monai_uq import InputError, LesionPatchDataset


def case(lesion=True):
    label = torch.zeros(1, 40, 40, 40)
    label[:, 2:4, 30:32, 20:22] = float(lesion)
    return {"image": 1 + label.expand(2, -1, -1, -1), "label": label}


@pytest.mark.parametrize("near", ["voxels", "box"])
@pytest.mark.parametrize("fraction", [0.2, 0.6])
def test_the_asked_share_of_patches_holds_lesion(near, fraction):
    dataset = LesionPatchDataset([case(), case(lesion=False)], (8, 8, 8), 200, near)
    torch.manual_seed(0)
    patches = [dataset[index] for index in dataset.balanced_sampler(fraction, 2000)]
    assert np.mean([patch["label"].any().item() for patch in patches]) == pytest.approx(fraction, abs=0.04)
    assert all(torch.equal(patch["image"], 1 + patch["label"].expand(2, 8, 8, 8)) for patch in patches)


def test_training_with_no_lesion_at_all_is_refused():
    with pytest.raises(InputError, match="No training case has a lesion"):
        LesionPatchDataset([case(lesion=False)], (8, 8, 8), 10).balanced_sampler(0.5, 10)
