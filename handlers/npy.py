"""NumPy's .npy and .npz formats, without pickles."""

from __future__ import annotations

import io
import math
import shutil
import zipfile
import zlib
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from . import memory, sparse
from .contract import InputLimits
from .errors import BadInput, NotAcceptable, TooLarge

MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\x03\x04"
MAX_ARCHIVE_ARRAYS = 1024
SPARSE_NAME = "matrix"

_STEP_BYTES = 1 << 20


def check_size(shape: tuple[int, ...], limits: InputLimits) -> None:
    # An empty axis would hide any number of rows, and each costs memory later.
    if math.prod(size or 1 for size in shape) > limits.max_tensor_elements:
        raise TooLarge(
            f"a tensor of shape {list(shape)} has more than {limits.max_tensor_elements} elements "
            "(max_tensor_elements)"
        )


def read(body: bytes, limits: InputLimits) -> NDArray[Any]:
    """A read-only view of the array in `body`."""
    if not body.startswith(MAGIC):
        raise BadInput("the body is not a .npy file; write it with numpy.save")
    stream = io.BytesIO(body)
    try:
        if npy_format.read_magic(stream) == (1, 0):
            shape, fortran_order, dtype = npy_format.read_array_header_1_0(stream)
        else:
            shape, fortran_order, dtype = npy_format.read_array_header_2_0(stream)
    except (ValueError, TypeError, LookupError, SyntaxError, TokenError, RecursionError, MemoryError):
        raise BadInput("the .npy file has a damaged header") from None
    if dtype.hasobject:
        raise BadInput("the .npy file holds pickled objects, which are never loaded; save numbers or text")
    if min(shape, default=0) < 0 or not dtype.itemsize:
        raise BadInput("the .npy file has a damaged header")
    check_size(shape, limits)
    count = math.prod(shape)
    expected, found = count * dtype.itemsize, len(body) - stream.tell()
    if expected != found:
        raise BadInput(f"the .npy file has {found} bytes of data; {dtype} {list(shape)} needs {expected}")
    try:
        return np.frombuffer(body, dtype, count, stream.tell()).reshape(
            shape, order="F" if fortran_order else "C"
        )
    except (ValueError, TypeError):
        raise BadInput("the .npy file has a damaged header") from None


def read_archive(body: bytes, limits: InputLimits) -> dict[str, NDArray[Any]]:
    """The named arrays of a .npz file. A SciPy sparse matrix is one dense array."""
    try:
        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            members = archive.infolist()
            if len(members) > MAX_ARCHIVE_ARRAYS:
                raise TooLarge(f"a .npz file may hold at most {MAX_ARCHIVE_ARRAYS} arrays")
            if sum(member.file_size for member in members) > limits.max_inflated_bytes:
                raise TooLarge(
                    f"the .npz file inflates to more than {limits.max_inflated_bytes} bytes "
                    "(max_inflated_bytes)"
                )
            memory.reserve(sum(member.file_size for member in members))
            arrays = {}
            for member in members:
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise BadInput("the .npz file is compressed in a way that numpy.savez never uses")
                with archive.open(member) as stream:
                    shutil.copyfileobj(stream, content := io.BytesIO(), _STEP_BYTES)
                arrays[member.filename.removesuffix(".npy")] = read(content.getvalue(), limits)
    except BadInput:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError, OverflowError):
        raise BadInput("the body is not a whole .npz file; write it with numpy.savez") from None
    return {SPARSE_NAME: sparse.to_dense(arrays, limits)} if sparse.is_sparse(arrays) else arrays


def write(array: NDArray[Any]) -> bytes:
    stream = io.BytesIO()
    np.save(stream, _without_objects(array), allow_pickle=False)
    return stream.getvalue()


def write_archive(arrays: dict[str, NDArray[Any]]) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), write(array))
    return stream.getvalue()


def _without_objects(array: NDArray[Any]) -> NDArray[Any]:
    if not array.dtype.hasobject:
        return array
    # Fixed-width text drops trailing zero characters.
    if all(type(item) is str and not item.endswith("\0") for item in array.flat):
        return np.array(array.tolist(), dtype=str)
    raise NotAcceptable(
        "this result is not an array of numbers or text, so it has no .npy form; ask for JSON"
    )
