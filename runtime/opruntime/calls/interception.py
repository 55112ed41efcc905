"""Catches the calls that NumPy's protocols miss, such as `np.zeros(n)`, `cupy.exp(x)` and `np.random.rand()`.

While any thread traces or differentiates, each watched module has a subclass of its class, with a descriptor for
each of its functions. The descriptor hands a stand-in to user code on such a thread, and the function itself to
everyone else. No module's contents change, and the classes are put back when the last of them ends.

For as long as a trace runs, `import` statements pass through here too, so that a module that the step is the first
to import is loaded outside the trace, and then watched like the others.
"""

import builtins
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

from opruntime.calls import stand_ins
from opruntime.calls.interception_sites import package_of, studied_codes, study
from opruntime.ops.host.draws import TracedGenerator
from opruntime.ops.host.draws_streams import watching_draws
from opruntime.primitives.dispatch import is_tracing
from opruntime.tracing.protocols import handlers
from opruntime.tracing.trace import Trace

Importer = Callable[[Callable[[], ModuleType], bool], ModuleType]  # of what imports it, and whether it is loaded

_lock = threading.RLock()
_plain_import = builtins.__import__
_redirections = 0  # traces in progress, on all threads
_watchers = 0  # traces and gradients in progress, on all threads
_own_classes: dict[ModuleType, type] = {}  # of the modules that are being watched


class _Thread(threading.local):
    package: str | None = None  # of the step that this thread is tracing
    importer: Importer | None = None


_thread = _Thread()


@contextmanager
def intercepted(trace: Trace, function: Any, importer: Importer) -> Iterator[None]:
    """Surrounds the traced call of `function`, whose package counts as user code even if it is installed."""
    with _Watching(function), _redirecting_imports(importer), watching_draws(trace):
        yield


@contextmanager
def _redirecting_imports(importer: Importer) -> Iterator[None]:
    global _plain_import, _redirections
    outer = _thread.importer
    with _lock:
        if not _redirections and builtins.__import__ is not _import:
            _plain_import, builtins.__import__ = builtins.__import__, _import
        _redirections += 1
    try:
        _thread.importer = importer
        yield
    finally:
        _thread.importer = outer
        with _lock:
            _redirections -= 1
            if not _redirections and builtins.__import__ is _import:
                builtins.__import__ = _plain_import


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    load, importer = partial(_plain_import, name, globals, locals, fromlist, level), _thread.importer
    if importer is None or not is_tracing():
        return load()
    is_loaded = not level and name in sys.modules and vars(sys.modules[name]).keys() >= set(fromlist or ())
    module = importer(load, is_loaded)
    if not is_loaded:
        with _lock:
            _watch_modules()
    return module


class _Watching:
    def __init__(self, function: Any) -> None:
        self._package = package_of(getattr(function, "__module__", None))

    def __enter__(self) -> None:
        global _watchers
        if "numpy.random" not in sys.modules:  # if the step were the first to import it, its draws would go unseen
            importlib.import_module("numpy.random")
        with _lock:
            _watchers += 1
            _watch_modules()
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


def _watch_modules() -> None:
    for module in map(sys.modules.get, stand_ins.WATCHED_MODULES):
        if module is not None and module not in _own_classes and _is_imported(module):
            _own_classes[module] = type(module)
            module.__class__ = _watching_class(module)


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
        package = _thread.package
        if package is None:
            return item
        frame = sys._getframe(1)
        code = studied_codes.get(id(frame.f_code)) or study(frame)
        if not (code.is_users or code.package == package) or not stand_ins.is_recording():
            return item
        is_called = code.lookups.get((frame.f_lasti, self.name), code.by_getattr)
        stand_in = None if is_called is None else stand_ins.stand_in_for(item, module.__name__, self.name)
        return (
            item if stand_in is None or (getattr(stand_in, "only_when_called", False) and not is_called) else stand_in
        )

    def __set__(self, module: ModuleType, item: Any) -> None:
        module.__dict__[self.name] = item

    def __delete__(self, module: ModuleType) -> None:
        del module.__dict__[self.name]
