"""The ways in which a tensor's contents leave it: Python's conversions, the array interfaces, DLPack and pickling.

None of them carries a gradient, so for a value that is being differentiated those that code may use unasked are
refused. A trace allows them only for values that it knows.
"""

import dis
import math
import sys
from types import FrameType
from typing import Any

import numpy as np

from opruntime.backends import get_device
from opruntime.errors import trace_error
from opruntime.ir.graph import concrete
from opruntime.primitives.dispatch import is_tracked, state
from opruntime.tracing._tensor import Handle, read, storage_of, wrap


class Contents(Handle):
    __slots__ = ()

    def _on_host(self, use: str, rewrite: str) -> Any:
        """The contents as a NumPy array, which a trace has only for a constant or a setting."""
        array = state.context.contents_for_python(read(self))
        if array is None:
            raise trace_error(f"{use} needs the value of a traced array, which differs from call to call", rewrite)
        return array

    def _require_untracked(self, use: str) -> None:
        if self._is_tracked():
            rewrite = "Use NumPy functions on it as it is, or give up its gradient with rt.stop_gradient."
            raise trace_error(f"{use} would lose the gradient of an array that is being differentiated", rewrite)

    def _is_tracked(self) -> bool:
        return is_tracked(storage_of(self).value)

    def _is_tracked_by(self, tape: Any) -> bool:
        return storage_of(self).value.serial in tape.tracked

    def _as_python(self, use: str, rewrite: str) -> Any:
        """`_on_host`, for Python floats, which carry no gradient."""
        for tape in filter(self._is_tracked_by, state.tapes):
            tape.was_read = True
        return self._on_host(use, rewrite)

    def __bool__(self) -> bool:
        return bool(self._on_host("A Python branch", "Use np.where, rt.cond or rt.while_loop."))

    def __int__(self) -> int:
        return int(self._on_host("int()", "Use x.astype(int), or return x and convert it outside the step."))

    def __floor__(self) -> int:
        return math.floor(self._on_host("math.floor()", "Use np.floor.").item())

    def __ceil__(self) -> int:
        return math.ceil(self._on_host("math.ceil()", "Use np.ceil.").item())

    def __float__(self) -> float:
        if self._is_tracked() and not _is_formatting(sys._getframe(1)):
            raise self._refusal("float")
        return float(self._on_host("float()", "Use np.* in place of math.*, or return x and convert it outside."))

    def __complex__(self) -> complex:
        if self._is_tracked():
            raise self._refusal("complex")
        return complex(self._on_host("complex()", "Use x.astype(complex), or convert it outside the step."))

    def _refusal(self, kind: str) -> Exception:
        """`math.log`, SciPy's solvers and NumPy's item assignment all convert so, with no word from the user."""
        problem = f"Conversion to a Python {kind} would lose the gradient of an array that is being differentiated"
        error = trace_error(problem, "Use NumPy functions on it, or give that up with rt.stop_gradient or .item().")
        for tape in filter(self._is_tracked_by, state.tapes):
            tape.refusal = error
        return error

    def __index__(self) -> int:
        if self._layout.shape or self._dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return int(self._on_host("A Python index or range", "Index an array, not a list, or use rt.while_loop."))

    def item(self, *position: Any) -> Any:
        return self._as_python("item()", "Return the array and call item() outside the step.").item(*position)

    def tolist(self) -> Any:
        return self._as_python("tolist()", "Return the array and call tolist() outside the step.").tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        rewrite = "Make the array that receives it inside the step, or pass that array as an argument."
        self._require_untracked("Conversion to a NumPy array")
        memory = None if self._is_scalar else self._shared("cpu")  # a scalar gives a new array, as in NumPy
        if memory is None and copy is False and self._shared("cuda") is not None:
            raise ValueError("a Tensor on a GPU cannot become a NumPy array without a copy")
        if memory is None:
            return np.array(self._on_host("Conversion to a NumPy array", rewrite), dtype)
        return np.array(memory, dtype, copy=copy)

    def _shared(self, kind: str) -> Any:
        """The real array, if there is one on this kind of device and handing it out loses no gradient."""
        return None if self._is_tracked() else state.context.shared(self, kind)

    def _interface(self, kind: str, name: str) -> Any:
        memory = self._shared(kind)
        if memory is None or self._dtype.kind == "V":  # the interface cannot spell bfloat16
            raise AttributeError(name)
        return getattr(memory, name)

    @property
    def __array_interface__(self) -> Any:
        if self._is_scalar:
            raise AttributeError("__array_interface__")
        return self._interface("cpu", "__array_interface__")

    @property
    def __cuda_array_interface__(self) -> Any:
        return self._interface("cuda", "__cuda_array_interface__")

    def _exported(self, use: str) -> Any:
        self._require_untracked(use)
        memory = self._shared("")
        if memory is None:
            raise trace_error(f"{use} needs the memory of a traced array", "Return the array from the step first.")
        return memory.copy() if self._is_scalar else memory  # older consumers refuse read-only memory

    def __dlpack__(self, **options: Any) -> Any:
        return self._exported("DLPack").__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._exported("DLPack").__dlpack_device__()

    def __reduce__(self) -> Any:
        self._require_untracked("Pickling")
        contents = self._on_host("Pickling", "Return the array from the step first.")
        device = self._storage.owner.device_for("pickle", self._storage.value)
        return _unpickled, (np.array(contents), device.name, self._is_scalar)


_PERCENT = {bytes([step.opcode, step.arg or 0]) for step in dis.Bytecode("a %= a % a") if step.opname == "BINARY_OP"}


def _is_formatting(frame: FrameType) -> bool:
    """Whether the frame is at `text % values`, which has no hook but `__float__`, and makes only text of the result."""
    return frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2] in _PERCENT


def _unpickled(contents: np.ndarray[Any, Any], device: str, scalar: bool) -> Contents:
    value = concrete(get_device(device).upload(np.array(contents, order="C")))
    value.constant = False
    return wrap(value, scalar=scalar)
