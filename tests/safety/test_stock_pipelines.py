"""Pipelines of MONAI's own steps, after which the metadata no longer describes the file."""

import monai
import nibabel as nib
import nrrd
import numpy as np
import pytest
from helpers import refusal, save
from monai import transforms as mt
from monai.data import DataLoader, ITKReader, NibabelReader, NrrdReader, PersistentDataset, decollate_batch
from pipelines import AFFINE, Threshold, block, loading, predicted

import monai_uq

BOTH = ["t2", "adc"]
PIPELINES = {
    "canonical": [loading(reader=NibabelReader(as_closest_canonical=True))],
    "matched": [loading(["image", "other"]), mt.ResampleToMatchd("image", "other")],
    "joined": [loading(BOTH), mt.Spacingd(BOTH, (0.4, 0.4, 2.5)), mt.ConcatItemsd(BOTH, "image")],
    "array": [mt.LoadImaged("image")],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_label_lies_on_the_files_own_grid(name, tmp_path):
    scan, preprocessing = save(tmp_path / "scan.nii.gz", block(), AFFINE), mt.Compose(PIPELINES[name])
    wider = AFFINE @ nib.affines.from_matvec(np.diag([-0.5, 0.5, 1]), [35.25, -2.25, -1])
    item = {"t2": str(scan), "adc": str(scan), "other": str(save(tmp_path / "other.nii", np.ones((76, 70, 22)), wider))}
    if name == "array":
        scan = tmp_path / "scan.npy"
        np.save(scan, block()[None])
    monai_uq.SaveUncertaintyd(preprocessing, tmp_path / "out")(predicted(scan, preprocessing, item=item))
    seg = nib.load(tmp_path / "out" / "scan" / "scan_seg.nii.gz")
    np.testing.assert_array_equal(seg.get_fdata(), block() > 0.5)
    np.testing.assert_allclose(seg.affine, np.eye(4) if name == "array" else AFFINE, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (ITKReader, {"reverse_indexing": True}),
        (ITKReader, {"affine_lps_to_ras": False}),
        (NrrdReader, {"index_order": "C"}),
    ],
)
def test_a_reader_whose_affine_misleads_is_refused_on_a_cube_too(kind, option, tmp_path):
    scan = tmp_path / "scan.nrrd"
    nrrd.write(
        str(scan), block((32, 32, 32)), {"space": "LPS", "space directions": np.eye(3), "space origin": [1, 2, 3]}
    )
    preprocessing = mt.Compose([loading(reader=kind(**option))])
    saver = monai_uq.SaveUncertaintyd(preprocessing, tmp_path / "out")
    # With reversed indexing, MONAI's reader can return memory that ITK has freed, so another one gives the voxels.
    assert f"with {next(iter(option))}=" in refusal(saver, predicted(scan, mt.Compose([loading()])))


@pytest.mark.parametrize("before", [[mt.Activationsd("pred", sigmoid=True)], []])
def test_a_softmax_is_refused_where_the_postprocessing_takes_each_channel_by_itself(before, tmp_path):
    scan, preprocessing = save(tmp_path / "scan.nii.gz", block(), AFFINE), mt.Compose([loading()])
    postprocessing = mt.Compose([*before, mt.AsDiscreted("pred", threshold=0.6)])
    saver = monai_uq.SaveUncertaintyd(preprocessing, tmp_path / "out", postprocessing)
    assert 'activation="sigmoid"' in refusal(saver, predicted(scan, preprocessing))
    assert saver(predicted(scan, preprocessing, activation="sigmoid"))["pred"][1].sum() == 480


def test_a_plain_tensor_is_told_its_cause(tmp_path):
    scan = save(tmp_path / "scan.nii.gz", block(), AFFINE)
    preprocessing = mt.Compose([loading(), mt.EnsureTyped("image", track_meta=False)])
    saver, item = monai_uq.SaveUncertaintyd(preprocessing, tmp_path / "out"), predicted(scan, preprocessing)
    assert "track_meta=False in step 2" in refusal(saver, item)
    assert "as a dictionary" in refusal(saver, item["pred"])


def test_an_own_flip_of_a_sequence_before_the_join_is_refused(tmp_path):
    scan = save(tmp_path / "scan.nii.gz", block(), AFFINE)
    steps = mt.Compose([loading(BOTH), mt.Lambdad(BOTH, lambda image: image.flip(1)), mt.ConcatItemsd(BOTH, "image")])
    item = predicted(scan, steps, item=dict.fromkeys(BOTH, str(scan)))
    assert "moves the voxels" in refusal(monai_uq.SaveUncertaintyd(steps, tmp_path / "out"), item)


@pytest.mark.skipif(monai.__version__ == "1.5.0", reason="its cache always keeps the metadata")
def test_a_cache_without_metadata_is_named_and_its_advice_works(tmp_path):
    items, steps = [{"image": str(save(tmp_path / "scan.nii.gz", block(), AFFINE))}], mt.Compose([loading()])

    def second_run(cache, **options):
        dataset = PersistentDataset(items, steps, tmp_path / cache, **options)
        dataset[0]
        (batch,) = DataLoader(dataset)
        batch["pred"] = monai_uq.MCDropoutInferer(2)(batch["image"], Threshold())
        return monai_uq.SaveUncertaintyd(steps, tmp_path / "out")(decollate_batch(batch)[0])["row"]

    assert "track_meta=True" in refusal(second_run, "plain")
    assert second_run("tracked", track_meta=True, weights_only=False)["volume_ml_1"] == pytest.approx(0.768)
