"""What shows of the iterator that a `for` goes through."""

import operator
from typing import Any

from opruntime.ir.symbolic import Size, hint
from opruntime.jit.interpreter import Generator
from opruntime.jit.places import Place
from opruntime.jit.stand_ins import Cursor
from opruntime.primitives.dispatch import holds
from opruntime.tracing.ranges import is_late


def items_left(item: Any) -> Size | None:
    """How many items an iterator has left, as far as that shows. It is 0 for one that no loop can roll over."""
    if type(item) is Cursor and item.size is not None:
        return item.size - item.position
    if type(item) is Cursor:
        return items_left(item.source) if item.apparent_type is enumerate else 0
    if type(item) is zip:
        sizes = [size for size in map(items_left, item.__reduce__()[1]) if size is not None]
        return min(sizes, key=hint, default=None)
    return 0 if type(item) is Place else None


def items_expected(item: Any) -> Size | None:
    if type(item) is not Generator or item.frame is None:
        return items_left(item)
    found = [items_left(part) for part in (*item.frame.stack, *item.frame.slots[:1]) if type(part) in (Cursor, zip)]
    return max(filter(None, found), key=hint, default=None)


def ends_quietly(item: Any) -> bool:
    """Whether asking past its last item does nothing that shows. A rolled loop that may `break` never asks."""
    if type(item) is Cursor:
        return item.size is not None or (item.apparent_type is enumerate and ends_quietly(item.source))
    if type(item) is not zip:
        return False
    recipe: Any = item.__reduce__()
    parts, is_strict, least = recipe[1], recipe[2:], items_left(item)
    others = [part for part in parts if is_strict or not (type(part) is Cursor and part.is_private and part.size)]
    if not all(map(ends_quietly, others)):
        return False
    gaps = [items_left(part) - least for part in others]  # type: ignore[operator]
    return all(not is_late(gap) and holds(gap, operator.eq, 0) for gap in gaps)
