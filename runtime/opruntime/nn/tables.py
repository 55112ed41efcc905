"""Layers whose weight is a matrix: `linear` multiplies by it, and `embedding` looks up its rows."""

import operator
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Size
from opruntime.nn.arguments import Array, indices_of, layer, stopped
from opruntime.ops.operands import refuse, value_of
from opruntime.ops.shape_arguments import fixed_int
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import holds, shape_error, shown
from opruntime.primitives.indexing import gather, scatter
from opruntime.primitives.views import INDEX, full, reshape, size_value, stretchable
from opruntime.tracing.tensor import as_tensor, read, wrap, write_at


@layer
def linear(input: Array, weight: Array, bias: Array = None) -> Array:
    """`input @ weight.T + bias`, for a `weight` shaped (outputs, inputs)."""
    x, matrix = as_tensor(input), as_tensor(weight)
    given, wanted = x._layout.shape, matrix._layout.shape
    if not given or len(wanted) not in (1, 2) or holds(given[-1], operator.ne, wanted[-1]):
        problem = f"an input of shape {shown(given)} does not fit a weight of shape {shown(wanted)}"
        raise shape_error(f"linear: {problem}; they must be shaped (..., inputs) and (outputs, inputs)")
    result = x @ matrix.T
    if bias is None:
        return read(result)
    addend = as_tensor(bias)
    if stretchable(addend._layout.shape, result._layout.shape) is None:
        raise shape_error(f"linear: the bias must have shape {shown(wanted[:-1])}, not {shown(addend._layout.shape)}")
    return read(result + addend)


def checked_index(index: Value, size: Size, subject: str) -> Value:
    """An int64 index, which raises IndexError outside [0, size). Unlike NumPy's, a negative one does not wrap."""
    refuse(ew.less(index, 0), f"{subject} is negative", IndexError)
    return ew.check_index(index, size, subject + " {index} is out of range for size {size}")


@layer
def embedding(
    input: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient.

    Rows longer than `max_norm` are first scaled down in place. `sparse` changes nothing: gradients are dense arrays.
    """
    table = value_of(weight)
    if table.ndim != 2:
        raise shape_error(f"embedding: the weight must have 2 axes, not shape {shown(table.shape)}")
    size = table.shape[0]
    padding = None if padding_idx is None else fixed_int(padding_idx)
    if padding is not None and not (holds(-size, operator.le, padding) and holds(padding, operator.lt, size)):
        raise shape_error(f"embedding: padding_idx={padding} is no row of a weight of shape {shown(table.shape)}")
    index = checked_index(ew.cast(indices_of("embedding", "the input", input), INDEX), size, "embedding: the index")
    rows = gather(table, [index])
    if max_norm is not None:
        rows = _limited(weight, index, rows, max_norm, norm_type)
    if scale_grad_by_freq:
        counts = scatter(full((size, 1), 0, rows.dtype), [index], full((*index.shape, 1), 1, rows.dtype), "add")
        rows = _with_gradient_of(ew.divide(rows, gather(counts, [index])), rows)
    if padding is not None and (fixed := stopped(rows)) is not rows:
        is_padding = ew.equal(index, size_value(padding + size if padding < 0 else padding))
        rows = ew.where(reshape(is_padding, (*index.shape, 1)), fixed, rows)
    return rows


def _with_gradient_of(source: Value, value: Value) -> Value:
    """`value`, as if it were `source` to a gradient."""
    return ew.add(stopped(value), ew.where(ew.isfinite(source), ew.subtract(source, stopped(source)), 0))


def _limited(weight: Array, index: Value, rows: Value, max_norm: Any, norm_type: Any) -> Value:
    """The rows scaled down, here and in `weight`. As in PyTorch, the scaling is no part of the gradient."""
    fixed = wrap(stopped(rows))
    norms: Any = np.linalg.norm(fixed, norm_type, axis=-1, keepdims=True)
    limited = ew.cast(value_of(np.where(norms > max_norm, fixed * (max_norm / (norms + 1e-7)), fixed)), rows.dtype)
    rows = _with_gradient_of(rows, limited)
    write_at(as_tensor(weight), [index], rows)
    return rows
