"""A time limit for dicomweb-client, which has none in the versions that run beside MONAI Label."""

from typing import Any

from dicomweb_client import DICOMwebClient
from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter


class _LimitedAdapter(HTTPAdapter):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds

    def send(self, request: PreparedRequest, *arguments: Any, **options: Any) -> Response:
        return super().send(request, *arguments, **options | {"timeout": self.seconds})


def limit_waiting(client: DICOMwebClient, seconds: float) -> None:
    """Let each of the client's requests fail once the store has been silent for so long."""
    for scheme in ("http://", "https://"):
        client._session.mount(scheme, _LimitedAdapter(seconds))
