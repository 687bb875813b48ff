import json
import shutil
import subprocess

import nibabel as nib
import numpy as np
import pydicom
import pytest
from archives import needs, running_orthanc
from helpers import dropout_net, load, noise, oblique_affine, read_table, refusal, save
from monai.transforms import Compose, EnsureChannelFirstd, LoadImaged, NormalizeIntensityd, Orientationd
from nibabel.affines import apply_affine
from scan_files import TO_LPS, write_enhanced, write_series
from scipy.ndimage import gaussian_filter
from scipy.special import softmax
from studies import write_members, write_study

import monai_uq
from monai_uq.cli import main

pytest.importorskip("highdicom")

# An odd number of pixels, so that frames of bits begin within a byte.
SHAPE, NAMES = (13, 11, 6), ["Kidney_L", "4=Gefäß", "lesion"]
SCAN, AFFINE = noise(*SHAPE).round(), oblique_affine() @ np.diag([-1, 1, 1, 1])
TILTED = AFFINE @ [[1, 0, 0, 0], [0, 1, 0.5, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
SERIES = {
    "oblique": (AFFINE, {}),
    "reversed": (oblique_affine(), {}),
    "tilted": (TILTED, {}),
    "enhanced": (AFFINE, {"write": write_enhanced}),
    "a series a slice": (AFFINE, {"SeriesInstanceUID": lambda z: f"1.2.{z + 1}"}),
    "anonymised": (AFFINE, {"FrameOfReferenceUID": None, "PatientSex": "U", "PatientBirthDate": "00000000"}),
}


def saved_members(folder, affine, case="scan", are_exclusive=True):
    for member in range(2):
        logits = gaussian_filter(noise(*SHAPE, 4, seed=member) - 100, (1, 1, 1, 0))
        probabilities = softmax(logits, axis=3) if are_exclusive else 1 / (1 + np.exp(-logits[..., 1:]))
        save(folder / f"member{member}" / f"{case}.nii.gz", probabilities, affine)
    return folder


def predicted(tmp_path, kind="oblique", are_exclusive=True):
    affine, tags = SERIES[kind]
    series, saved = write_series(tmp_path / "scan", SCAN, affine, **tags), tmp_path / "saved"
    saved_members(saved, affine, are_exclusive=are_exclusive)
    monai_uq.predict(saved, series, tmp_path / "out", labels=NAMES, formats=["nifti", "dicom"])
    return tmp_path / "out" / "scan"


def frames_beside(path, nifti):
    """Each frame's groups and pixels, and the NIfTI map's values at those pixels' places in the world."""
    tags, image = pydicom.dcmread(path), nib.load(nifti)
    shared = tags.SharedFunctionalGroupsSequence[0]
    along_row, along_column = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    row_mm, column_mm = shared.PixelMeasuresSequence[0].PixelSpacing
    rows, columns = np.indices((tags.Rows, tags.Columns))[..., None]
    frames = tags.pixel_array.reshape(-1, tags.Rows, tags.Columns)
    for groups, pixels in zip(tags.PerFrameFunctionalGroupsSequence, frames, strict=True):
        world = columns * column_mm * along_row + rows * row_mm * along_column
        world += np.array(groups.PlanePositionSequence[0].ImagePositionPatient)
        voxels = apply_affine(np.linalg.inv(TO_LPS @ image.affine), world)
        np.testing.assert_allclose(voxels, voxels.round(), atol=1e-3)
        yield groups, pixels, load(nifti)[tuple(np.moveaxis(voxels.round().astype(int), -1, 0))]


def assert_same_results(folder, values=(1, 4, 5)):
    case, count = folder.name, 0
    for groups, pixels, expected in frames_beside(folder / f"{case}_seg.dcm", folder / f"{case}_seg.nii.gz"):
        number = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber if values[1:] else 1
        mask = expected[..., number - 1] if expected.ndim == 3 else expected == values[number - 1]
        np.testing.assert_array_equal(pixels, mask)
        count += pixels.sum()
    assert count == np.count_nonzero(load(folder / f"{case}_seg.nii.gz")) > 0
    for nifti in (*folder.glob("*_aleatoric.nii.gz"), *folder.glob("*_epistemic.nii.gz")):
        frames = list(frames_beside(nifti.with_name(nifti.name.replace(".nii.gz", ".dcm")), nifti))
        assert sum(pixels.size for _, pixels, _ in frames) == load(nifti).size
        for _, pixels, expected in frames:
            np.testing.assert_array_equal(pixels, expected)


def assert_valid(folder):
    for path in sorted(folder.glob("*.dcm")):
        told = subprocess.run([needs("dciodvfy"), path], capture_output=True, text=True, errors="replace").stderr
        assert {"Segmentation", "ParametricMap"} & set(told.splitlines()), told
        assert not [line for line in told.splitlines() if "Error" in line], told


@pytest.mark.filterwarnings("ignore:Invalid value for VR DA")
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "tilted" else pytest.mark.slow) for kind in SERIES]
)
def test_every_frame_lies_on_the_image_that_it_refers_to(tmp_path, kind):
    folder, position_of = predicted(tmp_path, kind), {}
    assert_same_results(folder)
    sources = list(map(pydicom.dcmread, (tmp_path / "scan").iterdir()))
    for tags in sources:
        places = [groups.PlanePositionSequence[0] for groups in tags.get("PerFrameFunctionalGroupsSequence", ())]
        for number, place in enumerate(places, start=1) if places else [(None, tags)]:
            position_of[tags.SOPClassUID, tags.SOPInstanceUID, number] = place.ImagePositionPatient
    assert len(list(folder.glob("*.dcm"))) == 3
    for result in map(pydicom.dcmread, folder.glob("*.dcm")):
        assert (result.PatientName, result.StudyInstanceUID) == ("Müller^Zoë", sources[0].StudyInstanceUID)
        assert {
            (series.SeriesInstanceUID, image.ReferencedSOPInstanceUID)
            for series in result.ReferencedSeriesSequence
            for image in series.ReferencedInstanceSequence
        } == {(tags.SeriesInstanceUID, tags.SOPInstanceUID) for tags in sources}
        for groups in result.PerFrameFunctionalGroupsSequence:
            (source,) = groups.DerivationImageSequence[0].SourceImageSequence
            key = source.ReferencedSOPClassUID, source.ReferencedSOPInstanceUID, source.get("ReferencedFrameNumber")
            assert groups.PlanePositionSequence[0].ImagePositionPatient == position_of[key]
    assert_valid(folder)


def test_segments_overlap_and_carry_names_codes_and_the_verdict(tmp_path):
    folder = predicted(tmp_path, are_exclusive=False)
    assert_same_results(folder)
    tags = pydicom.dcmread(folder / "scan_seg.dcm")
    assert tags.SegmentsOverlap == "YES"
    assert [segment.SegmentLabel for segment in tags.SegmentSequence] == ["Kidney_L", "Gefäß", "lesion"]
    kinds = [segment.SegmentedPropertyTypeCodeSequence[0] for segment in tags.SegmentSequence]
    assert [kind.CodeValue for kind in kinds] == ["64033007", "85756007", "52988006"]
    assert kinds[0].SegmentedPropertyTypeModifierCodeSequence[0].CodeMeaning == "Left"
    assert "review" in tags.SeriesDescription
    assert tags.ImageComments.startswith("Verdict: review. There is no calibration")
    assert_valid(folder)


@pytest.mark.slow
def test_a_calibrated_verdict_is_that_of_the_tables(tmp_path):
    saved, data = write_members(tmp_path / "saved", 2, range(11)), write_study(tmp_path / "data", range(11))
    calibration = monai_uq.calibrate(saved, data, tmp_path / "fit", confidence=0.5).calibration
    image = nib.load(data / "images" / "case03.nii.gz")
    series = write_series(tmp_path / "case03", (1000 * image.get_fdata()).round(), image.affine)
    (row,) = monai_uq.predict(saved, series, tmp_path / "out", calibration, formats="dicom").rows
    tags = pydicom.dcmread(tmp_path / "out" / "case03" / "case03_seg.dcm")
    assert tags.ImageComments.startswith(f"Verdict: {row['decision']}, expected Dice {row['expected_dice']:.2f} ")
    for segment, own in zip(tags.SegmentSequence, read_table(tmp_path / "out" / "structures.csv"), strict=True):
        assert segment.SegmentDescription.startswith(f"expected Dice {float(own['expected_dice']):.2f}")
    assert_valid(tmp_path / "out" / "case03")


@pytest.mark.slow
def test_a_scan_in_which_nothing_is_found_gets_an_empty_segmentation(tmp_path):
    save(tmp_path / "saved" / "scan.nii.gz", np.zeros(SHAPE, np.uint8), AFFINE)
    series = write_series(tmp_path / "scan", SCAN, AFFINE)
    monai_uq.predict(tmp_path / "saved", series, tmp_path / "out", labels=NAMES, formats="dicom")
    (path,) = (tmp_path / "out" / "scan").glob("*.dcm")
    tags = pydicom.dcmread(path)
    assert (tags.NumberOfFrames, len(tags.SegmentSequence), tags.pixel_array.any()) == (1, 3, False)
    assert_valid(path.parent)


def test_other_input_and_other_formats_are_refused_before_any_work(tmp_path, monkeypatch):
    saved, scans = saved_members(tmp_path / "saved", AFFINE), write_series(tmp_path / "in" / "a", SCAN, AFFINE).parent
    save(scans / "scan.nii.gz", SCAN, AFFINE)
    options = {"model": dropout_net(), "images": scans, "output_dir": tmp_path / "out"}
    assert "scan.nii.gz: is no DICOM series" in refusal(monai_uq.predict, **options, formats="dicom")
    assert "'stl' is no format" in refusal(monai_uq.predict, saved, scans, tmp_path / "out", formats=["stl"])
    monkeypatch.setattr(pydicom, "__version__", "2.4.5")
    assert "needs highdicom and pydicom 3" in refusal(monai_uq.predict, **options, formats="dicom")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_files_are_resumed_and_never_replace_anothers(tmp_path):
    folder, out = predicted(tmp_path), tmp_path / "out"
    first_uid = pydicom.dcmread(folder / "scan_seg.dcm").SOPInstanceUID

    def kept(*formats, labels=NAMES):
        arguments = ["predict", tmp_path / "saved", tmp_path / "scan", "--output_dir", out, "--labels", *labels]
        main(list(map(str, [*arguments, "--formats", *formats])))
        return json.loads((out / "run.json").read_bytes())["cases"]["kept"]

    assert kept("dicom") == 1
    (folder / "scan_epistemic.dcm").unlink()
    assert (kept("dicom"), kept("dicom", "slicer"), kept("slicer", "dicom")) == (0, 0, 1)
    assert pydicom.dcmread(folder / "scan_seg.dcm").SOPInstanceUID == first_uid
    shutil.rmtree(out / ".records")
    assert kept("dicom", "slicer", labels=["liver", *NAMES[1:]]) == 0
    assert pydicom.dcmread(folder / "scan_seg.dcm").SOPInstanceUID != first_uid
    for name in ("scan_seg.dcm", "scan_aleatoric.dcm", "scan.seg.nrrd"):
        theirs = tmp_path / name / "scan" / name
        theirs.parent.mkdir(parents=True)
        theirs.write_text("theirs")
        arguments = (tmp_path / "saved", tmp_path / "scan", tmp_path / name)
        assert "is not an output of monai_uq" in refusal(monai_uq.predict, *arguments, formats="dicom slicer")
        assert theirs.read_text() == "theirs"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["oblique", "reversed", "enhanced"])
def test_dcmqi_reads_back_the_same_voxels(tmp_path, kind):
    folder = predicted(tmp_path, kind)

    def converted(program, name):
        (tmp_path / name).mkdir()
        options = ["--inputDICOM", folder / f"scan_{name}.dcm", "--outputDirectory", tmp_path / name, "-t", "nii"]
        subprocess.run([needs(program), *options], check=True, capture_output=True)
        images = list(map(nib.load, sorted((tmp_path / name).glob("*.nii.gz"))))
        for image in images:
            np.testing.assert_allclose(image.affine, nib.load(folder / "scan_seg.nii.gz").affine, atol=1e-3)
        return [image.get_fdata() for image in images]

    numbers = np.searchsorted([0, 1, 4, 5], load(folder / "scan_seg.nii.gz"))
    np.testing.assert_array_equal(sum(converted("segimage2itkimage", "seg")), numbers)
    for name in ("aleatoric", "epistemic"):
        np.testing.assert_array_equal(*converted("paramap2itkimage", name), load(folder / f"scan_{name}.nii.gz"))


@pytest.fixture
def orthanc(tmp_path):
    with running_orthanc(tmp_path) as (ask, _):
        yield ask


@pytest.mark.slow
def test_orthanc_stores_the_results_with_their_study(tmp_path, orthanc):
    results = sorted(predicted(tmp_path).glob("*.dcm"))
    stored = [
        json.loads(orthanc("instances", path.read_bytes())) for path in (*(tmp_path / "scan").iterdir(), *results)
    ]
    assert {reply["Status"] for reply in stored} == {"Success"}
    (study,) = json.loads(orthanc("studies?expand"))
    assert study["PatientMainDicomTags"]["PatientName"] == "Müller^Zoë"
    series = json.loads(orthanc(f"studies/{study['ID']}/series"))
    assert sorted(one["MainDicomTags"]["Modality"] for one in series) == ["MR", "OT", "OT", "SEG"]
    assert orthanc(f"instances/{stored[-1]['ID']}/file") == results[-1].read_bytes()
    # The archive's own export, with our results in it, is one scan again.
    (tmp_path / "study.zip").write_bytes(orthanc(f"studies/{study['ID']}/archive"))
    shutil.unpack_archive(tmp_path / "study.zip", tmp_path / "export")
    (row,) = monai_uq.predict(tmp_path / "export", tmp_path / "export", tmp_path / "again", labels=NAMES).rows
    again = load(tmp_path / "again" / row["case"] / f"{row['case']}_seg.nii.gz")
    np.testing.assert_array_equal(again, load(tmp_path / "out" / "scan" / "scan_seg.nii.gz"))


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["none", None, "ITKReader", "PydicomReader"])
def test_a_network_with_any_reader_takes_a_tilted_cine_that_shares_its_folder(tmp_path, reader):
    cine = noise(*SHAPE, 2).round()
    export = write_series(tmp_path / "in", cine, TILTED, name="a{}")
    write_series(export, SCAN, AFFINE, name="b{}", SeriesDescription="T2")
    save(tmp_path / "converted.nii", cine[..., 1], TILTED)
    loader = [] if reader == "none" else [LoadImaged("image", reader), EnsureChannelFirstd("image")]
    steps = [Orientationd("image", "SRA", labels=None), NormalizeIntensityd("image")]
    model, plain = (monai_uq.open_model(dropout_net(), Compose(own), num_samples=2) for own in (loader + steps, steps))
    monai_uq.predict(model, export, tmp_path / "out", series="T1", formats="dicom")
    monai_uq.predict(plain, tmp_path / "converted.nii", tmp_path / "plain")
    folder = tmp_path / "out" / "in_T1_phase02"
    assert_same_results(folder, values=(1, 2))
    expected = load(tmp_path / "plain" / "converted" / "converted_prob.nii.gz")
    np.testing.assert_allclose(load(folder / "in_T1_phase02_prob.nii.gz"), expected, atol=1e-5)
    next(path for path in export.glob("b*") if pydicom.dcmread(path).TriggerTime == 2).unlink()
    assert "not evenly stacked" in refusal(monai_uq.predict, model, export, tmp_path / "gap", series="T2")


@pytest.mark.slow
@pytest.mark.parametrize("bundle", ["hippocampus_uq", "hippocampus_surface_ppca"])
def test_a_bundles_results_come_back_as_its_labels(real_data, tmp_path, bundle):
    image = nib.load(real_data / "Task04_Hippocampus" / "imagesTr" / "hippocampus_351.nii.gz")
    scan = (image.get_fdata() / image.get_fdata().max() * 1000).round()
    series = write_series(tmp_path / "scan", scan, image.affine, TriggerTime=None)
    model = monai_uq.open_model(bundle, num_samples=2)
    monai_uq.predict(model, series, tmp_path / "out", formats=["dicom", "slicer"])
    assert_same_results(tmp_path / "out" / "scan", values=(1, 2) if bundle == "hippocampus_uq" else (1,))
    assert_valid(tmp_path / "out" / "scan")
    (tmp_path / "list.csv").write_text("case,image,label\na,scan,out/scan/scan_seg.dcm\nb,scan,out/scan/scan.seg.nrrd")
    run = monai_uq.evaluate(model, tmp_path / "list.csv", tmp_path / "scored", formats="dicom")
    assert (len(run.rows), run.summary["mean_dice"]) == (2, pytest.approx(1, abs=1e-6))
    first, again = (pydicom.dcmread(tmp_path / name) for name in ("out/scan/scan_seg.dcm", "scored/b/b_seg.dcm"))
    np.testing.assert_array_equal(again.pixel_array, first.pixel_array)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
def test_each_phase_of_a_real_cine_refers_to_its_own_images(real_data, tmp_path):
    export = shutil.copytree(real_data / "sunnybrook_dicom" / "two_phases", tmp_path / "export" / "cine").parent
    model = monai_uq.open_model("cardiac_contour_ppca", num_samples=2)
    monai_uq.predict(model, export, tmp_path / "out", formats="dicom")
    sources = []
    for folder in sorted((tmp_path / "out").glob("cine_phase*")):
        assert_same_results(folder, values=(2, 3))
        tags = pydicom.dcmread(folder / f"{folder.name}_seg.dcm")
        sources.append({image.ReferencedSOPInstanceUID for image in tags.SourceImageSequence})
        tags.ManufacturerModelName = "a reader's program"
        tags.save_as(export / f"{len(sources)}.dcm")
    assert not set.intersection(*sources)
    run = monai_uq.evaluate(model, export, tmp_path / "scored")
    assert (len(run.rows), run.summary["mean_dice"]) == (2, pytest.approx(1, abs=1e-6))
