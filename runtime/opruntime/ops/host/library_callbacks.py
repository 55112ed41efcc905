"""The user's functions that a library node calls back, as in `np.apply_along_axis(lambda row: row * k, 1, x)`.

The node runs long after the line that made it, when `k` may hold something else, or a traced value. So it gets a
copy of the function and of all that this names. The traced values among those become the node's operands.
"""

import builtins
import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from opruntime.errors import trace_error
from opruntime.ops.host.draws_streams import is_generator
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import is_tensor

_LIBRARIES = frozenset({"opruntime", "numpy", "scipy", "cupy", "cupyx", *sys.stdlib_module_names})


class _Hole(NamedTuple):
    position: int


class Callback:
    """A function as it was at one moment of a trace. `traced` is what it reached that each run must supply."""

    def __init__(self, function: Any) -> None:
        self.traced: list[Any] = []
        self._template = _Copier(self._hole_for).copy(function)

    def _hole_for(self, item: Any) -> _Hole:
        self.traced.append(item)
        return _Hole(len(self.traced) - 1)

    def given(self, values: Sequence[Any]) -> Any:
        """The function with `values` in place of `traced`."""
        return _Copier(lambda hole: values[hole.position]).copy(self._template) if values else self._template


def may_call_back(item: Any) -> bool:
    kind = type(item)
    if kind is FunctionType:
        return _is_users(item.__globals__.get("__name__"))
    return kind in (MethodType, partial, np.vectorize) or (callable(item) and _is_users(kind.__module__))


def _draws(item: Any) -> bool:
    """Whether it is a module of draws, a function that names one, or a stand-in for a generator or its method."""
    if issubclass(type(item), ModuleType):
        return item.__name__ in ("random", "numpy.random", "cupy.random")
    if type(item) is FunctionType:
        return may_call_back(item) and "random" in _names_in(item.__code__)
    original = getattr(item, "original", None) if str(type(item).__module__).startswith("opruntime.") else None
    return is_generator(getattr(original, "__self__", original))


def _is_users(module: object) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


class _Copier:
    def __init__(self, replace: Callable[[Any], Any]) -> None:
        self._replace = replace
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # keeps their ids from being reused
        self._names: set[str] = set()  # that the code so far mentions
        self._objects: list[tuple[Any, dict[str, Any]]] = []  # each copy, with the attributes that it still shares

    def copy(self, root: Any) -> Any:
        twin = self._copy(root)
        while named := [(owner, rest, name) for owner, rest in self._objects for name in rest.keys() & self._names]:
            for owner, rest, name in named:
                object.__setattr__(owner, name, self._copy(rest.pop(name)))
        return twin

    def _copy(self, item: Any) -> Any:
        if id(item) not in self._copies:
            self._originals.append(item)
            self._copies[id(item)] = self._make(item)
        return self._copies[id(item)]

    def _make(self, item: Any) -> Any:
        kind = type(item)
        if kind is _Hole or kind is Symbolic or is_tensor(item):
            return self._replace(item)
        if _draws(item):
            raise trace_error("A function that a library calls back draws random numbers", "Call it in a loop instead.")
        if kind is FunctionType:
            return self._function(item) if may_call_back(item) else item
        if kind is CellType:
            return self._cell(item)
        if kind is MethodType:
            return MethodType(self._copy(item.__func__), self._copy(item.__self__))
        if kind is partial:
            return partial(self._copy(item.func), *self._copy(item.args), **self._copy(item.keywords))
        if kind is np.vectorize:
            return kind(self._copy(item.pyfunc), item.otypes, excluded=item.excluded, signature=item.signature)
        if issubclass(kind, tuple):
            return getattr(item, "_make", tuple)([self._copy(part) for part in item])
        if issubclass(kind, dict | list | deque):
            return self._container(item)
        if kind is SimpleNamespace or (_is_users(kind.__module__) and not issubclass(kind, type)):
            return self._object(item)
        return item

    def _function(self, function: FunctionType) -> FunctionType:
        names, variables = set(_names_in(function.__code__)), function.__globals__
        self._names |= names
        scope = {"__name__": variables.get("__name__"), "__builtins__": variables.get("__builtins__", builtins)}
        cells = self._copy(function.__closure__)
        twin = FunctionType(function.__code__, scope, function.__name__, self._copy(function.__defaults__), cells)
        twin.__kwdefaults__ = self._copy(function.__kwdefaults__)
        self._copies[id(function)] = twin
        scope.update({name: self._copy(variables[name]) for name in sorted(names & variables.keys())})
        return twin

    def _cell(self, cell: CellType) -> CellType:
        twin = self._copies[id(cell)] = CellType()
        if cell != twin:  # it is not empty
            twin.cell_contents = self._copy(cell.cell_contents)
        return twin

    def _container(self, container: Any) -> Any:
        twin = self._copies[id(container)] = copy.copy(container)
        for key, part in list(twin.items() if isinstance(twin, dict) else enumerate(twin)):
            twin[key] = self._copy(part)
        return twin

    def _object(self, item: Any) -> Any:
        state = object.__getstate__(item)
        attributes = {**(state[0] or {}), **state[1]} if type(state) is tuple else dict(state or {})  # type: ignore[call-overload]
        if not attributes:
            return item
        for base in type(item).__mro__:
            for member in vars(base).values():
                method = member.fget if isinstance(member, property) else member
                self._names.update(_names_in(method.__code__) if type(method) is FunctionType else ())
        self._objects.append((twin := copy.copy(item), attributes))
        return twin
