"""Each bundle's own weights and calibration, with every option that adds an output."""

import nibabel as nib
import pytest
from gpu_runs import (
    EVERY_OUTPUT,
    HALF_ON_THE_GPU,
    OF_VOXELS,
    assert_ran_on_the_gpu,
    assert_tempered,
    assert_variances_add_up,
    maps_of,
)
from helpers import load, read_table, run_bundle, save

import monai_uq
from monai_uq.cli import main

pytestmark = pytest.mark.slow


def write_dark_organs(folder, num_cases):
    """Weights that have learnt real hippocampi find something only in an organ that is darker than its surroundings."""
    for path in monai_uq.write_organ_phantoms(folder, num_cases).glob("imagesTr/*"):
        save(path, 270 - load(path))
    return folder


WRITERS = {
    "hippocampus_uq": write_dark_organs,
    "lung_nodule_uq": monai_uq.write_picture_phantoms,
    "hippocampus_surface_ppca": monai_uq.write_organ_phantoms,
    "cardiac_contour_ppca": monai_uq.write_heart_phantoms,
}


@pytest.mark.parametrize("bundle", WRITERS)
def test_they_are_scored_with_every_output(bundle, layers_seen, tmp_path):
    data, out = WRITERS[bundle](tmp_path / "data", 1), tmp_path / "out"
    options = ["--section", "all", "--min_dice", "0.7", *EVERY_OUTPUT, *(OF_VOXELS if bundle.endswith("_uq") else [])]
    main(["evaluate", bundle, str(data), "--output_dir", str(out), *options])
    assert_ran_on_the_gpu(out)
    assert HALF_ON_THE_GPU in layers_seen
    (row,) = read_table(out / "cases.csv")
    # Only a calibration can say that a phantom is unlike its scans.
    assert (row["interval_level"], row["decision"]) == ("0.9", "review")
    assert float(row["familiarity"]) < 0.1
    assert {"seg", "outline_2"} <= maps_of(out, row["case"])
    if bundle.endswith("_uq"):
        assert_tempered(out)
        assert_variances_add_up(out, row["case"])
        assert "mutual_information" in maps_of(out, row["case"])
        assert all(0 <= float(lesion["confidence"]) <= 1 for lesion in read_table(out / "lesions.csv"))
        assert read_table(out / "lesions.csv")


def test_the_inference_config_gives_what_the_cpu_does(layers_seen, tmp_path):
    images, sizes = monai_uq.write_picture_phantoms(tmp_path / "data", 1) / "images", {}
    for device in ("cuda", "cpu"):
        layers_seen.clear()
        run_bundle("lung_nodule_uq", "inference", dataset_dir=images, output_dir=tmp_path / device, device=device)
        assert {place for place, _ in layers_seen} == {device}
        (row,) = read_table(tmp_path / device / "cases.csv")
        sizes[device] = [float(row[name]) for name in ("pixels_1", "aleatoric", "confidence")]
    assert sizes["cuda"] == pytest.approx(sizes["cpu"], rel=0.05)


@pytest.mark.parametrize("source", ["augmentation", "ensemble"])
def test_the_configs_of_other_sources(source, layers_seen, tmp_path):
    images, out = monai_uq.write_picture_phantoms(tmp_path / "data", 1) / "images", tmp_path / "out"
    shipped = monai_uq.bundle_path("lung_nodule_uq") / "models" / "model.pt"
    spec = monai_uq.read_spec(shipped)
    network = monai_uq.load_weights(monai_uq.build_network(spec), shipped)
    next(network.parameters()).data += 0.01
    monai_uq.save_weights(network, spec, tmp_path / "other.pt")
    options = {"checkpoints": [str(shipped), str(tmp_path / "other.pt")]} if source == "ensemble" else {}
    run_bundle("lung_nodule_uq", "inference", source, dataset_dir=images, output_dir=out, entropy=True, **options)
    assert_ran_on_the_gpu(out)
    assert HALF_ON_THE_GPU in layers_seen
    assert source in nib.load(out / "phantom_000" / "phantom_000_epistemic.nii.gz").header["descrip"].item().decode()
    assert_variances_add_up(out, "phantom_000")
