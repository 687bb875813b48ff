"""The viewer's server. It listens on loopback, and answers only its own page under its own token."""

import secrets
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from flask import Blueprint, Flask, Response, abort, g, redirect, request
from flask.json.provider import DefaultJSONProvider
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException
from werkzeug.serving import WSGIRequestHandler, make_server

from monai_uq.base.errors import InputError
from monai_uq.base.plain import from_plain
from monai_uq.report.planes import Plane
from monai_uq.runs.corrections import OutlineChangedError
from monai_uq.viewer.case import OpenCase
from monai_uq.viewer.editor import Edit
from monai_uq.viewer.guide import view_of_lesion, view_of_structure
from monai_uq.viewer.layout import describe_alternatives
from monai_uq.viewer.lines import lines_in
from monai_uq.viewer.niivue import map_slice, niivue_module, scan_slice
from monai_uq.viewer.session import Session

_LOOPBACK = "127.0.0.1"
_HEADERS = {
    # NiiVue holds its font as a data address.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_MAX_REQUEST_BYTES = 100_000
_Body = TypeVar("_Body")


@dataclass(frozen=True)
class _MarkRequest:
    case: str
    version: str = ""
    structure: str = ""
    lesion: int = 0
    mark: str | None = None
    note: str | None = None


class ReviewServer:
    """The server of one run's viewer. With ``port`` 0, the system chooses a free one.

    Attributes:
        address: of the page, with the token.
        launch_address: leads there once. Other users of a computer can see the address that a browser is started with.
    """

    def __init__(self, folder: Path, port: int = 0, moved_to: Path | None = None) -> None:
        self.session = Session(folder, moved_to)
        self._token, self._launch_token = secrets.token_hex(16), secrets.token_hex(16)
        niivue_module()
        app = Flask(__name__, static_folder=None)
        app.config["MAX_CONTENT_LENGTH"] = _MAX_REQUEST_BYTES
        # The order of a scan's windows counts.
        app.json = provider = DefaultJSONProvider(app)
        provider.sort_keys = False
        app.before_request(self._admit)
        app.after_request(_with_headers)
        for kind in (InputError, OSError, HTTPException):
            app.register_error_handler(kind, _explain)
        app.register_blueprint(_routes(self.session), url_prefix=f"/{self._token}")
        self._server = make_server(_LOOPBACK, port, app, threaded=True, request_handler=_QuietHandler)
        root = f"http://{_LOOPBACK}:{self._server.server_port}"
        self.address, self.launch_address = f"{root}/{self._token}/", f"{root}/{self._launch_token}/"

    def serve(self) -> None:
        """Answer requests until Ctrl+C, or until :meth:`stop` from another thread."""
        self._server.serve_forever(poll_interval=0.05)

    def stop(self) -> None:
        self._server.shutdown()

    def _admit(self) -> ResponseReturnValue | None:
        # Any port, for the other end of a tunnel. Another name may be a web site's that now points here.
        host = request.headers.get("Host", "")
        if host.partition(":")[0] not in (_LOOPBACK, "localhost"):
            abort(403, "The viewer answers only at 127.0.0.1 and localhost.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            abort(403, "The viewer answers only its own page.")
        given = request.path.split("/")[1].encode()
        if secrets.compare_digest(given, self._launch_token.encode()):
            self._launch_token = secrets.token_hex(16)
            return redirect(urlsplit(self.address).path)
        if not secrets.compare_digest(given, self._token.encode()):
            abort(403, "Open the whole address that monai-uq review has printed. It is new at every start.")
        return None


def _routes(session: Session) -> Blueprint:
    routes = Blueprint("viewer", __name__, static_folder="static")

    def case() -> OpenCase:
        if "case" not in g:
            g.case = session.case(request.args["case"], request.args["version"])
        opened: OpenCase = g.case
        return opened

    def structure() -> str:
        return request.args.get("structure", "")

    def plane() -> Plane:
        return case().plane(request.args.get("axis", -1, int), request.args.get("index", -1, int))

    def channel() -> int:
        return request.args.get("channel", 0, int) % max(len(case().channels), 1)

    @routes.get("/")
    def page() -> Response:
        return routes.send_static_file("index.html")

    @routes.get("/static/niivue.js")
    def niivue() -> Response:
        return Response(niivue_module(), mimetype="text/javascript")

    @routes.get("/run")
    def run() -> dict[str, object]:
        return session.describe()

    @routes.get("/worklist")
    def worklist() -> dict[str, object]:
        return session.worklist(request.args, request.args.get("count", 100, int))

    @routes.get("/worklist.csv")
    def export() -> Response:
        # Without the byte order mark, Excel garbles every letter that is not English.
        table = session.export(request.args).encode("utf-8-sig", errors="replace")
        return Response(table, mimetype="text/csv", headers={"Content-Disposition": "attachment"})

    @routes.get("/summary")
    def summary() -> dict[str, object]:
        return session.summary(request.args["case"])

    @routes.get("/layout")
    def layout() -> dict[str, object]:
        return session.layout(request.args["case"])

    @routes.get("/scan.nii")
    def scan() -> Response:
        return Response(scan_slice(case(), plane(), channel()), mimetype="application/octet-stream")

    @routes.get("/map.nii")
    def doubt() -> Response:
        content = map_slice(case(), plane(), request.args.get("layers", "").split(","))
        return Response(content, mimetype="application/octet-stream")

    @routes.get("/lines")
    def lines() -> dict[str, object]:
        layers, lesion = request.args.get("layers", "").split(","), request.args.get("lesion", 0, int)
        return {"paths": lines_in(case(), plane(), layers, structure(), lesion), "notices": case().notices}

    @routes.get("/voxel")
    def voxel() -> dict[str, object]:
        indices = [case().plane(axis, request.args.get(name, -1, int)).index for axis, name in enumerate("ijk")]
        return case().at(indices, channel())

    @routes.get("/place")
    def place() -> dict[str, object]:
        lesion = request.args.get("lesion", 0, int)
        return asdict(view_of_lesion(case(), lesion) if lesion else view_of_structure(case(), structure()))

    @routes.get("/alternatives")
    def alternatives() -> list[dict[str, object]]:
        return describe_alternatives(case(), request.args["layer"], structure())

    @routes.get("/prepare")
    def prepare() -> dict[str, object]:
        """Read what a click will need, while the reader aims."""
        if probabilities := case().probabilities:
            case().notices.attempt(probabilities.read, case().structures_in(structure()))
        return {}

    @routes.post("/mark")
    def mark() -> dict[str, object]:
        given = _body_as(_MarkRequest)
        if given.lesion:
            return session.mark_lesion(given.case, given.version, given.lesion, given.mark, given.note)
        return session.mark(given.case, given.version, given.structure, given.mark, given.note)

    @routes.post("/edit")
    def edit() -> dict[str, object]:
        return session.edit(_body_as(Edit))

    return routes


def _body_as(kind: type[_Body]) -> _Body:
    try:
        return from_plain(request.get_json(), kind)
    except ValueError as error:
        abort(400, f"The request is not one that the viewer's page sends: {error}.")


def _explain(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return Response(error.description, error.code, mimetype="text/plain")
    return Response(str(error), 409 if isinstance(error, OutlineChangedError) else 422, mimetype="text/plain")


def _with_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    # Windows' registry may give scripts another type, which browsers refuse to run.
    if request.path.endswith(".js") and response.status_code == 200:
        response.mimetype = "text/javascript"
    return response


class _QuietHandler(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Log nothing, since each line would hold the token and a case's name."""
