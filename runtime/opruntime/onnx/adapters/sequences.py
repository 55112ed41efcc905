"""Sequences and optional values within a model. A sequence is a list, whose length is fixed for each trace."""

import operator
from typing import Any

import numpy as np

from opruntime.onnx.adapters.common import Array, DType, along, axis_in
from opruntime.onnx.adapters.shaping import pieces
from opruntime.onnx.limits import check_count
from opruntime.onnx.registry import register
from opruntime.onnx.sizes import number, numbers


@register("SequenceEmpty")
def empty(*, dtype: DType | None = None) -> list[Array]:
    return []


@register("SequenceConstruct")
def construct(*items: Array) -> list[Array]:
    return list(items)


@register("SequenceLength")
def length(items: list[Array]) -> int:
    return len(items)


@register("SequenceAt")
def item_at(items: list[Array], position: Array) -> Array:
    return items[number(position)]


@register("SequenceInsert")
def insert(items: list[Array], item: Array, position: Array = None) -> list[Array]:
    place = len(items) if position is None else operator.index(number(position))
    if abs(place) > len(items):
        raise IndexError(f"cannot insert at {place} in a sequence of length {len(items)}")
    return [*items[:place], item, *items[place:]]


@register("SequenceErase")
def erase(items: list[Array], position: Array = None) -> list[Array]:
    del items[-1 if position is None else number(position)]
    return items


@register("SplitToSequence")
def split(x: Array, split: Array = None, *, axis: int, keepdims: int) -> list[Array]:
    axis = axis_in(axis, x.ndim)
    if split is not None and split.ndim:
        return pieces(x, axis, numbers(split))
    width = 1 if split is None else number(split)
    starts = range(0, x.shape[axis], width)
    check_count("tensors in a sequence", len(starts))
    keeps_axis = keepdims or split is not None
    return [along(x, axis, slice(start, start + width) if keeps_axis else start) for start in starts]


@register("ConcatFromSequence")
def join(items: list[Array], *, axis: int, new_axis: int) -> Array:
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


@register("Optional")
def optional(item: Any = None, *, type: Any = None) -> Any:
    return item


@register("OptionalHasElement")
def is_present(item: Any = None) -> bool:
    return item is not None


@register("OptionalGetElement")
def present(item: Any) -> Any:
    if item is None:
        raise ValueError("OptionalGetElement is given an empty optional")
    return item
