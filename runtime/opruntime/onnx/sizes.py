"""The numbers in a small tensor, such as a shape, as Python ints or symbolic sizes.

A model computes its shapes with ordinary ops, and those are traced like any others. When a Reshape then needs
the numbers, they are worked out from the recorded nodes. Nothing else uses those nodes, so they never launch.
"""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from opruntime.ir import symbolic
from opruntime.ir.graph import Node, Value
from opruntime.ir.layout import Layout, row_major
from opruntime.ir.symbolic import Expr, Shape, expressions_in, is_nonnegative
from opruntime.onnx.limits import check_count
from opruntime.primitives import elementwise as ew
from opruntime.primitives import views
from opruntime.primitives.dispatch import holds, is_tracing, state
from opruntime.primitives.indexing import GATHER
from opruntime.primitives.reductions import Reduce
from opruntime.tracing.scalars import as_size, wrapped
from opruntime.tracing.tensor import is_tensor, read

Elements = list[Any]  # in row-major order: numbers, expressions, and None for what only a run can tell

_MOST_ELEMENTS = 64
_DEEPEST = 100
_POLYNOMIAL: dict[Any, Callable[..., Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.negative: operator.neg,
    np.minimum: symbolic.minimum, np.maximum: symbolic.maximum,
}  # fmt: skip
_DIVISIONS: dict[Any, Callable[..., Any]] = {
    np.floor_divide: operator.floordiv, np.remainder: operator.mod, np.fmod: operator.mod,
}  # fmt: skip
_RELATIONS: dict[Any, Callable[..., Any]] = {
    np.equal: operator.eq, np.not_equal: operator.ne, np.less: operator.lt,
    np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge,
}  # fmt: skip


def known(x: Any) -> list[Any]:
    """The elements of a tensor or an attribute, with None for each that depends on the contents of an input."""
    if not is_tensor(x):
        return list(x) if isinstance(x, list | tuple) else [x]
    value = read(x)
    if not expressions_in(value.shape):
        check_count("numbers in a shape or a list of axes", x.size)
    if value.array is None and is_tracing():
        elements = _Folder().elements(value, 0) or [None] * operator.index(x.size)
        if None not in elements or not value.constant:
            return list(map(wrapped, elements))
    return state.context.contents(value).ravel().tolist()


def numbers(x: Any) -> list[Any]:
    """The integers in a tensor or an attribute. Those that are not `known` are read from the device in each run."""
    return [
        wrapped(as_size(x.reshape(-1)[place].astype(np.int64))) if element is None else element
        for place, element in enumerate(known(x))
    ]


def number(x: Any) -> Any:
    found = numbers(x)
    if len(found) != 1:
        raise ValueError(f"expected a single number, not {len(found)}")
    return found[0]


def fixed(x: Any) -> list[int]:
    """Integers that decide the graph's structure, as axes do. Other values of them take another trace."""
    return list(map(operator.index, numbers(x)))


def _positions(layout: Layout | None) -> list[int] | None:
    if layout is None or expressions_in((layout.shape, layout.strides, layout.offset)):
        return None
    parts: Any = layout
    shape, strides, offset = parts
    return [offset + sum(map(operator.mul, index, strides)) for index in itertools.product(*map(range, shape))]


def _stretched(elements: Elements, shape: Shape, target: Shape) -> Elements:
    return (
        elements if shape == target else [elements[at] for at in _positions(row_major(shape).broadcast(target)) or ()]
    )


class _Folder:
    def __init__(self) -> None:
        self._found: dict[Value, Elements | None] = {}

    def elements(self, value: Value, depth: int) -> Elements | None:
        """None if the value is large or its shape is symbolic."""
        if value not in self._found:
            count = None if expressions_in(value.shape) else symbolic.product(value.shape)
            if not isinstance(count, int) or count > _MOST_ELEMENTS:
                self._found[value] = None
            elif value.array is not None:
                self._found[value] = state.context.contents(value).ravel().tolist()
            else:
                is_open = value.node is not None and value.node.primitive.foldable and depth < _DEEPEST
                self._found[value] = (is_open and self._of_node(value.node, value, depth + 1)) or [None] * count
        return self._found[value]

    def _of_node(self, node: Any, out: Value, depth: int) -> Elements | None:
        primitive, attributes = node.primitive, node.attributes
        if primitive is views.SIZE:
            return [attributes[2]]
        if primitive is views.IOTA:
            return list(range(*attributes[0]))
        operands: list[Any] = [self.elements(operand, depth) for operand in node.operands]
        if None in operands or not operands:
            return None
        shape = node.operands[0].shape
        if isinstance(primitive, views.View):
            return [operands[0][at] for at in _positions(primitive.layout(row_major(shape), *attributes)) or ()]
        if primitive is views.UPDATE:
            return _updated(node, *operands)
        if primitive is GATHER and len(operands) == 2 and all(type(index) is int for index in operands[1]):
            width = math.prod(shape[1:])
            return [element for index in operands[1] for element in operands[0][index * width : (index + 1) * width]]
        if isinstance(primitive, Reduce) and symbolic.product(out.shape) == 1 and operands[0]:
            ufunc = getattr(np, primitive.combine)
            return [reduce(lambda *pair: _applied(ufunc, (out.dtype,) * 2, out.dtype, pair), operands[0])]
        if isinstance(primitive, ew.Elementwise):
            columns = [_stretched(part, x.shape, out.shape) for part, x in zip(operands, node.operands, strict=True)]
            return [_element(node, out.dtype, items) for items in zip(*columns, strict=True)]
        return None


def _updated(node: Node, base: Elements, part: Elements) -> Elements | None:
    layout: Layout | None = row_major(node.operands[0].shape)
    for view, attributes in node.attributes[0]:
        layout = layout and view.layout(layout, *attributes)
    if (positions := _positions(layout)) is None:
        return None
    changes = dict(zip(positions, part, strict=True))
    return [changes.get(at, element) for at, element in enumerate(base)]


def _element(node: Node, dtype: np.dtype[Any], items: tuple[Any, ...]) -> Any:
    primitive, dtypes = node.primitive, tuple([operand.dtype for operand in node.operands])
    if primitive is ew.where:
        return None if items[0] is None else items[1] if items[0] else items[2]
    if primitive is ew.CAST:
        keeps_sizes = all(each.kind == "i" and each.itemsize >= 4 for each in (*dtypes, dtype))
        return items[0] if keeps_sizes and isinstance(items[0], Expr) else _applied(np.asarray, dtypes, dtype, items)
    return _applied(primitive.ufunc, dtypes, dtype, items) if isinstance(primitive, ew.Ufunc) else None


def _applied(function: Any, dtypes: tuple[np.dtype[Any], ...], dtype: np.dtype[Any], items: tuple[Any, ...]) -> Any:
    """A truth value is settled at once, by a guard, so that no `where` or If is left for the run."""
    if None in items or (dtype.kind == "b" and any(isinstance(item, Expr) and item.late for item in items)):
        return None
    if dtypes[0].kind == "i" and dtypes[0].itemsize >= 4 and any(isinstance(item, Expr) for item in items):
        if function in _RELATIONS:
            return holds(items[0], _RELATIONS[function], items[1])
        if function in _POLYNOMIAL:
            return _POLYNOMIAL[function](*items)
        if function in _DIVISIONS and is_nonnegative(items[0]) and is_nonnegative(items[1] - 1):
            return _DIVISIONS[function](*items)
    kind = {"b": bool, "i": int, "u": int}.get(dtype.kind, float)
    result = symbolic.call(OnScalars(function, dtypes, dtype), *items, kind=kind)
    return state.context.decide(result) if kind is bool and isinstance(result, Expr) else result


@dataclass(frozen=True)
class OnScalars:
    """A ufunc for Python numbers, rounding as the kernel would. With `np.asarray` it is a cast."""

    function: Any
    dtypes: tuple[np.dtype[Any], ...]
    dtype: np.dtype[Any]

    @property
    def __name__(self) -> str:
        return self.dtype.name if self.function is np.asarray else self.function.__name__

    def __call__(self, *items: Any) -> Any:
        with np.errstate(all="ignore"):
            return self.function(*map(np.array, items, self.dtypes)).astype(self.dtype).item()
