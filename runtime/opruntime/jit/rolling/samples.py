"""What one spot holds in several iterations, or after either arm of a branch, as values of the graph and back."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Shape
from opruntime.jit.containers import entries, items, real_type
from opruntime.jit.matrices import Matrix, standing_for
from opruntime.jit.places import Unlike
from opruntime.jit.stand_ins import Either, Unknown
from opruntime.jit.tracer import Tracer, is_plain
from opruntime.ops.selection.indexing import Row
from opruntime.tracing.following import Follower
from opruntime.tracing.held_numbers import held, value_of
from opruntime.tracing.scalars import Symbolic, unwrapped, wrapped
from opruntime.tracing.tensor import Tensor, as_tensor, read, with_sources, wrap

_DEEPEST = 6
_NUMBERS = (bool, int, float, Symbolic)

Outline = tuple[Any, ...] | None  # a container's type, its keys and the outlines of its items; None for a leaf


class Sample:
    """An item, taken apart into the leaves of its tuples, lists and dicts. `values` has what its arrays hold now."""

    def __init__(self, t: Tracer, item: Any) -> None:
        self.item = item
        self.leaves: list[Any] = []
        self.containers: list[Any] = []  # those that can change
        self.outline = self._outline(t, item, 0)
        tensors = [leaf.tensor if type(leaf) is Either else leaf for leaf in self.leaves]
        self.values: list[Any] = [read(x) if type(x) is Tensor else None for x in tensors]

    def _outline(self, t: Tracer, item: Any, depth: int) -> Outline:
        item = item if type(item) in (Either, Unknown) else t.value(item)
        kind = real_type(item)
        if kind is Matrix and id(item) not in t.trace.places:
            return kind, ("A",), (self._outline(t, item.A, depth + 1),)
        is_tuple = issubclass(kind, tuple) and not kind.__dictoffset__
        if depth > _DEEPEST or not (is_tuple or kind in (list, dict)):
            self.leaves.append(as_tensor(item) if issubclass(type(item), np.number | np.bool_) else item)
            return None
        self.containers += [item] * (not is_tuple)
        parts = entries(t, item) if kind is dict else dict(enumerate(items(t, item)))
        if not is_plain(list(parts)):
            raise Unlike
        return kind, tuple(parts), tuple([self._outline(t, part, depth + 1) for part in parts.values()])


def assembled(outline: Outline, leaves: Iterator[Any], made: Any = lambda container: container) -> Any:
    """`made` is told of each list and dict."""
    if outline is None:
        return next(leaves)
    kind, keys, outlines = outline
    parts = [assembled(part, leaves, made) for part in outlines]
    if kind is Matrix:
        return standing_for(*parts)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    return made(parts if kind is list else dict(zip(keys, parts, strict=True)))


class ArrayForm(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    is_scalar: bool
    order: tuple[int, ...] | None
    is_cupys: bool

    @classmethod
    def of(cls, t: Tracer, x: Tensor) -> "ArrayForm":
        """The gaps in an array decide which reshapes are views, and no value of the graph has any."""
        is_in_doubt = any(storage.unless_written for storage in with_sources([x._storage]))
        if not x._is_scalar and (is_in_doubt or not (x._layout.is_dense() and x._writeable)):
            raise Unlike
        return cls(x._layout.shape, x._dtype, x._is_scalar, x._layout.order_of_copy(), t.trace.is_cupys(x))

    def tensor(self, t: Tracer, value: Value) -> Tensor:
        return t.trace.placed(wrap(value, scalar=self.is_scalar, order=self.order), self.is_cupys)


class Form(NamedTuple):
    """Of a leaf that varies: an array, a Python number of one `kind`, or with both, either a number or a scalar."""

    array: ArrayForm | None
    kind: type | None

    @property
    def is_mutable(self) -> bool:
        return self.array is not None and not self.array.is_scalar

    def values(self, leaf: Any, value: Value | None) -> list[Value]:
        """`value` is what the leaf's array held, if it has one."""
        if self.kind is None:
            return [value]  # type: ignore[list-item]
        number = unwrapped(leaf.number if type(leaf) is Either else self.kind() if value else leaf)
        own = value_of(number)
        if self.array is None:
            return [own]
        is_number = unwrapped(leaf.is_number) if type(leaf) is Either else value is None
        return [value or value_of(number, self.array.dtype), own, value_of(is_number)]

    def leaf(self, t: Tracer, values: Iterator[Value]) -> Any:
        tensor = self.array and self.array.tensor(t, next(values))
        if self.kind is None:
            return tensor
        number = wrapped(held(next(values)))
        return number if tensor is None else t.watching(Either(tensor, number, wrapped(held(next(values)))))


def is_same(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or a is b:
        return a is b
    return a.expr is b.expr if type(a) is Symbolic else type(a) in (int, float, str) and repr(a) == repr(b)


def forms_of(t: Tracer, samples: Sequence[Sample]) -> list[Form | None]:
    """A form for each leaf in which the samples differ."""
    if any(sample.outline != samples[0].outline for sample in samples):
        raise Unlike
    columns = zip(*[sample.leaves for sample in samples], strict=True)
    return [None if all(is_same(column[0], leaf) for leaf in column) else form_of(t, column) for column in columns]


def form_of(t: Tracer, leaves: Sequence[Any]) -> Form:
    parts = [part for leaf in leaves for part in ((leaf.tensor, leaf.number) if type(leaf) is Either else (leaf,))]
    if not all(type(part) is Tensor or type(part) in _NUMBERS for part in parts):
        raise Unlike
    arrays = {ArrayForm.of(t, part) for part in parts if type(part) is Tensor}
    kinds = {part.__class__ for part in parts if type(part) is not Tensor}
    if len(arrays) > 1 or len(kinds) > 1:
        raise Unlike
    form = Form(next(iter(arrays), None), next(iter(kinds), None))
    if form.array and form.kind and not (form.array.is_scalar and _absorbs(form.array.dtype, form.kind)):
        raise Unlike
    return form


def _absorbs(dtype: np.dtype[Any], kind: Any) -> bool:
    return bool(np.result_type(dtype, kind()) == dtype)


def memories_of(tensor: Tensor, context: Any) -> list[Tensor]:
    """The arrays whose memory the tensor may be in. Of those that `context` did not make, it looks into none."""
    storage = tensor._storage
    if type(storage) is Follower and (context is None or storage.owner is context):
        return [tensor, *[found for source in storage.sources for found in memories_of(source, context)]]
    return memories_of(storage.table, context) if type(storage) is Row else [tensor]
