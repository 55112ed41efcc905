"""The table from NumPy's functions to our rules for them."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from opruntime.tracing.protocols import handlers
from opruntime.tracing.tensor import Tensor

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
UFUNC_METHODS: dict[str, Callable[..., Any]] = {}  # each takes the ufunc, then the method's arguments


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


def in_numpy(*names: str) -> list[Any]:
    """Those of the functions that this version of NumPy has."""
    return [getattr(np, name) for name in names if hasattr(np, name)]
