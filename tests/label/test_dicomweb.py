"""A DICOMweb store that is busy, stalls, or holds labels from several time zones."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import refusal
from scan_files import item, save_dicom

client = pytest.importorskip("dicomweb_client")
dicomweb = pytest.importorskip("monai_uq.label.dicomweb")
requests = pytest.importorskip("requests")
pytestmark = pytest.mark.slow


class Store(BaseHTTPRequestHandler):
    """It answers with the server's ``statuses`` in turn, of which None is silence, and then as a sound store."""

    def do_GET(self):
        series = [] if "offset=1" in self.path else [item(StudyInstanceUID="1", SeriesInstanceUID="2")]
        self.answer([tags.to_json_dict() for tags in (self.server.labels if "metadata" in self.path else series)])

    def do_POST(self):
        size = 0
        while chunk := int(self.rfile.readline(), 16):
            size += len(self.rfile.read(chunk + 2))
        self.rfile.readline()
        self.server.uploads.append(size)
        self.answer({})

    def answer(self, content):
        status, body = self.server.statuses.pop(0) if self.server.statuses else 200, json.dumps(content).encode()
        if status is None:
            self.server.ended.wait()
            return
        self.send_response(status)
        self.send_header("Content-Type", "application/dicom+json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(dicomweb, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(dicomweb, "PATIENCE_SECONDS", 0.8)
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server, requests.Session() as session:
        server.statuses, server.labels, server.uploads, server.ended = [], [], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        session.trust_env = False
        server.web = dicomweb.DicomWeb(client.DICOMwebClient(f"http://127.0.0.1:{server.server_port}", session))
        yield server
        server.ended.set()
        server.shutdown()


def test_labels_are_ordered_by_the_moment_at_which_they_were_made(store):
    store.labels = [
        item(ContentDate="", ContentTime=""),
        item(ContentDate="20260101"),
        item(ContentDate="20260106", ContentTime="0030", TimezoneOffsetFromUTC="+1000"),
        item(ContentDate="20260105", ContentTime="150000", TimezoneOffsetFromUTC="+0000"),
        item(ContentDate="20260105", ContentTime="113000", TimezoneOffsetFromUTC="-0500"),
        item(ContentDate="20260105", ContentTime="220000.5", TimezoneOffsetFromUTC="+0530"),
        item(SeriesDate="20260108", SeriesTime="10"),
    ]
    for number, tags in enumerate(store.labels):
        tags.SOPInstanceUID = str(number)
    store.labels.reverse()
    assert [label.uid for label in sorted(store.web.find_segmentations(), key=lambda one: one.time)] == list("0123456")


def test_a_background_does_not_make_a_programs_label_a_persons(store):
    segments = [
        item(SegmentNumber=0, SegmentLabel="Background", SegmentAlgorithmType="MANUAL"),
        item(SegmentNumber=1, SegmentLabel="liver", SegmentAlgorithmType="AUTOMATIC"),
    ]
    store.labels = [item(SOPInstanceUID="1", SegmentSequence=segments)]
    assert [label.is_automatic for label in store.web.find_segmentations()] == [True]


def test_a_busy_store_is_asked_again_and_then_named(store):
    store.statuses = [503, 429]
    assert [series.uid for series in store.web.find_series({})] == ["2"]
    store.statuses = [503] * 99
    assert f"{store.web.url}: the DICOMweb store is busy" in refusal(store.web.find_series, {})


def test_a_large_label_is_sent_whole_again_to_a_store_that_was_busy(store, tmp_path):
    label = item(SOPClassUID="1.2", SOPInstanceUID="1.3")
    label.add_new("PixelData", "OB", bytes(2_000_000))
    save_dicom(label, tmp_path / "label.dcm")
    label.is_little_endian, label.is_implicit_VR = True, False
    store.statuses = [503]
    store.web.store(label)
    assert store.uploads[0] == store.uploads[1] > 2_000_000


def test_a_silent_store_is_given_up(store):
    store.statuses, start = [None] * 9, time.monotonic()
    assert "does not answer" in refusal(store.web.find_series, {})
    assert (len(store.statuses), time.monotonic() - start < 20) == (8, True)
