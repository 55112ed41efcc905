"""`len`, `type` and `id` for a traced step. They are globals of its modules while any trace needs them.

For anything but a stand-in they do what the built-in does, so other threads see no difference.
"""

from collections import Counter
from collections.abc import Iterable
from types import GenericAlias
from typing import Any

from opruntime.calls.state.code import Mentions
from opruntime.calls.state.containers import is_watched
from opruntime.calls.state.sealed import Seal
from opruntime.primitives.dispatch import state
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import is_tensor


def _len(item: Any, /) -> Any:
    """The built-in must return an int, which would cost a trace for each length."""
    if is_watched(item):
        return item._size()
    return item.shape[0] if is_tensor(item) and item.ndim else len(item)


def _id(item: Any, /) -> int:
    address: int = getattr(state.context, "id_of", id)(item)
    return address


class _LikeType(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        kind = type(*arguments, **keywords)
        if len(arguments) == 1 and (kind in (Symbolic, Seal) or is_tensor(arguments[0]) or is_watched(arguments[0])):
            return arguments[0].__class__
        return cls if kind is type else kind  # for `type(item) is type`

    def __getitem__(cls, parameter: Any) -> Any:
        return GenericAlias(type, parameter)

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)


_OVERRIDES = {"len": _len, "id": _id, "type": _LikeType("type", (), {})}
_users: Counter[tuple[int, str]] = Counter()


def names_in(variables: dict[str, Any]) -> set[str]:
    """Which of a module's globals are overrides."""
    return {name for name, override in _OVERRIDES.items() if variables.get(name) is override}


def install(variables: dict[str, Any], mentioned: Mentions) -> list[tuple[dict[str, Any], str]]:
    """Override those that a function uses and its module does not define. The result is for `remove`."""
    used = _OVERRIDES.keys() & (mentioned.called | (mentioned.globals - {"len"}))  # `map(len, rows)` is right as it is
    names = [name for name in used if variables.setdefault(name, _OVERRIDES[name]) is _OVERRIDES[name]]
    _users.update((id(variables), name) for name in names)
    return [(variables, name) for name in names]


def remove(installed: Iterable[tuple[dict[str, Any], str]]) -> None:
    for variables, name in installed:
        _users[id(variables), name] -= 1
        if not _users[id(variables), name]:
            del _users[id(variables), name]
            if name in names_in(variables):
                del variables[name]
