"""A real Orthanc as the DICOMweb store. Voxels are compared by where they lie in the patient."""

import io
import json
import shlex
import shutil
import subprocess
from datetime import datetime, timedelta, timezone
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from archives import needs, running_orthanc
from helpers import load, oblique_affine, refusal, save
from label_apps import (
    OHIF,
    SLICER,
    TINY_TRAINING,
    ask,
    balance_classes,
    finished,
    free_port,
    ohif_segments,
    read_as_ohif_does,
    running_server,
    slicer_segments,
    small_app,
    start_app,
    update_json,
)
from nibabel.affines import apply_affine
from pydicom.uid import generate_uid
from scan_files import TO_LPS, write_enhanced, write_series

import monai_uq
from monai_uq.calibration.order import review_order
from monai_uq.cli import main
from monai_uq.label.prediction import BANDS
from monai_uq.label.writing import read_app

pytest.importorskip("monailabel.client")
SimpleITK = pytest.importorskip("SimpleITK")
pytestmark = pytest.mark.slow

# Its slices run against their normal, so the series is stacked the other way round than the arrays here.
AFFINE = oblique_affine((0.9, 1.0, 1.15))
AFFINE = AFFINE @ np.diag([-np.sign(np.linalg.det(AFFINE)), 1, 1, 1])
NAMES = ["anterior", "posterior"]


@pytest.fixture
def archive(tmp_path):
    with running_orthanc(tmp_path, dicomweb=True) as running:
        yield running


def send(orthanc, files):
    """Store a series' files, and return its UID."""
    for path in files:
        assert json.loads(orthanc("instances", path.read_bytes()))["Status"] == "Success"
    return str(pydicom.dcmread(path).SeriesInstanceUID)


def segmentations(orthanc):
    """All in the archive, the latest last."""
    query = json.dumps({"Level": "Instance", "Query": {"Modality": "SEG"}}).encode()
    files = [orthanc(f"instances/{name}/file") for name in json.loads(orthanc("tools/find", query))]
    return sorted(
        (pydicom.dcmread(io.BytesIO(file)) for file in files), key=lambda tags: tags.ContentDate + tags.ContentTime
    )


def on_the_phantom(points, values, shape, affine=AFFINE):
    """An array like the phantom's, with each value at its LPS point, which must be the centre of a voxel."""
    voxels = apply_affine(np.linalg.inv(TO_LPS @ affine), points)
    np.testing.assert_allclose(voxels, voxels.round(), atol=0.01)
    placed = np.zeros(shape, dtype=np.asarray(values).dtype)
    placed[tuple(voxels.round().astype(int).T)] = values
    return placed


def placed_file(path, shape):
    """A file's voxels, where ITK says that they lie."""
    image = SimpleITK.ReadImage(str(path))
    values, steps = SimpleITK.GetArrayFromImage(image).T, np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return on_the_phantom(np.argwhere(np.ones(values.shape)) @ steps.T + image.GetOrigin(), values.ravel(), shape)


def placed_segmentation(tags, shape, names=NAMES, affine=AFFINE):
    """A Segmentation's voxels, where its frames say that they lie, numbered by their segments' place in ``names``."""
    shared, points, values = tags.SharedFunctionalGroupsSequence[0], [], []
    steps = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3)).astype(float)
    steps *= np.array(shared.PixelMeasuresSequence[0].PixelSpacing, dtype=float)[::-1, None]
    name_of = {segment.SegmentNumber: segment.SegmentLabel for segment in tags.SegmentSequence}
    frames = tags.pixel_array.reshape(-1, tags.Rows, tags.Columns)
    for frame, groups in zip(frames, tags.PerFrameFunctionalGroupsSequence, strict=True):
        origin = np.array(groups.PlanePositionSequence[0].ImagePositionPatient, dtype=float)
        points.append(origin + np.argwhere(frame.T) @ steps)
        name = name_of[groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber]
        values += [1 + names.index(name)] * int(frame.sum())
    return on_the_phantom(np.concatenate(points), values, shape, affine)


def test_googles_credentials_go_to_googles_store_alone(tmp_path, monkeypatch):
    from monai_uq.label.archive import client_of

    login = {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}
    (tmp_path / "login.json").write_text(json.dumps(login))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))

    # Making a client sends no request.
    google, other = (client_of(f"https://{host}/dicomWeb") for host in ("a.googleapis.com", "a.googleapis.com.invalid"))

    assert google._session.credentials.client_id == "a"
    assert not hasattr(other._session, "credentials")


def test_the_whole_loop(archive, organ_weights, tmp_path, capsys):
    orthanc, url = archive
    # Neither a series' name nor its study says whose it is.
    patients = dict(zip(["a1", "b", "a2", "c", "d", "e1", "e2", "f", "g"], "ABACDEEFG", strict=True))
    data = monai_uq.write_organ_phantoms(tmp_path / "data", num_cases=len(patients), seed=7)
    uids, scans, truths = {}, {}, {}
    for name, path in zip(patients, sorted((data / "imagesTr").iterdir()), strict=True):
        scans[name], truths[name] = load(path).round(), load(data / "labelsTr" / path.name)
        series = write_series(tmp_path / name, scans[name], AFFINE, PatientID=f"MRN-{patients[name]}")
        uids[name] = send(orthanc, series.iterdir())
    lone_slice = send(orthanc, write_series(tmp_path / "lone", scans["g"][..., :1], AFFINE).iterdir())

    app = tmp_path / "app"
    main(list(map(str, ["label-app", app, "--checkpoint", organ_weights, "--studies", url, "--port", free_port()])))
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    update_json(app / "train.json", TINY_TRAINING["hippocampus_uq"])
    update_json(app / "inference.json", {"num_samples": 2})
    served = read_app(app)
    balance_classes(served, str(tmp_path / "a1"))

    def by_the_workflow(name, calibration=None):
        out, options = tmp_path / f"out_{name}", {"checkpoint": served.weights, "num_samples": 2}
        (row,) = monai_uq.predict("hippocampus_uq", tmp_path / name, out, calibration, **options).rows
        files = {kind: out / row["case"] / f"{row['case']}_{kind}.nii.gz" for kind in ("seg", "epistemic")}
        return row, {kind: placed_file(file, scans[name].shape) for kind, file in files.items()}

    def submit_as_slicer(name, label, segments=NAMES):
        file = save(tmp_path / "submitted.nii.gz", label, AFFINE)
        client.save_label(uids[name], str(file), params=slicer_segments(*segments))

    with running_server(command, tmp_path, MONAI_LABEL_DICOMWEB_CACHE_PATH=str(tmp_path / "cache")) as client:
        # Fetch and predict.
        assert finished(client, "scoring", 1) == "DONE"
        shape = scans["a1"].shape
        (tmp_path / "fetched.nii.gz").write_bytes(ask(client, "GET", f"/datastore/image?image={uids['a1']}").content)
        np.testing.assert_array_equal(placed_file(tmp_path / "fetched.nii.gz", shape), scans["a1"])
        file, before = client.infer("segmentation", uids["a1"], dict(SLICER))
        _, expected = by_the_workflow("a1")
        assert np.unique(expected["seg"]).tolist() == [0, 1, 2]
        np.testing.assert_array_equal(placed_file(file, shape), expected["seg"])
        epistemic = placed_file(client.download_label(uids["a1"], "uq_epistemic"), shape)
        np.testing.assert_allclose(epistemic, expected["epistemic"], atol=1e-5)

        # Submit as Slicer does: first without the first structure, then the correction, which replaces it.
        submit_as_slicer("a1", truths["a1"] * (truths["a1"] == 2))
        submit_as_slicer("a1", np.uint8([0, 2, 1])[truths["a1"]], NAMES[::-1])
        first, second = segmentations(orthanc)
        np.testing.assert_array_equal(placed_segmentation(first, shape), truths["a1"] * (truths["a1"] == 2))
        np.testing.assert_array_equal(placed_segmentation(second, shape), truths["a1"])
        assert (second.PatientName, second.PatientID) == ("Müller^Zoë", "MRN-A")
        assert second.ReferencedSeriesSequence[0].SeriesInstanceUID == uids["a1"]
        np.testing.assert_array_equal(placed_file(client.download_label(uids["a1"], "final"), shape), truths["a1"])

        # Predict and submit as OHIF does, which holds the slices in the order of their normal.
        route = f"/infer/segmentation?image={uids['b']}&output=image"
        shown = read_as_ohif_does(ask(client, "POST", route, data={"params": json.dumps(OHIF)}).content, "uint16")
        np.testing.assert_array_equal(shown, by_the_workflow("b")[1]["seg"][..., ::-1].ravel("F"))
        corrected = {"label": ("label.bin", np.uint16([0, 3, 1])[truths["b"]][..., ::-1].tobytes("F"))}
        for numbers, status in [({"posterior": 1, BANDS[0]: 3}, 422), ({"posterior": 1, "anterior": 3}, 200)]:
            params = {"params": json.dumps(ohif_segments(**numbers))}
            reply = ask(client, "PUT", f"/datastore/label?image={uids['b']}", data=params, files=corrected)
            assert reply.status_code == status, reply.text
        _, _, third = segmentations(orthanc)
        np.testing.assert_array_equal(placed_segmentation(third, scans["b"].shape), truths["b"])

        # Train, on what the archive holds.
        shutil.rmtree(next((tmp_path / "cache").glob("*/*/segmentations")))
        client.train_start("segmentation", {"max_epochs": 1, "val_split": 0})
        assert finished(client, "train", 1) == "DONE"
        stats = client.info()["train_stats"]["segmentation"]
        assert (set(stats["training_cases"]), stats["skipped"]) == ({uids["a1"], uids["b"]}, {})
        assert stats["model_version"] != before["model_version"]
        assert finished(client, "scoring", 2) == "DONE"

        # Calibrate. Patient A has trained the weights, and E's two series are one patient.
        def calibrate(*names):
            for name in names:
                submit_as_slicer(name, truths[name])
            return ask(client, "POST", "/train/calibration?run_sync=true", json={"level": 0.5}).json()

        assert (
            "needs 3 labelled patients whom no training has seen, but there are 2"
            in (calibrate("a2", "c", "e1", "e2")["uncalibrated_because"])
        )
        stats = calibrate("d")
        assert (stats["calibrated"], stats.get("num_patients")) == (True, 3), stats
        assert set(stats["calibration_cases"]) == {uids[name] for name in ("c", "d", "e1", "e2")}

        # Rank.
        assert finished(client, "scoring", 3) == "DONE"
        offered = [client.next_sample("least_confident", {}) for _ in range(2)]
        rows = {uids[name]: by_the_workflow(name, served.own_calibration)[0] for name in "fg"}
        assert [sample["id"] for sample in offered] == sorted(rows, key=lambda uid: review_order(rows[uid]))
        for sample in offered:
            assert (sample["model_version"], sample["scores"]["interval_level"]) == (stats["model_version"], 0.5)
            assert sample["scores"]["confidence"] == pytest.approx(rows[sample["id"]]["confidence"], abs=1e-5)
        last = ask(client, "POST", "/activelearning/least_confident")
        assert (last.status_code, lone_slice in last.text, "single slice" in last.text) == (422, True, True)
        assert client.next_sample("least_confident", {})["id"] == offered[0]["id"]
        assert client.info()["datastore"]["completed"] == 7

    assert not list((app / "bin").iterdir())
    for path in filter(Path.is_file, app.rglob("*")):
        content = path.read_bytes()
        assert b"ller^Zo" not in content, path
        assert b"MRN-" not in content or path.parent.name == "logs", path
        if path.suffix == ".pt" or path.parent.name == "calibrations":
            assert not any(uid.encode() in content for uid in uids.values()), path


@pytest.fixture
def start(archive, tmp_path, monkeypatch):
    served = small_app(tmp_path / "app", untrained=True, labels=["3=Gefäß", "7=Опухоль"])
    return lambda **conf: start_app(served, archive[1], monkeypatch, **{"modality": "MR"} | conf).datastore()


SCAN = np.arange(13 * 11 * 6).reshape(13, 11, 6) % 97
LABEL = np.uint8(SCAN % 3)
SEGMENTS = ["Gefäß", "Опухоль"]
TILTED = AFFINE @ [[1, 0, 0, 0], [0, 1, 0.5, 0], [0, 0, 1, 0], [0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("affine", "label", "options"),
    [(TILTED, LABEL, {}), (AFFINE, 0 * LABEL, {}), (AFFINE, LABEL, {"write": write_enhanced})],
    ids=["tilted", "empty", "enhanced"],
)
def test_a_label_comes_back_from_the_archive(archive, start, tmp_path, affine, label, options):
    uid = send(archive[0], write_series(tmp_path / "scan", SCAN, affine, **options).iterdir())
    start().save_label(uid, str(save(tmp_path / "label.nii", label, affine)), "final", slicer_segments(*SEGMENTS))
    (stored,) = segmentations(archive[0])
    assert (stored.PatientName, stored.ReferencedSeriesSequence[0].SeriesInstanceUID) == ("Müller^Zoë", uid)
    np.testing.assert_array_equal(placed_segmentation(stored, SCAN.shape, SEGMENTS, affine), label)
    stored.save_as(tmp_path / "stored.dcm")
    validated = subprocess.run([needs("dciodvfy"), tmp_path / "stored.dcm"], capture_output=True)
    assert b"Error" not in validated.stderr, validated.stderr
    shutil.rmtree(tmp_path / "cache")
    (pair,) = start().datalist()
    for path, expected in [(pair["image"], SCAN), (pair["label"], np.array([0, 3, 7])[label])]:
        points = apply_affine(TO_LPS @ nib.load(path).affine, np.argwhere(np.ones(SCAN.shape)))
        np.testing.assert_array_equal(on_the_phantom(points, load(path).ravel(), SCAN.shape, affine), expected)


def test_only_a_persons_segmentation_of_every_structure_is_a_label(archive, start, tmp_path):
    orthanc, _ = archive
    uid = send(orthanc, write_series(tmp_path / "scan", SCAN, AFFINE).iterdir())
    file = str(save(tmp_path / "label.nii", LABEL, AFFINE))
    start().save_label(uid, file, "final", slicer_segments(*SEGMENTS))
    submitted = start().get_label_info(uid, "final")["SeriesInstanceUID"]
    for keyword, value in {"SegmentAlgorithmType": "AUTOMATIC", "SegmentLabel": "liver"}.items():
        other = segmentations(orthanc)[0]
        other.SeriesInstanceUID, other.SOPInstanceUID, other.ContentDate = generate_uid(), generate_uid(), "29990101"
        for segment in other.SegmentSequence:
            setattr(segment, keyword, value)
        other.save_as(tmp_path / "other.dcm")
        send(orthanc, [tmp_path / "other.dcm"])
    store = start()
    assert store.get_label_info(uid, "final")["SeriesInstanceUID"] == submitted
    predicted = {"params": {"label_names": {"Gefäß": 1, "Опухоль": 2}, "model_version": "1"}}
    assert "would pass for a person's" in refusal(store.save_label, uid, file, "final", predicted)
    assert "only adds labels" in refusal(store.remove_label, uid, "final")
    assert len(segmentations(orthanc)) == 3


@pytest.mark.parametrize("zone", [None, "-1100"])
def test_a_correction_replaces_a_label_from_another_time_zone(archive, start, tmp_path, zone):
    orthanc, _ = archive
    uid = send(orthanc, write_series(tmp_path / "scan", SCAN, AFFINE, TimezoneOffsetFromUTC=zone).iterdir())
    start().save_label(uid, str(save(tmp_path / "first.nii", LABEL, AFFINE)), "final", slicer_segments(*SEGMENTS))
    (eastern,), now = segmentations(orthanc), datetime.now(timezone(timedelta(hours=13)))
    eastern.SeriesInstanceUID, eastern.SOPInstanceUID = generate_uid(), generate_uid()
    eastern.ContentDate, eastern.ContentTime, eastern.TimezoneOffsetFromUTC = f"{now:%Y%m%d %H%M%S.%f %z}".split()
    eastern.save_as(tmp_path / "eastern.dcm")
    send(orthanc, [tmp_path / "eastern.dcm"])
    assert start().get_label_info(uid, "final")["SeriesInstanceUID"] == eastern.SeriesInstanceUID
    start().save_label(uid, str(save(tmp_path / "last.nii", LABEL // 2, AFFINE)), "final", slicer_segments(*SEGMENTS))
    assert set(np.unique(load(start().get_label_uri(uid, "final")))) == {0, 3}


def test_series_are_chosen_and_fetched_whole(archive, start, tmp_path):
    orthanc, _ = archive
    files = write_series(tmp_path / "scan", SCAN, np.eye(4)).iterdir()
    *early, late = sorted(files, key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])
    uid = send(orthanc, early)
    assert load(start().get_image_uri(uid)).shape == (13, 11, 5)
    send(orthanc, [late])
    np.testing.assert_array_equal(load(start().get_image_uri(uid)), SCAN)
    assert start(series="t1").list_images() == [uid]
    assert start(series="flair").list_images() == start(modality="CT").list_images() == []
    assert start().get_image_uri("../scan") == ""


def test_a_store_that_does_not_answer_is_named(archive, served, monkeypatch):
    url = archive[1].replace("dicom-web", "elsewhere")
    assert f"{url}: the DICOMweb store failed" in refusal(start_app(served, url, monkeypatch).info)
