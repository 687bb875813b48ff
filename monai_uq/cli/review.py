"""The command review."""

import os
import sys
import threading
import webbrowser
from importlib import import_module
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.cli.options import SWITCH, Commands, add_option


def add_review(commands: Commands) -> None:
    command = commands.add_parser(
        "review",
        help="look through a run's cases in the browser, and accept, reject or flag them",
        description="Serves a finished run to this computer alone. The marks go to OUT/review.csv.",
    )
    command.add_argument("output_dir", type=Path, metavar="OUT", help="the folder of a prediction or an evaluation")
    add_option(command, "images", type=Path, metavar="DIR", help="where the scans and labels are, if they have moved")
    add_option(command, "port", type=int, default=0, help="the port on 127.0.0.1; default: any free one")
    add_option(command, "browser", **SWITCH, default=True, help="false only prints the address")
    command.set_defaults(command=_review)


def _review(output_dir: Path, images: Path | None, port: int, browser: bool) -> None:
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
