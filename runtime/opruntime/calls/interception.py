"""Catches the calls that NumPy's protocols miss, such as `np.zeros(n)`, `cupy.exp(x)` and `np.random.rand()`.

While any thread traces, each watched module has a subclass of its class, with a descriptor for each of its
functions. The descriptor hands a stand-in to user code on a tracing thread, and the function itself to everyone
else. No module's contents change, and the classes are put back when the last trace ends.
"""

import dis
import importlib
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any

from opruntime.calls import stand_ins
from opruntime.ops.draws import TracedGenerator
from opruntime.ops.draws_streams import watching_draws
from opruntime.ops.library_arguments import is_tracing
from opruntime.tracing.trace import Trace

_NEVER_USER_CODE = frozenset({"opruntime", "numpy", "scipy", "cupy", "cupyx"})
_CALL_OPCODES = frozenset(code for name, code in dis.opmap.items() if name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"))

_lock = threading.Lock()
_running_traces = 0
_own_classes: dict[ModuleType, type] = {}  # of the modules that are being watched


class _Thread(threading.local):
    package: str | None = None  # of the step that this thread is tracing


_thread = _Thread()


@contextmanager
def intercepted(trace: Trace, function: Any = None) -> Iterator[None]:
    """Surrounds the traced call of `function`, whose package counts as user code even if it is installed."""
    outer = _thread.package
    _thread.package = outer or str(getattr(function, "__module__", "")).partition(".")[0]
    try:
        _start_watching()
        with watching_draws(trace):
            yield
    finally:
        _thread.package = outer
        _stop_watching()


def replacement_for(item: Any) -> Any:
    """What a traced step should see in place of a function or random generator that it holds, or None."""
    stand_in = stand_ins.stand_in_for(item)
    return None if isinstance(stand_in, stand_ins.StandIn) and stand_in.only_when_called else stand_in


def original_of(item: Any) -> Any:
    """The function or generator that `item` stands in for, or else `item`."""
    return item.original if type(item) in (stand_ins.StandIn, TracedGenerator) else item


def _start_watching() -> None:
    global _running_traces
    with _lock:
        _running_traces += 1
    importlib.import_module("numpy.random")  # if the step were the first to import it, its draws would go unseen
    with _lock:
        for name in stand_ins.WATCHED_MODULES:
            module = sys.modules.get(name)
            if isinstance(module, ModuleType) and module not in _own_classes:
                _own_classes[module] = type(module)
                module.__class__ = _watching_class(module, len(vars(module)))


def _stop_watching() -> None:
    global _running_traces
    with _lock:
        _running_traces -= 1
        while _own_classes and not _running_traces:
            module, own_class = _own_classes.popitem()
            module.__class__ = own_class


@lru_cache(maxsize=128)
def _watching_class(module: ModuleType, _attribute_count: int) -> type:
    own_class = type(module)
    watched = {name: _Watched(name) for name, item in list(vars(module).items()) if stand_ins.may_stand_in(name, item)}
    # With a `__getattr__`, the interpreter cannot take its short cut from `module.name` to the module's dict.
    fallback = getattr(own_class, "__getattr__", own_class.__getattribute__)
    return type(own_class.__name__, (own_class,), {**watched, "__getattr__": fallback, "__slots__": ()})


class _Watched:
    """One attribute of a watched module."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: ModuleType, owner: type | None = None) -> Any:
        try:
            item = module.__dict__[self.name]
        except KeyError:
            raise AttributeError(self.name) from None
        if _thread.package is None:
            return item
        frame = sys._getframe(1)
        if not (_is_user_code(frame) and is_tracing()):
            return item
        stand_in = stand_ins.stand_in_for(item, module.__name__, self.name)
        if stand_in is None:
            return item
        if getattr(stand_in, "only_when_called", False) and frame.f_lasti not in _callee_offsets(frame.f_code):
            return item
        return stand_in

    def __set__(self, module: ModuleType, item: Any) -> None:
        module.__dict__[self.name] = item

    def __delete__(self, module: ModuleType) -> None:
        del module.__dict__[self.name]


def _is_user_code(frame: FrameType) -> bool:
    package = _package_of(frame.f_globals.get("__name__"))
    if package in _NEVER_USER_CODE or frame.f_code.co_name == "<module>":  # an import outlives the trace
        return False
    return package == _thread.package or not frame.f_code.co_filename.startswith(_library_folders())


@lru_cache(maxsize=1024)
def _package_of(module_name: str | None) -> str:
    return str(module_name).partition(".")[0]


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return ("<frozen ", *(folder + os.sep for folder in folders))


@lru_cache(maxsize=512)
def _callee_offsets(code: CodeType) -> frozenset[int]:
    """The instructions whose result is called at once: `np.float32(x)`, but not `dtype is np.float32`.

    A call's source text begins where its callee's does, and no expression lies between the two in length.
    """
    offsets_by_end: dict[Any, dict[Any, list[int]]] = {}
    calls = []
    opcodes = code.co_code[::2]
    for index, (line, end_line, column, end_column) in enumerate(code.co_positions()):
        if column is not None and opcodes[index]:
            offsets_by_end.setdefault((line, column), {}).setdefault((end_line, end_column), []).append(2 * index)
            if opcodes[index] in _CALL_OPCODES:
                calls.append(((line, column), (end_line, end_column)))
    found: list[int] = []
    for start, end in calls:
        shorter = [other for other in offsets_by_end[start] if other < end]
        if shorter:
            found += offsets_by_end[start][max(shorter)]
    return frozenset(found)
