"""The table from NumPy's functions to our rules for them, which loads the rarer rules when one is missed."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from opruntime.tracing.protocols import handlers
from opruntime.tracing.tensor import Tensor

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
UFUNC_METHODS: dict[str, Callable[..., Any]] = {}  # each takes the ufunc, then the method's arguments

_ready: set[Any] = set()  # the functions whose modules have finished loading, on whichever thread
_is_complete = False


class NoNativeRule(Exception):  # noqa: N818 - a signal within this package
    """Raised by a rule, before it writes anything, to have this call run as a library node."""


def implements(*functions: Any, method: str | None = None) -> Callable[[Rule], Rule]:
    """Register a rule with the signature of these NumPy functions, and as a `Tensor` method of that name."""

    def routed(*arguments: Any, **keywords: Any) -> Any:
        return handlers.function(functions[0], arguments, keywords)

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, rule))
        if method is not None:
            setattr(Tensor, method, routed if functions else rule)
        return rule

    return register


def ufunc_method(name: str) -> Callable[[Rule], Rule]:
    """Register the rule for a method of ufuncs, such as `reduce`."""

    def register(rule: Rule) -> Rule:
        UFUNC_METHODS[name] = rule
        return rule

    return register


def rule_of(function: Any) -> Callable[..., Any] | None:
    if function not in _ready:
        load_every_rule()
    return RULES.get(function)


def load_every_rule() -> None:
    global _is_complete
    if _is_complete:
        return
    import pkgutil

    for module in pkgutil.walk_packages(sys.modules[__package__].__path__, f"{__package__}."):
        importlib.import_module(module.name)
    _is_complete = True


class _DeferredAttribute:
    """Holds the place of one of `Tensor`'s attributes until the module that defines it has loaded."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        return self._loaded().__get__(tensor, owner)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        self._loaded()
        setattr(tensor, self.name, value)

    def _loaded(self) -> Any:
        load_every_rule()
        attribute = vars(Tensor).get(self.name, self)
        if attribute is self:  # a later NumPy may have more attributes than we do
            raise AttributeError(f"a Tensor has no attribute {self.name!r}")
        return attribute


def defer_the_rest() -> None:
    _ready.update(RULES)
    for name in {*dir(np.ndarray), *dir(np.float64)}.difference(dir(Tensor)):
        if not name.startswith("_"):
            setattr(Tensor, name, _DeferredAttribute(name))


def in_numpy(*names: str) -> list[Any]:
    """Those of the functions that this version of NumPy has."""
    return [getattr(np, name) for name in names if hasattr(np, name)]
