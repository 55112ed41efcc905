"""`len`, `type`, `id` and `next` for a traced step. They are globals of its modules while any trace needs them.

For anything but a stand-in they do what the built-in does, so other threads see no difference.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Iterable
from opcode import opname
from types import FrameType, FunctionType
from typing import Any

from opruntime.calls.containers import is_watched
from opruntime.calls.sealed import Seal
from opruntime.primitives.dispatch import state
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import is_tensor


def _len(item: Any, /) -> Any:
    """The built-in must return an int, which would cost a trace for each length."""
    return item.shape[0] if is_tensor(item) and item.ndim else len(item)


def _id(item: Any, /) -> int:
    address: int = getattr(state.context, "id_of", id)(item)
    return address


def _next(iterator: Any, /, *default: Any) -> Any:
    """A class's own `__next__` is traced. Other iterators from before the trace have state that no guard can see."""
    place = getattr(state.context, "places", {}).get(id(iterator))
    is_opaque = type(getattr(type(iterator), "__next__", None)) is not FunctionType
    if place is not None and is_opaque and not _drops_result(sys._getframe(1)):
        problem = f"next({place.name}) runs only while the step is traced, so later calls reuse this item"
        warnings.warn(f"{problem}. Take the item outside the step, and pass it in.", RuntimeWarning, stacklevel=2)
    return next(iterator, *default)


def _drops_result(frame: FrameType) -> bool:
    following = frame.f_code.co_code[frame.f_lasti + 2 :: 2]
    return opname[following.lstrip(b"\0")[0]] == "POP_TOP"  # zeros fill the interpreter's caches


class _LikeType(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        kind = type(*arguments, **keywords)
        if len(arguments) == 1 and (kind in (Symbolic, Seal) or is_tensor(arguments[0]) or is_watched(arguments[0])):
            return arguments[0].__class__
        return kind

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)


_OVERRIDES = {"len": _len, "id": _id, "next": _next, "type": _LikeType("type", (), {})}
_users: Counter[tuple[int, str]] = Counter()


def names_in(variables: dict[str, Any]) -> set[str]:
    """Which of a module's globals are overrides."""
    return {name for name, override in _OVERRIDES.items() if variables.get(name) is override}


def install(variables: dict[str, Any], called: set[str]) -> list[tuple[dict[str, Any], str]]:
    """Override those that the module calls and does not define. The result is for `remove`."""
    names = [
        name for name in called & _OVERRIDES.keys() if variables.setdefault(name, _OVERRIDES[name]) is _OVERRIDES[name]
    ]
    _users.update((id(variables), name) for name in names)
    return [(variables, name) for name in names]


def remove(installed: Iterable[tuple[dict[str, Any], str]]) -> None:
    for variables, name in installed:
        _users[id(variables), name] -= 1
        if not _users[id(variables), name]:
            del _users[id(variables), name]
            if name in names_in(variables):
                del variables[name]
