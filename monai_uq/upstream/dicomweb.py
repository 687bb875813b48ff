"""A time limit for dicomweb-client, which has none in the versions that run beside MONAI Label."""

from functools import partial

from dicomweb_client import DICOMwebClient


def limit_waiting(client: DICOMwebClient, seconds: float) -> None:
    """Let each of the client's requests fail once the store has been silent for so long."""
    client._session.request = partial(client._session.request, timeout=seconds)
