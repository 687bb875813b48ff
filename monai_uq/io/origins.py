"""Which scan a case's outputs were made from, so that another scan of the same name never replaces them."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from isal.isal_zlib import crc32

from monai_uq.base.errors import InputError
from monai_uq.base.settings import digest
from monai_uq.io.dicom_files import is_dicom_file, series_at
from monai_uq.io.images import image_stem
from monai_uq.io.receipts import Receipt

# These headers keep their voxels in another file.
DETACHED_HEADERS = (".mhd", ".nhdr", ".hdr", ".img")
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Origin:
    """The scan of a case. It stays the same scan if it is moved, or if it is corrected where it lies.

    Attributes:
        path: of its first image, or of its DICOM series.
        patient: as a list of cases names them.
    """

    path: Path
    patient: str = ""

    def signs(self, output_dir: Path) -> list[str]:
        """Return checksums of its bytes, of its place, and of its place as seen from ``output_dir``.

        They name no folder and no patient. A scan that cannot be read has only those of its place.
        """
        path, patients, signs = self.path.resolve(), [self.patient], []
        with suppress(InputError, OSError):  # Loading will say what is wrong.
            files = [path]
            if path.is_dir() or is_dicom_file(path):
                first = series_at(path)[0]
                files, patients = [first.path], [self.patient, first.patient]
            elif path.suffix.lower() in DETACHED_HEADERS:
                files = sorted(file for file in path.parent.iterdir() if file.name.startswith(f"{path.stem}."))
            signs.append(digest([_quick_checksum(file) for file in files]))
        places = [place := str(path.with_name(image_stem(path)) if path.is_file() else path)]
        with suppress(ValueError):  # On Windows, no relative path leads to another drive.
            places.append(os.path.relpath(place, output_dir.resolve()))
        return signs + [digest([place, patients]) for place in places]

    def claim(self, output_dir: Path, case: str) -> list[str]:
        """Return its signs for the receipt of ``case``, unless that case's files were made from another scan."""
        self.require_own_outputs(Receipt(output_dir, case))
        return self.signs(output_dir)

    def require_own_outputs(self, receipt: Receipt) -> None:
        """Refuse if the files that ``receipt`` lists were made from another scan."""
        if receipt.scan and receipt.has_files and set(receipt.scan).isdisjoint(self.signs(receipt.output_dir)):
            raise self.name_is_taken(receipt)

    def name_is_taken(self, receipt: Receipt) -> InputError:
        """Return the refusal to write over the case of ``receipt``."""
        return InputError(
            f"{self.path}: would replace the results of another scan that is also called {receipt.case!r}. Choose "
            f"another output_dir, or name each case in a CSV list. If it is the same scan, remove "
            f"{receipt.output_dir / str(receipt.case)} first."
        )


def _quick_checksum(file: Path) -> tuple[int, int]:
    """Return a file's size and CRC, which tell scans apart at a tenth of the cost of SHA-256."""
    total = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            total = crc32(block, total)
    return file.stat().st_size, total
