"""A real Orthanc of a test's own."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

DICOMWEB = "/usr/share/orthanc/plugins/libOrthancDicomWeb.so"


def needs(program):
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin")
    return path or pytest.skip(f"{program} is not installed")


@contextmanager
def running_orthanc(folder, dicomweb=False):
    """Yields a function that asks it, and its DICOMweb address. It takes no DICOM connections, nor remote ones."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {"HttpPort": port, "DicomServerEnabled": False, "RemoteAccessAllowed": False, "Plugins": []}
    if dicomweb:
        if not Path(DICOMWEB).exists():
            pytest.skip("orthanc-dicomweb is not installed")
        settings["Plugins"] = [DICOMWEB]
    settings |= {"AuthenticationEnabled": False, "HttpBindAddresses": ["127.0.0.1"]}
    settings |= dict.fromkeys(("StorageDirectory", "IndexDirectory"), str(folder / "archive"))
    (folder / "orthanc.json").write_text(json.dumps(settings))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, content=None):
        with opener.open(f"http://127.0.0.1:{port}/{path}", content, timeout=30) as reply:
            return reply.read()

    with subprocess.Popen([needs("Orthanc"), folder / "orthanc.json"], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                assert server.poll() is None
                try:
                    ask("system")
                    break
                except OSError:
                    time.sleep(0.1)
            yield ask, f"http://127.0.0.1:{port}/dicom-web"
        finally:
            server.terminate()
