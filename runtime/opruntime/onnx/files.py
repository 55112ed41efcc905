"""Reading a model's file and its tensors. Nothing that the file declares is trusted."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from opruntime.onnx.limits import DEEPEST, check_size

_MOST_FILE_BYTES = 2**31  # protobuf's limit

_SUPPORTED = "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 BFLOAT16 FLOAT DOUBLE"
_DTYPES = {
    code: np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    for code in map(TensorProto.DataType.Value, _SUPPORTED.split())
}
if _DTYPES[TensorProto.BFLOAT16].name != "bfloat16":  # before 1.19, onnx has no real dtype for it
    del _DTYPES[TensorProto.BFLOAT16]
CODES = {dtype: code for code, dtype in _DTYPES.items()}


def dtype_for(code: int) -> np.dtype[Any]:
    if code not in _DTYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else str(code)
        raise NotImplementedError(f"the dtype {name.lower()}")
    return _DTYPES[code]


def read_model(path: Path) -> onnx.ModelProto:
    """The model, without its external data."""
    status = path.stat()
    if not path.is_file() or status.st_size > _MOST_FILE_BYTES:
        raise ValueError(f"{path} is not an ONNX model, which is a regular file of at most 2 GiB")
    contents = path.read_bytes()
    if contents.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is not an ONNX model but a Git LFS pointer to one; fetch it with git lfs pull")
    try:
        model = onnx.ModelProto.FromString(contents)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.HasField("graph") and model.opset_import):  # the opsets come after the graph
        raise ValueError(f"{path} is not an ONNX model, or is cut short, damaged or nested over {DEEPEST} deep")
    return model


class TensorReader:
    """Gives read-only arrays. `path` is the model's file, if it has one."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def dense(self, tensor: TensorProto) -> np.ndarray[Any, Any]:
        what, dtype = f"the tensor {tensor.name!r}", dtype_for(tensor.data_type)
        size = check_size(what, tensor.dims, dtype.itemsize)
        try:
            is_external = tensor.data_location == TensorProto.EXTERNAL
            array = None if is_external else numpy_helper.to_array(tensor)
        except ValueError:
            problem = f"{what} does not hold the {size:,} bytes that its shape {tuple(tensor.dims)} declares"
            raise ValueError(f"{problem}; the file is cut short or damaged") from None
        if array is None:
            array = self._external(tensor, what, size).view(dtype).reshape(tuple(tensor.dims))
        array = np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else np.require(array, requirements="A")
        array.flags.writeable = False
        return array

    def sparse(self, tensor: onnx.SparseTensorProto) -> np.ndarray[Any, Any]:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        what = f"the sparse tensor {tensor.values.name!r}"
        check_size(what, tensor.dims, values.itemsize)
        array = np.zeros(tuple(tensor.dims), values.dtype)
        try:
            (array.reshape(-1) if indices.ndim == 1 else array)[tuple(np.atleast_2d(indices.T))] = values
        except IndexError as error:
            raise ValueError(f"{what} is damaged: {error}") from None
        array.flags.writeable = False
        return array

    def _external(self, tensor: TensorProto, what: str, size: int) -> np.ndarray[Any, Any]:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        file = self._located(what, fields.get("location", ""))
        offset, length = fields.get("offset") or "0", fields.get("length") or str(size)
        if not (offset.isdecimal() and length.isdecimal() and int(length) == size):
            found = f"offset {offset!r} and length {length!r}"
            raise ValueError(f"the external data of {what} has {found}, but its shape needs {size:,} bytes")
        if int(offset) + size > file.stat().st_size:
            problem = f"the external data file {fields['location']!r} is cut short"
            raise ValueError(f"{problem}: {what} needs {size:,} bytes from offset {int(offset):,}")
        return np.fromfile(file, np.uint8, size, offset=int(offset))

    def _located(self, what: str, location: str) -> Path:
        if self._path is None:
            raise ValueError(f"{what} has external data, so load the model from its path")
        folder = self._path.parent
        # A download cache keeps both the model and its data as links into one other folder.
        homes = (folder.resolve(), self._path.resolve().parent)
        leaves = "\0" in location or os.path.isabs(location) or Path(os.path.normpath(location)).parts[:1] == ("..",)
        if leaves or not any(map(Path(os.path.realpath(folder / location)).is_relative_to, homes)):
            raise ValueError(f"the external data of {what} is at {location!r}, which is outside the model's folder")
        if not (folder / location).is_file():
            raise FileNotFoundError(
                f"the external data of {what} is missing: there is no file {location!r} in {folder}"
            )
        return folder / location
