"""Unpacking a member of a ZIP archive with ISA-L, for which ``zipfile`` has no option."""

import zipfile
from typing import IO

from isal import isal_zlib


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Open a member to be read once from its start, about twice as fast as ``zipfile`` would."""
    stream = archive.open(name)
    if archive.getinfo(name).compress_type == zipfile.ZIP_DEFLATED:
        vars(stream)["_decompressor"] = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)
    return stream
