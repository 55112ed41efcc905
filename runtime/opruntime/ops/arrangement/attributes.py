"""Questions about an array's shape, dtype and memory. They read no data."""

from typing import Any

import numpy as np

from opruntime.ir.symbolic import product
from opruntime.ops.registry import RULES, implements
from opruntime.ops.shape_arguments import distinct_axes, is_column_major
from opruntime.tracing.scalars import Symbolic, wrapped
from opruntime.tracing.tensor import Tensor, as_tensor, confirm_copies, is_tensor


@implements(np.shape)
def shape(a: Any) -> tuple[int, ...]:
    return as_tensor(a).shape


@implements(np.ndim)
def ndim(a: Any) -> int:
    return as_tensor(a).ndim


@implements(np.size)
def size(a: Any, axis: Any = None) -> int:
    sizes = as_tensor(a)._layout.shape
    return wrapped(product(sizes if axis is None else [sizes[number] for number in distinct_axes(axis, len(sizes))]))


def _stand_in(item: Any) -> Any:
    """Something real that NumPy's dtype rules treat as they would `item`."""
    if isinstance(item, list | tuple):
        return [_stand_in(part) for part in item] if isinstance(item, list) else tuple(map(_stand_in, item))
    return item._dtype.type() if is_tensor(item) else item.__class__() if type(item) is Symbolic else item


def _on_stand_ins(function: Any) -> Any:
    return lambda *arguments, **options: function(*map(_stand_in, arguments), **options)


for _function in (np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj):
    RULES[_function] = _on_stand_ins(_function)


@implements(np.einsum_path)
def einsum_path(*operands: Any, **options: Any) -> Any:
    shaped = [np.broadcast_to(0.0, tuple(map(int, x.shape))) if is_tensor(x) else x for x in operands]
    return np.einsum_path(*shaped, **options)


class Flags:
    """`x.flags`, as NumPy would have them for this tensor."""

    __slots__ = ("_tensor",)
    aligned = True

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property
    def c_contiguous(self) -> bool:
        return self._tensor._layout.is_row_major()

    @property
    def f_contiguous(self) -> bool:
        return is_column_major(self._tensor._layout)

    @property
    def forc(self) -> bool:
        return self.c_contiguous or self.f_contiguous

    @property
    def fnc(self) -> bool:
        return self.f_contiguous and not self.c_contiguous

    @property
    def writeable(self) -> bool:
        confirm_copies(self._tensor._storage.unless_written)  # a view would have its source's flag
        return self._tensor._writeable

    @writeable.setter
    def writeable(self, allowed: bool) -> None:
        if allowed and not self._tensor._writeable:
            raise ValueError("a read-only tensor cannot be made writeable; write to a copy")
        self._tensor._writeable = bool(allowed)

    contiguous, fortran = c_contiguous, f_contiguous

    def __getitem__(self, key: str) -> bool:
        name = {"C": "contiguous", "F": "fortran", "W": "writeable", "A": "aligned"}.get(key, key.lower())
        if not key.isupper() or not hasattr(Flags, name):
            raise KeyError("Unknown flag")
        return getattr(self, name)


@implements(method="setflags")
def setflags(tensor: Tensor, write: bool | None = None) -> None:
    if write is not None:
        Flags(tensor).writeable = write


Tensor.flags = property(Flags)  # type: ignore[attr-defined]
