"""Large saved probabilities of many classes are read class by class, and give what holding all of them gives."""

from contextlib import closing

import nibabel as nib
import numpy as np
import pytest
from helpers import load, read_table, refusal, save
from scipy import ndimage, special

import monai_uq
from monai_uq.io.class_files import ClassFile

NUM_CLASSES, SHAPE = 20, (19, 17, 9)
# Its axes run towards the back, the left and the head, so that nnU-Net's turn to RAS swaps and flips them.
AFFINE = np.array([[0, -1.2, 0, 9], [-0.9, 0, 0, 7], [0, 0, 2.0, -4], [0, 0, 0, 1]])


def softmax_of(member):
    """Return (X, Y, Z, K). The members share smooth logits, and each adds its own."""
    fields = [np.random.default_rng(seed).normal(size=(*SHAPE, NUM_CLASSES)) for seed in (99, member)]
    logits = ndimage.gaussian_filter(300 * fields[0] + 50 * fields[1], (2, 2, 1, 0))
    logits[[0, -1], :, :, 0] += 200
    return special.softmax(logits, axis=-1).astype(np.float32)


def write_member(folder, member, form):
    image = nib.Nifti1Image(softmax_of(member), AFFINE)
    folder.mkdir(parents=True)
    if form in ("npz", "npz in RAS"):
        save(folder / "ct.nii.gz", softmax_of(member).argmax(axis=-1).astype(np.uint8), AFFINE)
        array = np.asarray((image if form == "npz" else nib.as_closest_canonical(image)).dataobj)
        np.savez_compressed(folder / "ct.npz", probabilities=np.ascontiguousarray(array.T))
        return
    if form == "labels":
        image = nib.Nifti1Image(softmax_of(member).argmax(axis=-1).astype(np.uint8), AFFINE)
    elif form == "8 bits":
        image = nib.Nifti1Image((softmax_of(member) * 255).round().astype(np.uint8), AFFINE)
        image.header.set_slope_inter(1 / 255, 0)
    elif form == "turned":
        image = image.as_reoriented([[2, -1], [0, 1], [1, -1]])
    elif form == "coarse crop":
        image = image.slicer[2:-2:2, 1:, :]
    nib.save(image, folder / "ct.nii.gz")


def write_case(folder, forms):
    for member, form in enumerate(forms):
        write_member(folder / "saved" / f"member_{member}", member, form)
    return folder / "saved", save(folder / "ct.nii.gz", np.random.default_rng(0).normal(size=SHAPE), AFFINE)


@pytest.fixture
def take_as_large(monkeypatch):
    def switch():
        monkeypatch.setattr("monai_uq.uncertainty.top_classes.MAX_DENSE_VALUES", 0)
        monkeypatch.setattr("monai_uq.models.saved_probabilities.BLOCK_VOXELS", 1000)
        monkeypatch.setattr("monai_uq.io.nifti.BLOCK_VOXELS", 300)
        # All classes of a file at once would be refused.
        monkeypatch.setenv("MONAI_UQ_MAX_VOXELS", "4000")

    return switch


@pytest.mark.parametrize(
    "forms",
    [
        ["npz in RAS"],
        pytest.param(["turned", "turned", "npz"], marks=pytest.mark.slow),
        pytest.param(["8 bits"], marks=pytest.mark.slow),
        pytest.param(["nifti", "8 bits", "npz in RAS"], marks=pytest.mark.slow),
        pytest.param(["coarse crop", "nifti"], marks=pytest.mark.slow),
        pytest.param(["labels", "npz"], marks=pytest.mark.slow),
    ],
    ids=", ".join,
)
def test_the_labels_maps_and_volumes_are_those_of_all_classes(forms, tmp_path, take_as_large):
    saved, image = write_case(tmp_path, forms)
    dense = monai_uq.predict(saved, image, tmp_path / "dense").output_dir
    mean = monai_uq.assess(saved, image).prediction.map("prob") if "labels" not in forms else None
    left_out = 0 if mean is None else 1 - mean.as_tensor().topk(4, dim=0).values.sum(dim=0).numpy()
    take_as_large()
    top = monai_uq.predict(saved, image, tmp_path / "top").output_dir
    names = [sorted(path.name for path in (run / "ct").iterdir()) for run in (dense, top)]
    assert names[0] == names[1]
    assert ("ct_epistemic.nii.gz" in names[0]) == (len(forms) > 1)
    for name, tolerance in (("seg", 0), ("epistemic", 0.002), ("aleatoric", 0.002 + left_out)):
        if f"ct_{name}.nii.gz" in names[0]:
            expected, actual = (load(run / "ct" / f"ct_{name}.nii.gz") for run in (dense, top))
            assert expected.max() > 0.1
            assert (abs(expected.astype(float) - actual) <= tolerance).all()
    for expected, actual in zip(*(read_table(run / "structures.csv") for run in (dense, top)), strict=True):
        for column in ("confidence", "volume_ml", "volume_ml_spread"):
            assert float(actual[column]) == pytest.approx(float(expected[column]), rel=0.01, abs=0.004), column


def test_each_file_is_read_once_but_for_a_first_look_at_its_background(tmp_path, take_as_large, monkeypatch):
    saved, image = write_case(tmp_path, ["nifti", "npz"])
    take_as_large()
    counts, read = [], ClassFile.read
    monkeypatch.setattr(ClassFile, "read", lambda file, count: counts.append(count) or read(file, count))
    monai_uq.assess(saved, image)
    assert sum(counts) == 2 * (NUM_CLASSES + 1) * np.prod(SHAPE)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("nan", "neither labels nor"), ("overlap", "no softmax"), ("cut", "cannot be read"), ("far", "outside its image")],
)
def test_a_fault_late_in_the_file_is_refused(fault, words, tmp_path, take_as_large):
    saved, image = write_case(tmp_path, [])
    values, affine = softmax_of(0), AFFINE + (fault == "far") * np.outer([500, 0, 0, 0], [0, 0, 0, 1])
    values[5, 5, 5, -2:] = {"nan": np.nan, "overlap": 0.9}.get(fault, values[5, 5, 5, -2:])
    path = save(saved / "ct.nii.gz", values, affine)
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:-6])
    take_as_large()
    message = refusal(monai_uq.assess, saved, image)
    assert words in message
    assert str(path) in message


@pytest.mark.parametrize("save_archive", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), ("<f2", "C"), (">f8", "F")])
def test_an_archive_gives_what_numpy_loads_and_shows_damage(save_archive, dtype, order, tmp_path):
    path, values = tmp_path / "a.npz", np.random.default_rng(0).random((3, 50, 60, 70)).astype(dtype, order=order)
    save_archive(path, probabilities=values)

    def read_all():
        with closing(ClassFile(path)) as file:
            volumes = [file.read_volume() for _ in range(file.num_classes)]
            file.verify()
        return np.concatenate(volumes)

    assert np.array_equal(read_all(), values.astype(np.float32).transpose(0, 3, 2, 1))
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    path.write_bytes(damaged)
    assert f"{path}: cannot be read" in refusal(read_all)


@pytest.mark.slow
def test_they_are_scored_alike(tmp_path, take_as_large):
    saved, image = write_case(tmp_path, ["npz", "nifti"])
    save(tmp_path / "data" / "images" / "ct.nii.gz", load(image), AFFINE)
    save(tmp_path / "data" / "labels" / "ct.nii.gz", softmax_of(5).argmax(axis=-1).astype(np.uint8), AFFINE)
    dense = monai_uq.evaluate(saved, tmp_path / "data", tmp_path / "dense")
    take_as_large()
    top = monai_uq.evaluate(saved, tmp_path / "data", tmp_path / "top")
    for name in ("mean_dice", "brier", "nll", "ece", "error_auroc"):
        assert top.summary[name] == pytest.approx(dense.summary[name], rel=0.05), name


@pytest.mark.slow
def test_channels_that_do_not_add_up_are_not_taken_for_a_softmax(tmp_path, take_as_large, monkeypatch):
    saved, image = write_case(tmp_path, [])
    save(saved / "ct.nii.gz", np.sqrt(softmax_of(0)[..., 1:]), AFFINE)
    take_as_large()
    monkeypatch.delenv("MONAI_UQ_MAX_VOXELS")
    prediction = monai_uq.assess(saved, image).prediction
    assert (prediction.activation, len(prediction.regions)) == ("sigmoid", NUM_CLASSES - 1)
