"""The command review."""

import os
import sys
import threading
import webbrowser
from importlib import import_module
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.cli.options import Commands, add_command, add_moved_images, add_option, add_switch


def add_review(commands: Commands) -> None:
    summary = "open a run in the browser, to accept, reject and correct its cases"
    note = "Only this computer can reach the viewer."
    command = add_command(commands, "review", "RUN", summary, _review, note)
    meaning = "the output folder of predict, evaluate or audit"
    command.add_argument("output_dir", type=Path, metavar="RUN", help=meaning)
    add_option(command, "--port PORT", "listen on this port of 127.0.0.1", "any free one", type=int)
    add_switch(command, "--browser", "open the viewer's address in a browser", "true")
    add_moved_images(command)


def _review(output_dir: Path, images: Path | None = None, port: int = 0, browser: bool = True) -> None:
    from monai_uq.viewer.server import ReviewServer

    if images and not images.is_dir():
        raise InputError(f"{images}: no such folder. Give --images the folder that now holds the scans.")
    if port not in range(2**16):
        raise InputError(f"port is {port}, but must be from 1 to 65535. Leave it out for any free one.")
    server = ReviewServer(output_dir.expanduser(), port, images)
    print(f"Review the cases at {server.address}\nOnly this computer can open it. Ctrl+C ends it.", flush=True)
    # Without a screen, Linux would start a text browser in this terminal.
    has_screen = sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    if browser and has_screen:
        threading.Thread(target=webbrowser.open, args=[server.launch_address], daemon=True).start()
    if server.session.listing.needs_all_readers:
        # That takes seconds, which can pass while the reader looks at the list.
        threading.Timer(1, import_module, ["monai_uq.io.labels"]).start()
    server.serve()
