"""Catches the calls that NumPy's protocols miss, such as `np.zeros(n)`, `cupy.exp(x)` and `np.random.rand()`.

While any thread traces or differentiates, each watched module has a subclass of its class, with a descriptor for
each of its functions. The descriptor hands a stand-in to user code on such a thread, and the function itself to
everyone else. No module's contents change, and the classes are put back when the last of them ends.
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
from opruntime.tracing.protocols import handlers
from opruntime.tracing.trace import Trace

_NEVER_USER_CODE = frozenset({"opruntime", "numpy", "scipy", "cupy", "cupyx"})
_CALL_OPCODES = frozenset(code for name, code in dis.opmap.items() if name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"))
_LOOKUP_OPCODES = frozenset(dis.opmap.get(name) for name in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"))

_lock = threading.Lock()
_watchers = 0  # traces and gradients in progress, on all threads
_own_classes: dict[ModuleType, type] = {}  # of the modules that are being watched


class _Thread(threading.local):
    package: str | None = None  # of the step that this thread is tracing


_thread = _Thread()


@contextmanager
def intercepted(trace: Trace, function: Any = None) -> Iterator[None]:
    """Surrounds the traced call of `function`, whose package counts as user code even if it is installed."""
    with _Watching(function), watching_draws(trace):
        yield


class _Watching:
    def __init__(self, function: Any) -> None:
        self._package = _package_of(getattr(function, "__module__", None))

    def __enter__(self) -> None:
        global _watchers
        if "numpy.random" not in sys.modules:  # if the step were the first to import it, its draws would go unseen
            importlib.import_module("numpy.random")
        with _lock:
            _watchers += 1
            for module in map(sys.modules.get, stand_ins.WATCHED_MODULES):
                if module is not None and module not in _own_classes and _is_imported(module):
                    _own_classes[module] = type(module)
                    module.__class__ = _watching_class(module)
        self._outer, _thread.package = _thread.package, _thread.package or self._package

    def __exit__(self, *error: object) -> None:
        global _watchers
        _thread.package = self._outer
        with _lock:
            _watchers -= 1
            while _own_classes and not _watchers:
                module, own_class = _own_classes.popitem()
                module.__class__ = own_class


handlers.intercepting = _Watching


def replacement_for(item: Any) -> Any:
    """What a traced step should see in place of a function or random generator that it holds, or None."""
    stand_in = stand_ins.stand_in_for(item)
    return None if isinstance(stand_in, stand_ins.StandIn) and stand_in.only_when_called else stand_in


def original_of(item: Any) -> Any:
    """The function or generator that `item` stands in for, or else `item`."""
    return item.original if type(item) in (stand_ins.StandIn, TracedGenerator) else item


def _is_imported(module: ModuleType) -> bool:
    """False while another thread is still importing it."""
    return not getattr(module.__spec__, "_initializing", False)


@cache
def _watching_class(module: ModuleType) -> type:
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
        if not (_is_user_code(frame) and _looks_up(frame, self.name) and stand_ins.is_recording()):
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


def _looks_up(frame: FrameType, name: str) -> bool:
    """Compiled code has no frame, so what it looks up would pass for the doing of the Python code that called it."""
    code = frame.f_code
    if code.co_code[frame.f_lasti] in _LOOKUP_OPCODES:
        return name in code.co_names
    return "getattr" in code.co_names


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
