"""The leaves of a saved tree: how they reach the host, how two trees' leaves differ, and how they come back."""

import sys
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.backends import device_of
from opruntime.backends.base import Array
from opruntime.tracing.eager import array_of, asarray
from opruntime.tracing.importing import bfloat16
from opruntime.tracing.tensor import is_array, is_tensor
from opruntime.training import generators
from opruntime.training.tensor_files import Stored, holds_nan
from opruntime.trees import Path

_NUMBER_DTYPES = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(float), complex: np.dtype(complex)}


def is_number(leaf: Any) -> bool:
    """Whether it is a Python number that a 0-d array can hold."""
    return type(leaf) in _NUMBER_DTYPES and (type(leaf) is not int or -(2**63) <= leaf < 2**63)


def is_numpy_scalar(leaf: Any) -> bool:
    return issubclass(type(leaf), np.generic) and not isinstance(leaf, str)


def is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or is_tensor(leaf) or is_numpy_scalar(leaf) or is_number(leaf) or type(leaf) is Stored


def is_writable(leaf: Any) -> bool:
    return is_array(leaf) and getattr(leaf.flags, "writeable", True)


def from_other_library(leaf: Any) -> Any:
    """A dense PyTorch tensor as a NumPy array, which shares its memory on the CPU. Any other leaf stays as it is."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not issubclass(type(leaf), torch.Tensor) or leaf.layout != torch.strided or leaf.is_meta:
        return leaf
    if leaf.dtype == torch.bfloat16:
        return leaf.detach().view(torch.int16).numpy(force=True).view(bfloat16("a tensor"))
    try:
        return leaf.numpy(force=True)
    except TypeError:  # NumPy lacks its dtype
        return leaf


def real_array(leaf: Any) -> Any:
    """The array behind a `Tensor`. Any other leaf stays as it is."""
    return array_of(leaf) if is_tensor(leaf) else leaf


def on_host(leaf: Any) -> np.ndarray[Any, Any]:
    """A numeric leaf as a NumPy array, which may share its memory."""
    leaf = leaf.read() if type(leaf) is Stored else real_array(leaf)
    return np.asarray(device_of(leaf).download(leaf) if is_array(leaf) else leaf, _NUMBER_DTYPES.get(type(leaf)))


def has_nan(leaf: Any) -> bool:
    array = real_array(leaf)
    return is_numeric(leaf) and holds_nan(array if is_array(array) else on_host(array))


def of_same_kind(model: Any, value: Any) -> Any:
    """`value` as the kind of array or scalar that `model` is, on its device."""
    if is_untyped(model):
        return value if is_untyped(value) else value.item()
    if not is_numeric(model):
        return value if generators.kind_of(model) else model
    array: Array = on_host(value)
    if is_tensor(model):
        return asarray(array, model.device)
    if is_array(model):
        return device_of(model).upload(array)
    return array[()]


def is_untyped(leaf: Any) -> bool:
    """A Python number has no dtype to keep: `total = 0` is a float32 once a step has added a loss to it."""
    return type(leaf) in _NUMBER_DTYPES


def _fits(ours: Any, theirs: Any) -> bool:
    if is_untyped(ours) and (is_untyped(theirs) or (is_numeric(theirs) and not theirs.shape)):
        return True
    if is_numeric(ours):
        return _described(ours) == _described(theirs)
    if generators.kind_of(ours):
        return generators.kind_of(ours) == generators.kind_of(theirs)
    return not (is_array(theirs) or type(theirs) is Stored) and bool(ours == theirs)  # an enum is saved as its value


def _described(leaf: Any) -> str:
    if not is_numeric(leaf):
        return generators.kind_of(leaf) or repr(leaf)
    dtype, shape = (_NUMBER_DTYPES[type(leaf)], ()) if is_number(leaf) else (leaf.dtype, leaf.shape)
    return f"{dtype.name} of shape {shape}"


def differences(name: str, wanted: dict[Path, Any], found: dict[Path, Any]) -> list[str]:
    """Between the leaves of a tree and those of a file. Numeric ones may differ in value."""
    lines = []
    for path in {**wanted, **found}:
        place = trees.spell(name, path)
        if path not in found:
            lines.append(f"{place} is missing from the file")
        elif path not in wanted:
            lines.append(f"{place} is only in the file")
        elif not _fits(wanted[path], found[path]):
            lines.append(f"{place} is {_described(found[path])} in the file, but {_described(wanted[path])} here")
    return lines
