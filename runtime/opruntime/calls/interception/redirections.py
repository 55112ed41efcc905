"""The functions of Python's own that are wrapped while any thread traces: imports, and reads of the outside world.

A module that the step is the first to import is loaded outside the trace. A file or an environment variable that
the step reads is guarded. For other threads each wrapper is a plain call of its function.
"""

import builtins
import importlib
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType, ModuleType
from typing import Any, Protocol

from opruntime.primitives.dispatch import is_tracing


class Listener(Protocol):
    def imports(self, load: Callable[[], ModuleType], is_loaded: bool) -> ModuleType: ...
    def reads_file(self, path: Any) -> None: ...
    def reads_environment(self, name: str | None) -> None: ...


class _Thread(threading.local):
    listener: Listener | None = None


_thread = _Thread()


def _import(
    listener: Listener,
    load: Any,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> ModuleType:
    is_loaded = not level and name in sys.modules and vars(sys.modules[name]).keys() >= set(fromlist or ())
    return listener.imports(load, is_loaded)


def _import_module(listener: Listener, load: Any, name: str, package: str | None = None) -> ModuleType:
    return listener.imports(load, name in sys.modules)


def _open(listener: Listener, call: Any, file: Any, mode: str = "r", *options: Any, **keywords: Any) -> Any:
    if "r" in str(mode):
        listener.reads_file(file)
    return call()


def _stat(listener: Listener, call: Any, path: Any, **keywords: Any) -> Any:
    listener.reads_file(path)
    return call()


def _environment(listener: Listener, call: Any, environment: Any, name: str | None = None) -> Any:
    if environment is os.environ:
        listener.reads_environment(name)
    return call()


_HANDLERS: dict[tuple[Any, str], Callable[..., Any]] = {
    (builtins, "__import__"): _import,
    (importlib, "import_module"): _import_module,
    (builtins, "open"): _open,
    (io, "open"): _open,
    (os, "stat"): _stat,
    (type(os.environ), "__getitem__"): _environment,
    (type(os.environ), "__iter__"): _environment,
}


class _Wrapper:
    """Equal to its function, since libraries ask whether `os.stat in os.supports_fd`. It is harmless if it is kept."""

    def __init__(self, function: Any, handler: Callable[..., Any]) -> None:
        self.__wrapped__, self._handler = function, handler

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        listener = _thread.listener
        if listener is None or not is_tracing():
            return self.__wrapped__(*arguments, **keywords)
        return self._handler(listener, partial(self.__wrapped__, *arguments, **keywords), *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


class _MethodWrapper(_Wrapper):
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


_lock = threading.RLock()
_traces = 0  # in progress, on all threads
_installed: list[tuple[Any, str, Any, Any]] = []  # each owner and name, with the function and its wrapper


@contextmanager
def redirected_to(listener: Listener) -> Iterator[None]:
    global _traces
    with _lock:
        if not _traces:
            _install()
        _traces += 1
    outer, _thread.listener = _thread.listener, listener
    try:
        yield
    finally:
        _thread.listener = outer
        with _lock:
            _traces -= 1
            if not _traces:
                _remove()


def _install() -> None:
    for (owner, name), handler in _HANDLERS.items():
        function = vars(owner)[name]
        wrapper = (_MethodWrapper if isinstance(owner, type) else _Wrapper)(function, handler)
        _installed.append((owner, name, function, wrapper))
        setattr(owner, name, wrapper)


def _remove() -> None:
    while _installed:
        owner, name, function, wrapper = _installed.pop()
        if vars(owner)[name] is wrapper:  # else someone has put in a wrapper of their own meanwhile
            setattr(owner, name, function)
