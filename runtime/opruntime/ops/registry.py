"""The table from NumPy's functions to our rules for them."""

from collections.abc import Callable
from typing import Any, TypeVar

from opruntime.tracing.tensor import Tensor

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}


class NoNativeRule(Exception):  # noqa: N818 - a signal within this package
    """Raised by a rule, before it writes anything, to have this call run as a library node."""


def implements(*functions: Any, method: str | None = None) -> Callable[[Rule], Rule]:
    """Register a rule with the signature of these NumPy functions, and as a `Tensor` method of that name."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, rule))
        if method is not None:
            setattr(Tensor, method, rule)
        return rule

    return register
