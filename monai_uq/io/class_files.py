"""Reading a file with a volume for each class from its start to its end, without ever holding all of it."""

import math
import zipfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from monai_uq.base.errors import InputError
from monai_uq.io.arrays import BLOCK_VOXELS
from monai_uq.io.formats import naming_damage
from monai_uq.io.images import open_image, read_compact, require_real
from monai_uq.io.limits import check_voxel_count
from monai_uq.upstream.zip_members import open_member

_ARRAY_IN_ARCHIVE = "probabilities.npy"


class ClassFile:
    """An image with classes along its fourth axis, or nnU-Net's ``.npz``, whose axes are its input's in reverse.

    NIfTI files and archives are read piece by piece. Other formats are read whole, within the limit on voxels.

    Attributes:
        num_classes: the number of its volumes.
        shape: (X, Y, Z) of one. Its values come with X changing fastest.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._unread = path, np.empty(0, np.float32)
        if path.suffix == ".npz":
            with naming_damage(path), zipfile.ZipFile(path) as archive, self._open_array(archive) as stream:
                self.num_classes, *backwards = _read_array_header(stream)[0]
            self.shape = tuple(backwards[::-1] if len(backwards) == 3 else backwards)
        else:
            header = open_image(path)
            self.num_classes, self.shape = header.volumes, header.grid.shape
        check_voxel_count(path, self.shape)
        self._blocks = self._blocks_of_archive() if path.suffix == ".npz" else self._blocks_of_image()

    def read(self, count: int) -> np.ndarray:
        """Return its next values (count,) as float32."""
        values, filled = np.empty(count, np.float32), 0
        with naming_damage(self.path), np.errstate(over="ignore"):
            while filled < count:
                block = self._unread if len(self._unread) else require_real(next(self._blocks), self.path)
                taken, self._unread = block[: count - filled], block[count - filled :]
                values[filled : filled + len(taken)] = taken
                filled += len(taken)
        return values

    def read_volume(self) -> np.ndarray:
        """Return its next class (1, X, Y, Z) as float32."""
        return self.read(math.prod(self.shape)).reshape(self.shape, order="F")[None]

    def verify(self) -> None:
        """Read on to the file's end, where its checksum is compared."""
        with naming_damage(self.path):
            for _ in self._blocks:
                pass

    def close(self) -> None:
        self._blocks.close()

    def _blocks_of_image(self) -> Generator[np.ndarray, None, None]:
        blocks = open_image(self.path).blocks
        yield from blocks() if blocks else [read_compact(self.path).as_tensor().movedim(0, -1).numpy().ravel("F")]

    def _blocks_of_archive(self) -> Generator[np.ndarray, None, None]:
        with zipfile.ZipFile(self.path) as archive, self._open_array(archive) as stream:
            shape, is_fortran, dtype = _read_array_header(stream)
            if is_fortran:
                check_voxel_count(self.path, shape, "has its classes interleaved, and so must be read whole:")
                yield np.frombuffer(stream.read(), dtype).reshape(shape, order="F").ravel()
            else:
                yield from _blocks_of_array(stream, dtype, math.prod(shape))

    def _open_array(self, archive: zipfile.ZipFile) -> IO[bytes]:
        if _ARRAY_IN_ARCHIVE not in archive.namelist():
            raise holds_no_probabilities(self.path)
        return open_member(archive, _ARRAY_IN_ARCHIVE)


def holds_no_probabilities(archive: Path) -> InputError:
    return InputError(f'{archive}: holds no "probabilities". Save it with nnUNetv2_predict --save_probabilities.')


def _read_array_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0)(stream)


def _blocks_of_array(stream: IO[bytes], dtype: np.dtype, size: int) -> Iterator[np.ndarray]:
    for start in range(0, size, BLOCK_VOXELS):
        count = min(BLOCK_VOXELS, size - start)
        yield np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)
