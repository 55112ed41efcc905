"""Finds the maxima that a loss does not depend on, such as the one that a softmax subtracts.

The gradient through such a maximum is zero but for rounding, yet costs two more reductions and keeps
the logits alive. The proof follows a small change `c` of the maximum forwards, until it has cancelled.
"""

from collections.abc import Container
from typing import NamedTuple

from opruntime.ir.graph import Node
from opruntime.ir.layout import Layout, row_major
from opruntime.primitives import elementwise as ew
from opruntime.primitives.reductions import REDUCTIONS, Reduce
from opruntime.primitives.views import BROADCAST, IDENTITY, RESHAPE, TRANSPOSE, View

Entry = tuple[Node, tuple[int, ...]]

_MAXIMUM = REDUCTIONS["maximum"]
_SIGNS = {  # for a shift, then for a scaling: how each operand's change enters the result
    False: {ew.add: (1, 1), ew.subtract: (1, -1), ew.negative: (-1,)},
    True: {ew.multiply: (1, 1), ew.divide: (1, -1), ew.negative: (1,)},
}


class _Change(NamedTuple):
    """A value changes by `factor * c`, times itself if it `scales`. `spread` says which element of c each one meets."""

    scales: bool
    factor: int
    spread: Layout


def without_idle_maxima(entries: list[Entry], outputs: Container[int]) -> list[Entry]:
    """The entries but for those maxima. `outputs` holds the serials of the values that are given a cotangent."""
    maxima = [index for index, (node, _) in enumerate(entries) if node.primitive is _MAXIMUM]
    if not maxima:
        return entries
    last_use = {x.serial: index for index in range(maxima[0], len(entries)) for x in entries[index][0].operands}
    idle = {index for index in maxima if _cancels(entries, index, last_use, outputs)}
    return [entry for index, entry in enumerate(entries) if index not in idle]


def _cancels(entries: list[Entry], index: int, last_use: dict[int, int], outputs: Container[int]) -> bool:
    (maximum,) = entries[index][0].outputs
    changes = {maximum.serial: _Change(False, 1, row_major(maximum.shape))}
    end = last_use.get(maximum.serial, index)
    while index < end:
        index += 1
        node = entries[index][0]
        given = [changes.get(x.serial) for x in node.operands]
        if any(given):
            change = _through(node, given)
            if change is None:
                return False
            if change.factor:
                changes[node.outputs[0].serial] = change
                end = max(end, last_use.get(node.outputs[0].serial, index))
    return not any(serial in outputs for serial in changes)


def _through(node: Node, given: list[_Change | None]) -> _Change | None:
    """How the node's output changes, or None if that is not a plain shift or scaling."""
    primitive, shape = node.primitive, node.outputs[0].shape if node.outputs else ()
    changed = [change for change in given if change]
    scales, factor, spread = changed[0]
    if isinstance(primitive, View) and primitive in (RESHAPE, TRANSPOSE, BROADCAST, IDENTITY):
        moved = primitive.layout(spread, *node.attributes)
        return moved and _Change(scales, factor, moved)
    if isinstance(primitive, Reduce):
        is_uniform = all(spread.strides[axis] == 0 for axis in node.attributes[0])
        return (
            _Change(scales, factor, spread._replace(shape=shape))
            if is_uniform and scales and primitive.combine == "add"
            else None
        )
    if primitive is ew.CAST or primitive is (ew.log if scales else ew.exp):
        return _Change(scales if primitive is ew.CAST else not scales, factor, spread)
    signs = _SIGNS[scales].get(primitive)  # type: ignore[call-overload]
    if signs is None or len({(c.scales, c.spread.broadcast(shape)) for c in changed}) > 1:
        return None
    total = sum(sign * change.factor for sign, change in zip(signs, given, strict=True) if change)
    return _Change(scales, total, spread.broadcast(shape))
