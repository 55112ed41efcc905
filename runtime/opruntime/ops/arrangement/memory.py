"""What NumPy says of an array's memory. An eager tensor has memory to ask about, and a traced one has only a layout."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opruntime.errors import TraceError, at_line, trace_error, user_line
from opruntime.ops.arrangement.attributes import Flags
from opruntime.ops.registry import implements
from opruntime.ops.selection.indexing import Row
from opruntime.primitives.dispatch import decide, is_tracing
from opruntime.tracing.eager import array_of
from opruntime.tracing.tensor import Tensor, as_tensor, is_tensor, storage_of

_ANCHOR = np.empty(1, np.uint8)  # never read: views of it only lend their addresses


class _NoSuchAttributeError(TraceError, AttributeError):
    """`hasattr` takes it for a plain absence."""


def _overlap_test(function: Callable[..., bool]) -> Callable[..., bool]:
    def rule(a: Any, b: Any, /, *arguments: Any, **options: Any) -> bool:
        if not is_tracing():
            return function(*[array_of(x) if is_tensor(x) else x for x in (a, b)], *arguments, **options)
        a, b = as_tensor(a), as_tensor(b)
        first, second = storage_of(a), storage_of(b)
        if first is second:
            return function(_phantom(a), _phantom(b), *arguments, **options)
        if (first.origin and second.origin) or Row in (type(first), type(second)):
            problem = f"{function.__name__} of these arrays can differ from call to call"
            raise trace_error(problem, "Ask outside the step.")
        return False

    return rule


def _phantom(tensor: Tensor) -> np.ndarray[Any, Any]:
    """An array whose elements overlap as the tensor's do."""
    shape, strides, offset = tensor._layout
    start = as_strided(_ANCHOR, (2,), (decide(offset),))[1:]
    return as_strided(start, tuple(map(decide, shape)), tuple(map(decide, strides)))


for _function in (np.shares_memory, np.may_share_memory):
    implements(_function)(_overlap_test(_function))


def _on_contents(name: str) -> Callable[..., Any]:
    def method(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        if name != "is_integer":  # the others give the number itself, and `Fraction` asks for its ratio unbidden
            tensor._require_untracked(f"{name}()")
        contents = tensor._on_host(f"{name}()", f"Return the array and call {name}() outside the step.")
        return getattr(contents[()] if tensor._is_scalar else contents, name)(*arguments, **options)

    return method


def _absent(name: str, rewrite: str) -> property:
    def refuse(owner: Any) -> None:
        raise _NoSuchAttributeError(f"{at_line(f'A Tensor has no {name}', user_line())}. {rewrite}")

    return property(refuse)


for _name in ("tobytes", "tofile", "dump", "dumps", "is_integer", "as_integer_ratio"):
    setattr(Tensor, _name, _on_contents(_name))
for _name in ("data", "ctypes", "byteswap", "getfield", "setfield"):
    setattr(Tensor, _name, _absent(_name, "Use that of np.asarray(x), outside any step."))
for _owner, _name in ((Tensor, "base"), (Flags, "owndata")):
    setattr(_owner, _name, _absent(_name, "Ask np.shares_memory(x, y), or take x.copy()."))
Tensor.resize = _absent("resize", "Use x = np.resize(x, shape) or x.reshape(shape).")  # type: ignore[attr-defined]
