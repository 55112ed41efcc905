"""What a function or an object leads to, through variables, attributes and items, under names that outlast a process.

It needs no trace, so it works before the first step and for a step that runs as plain Python.
"""

import sys
import sysconfig
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from inspect import getattr_static
from types import BuiltinMethodType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from opruntime.models import attributes_of
from opruntime.training.generators import kind_of
from opruntime.training.leaves import is_numeric
from opruntime.trees import Path

_MOST_ITEMS = 10_000  # a larger container is data, which would take seconds to search
_LONG_SEQUENCE = 100  # its items are taken to be alike
_MOST_PLACES = 50_000  # from one root


class Place(NamedTuple):
    value: Any
    put: Callable[[Any], None] | None  # rebinds it
    is_users: bool  # not inside an installed library's object


_Step = tuple[Path, Any, Callable[[Any], None] | None]


@cache
def _is_installed(module: str) -> bool:
    package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
    is_system = file.startswith(sysconfig.get_path("stdlib")) or (not file and package in sys.stdlib_module_names)
    return module != "__main__" and (package == "opruntime" or is_system or "-packages" in file)


def _package_of(item: Any) -> str:
    return str(getattr(item, "__module__", None)).partition(".")[0]


def _job_state_of(kind: type) -> tuple[str, ...]:
    """The attributes in which one of our own objects keeps what a job changes."""
    return getattr(kind, "_job_state", ()) if _package_of(kind) == "opruntime" else ()


def _names_in(code: CodeType) -> dict[str, None]:
    names = dict.fromkeys(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names


class Reach:
    """`places` holds all that `roots` lead to, nearest first. A path starts at a root or at a variable."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.places: dict[Path, Place] = {}
        self._variables: dict[Any, Path] = {}
        self._starts = set(roots)
        self._own_packages = {_package_of(_unwrapped(root)) for root in roots.values() if callable(root)}
        self._own_packages -= {"opruntime", "numpy", *sys.stdlib_module_names}
        seen: dict[int, Any] = {}
        for name, root in roots.items():
            waiting = deque([((name,), Place(root, None, True))])
            for _ in range(_MOST_PLACES):
                if not waiting:
                    break
                path: Path
                path, place = waiting.popleft()
                self.places[path], item = place, place.value
                if id(item) in seen or item is None or type(item) is str or is_numeric(item) or kind_of(item):
                    continue
                seen[id(item)] = item
                if len(waiting) > _MOST_PLACES:
                    continue
                is_users = self._has_users_data(item, place.is_users)
                waiting += [(inner, Place(value, put, is_users)) for inner, value, put in self._steps(path, item)]

    def generators(self) -> dict[Path, Any]:
        """Each under every name that it has, so that one name is enough to find it again."""
        return {path: place.value for path, place in self.places.items() if kind_of(place.value)}

    def _is_users(self, module: Any) -> bool:
        return not _is_installed(str(module)) or str(module).partition(".")[0] in self._own_packages

    def _has_users_data(self, item: Any, is_in_users: bool) -> bool:
        kind = type(item)
        if kind is FunctionType:
            return self._is_users(item.__globals__.get("__name__"))
        if _package_of(kind) in sys.stdlib_module_names or hasattr(kind, "__dataclass_fields__"):
            return is_in_users
        return self._is_users(kind.__module__) or bool(_job_state_of(kind))

    def _steps(self, path: Path, item: Any) -> Iterator[_Step]:
        kind = type(item)
        if kind is FunctionType:
            yield from self._function_steps(item)
        elif kind is GeneratorType and item.gi_frame is not None:
            yield from (((*path, name), value, None) for name, value in item.gi_frame.f_locals.items())
        elif kind in (MethodType, BuiltinMethodType):
            yield from (((*path, name), getattr(item, name, None), None) for name in ("__self__", "__func__"))
        elif issubclass(kind, partial):
            yield from (((*path, name), getattr(item, name), None) for name in ("func", "args", "keywords"))
        elif kind in (staticmethod, classmethod, property):
            yield (*path, "function"), item.fget if kind is property else item.__func__, None
        elif issubclass(kind, type):
            for base in item.__mro__:
                if self._is_users(base.__module__):
                    names = [name for name in vars(base) if name not in ("__dict__", "__dataclass_fields__")]
                    inner = (*path, base.__name__)
                    yield from (((*inner, name), vars(base)[name], partial(setattr, base, name)) for name in names)
        elif not issubclass(kind, ModuleType):
            yield from _item_steps(path, item)
            yield from self._attribute_steps(path, item)

    def _attribute_steps(self, path: Path, item: Any) -> Iterator[_Step]:
        kind, attributes = type(item), attributes_of(item)
        is_machinery = _package_of(kind) in sys.stdlib_module_names or _package_of(kind) == "opruntime"
        if is_machinery and not (kind in (SimpleNamespace, UserDict, UserList) or "__dataclass_fields__" in dir(kind)):
            attributes = {
                name: attributes[name] for name in ("__wrapped__", *_job_state_of(kind)) if name in attributes
            }
        for name, value in attributes.items():
            yield (*path, name), value, partial(object.__setattr__, item, name)
        if self._is_users(kind.__module__):
            yield from self._variable(kind, kind.__name__, kind, None)

    def _function_steps(self, function: FunctionType) -> Iterator[_Step]:
        code, scope = function.__code__, function.__globals__
        names = _names_in(code) if self._is_users(scope.get("__name__")) else {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                yield from self._variable(id(cell), name, cell.cell_contents, partial(setattr, cell, "cell_contents"))
                yield from self._module_steps(cell.cell_contents, names)
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        for name, value in [*defaults, *(function.__kwdefaults__ or {}).items(), *vars(function).items()]:
            put = partial(setattr, function, name) if name in vars(function) else None
            yield from self._variable((function, name), name, value, put)
        yield from self._global_steps(scope, names)

    def _global_steps(self, scope: dict[str, Any], names: dict[str, None]) -> Iterator[_Step]:
        for name in names:
            if name in scope:
                yield from self._variable((id(scope), name), name, scope[name], partial(scope.__setitem__, name))
                yield from self._module_steps(scope[name], names)

    def _module_steps(self, item: Any, names: dict[str, None]) -> Iterator[_Step]:
        """Only the members that the code names."""
        if issubclass(type(item), ModuleType) and self._is_users(item.__name__):
            key = (item, *names)
            if key not in self._variables:
                self._variables[key] = ()
                yield from self._global_steps(vars(item), names)

    def _variable(self, identity: Any, name: str, value: Any, put: Callable[[Any], None] | None) -> Iterator[_Step]:
        """Named after itself alone, so that a checkpoint still fits when the functions around it are rearranged."""
        if identity not in self._variables:
            unique, count = name, 1
            while unique in self._starts:
                count += 1
                unique = f"{name}#{count}"
            self._starts.add(unique)
            self._variables[identity] = (unique,)
            yield (unique,), value, put


def _size_of(container: Any) -> int:
    first = container[0] if isinstance(container, list | tuple) and len(container) > _LONG_SEQUENCE else None
    return len(container) * (max(len(first), 1) if isinstance(first, dict | list | tuple) else 1)


def _item_steps(path: Path, item: Any) -> Iterator[_Step]:
    kind = type(item)
    if issubclass(kind, dict | list | tuple | deque) and _size_of(item) <= _MOST_ITEMS:
        pairs = [*dict.items(item)] if issubclass(kind, dict) else [*enumerate(item)]
        for position, (key, value) in enumerate(pairs):
            put = None if issubclass(kind, tuple) else partial(item.__setitem__, key)
            yield (*path, key if type(key) in (str, int) else f"#{position}"), value, put


def _unwrapped(function: Any) -> Any:
    if isinstance(function, partial):
        return _unwrapped(function.func)
    inner = getattr_static(function, "__wrapped__", None)
    return function if inner is None else _unwrapped(inner)
