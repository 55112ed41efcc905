"""Catches the calls that NumPy's protocols miss, such as `np.zeros(n)`, `cupy.exp(x)` and `np.random.rand()`.

While any thread traces or differentiates, each watched module has a subclass of its class, with a descriptor for
each of its functions. The descriptor hands a stand-in to user code on such a thread, and the function itself to
everyone else. No module's contents change, and the classes are put back when the last of them ends.
"""

import importlib
import sys
import threading
from functools import cache
from types import ModuleType
from typing import Any

from opruntime.calls.interception import stand_ins
from opruntime.calls.interception.sites import package_of, studied_codes, study
from opruntime.calls.state.library_objects import WatchedSource
from opruntime.ops.host.draws import TracedGenerator
from opruntime.tracing.protocols import handlers

_lock = threading.RLock()
_watchers: set["Watching"] = set()  # the traces and gradients in progress, on all threads
_own_classes: dict[ModuleType, type] = {}  # of the modules that are being watched


class _Thread(threading.local):
    package: str | None = None  # of the step that this thread is tracing


_thread = _Thread()


class Watching:
    """Surrounds a call of `function`, whose package counts as user code even if it is installed."""

    def __init__(self, function: Any) -> None:
        self._package = package_of(getattr(function, "__module__", None))
        self._outer = _thread.package

    def __enter__(self) -> None:
        if "numpy.random" not in sys.modules:  # if the step were the first to import it, its draws would go unseen
            importlib.import_module("numpy.random")
        with _lock:
            _watchers.add(self)
            watch_modules()
        _thread.package = self._outer or self._package

    def __exit__(self, *error: object) -> None:
        """It may be called again, and after any part of `__enter__`."""
        _thread.package = self._outer
        with _lock:
            _watchers.discard(self)
            if not _watchers:
                for module, own_class in _own_classes.items():
                    module.__class__ = own_class
                _own_classes.clear()


handlers.intercepting = Watching


def replacement_for(item: Any) -> Any:
    """What a traced step should see in place of a function or random generator that it holds, or None."""
    stand_in = stand_ins.stand_in_for(item)
    return None if isinstance(stand_in, stand_ins.StandIn) and stand_in.only_when_called else stand_in


def original_of(item: Any) -> Any:
    """The function, generator or source that `item` stands in for, or else `item`."""
    if issubclass(type(item), WatchedSource):
        return item._source
    return item.original if type(item) in (stand_ins.StandIn, TracedGenerator) else item


def watch_modules() -> None:
    """Those that have been imported, and are not watched yet."""
    with _lock:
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
