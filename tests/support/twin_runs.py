"""Runs a program with and without `rt.jit`, and compares all that the two runs leave to be seen."""

import ast
import contextlib
import functools
import io
import itertools
import linecache
import random
import re
import signal
import warnings
import weakref
from collections import deque
from enum import Enum
from pathlib import Path
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

import numpy as np

import opruntime as rt

_WORLD_FILE = Path(__file__).with_name("python_world.py")
_WORLD = compile(_WORLD_FILE.read_text(), str(_WORLD_FILE), "exec")
_IMPORTED = {"__name__", "__doc__", "__builtins__", "__warningregistry__"} | {  # both runs have the same ones
    alias.asname or alias.name
    for node in ast.parse(_WORLD_FILE.read_text()).body
    if isinstance(node, ast.Import | ast.ImportFrom)
    for alias in node.names
}
_FILE = "<program>"
_ATOMS = (int, bool, str, bytes, type(None))
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_EXTREMUM = re.compile(r"\.max\(|np\.maximum|np\.clip")  # which zero those give is open
_NEGATIVE_ZERO = re.compile(r"-(?=0\.0*(?!\d))")


class Endless(BaseException):
    """The program takes too long even without `rt.jit`."""


class Outcome(NamedTuple):
    difference: str | None
    calls: int
    replays: int
    raises: int


def compare(source, calls, plain_seconds=0, **options):
    """`source` defines `step`, and `arguments(call)`, which may also change what the step can reach."""
    linecache.cache[_FILE] = len(source), None, source.splitlines(keepends=True), _FILE
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*a fault in opruntime")
        code = compile(source, _FILE, "exec")
        with _limited(plain_seconds):
            expected, raises, _ = _run(code, calls, lambda step: step)
        found, _, step = _run(code, calls, functools.partial(rt.jit, **options))
    spelled = (lambda seen: _NEGATIVE_ZERO.sub("", repr(seen))) if _EXTREMUM.search(source) else repr
    differences = (
        f"{name}:\n  plain: {expected.get(name)}\n  jit:   {found.get(name)}"
        for name in expected | found
        if expected.get(name) != found.get(name) and spelled(expected.get(name)) != spelled(found.get(name))
    )
    return Outcome(next(differences, None), calls, step.cache_info().hits, raises)


@contextlib.contextmanager
def _limited(seconds):
    """To that much processor time, unless it is 0. The signal repeats, since a program may swallow it."""

    def give_up(number, frame):
        raise Endless

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def _run(code, calls, wrap):
    """Each result is described at once, and again at the end, when a later call may have changed it."""
    world = {"__name__": "world"}
    exec(_WORLD, world)
    exec(code, world)
    step, seen, kept, raises = wrap(world["step"]), {}, [], 0
    for call in range(calls):
        arguments = world["arguments"](call)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                result = step(*arguments)
            except Exception as error:
                result, raises = error, raises + 1
        kept.append((result, arguments))
        seen[f"the result of call {call}"] = Description().of(result)
        seen[f"the text of call {call}"] = _ADDRESS.sub("", printed.getvalue())
    whole = Description()
    seen |= {name: whole.of(world[name]) for name in sorted(world.keys() - _IMPORTED)}
    seen |= {f"the result and arguments of call {call}, at the end": whole.of(x) for call, x in enumerate(kept)}
    seen["the memory that arrays share"] = whole.shared_memory()
    return seen, raises, step


class Description:
    """Plain data for objects. One that is met again is given by its number, so that identity is compared too."""

    def __init__(self):
        self._met = {}
        self._arrays = []

    def of(self, item):
        kind = type(item)
        if kind in _ATOMS:
            return _ADDRESS.sub("", item) if kind is str else repr(item)
        if issubclass(kind, float | complex | np.generic | range | Enum | np.dtype | slice):
            return repr(item)
        if issubclass(kind, tuple):
            return kind.__name__, *map(self.of, item)
        if (issubclass(kind, ModuleType) and item.__spec__) or kind is BuiltinFunctionType:
            return item.__name__
        if issubclass(kind, type | FunctionType) and item.__module__ != "world" and "<" not in item.__qualname__:
            return item.__qualname__
        if id(item) in self._met:
            return f"#{self._met[id(item)][0]}"
        self._met[id(item)] = len(self._met), item
        variables = getattr(item, "__dict__", {}) if kind.__name__ != "Logger" else {}
        if issubclass(kind, type):
            variables = {name: part for name, part in variables.items() if not name.startswith("_")}
        return kind.__name__, self._contents(item), [(name, self.of(part)) for name, part in variables.items()]

    def _contents(self, item):
        match item:
            case np.ndarray():
                self._arrays.append(item)
                return item.dtype.str, item.shape, repr(item.tolist()), item.flags.writeable
            case dict():
                return [(self.of(key), self.of(part)) for key, part in item.items()]
            case list() | deque():
                return list(map(self.of, item))
            case set() | frozenset():
                return sorted((repr(member), self._met.get(id(member), [-1])[0]) for member in item)  # in no order
            case BaseException():
                return self.of((item.args, item.__cause__, item.__context__))
            case FunctionType():
                return self.of((item.__qualname__, item.__closure__, item.__defaults__))
            case CellType():
                return item != CellType() and self.of(item.cell_contents)
            case weakref.ref():
                return self.of(item())
            case MethodType():
                return self.of((item.__func__, item.__self__))
            case functools.partial():
                return self.of((item.func, item.args, item.keywords))
            case np.random.Generator() | np.random.RandomState() | random.Random():
                return item.random()
        if hasattr(type(item), "__next__") and not hasattr(item, "__dict__"):
            try:
                return list(map(self.of, itertools.islice(item, 3)))
            except Exception as error:
                return type(error).__name__
        return [self.of(getattr(item, slot, "unset")) for slot in getattr(type(item), "__slots__", ())]

    def shared_memory(self):
        """Each element that lies where an earlier one does, with that one. Both are (array's number, index)."""
        firsts, shared = {}, []
        for number, array in enumerate(self._arrays):
            addresses = [array.ctypes.data]
            for size, stride in zip(array.shape, array.strides, strict=True):
                addresses = [address + index * stride for address in addresses for index in range(size)]
            for index, address in enumerate(addresses):
                if (first := firsts.setdefault(address, (number, index))) != (number, index):
                    shared.append((number, index, *first))
        return shared
