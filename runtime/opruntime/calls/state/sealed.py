"""Large sets, buffers and dict subclasses, which cannot be guarded item by item. Most are data that goes unused.

So the step is first given a seal in place of one. If it so much as looks at that, it is traced again with the real
thing, which is then compared whole on each call.
"""

import operator
from collections.abc import Callable
from typing import Any

_OPERATORS = ("add", "sub", "mul", "and", "or", "xor")
_METHODS = (
    *("len", "iter", "reversed", "contains", "getitem", "setitem", "delitem", "repr", "str", "hash", "call"),
    *("eq", "ne", "lt", "le", "gt", "ge", "pos", "neg"),
    *(prefix + name for name in _OPERATORS for prefix in ("", "r", "i")),
)


class SealBroken(BaseException):
    """No handler in the user's step should catch this."""


class Seal:
    """`use` raises `SealBroken` in the trace. For other threads, and afterwards, it gives the real container."""

    __slots__ = ("_use",)

    def __init__(self, use: Callable[[], Any]) -> None:
        object.__setattr__(self, "_use", use)

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_use")(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "_use")(), name, value)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda seal, *operands: operator.methodcaller(name, *operands)(seal)


for _name in _METHODS:
    setattr(Seal, f"__{_name}__", _forwarded(f"__{_name}__"))
