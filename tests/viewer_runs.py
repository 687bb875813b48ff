"""Real runs of scans in which every landmark is known, and a real server on them."""

import contextlib
import csv
import io
import json
import threading
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import nibabel as nib
import numpy as np
from helpers import oblique_affine, refusal, save
from PIL import Image

import monai_uq
from monai_uq.viewer.server import ReviewServer

SHAPE = (30, 26, 12)
# The scan's one bright voxel, which is also the most doubtful; and a place of less doubt, in the kidney.
SPOT, SECOND = (6, 19, 8), (23, 6, 3)
LIVER, KIDNEY = np.s_[3:12, 14:23, 6:11], np.s_[20:27, 3:10, 1:6]
SURE, DOUBTFUL, CANDIDATE = np.s_[3:9, 3:9, 2:6], np.s_[20:23, 5:8, 8:10], np.s_[14:18, 18:21, 5:7]
LABELS = ["1=liver", "2=<b>kidney</b>"]
AFFINES = {"las": np.diag([-1.0, 1.5, 3, 1]), "oblique": oblique_affine()[:, [2, 0, 1, 3]] * [1, -1, 1, 1]}
AFFINES["=1+1 <img src=x>"] = np.eye(4)
# Column and row of a picture's one green pixel.
GREEN = (50, 9)


def scan():
    values = np.full(SHAPE, 100, np.int16)
    values[:, :, ::2], values[SPOT], values[0, 0, 0] = 120, 1000, 0
    return values


def label():
    values = np.zeros(SHAPE, np.uint8)
    values[LIVER], values[KIDNEY] = 1, 2
    return values


def probabilities(member, values=None):
    """Two members that differ at the spot, and share some doubt in the kidney."""
    shares = np.eye(3, dtype=np.float32)[label() if values is None else values]
    shares[SPOT], shares[SECOND] = ((0.2, 0.8, 0), (0.7, 0.3, 0))[member], (0.15, 0, 0.85)
    return shares


def write_volumes(root):
    """``images``, ``labels`` and the members in ``saved``. The true liver is two voxels longer."""
    truth = label()
    truth[12:14, LIVER[1], LIVER[2]] = 1
    for name, affine in (AFFINES | {"broken": np.eye(4)}).items():
        save(root / "images" / f"{name}.nii.gz", scan(), affine)
        save(root / "labels" / f"{name}.nii.gz", truth, affine)
        for member in range(2):
            save(root / "saved" / str(member) / f"{name}.nii.gz", probabilities(member), affine)
    (root / "saved" / "1" / "broken.nii.gz").write_bytes(b"damaged")


def evaluate_volumes(root):
    options = {"labels": LABELS, "num_outlines": 2, "report_names": True}
    assert "1 of 4" in refusal(monai_uq.evaluate, root / "saved", root, root / "out", **options)
    return root / "out"


def predict_picture(root, scale=1):
    """A red picture of 64 x 40 pixels times ``scale``, with one green square, about which alone two masks differ."""
    pixels, masks = np.full((40, 64, 3), (150, 30, 30), np.uint8), np.zeros((2, 40, 64), np.uint8)
    pixels[GREEN[::-1]], masks[:, 4:34, 10:56], masks[1][GREEN[::-1]] = (0, 255, 0), 1, 0
    for name, values in (("images", pixels), ("saved/0", masks[0]), ("saved/1", masks[1])):
        (root / name).mkdir(parents=True)
        Image.fromarray(values.repeat(scale, 0).repeat(scale, 1)).save(root / name / "eye.png")
    return monai_uq.predict(root / "saved", root / "images", root / "out").output_dir


def predict_lesions(root):
    """One map of probabilities with a sure lesion, a doubtful one, and a candidate below the threshold."""
    chances = np.zeros(SHAPE, np.float32)
    chances[SURE], chances[DOUBTFUL], chances[CANDIDATE] = 0.95, 0.55, 0.35
    save(root / "images" / "ms.nii.gz", scan(), AFFINES["las"])
    save(root / "saved" / "ms.nii.gz", np.stack([1 - chances, chances], axis=-1), AFFINES["las"])
    return monai_uq.predict(root / "saved", root / "images", root / "out", lesions=True).output_dir


def predict_masks(root, masks, **options):
    """A run of one hard mask for each case, by its name."""
    for name, values in masks.items():
        save(root / "images" / f"{name}.nii.gz", np.resize(scan(), values.shape), AFFINES["las"])
        save(root / "saved" / f"{name}.nii.gz", values, AFFINES["las"])
    return monai_uq.predict(root / "saved", root / "images", root / "out", **options).output_dir


def saved(out, case):
    """The voxels of a case's corrected label, or None if it has none."""
    path = out / case / f"{case}_corrected.nii.gz"
    return np.asarray(nib.load(path).dataobj) if path.exists() else None


class Client:
    def __init__(self, address, server=None):
        self.address, self.server = address, server

    def fetch(self, path, body=None, headers=(), **query):
        """The status and the content."""
        url = f"{'' if '://' in path else self.address}{path}?{urlencode(query)}"
        content = None if body is None else json.dumps(body).encode()
        request = Request(url, content, {"Content-Type": "application/json", **dict(headers)})
        try:
            with build_opener(ProxyHandler({})).open(request) as response:
                return response.status, response.read()
        except HTTPError as error:
            return error.code, error.read()

    def get(self, path, body=None, **query):
        status, content = self.fetch(path, body, **query)
        assert status == 200, content
        return json.loads(content)

    def source(self, case):
        return {"case": case, "version": self.get("layout", case=case)["version"]}

    def mark(self, case, **change):
        return self.get("mark", self.source(case) | change)["marks"]

    def edit(self, case, tool, *voxels, **more):
        return self.get("edit", self.source(case) | {"tool": tool, "voxels": voxels, **more})

    def exported(self, **query):
        return list(csv.DictReader(io.StringIO(self.fetch("worklist.csv", **query)[1].decode("utf-8-sig"))))

    def listed(self, **query):
        rows = self.get("worklist", **query)["rows"]
        return [(row["case"], row["structure"]) if "structure" in row else row["case"] for row in rows]


@contextlib.contextmanager
def serving(folder, **options):
    server = ReviewServer(folder, **options)
    thread = threading.Thread(target=server.serve)
    thread.start()
    try:
        yield Client(server.address, server)
    finally:
        server.stop()
        thread.join()
