"""A matrix product's right operand, packed in the order in which the kernel reads it."""

from typing import Any

from opruntime.ir.kernel import Ref

PANELS = "panels"  # the format of its buffer


def panel_count(b: Ref, c: Ref, panel_bytes: int) -> int:
    """How many elements `b` has when it is packed, or 0 if a product into `c` cannot take it so."""
    matrix: tuple[Any, ...] = (*b.shape[-2:], *b.strides[-2:], b.offset)
    is_batched = any(size != 1 and stride != 0 for size, stride in zip(b.shape[:-2], b.strides, strict=False))
    if is_batched or not all(type(number) is int for number in matrix) or 0 in b.shape or 0 in b.strides[-2:]:
        return 0
    depth, columns, panel = *matrix[:2], panel_bytes // b.dtype.itemsize
    is_mostly_padding = columns < panel
    return 0 if is_mostly_padding or c.strides[-1] != 1 else int(depth * -(-columns // panel) * panel)
