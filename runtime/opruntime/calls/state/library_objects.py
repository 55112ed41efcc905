"""The objects of libraries whose state no attribute shows: flags that can be asked, and sources that get used up."""

import sys
import warnings
from collections.abc import Callable
from functools import cache
from opcode import opname
from types import FrameType
from typing import Any
from weakref import ProxyTypes

from opruntime.ops.host.draws_streams import state_of


def _is_set(event: Any) -> Any:
    return event.is_set()


def _value(shared: Any) -> Any:
    return shared.value


def _children(seeds: Any) -> Any:
    return seeds.n_children_spawned


def _position(generator: Any) -> str:
    """Of a user's subclass, whose draws are not recorded. Each one then costs a trace."""
    return repr(state_of(generator))


_READERS = {
    **dict.fromkeys(
        ("random.Random", "numpy.random.mtrand.RandomState", "numpy.random._generator.Generator"), _position
    ),
    "threading.Event": _is_set,
    "multiprocessing.synchronize.Event": _is_set,
    "multiprocessing.sharedctypes.Synchronized": _value,
    "_ctypes._SimpleCData": _value,
    "numpy.random.bit_generator.SeedSequence": _children,
}
_QUEUES = ("queue.Queue", "_queue.SimpleQueue", "multiprocessing.queues.Queue", "multiprocessing.queues.SimpleQueue")
_TAKING_METHODS = ("__next__", "send", "get", "get_nowait", "read", "readline", "readlines", "readinto")
_FORWARDED = ("__len__", "__bool__", "__getitem__", "__setitem__", "__call__", "__enter__", "__exit__", "__repr__")


def _lineage(kind: type) -> list[str]:
    """By name, so that none of those modules has to be imported."""
    return [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]


def state_reader(kind: type) -> Callable[[Any], Any] | None:
    """What gives the state of such an object, for a guard to compare."""
    return next(filter(None, map(_READERS.get, _lineage(kind))), None)


def is_source(kind: type) -> bool:
    """Whether it is an iterator, an open file or a queue."""
    if hasattr(kind, "__next__"):
        return kind not in ProxyTypes  # a proxy has every special method
    return hasattr(kind, "get") and any(name in _QUEUES for name in _lineage(kind))


class WatchedSource:
    """Stands in for a source from before the trace, and warns when the step uses something that it takes from that."""

    __slots__ = ("_is_tracing", "_name", "_source")

    def __init__(self, source: Any, name: str, is_tracing: Callable[[], bool]) -> None:
        for slot, item in zip(WatchedSource.__slots__, (is_tracing, name, source), strict=True):
            object.__setattr__(self, slot, item)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._source)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __setattr__(self, name: str, item: Any) -> None:
        setattr(self._source, name, item)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._source.__reduce_ex__(protocol)


def watched_source(source: Any, name: str, is_tracing: Callable[[], bool]) -> Any:
    offered = tuple([method for method in (*_TAKING_METHODS, *_FORWARDED) if hasattr(type(source), method)])
    return _watching_class(offered)(source, name, is_tracing)


@cache
def _watching_class(offered: tuple[str, ...]) -> type:
    methods: dict[str, Any] = {name: _method(name) for name in offered}
    if "__next__" in offered:
        methods["__iter__"] = lambda self: self
    return type("WatchedSource", (WatchedSource,), {**methods, "__slots__": ()})


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if name in _TAKING_METHODS and self._is_tracing() and not _only_advances(sys._getframe(1)):
            call = f"next({self._name})" if name == "__next__" else f"{self._name}.{name}()"
            problem = f"{call} runs only while the step is traced, so later calls reuse this item"
            warnings.warn(f"{problem}. Take the item outside the step, and pass it in.", RuntimeWarning, stacklevel=2)
        result = getattr(self._source, name)(*arguments, **keywords)
        return self if result is self._source else result

    return method


def _only_advances(frame: FrameType) -> bool:
    """Whether it is in a statement such as `next(counter)`, which drops the item."""
    opcodes = frame.f_code.co_code[frame.f_lasti :: 2].replace(b"\0", b"")  # zeros fill the interpreter's caches
    names = [opname[opcode] for opcode in opcodes[:3] if opname[opcode] != "PRECALL"]
    return names[:2] == ["CALL", "POP_TOP"] and "next" in frame.f_code.co_names
