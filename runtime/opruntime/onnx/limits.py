"""How large a model may be. A few bytes can declare a terabyte, so each limit is checked before the work is done."""

import math
from typing import Any

from opruntime.errors import LimitError

_MOST_TENSOR_BYTES = 2**37
_MOST_ITEMS = 1_000_000
DEEPEST = 32  # protobuf reads no file that goes deeper


def check_size(what: str, shape: Any, itemsize: int) -> int:
    """The bytes of a tensor, which must be within the limit."""
    size = math.prod(shape) * itemsize
    if min(shape, default=0) < 0:
        raise ValueError(f"{what} has the impossible shape {tuple(shape)}")
    if size > _MOST_TENSOR_BYTES:
        problem = f"{what} of shape {tuple(shape)} is too large: it would take {size / 2**30:,.0f} GiB"
        raise LimitError(f"{problem}, and the limit for one tensor is {_MOST_TENSOR_BYTES // 2**30} GiB")
    return size


def check_count(what: str, count: int) -> int:
    """For things that are traced one by one."""
    if count > _MOST_ITEMS:
        raise ValueError(f"the model is too large: it has more than {_MOST_ITEMS:,} {what}")
    return count


def check_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise ValueError(f"graphs and functions are nested more than {DEEPEST} deep; does one call itself?")
