"""The form in which a viewer asks for a label."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from monai.utils import str2bool

from monai_uq.base.errors import InputError
from monai_uq.label.files import LABEL_ENDINGS

_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")


@dataclass(frozen=True)
class ResultFormat:
    """OHIF takes the bytes of a reply for the type that it asked for, and reads no header, so each is obeyed."""

    ending: str
    dtype: np.dtype
    compress: bool

    @classmethod
    def of_request(cls, request: Mapping[str, Any], num_segments: int) -> Self:
        """From its "result_extension", "result_dtype" and "result_compress", each of which may be missing or null."""
        asked = request.get("result_compress")
        try:
            compress = asked is None or str2bool(str(asked))
        except ValueError as error:
            raise InputError(f"result_compress is {asked!r}, but must be true or false.") from error
        ending = request.get("result_extension") or (".nii.gz" if compress else ".nii")
        if ending not in LABEL_ENDINGS:
            raise InputError(f"result_extension is {ending!r}, but must be one of: {', '.join(LABEL_ENDINGS)}.")
        name = request.get("result_dtype") or np.min_scalar_type(num_segments).name
        if name not in _DTYPES:
            raise InputError(f"result_dtype is {name!r}, but must be one of: {', '.join(_DTYPES)}.")
        dtype = np.dtype(name)
        if dtype.kind != "f" and num_segments > np.iinfo(dtype).max:
            raise InputError(f"result_dtype is {name}, which cannot number {num_segments} segments. Ask for uint16.")
        return cls(ending, dtype, compress)
