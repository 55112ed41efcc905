"""What tensors and scalars ask of the context that they are used in: eager mode or a trace."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opruntime.backends.base import Array, Device
from opruntime.errors import trace_error
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Expr, Size
from opruntime.primitives.dispatch import Context
from opruntime.primitives.views import Path

if TYPE_CHECKING:
    from opruntime.tracing.tensor import Storage, Tensor


class TensorContext(Context):
    device: Device
    has_symbols: bool  # whether any size may be an expression

    def adopt(self, storage: "Storage") -> "Storage":
        """This context's stand-in for the storage of a tensor that another context made."""
        raise NotImplementedError

    def capture(self, array: Array) -> "Tensor":
        """A tensor for a real array that an op was given."""
        raise NotImplementedError

    def argument(self, array: Array) -> "Tensor":
        """A tensor for a real array that a transform was given. In eager mode, writes to it reach the array."""
        return self.capture(array)

    def detached(self, value: Value) -> Value:
        """A borrowed value as it is now, in memory that nobody can change."""
        raise NotImplementedError

    def contents(self, value: Value) -> np.ndarray[Any, Any] | None:
        """The elements on the host, read-only. None if they differ from run to run."""
        raise NotImplementedError

    def contents_for_python(self, value: Value) -> np.ndarray[Any, Any] | None:
        """`contents` where there is no doing without them, so that a trace may go out of its way for them."""
        return self.contents(value)

    def scalar(self, expression: Expr, dtype: np.dtype[Any]) -> Value:
        """A 0-d value that holds a symbolic Python scalar."""
        raise NotImplementedError

    def holder_of(self, expression: Expr, dtype: np.dtype[Any]) -> Value | None:
        """The 0-d value that a Python number was taken from, if it was."""
        return None

    def size_from(self, value: Value, *, nonnegative: bool = True) -> Size:
        """The size that a 0-d integer value holds."""
        raise NotImplementedError

    def before_library_call(self, *, has_kernel: bool = False) -> None:
        """A function with no rule is about to become a node."""

    def watching(self, storage: "Storage") -> None:
        """A gradient counts every use of this memory, through whichever tensor."""

    def draw(self, generator: Any, name: str, *arguments: Any) -> Any:
        """From one of NumPy's generators, anew on each run."""
        return getattr(generator, name)(*arguments)

    def opened(self, tree: Any) -> Any:
        """A tree from the step, with real containers and objects in place of a tracer's stand-ins for those."""
        return tree

    def give_to_body(self, tree: Any) -> Any:
        """Told of a tree whose lists and dicts are new, so that a loop's body may change them."""
        return tree

    def rebind(self, holder: Any, key: Any, value: Any) -> None:
        """Set an attribute of an `opened` object, or with the key None, all that a list or a dict holds."""
        if key is not None:
            object.__setattr__(holder, key, value)
        elif isinstance(holder, list):
            holder[:] = value
        else:
            holder.clear()
            holder.update(value)

    def for_host(self, function: Any) -> Any:
        """One of the user's functions, as a node can call it on each run."""
        return function

    def needs_static(self, size: Expr) -> None:
        """Start again with `size` as a plain int."""
        raise NotImplementedError

    def apparent_type(self, tensor: "Tensor") -> type:
        """What `isinstance` takes one of this context's tensors for."""
        raise NotImplementedError

    def device_for(self, name: str, *operands: Value) -> Device:
        """Where the op called `name` runs on these operands."""
        return self.device

    def settle(self, result: Any, source: "Tensor") -> None:
        """If `result` is a tensor that belongs to no device yet, put it where `source` is."""

    def from_cupy(self, tensor: "Tensor") -> "Tensor":
        """The result of a CuPy function: on the GPU if the device is still open, and never a NumPy array's memory."""
        return tensor

    def escaped(self, storage: "Storage") -> Array:
        """The real array to use for one of this context's storages in eager mode, if there can be one."""
        rewrite = "Return it from the step, or store it in an array that the step is given."
        raise trace_error("A traced array was used outside the trace that made it", rewrite)

    def shared(self, tensor: "Tensor", kind: str) -> Array | None:
        """The tensor's real array, if it has one on a device whose name starts with `kind`."""
        return None

    def describe(self, tensor: "Tensor") -> str:
        """One of this context's tensors as text."""
        raise NotImplementedError

    def write_in_place(self, storage: "Storage", path: Path, value: Value) -> bool:
        """Do `tensor.write` in the storage's own memory, if this context has any and that is the way."""
        return False

    def scatter_in_place(
        self, storage: "Storage", path: Path, indices: Sequence[Value], values: Value, combine: str | None
    ) -> bool:
        """The same for `tensor.write_at`."""
        return False
