import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import load, noise, save
from monai.data import MetaTensor
from pipelines import loading, predicted

from monai_uq import InputError, LoadCased, SaveUncertaintyd
from monai_uq.io.map_files import write_map


def loaded(path):
    return LoadCased(["MRI"])({"image": path})["image"]


def test_channels_go_last_and_labels_stay_whole(tmp_path):
    image = loaded(save(tmp_path / "a.b.nii.gz", noise(3, 4, 5)))
    values = torch.rand(2, 3, 4, 5, dtype=torch.float64)
    maps = {"prob": values, "seg": torch.full((1, 3, 4, 5), 420)}
    for name, map_ in maps.items():
        write_map(MetaTensor(map_).copy_meta_from(image), tmp_path, "a.b", name)
    np.testing.assert_array_equal(load(tmp_path / "a.b" / "a.b_prob.nii.gz"), values.float().movedim(0, -1))
    np.testing.assert_array_equal(load(tmp_path / "a.b" / "a.b_seg.nii.gz"), np.full((3, 4, 5), 420))


def test_a_header_that_contradicts_itself_is_read_as_its_image_is(tmp_path):
    source = nib.Nifti1Image(noise(3, 4, 5), np.eye(4))
    source.header.set_zooms((1.5, 1.5, 10))
    nib.save(source, tmp_path / "heart.nii.gz")
    image = loaded(tmp_path / "heart.nii.gz")
    write_map(image, tmp_path, "heart", "map")
    saved = tmp_path / "heart" / "heart_map.nii.gz"
    np.testing.assert_array_equal(nib.load(saved).affine, nib.load(tmp_path / "heart.nii.gz").affine)
    assert loaded(saved).pixdim.tolist() == image.pixdim.tolist() == [1.5, 1.5, 10]


def test_no_case_overwrites_another(tmp_path):
    saver = SaveUncertaintyd(None, tmp_path / "out")
    saver(predicted(save(tmp_path / "a" / "t1.nii.gz", noise(3, 3, 3)), loading()))
    with pytest.raises(InputError, match="would overwrite"):
        saver(predicted(save(tmp_path / "b" / "T1.nii", noise(3, 3, 3)), loading()))


def test_a_case_name_cannot_leave_the_output_folder(tmp_path):
    item = predicted(save(tmp_path / "a.nii", noise(3, 3, 3)), loading(), item={"case": "../up"})
    with pytest.raises(InputError, match="plain name"):
        SaveUncertaintyd(None, tmp_path)(item)


def test_an_output_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"file.*cannot be written"):
        write_map(MetaTensor(torch.zeros(1, 2, 2, 2)), tmp_path / "file", "a", "map")
