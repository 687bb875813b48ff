"""Small MONAI Label apps, their studies, and a real server on the loopback address."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from helpers import TINY_HIPPOCAMPUS, TINY_PICTURES, TINY_STROKE, TINY_SURFACE, load, oblique_affine, save

from monai_uq import Case, read_spec, save_weights
from monai_uq.label.writing import write_app

# The shipped weights find little in phantoms.
REAL_DATA = os.environ.get("MONAI_UQ_DATA")
# What 3D Slicer adds to every request for a prediction.
SLICER = {"result_extension": ".nrrd", "result_dtype": "uint8"}
# What OHIF adds. Its version 3 asks for uint8.
OHIF = {"result_extension": ".nrrd", "result_dtype": "uint16", "result_compress": False}
TINY_TRAINING = {
    "hippocampus_uq": TINY_HIPPOCAMPUS,
    "stroke_lesion_uq": TINY_STROKE,
    "cardiac_contour_ppca": TINY_SURFACE,
    "hippocampus_surface_ppca": TINY_SURFACE,
}


def update_json(path, changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


def small_app(folder, bundle="hippocampus_uq", **options):
    served = write_app(folder, bundle, **options)
    update_json(served.folder / "train.json", TINY_TRAINING.get(bundle, TINY_PICTURES))
    update_json(served.folder / "inference.json", {"num_samples": 2})
    return served


@torch.no_grad()
def balance_classes(served, image):
    """Barely trained weights give every voxel one label, which would hide any fault of geometry."""
    parser = served.parser("inference")
    network = parser.get_parsed_content("network").eval()
    logits = network(parser.get_parsed_content("preprocessing")({"image": image})["image"].as_tensor()[None])
    last = [module for module in network.modules() if isinstance(module, torch.nn.Conv3d)][-1]
    std, mean = torch.std_mean(logits, dim=(0, 2, 3, 4))
    last.bias.sub_(mean).mul_(3 / std)
    last.weight.mul_((3 / std).view(-1, 1, 1, 1, 1))
    save_weights(network, read_spec(served.weights), served.weights)


def organ_cases(data, folder, count, spacing=(0.9, 1.0, 1.15)):
    """Oblique, anisotropic copies: images in ``folder/studies``, and their labels in ``folder/truth``."""
    cases, affine = [], oblique_affine(spacing)
    for path in sorted((data / "imagesTr").glob("[!.]*"))[:count]:
        image = save(folder / "studies" / path.name, load(path), affine)
        label = save(folder / "truth" / path.name, load(data / "labelsTr" / path.name), affine)
        cases.append(Case(path.name.removesuffix(".nii.gz"), image, label))
    return cases


def bundle_cases(bundle, request, folder):
    """Two cases for one of our bundles, laid out as by :func:`organ_cases`, and weights if none are shipped."""
    if bundle.startswith("hippocampus"):
        data = Path(REAL_DATA, "Task04_Hippocampus") if REAL_DATA else request.getfixturevalue("organ_data")
        return organ_cases(data, folder, 2), None
    weights, pairs = None, {}
    if bundle == "cardiac_contour_ppca":
        data = Path(REAL_DATA, "ACDC") if REAL_DATA else request.getfixturevalue("heart_data")
        for label in sorted(data.glob("**/*_gt.nii.gz"))[:2]:
            image = load(str(label).replace("_gt", ""))
            pairs[label.name.removesuffix("_gt.nii.gz")] = image, load(label), oblique_affine((1.5, 1.4, 10))
    else:
        weights = request.getfixturevalue("lesion_weights")
        for case in sorted(request.getfixturevalue("lesion_data").iterdir())[1:3]:
            files = {path.name.removesuffix(".nii.gz").lower(): path for path in case.iterdir()}
            image = nib.concat_images([files.pop(name.lower()) for name in read_spec(weights).channels])
            (label,) = files.values()
            pairs[case.name] = image.get_fdata(dtype="float32"), load(label), oblique_affine((2, 2, 2))
    return [
        Case(
            name,
            save(folder / "studies" / f"{name}.nii.gz", image, affine),
            save(folder / "truth" / f"{name}.nii.gz", label, affine),
        )
        for name, (image, label, affine) in pairs.items()
    ], weights


def read_as_slicer_does(path):
    """The values (X, Y, Z) of a file, and the LPS points of three of its voxels, by SimpleITK."""
    import SimpleITK

    image = SimpleITK.ReadImage(str(path))
    points = [image.TransformIndexToPhysicalPoint(index) for index in ((0, 0, 0), (9, 0, 3), (2, 7, 0), (1, 2, 5))]
    return SimpleITK.GetArrayFromImage(image).T, points


def slicer_options(info, section, name):
    """The request that Slicer makes of a task's table of options."""
    return {key: it[0] if isinstance(it, list) else it for key, it in info[section][name]["config"].items()}


def slicer_segments(*names):
    return {"label_info": [{"name": name, "idx": number} for number, name in enumerate(names, start=1)]}


def ohif_segments(**numbers):
    return {
        "label_info": [
            {"id": f"0+{number}", "labelmapIndex": 0, "segmentIndex": number, "name": name}
            for name, number in numbers.items()
        ]
    }


def read_as_ohif_does(content, dtype):
    """The bytes after a NRRD file's header, as the flat array of the type that was asked for."""
    header, _, voxels = content.partition(b"\n\n")
    assert b"encoding: raw" in header
    return np.frombuffer(voxels, dtype)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "Timed out."
        time.sleep(0.2)
    return result


def ask(client, method, path, **content):
    """A request that MONAI Label's client has no method for."""
    import requests

    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, client.get_server_url() + path, timeout=300, **content or {"json": {}})


def finished(client, kind, count):
    """The status of the ``count``-th scoring or training, once it has ended."""

    def status():
        tasks = ask(client, "GET", f"/{kind}/?all=true").json()
        return isinstance(tasks, list) and len(tasks) >= count and tasks[count - 1].get("end_ts") and tasks[count - 1]

    return wait_for(status)["status"]


def start_app(served, studies, monkeypatch, **conf):
    """The app in this process, without a server."""
    from monailabel.config import settings

    from monai_uq.label.app import UncertaintyApp

    # Scoring by itself would call a server, and there is none.
    for name in ("AUTO_UPDATE_SCORING", "DATASTORE_AUTO_RELOAD", "SESSIONS"):
        monkeypatch.setattr(settings, f"MONAI_LABEL_{name}", False)
    monkeypatch.setattr(settings, "MONAI_LABEL_INFER_CONCURRENCY", 1)
    monkeypatch.setattr(settings, "MONAI_LABEL_DICOMWEB_CACHE_PATH", str(served.folder.with_name("cache")))
    return UncertaintyApp(str(served.folder), str(studies), conf)


@contextmanager
def running_server(command, folder, **environment):
    """Start a server, and yield MONAI Label's own client for it. Its log is printed for a failing test."""
    from monailabel.client import MONAILabelClient

    assert command[command.index("--host") + 1] == "127.0.0.1"
    (downloads := folder / "downloads").mkdir(exist_ok=True)
    client = MONAILabelClient(f"http://127.0.0.1:{command[command.index('--port') + 1]}", str(downloads), "slicer")
    environment = os.environ | {"MONAI_LABEL_SESSION_PATH": str(folder / "sessions")} | environment

    def is_up():
        assert server.poll() is None, "The server has stopped."
        with suppress(ConnectionError):
            return client.info()

    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        wait_for(is_up)
        yield client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        shutil.rmtree(downloads)
        print((folder / "server.log").read_text(errors="replace")[-6000:])
