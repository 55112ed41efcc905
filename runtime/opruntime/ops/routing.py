"""Where a call that NumPy hands over goes: to its rule, or else into a library node."""

from typing import Any

import numpy as np

from opruntime.ops.elementwise import ufuncs
from opruntime.ops.host.library import call_library
from opruntime.ops.registry import RULES, UFUNC_METHODS, NoNativeRule, load_every_rule, rule_of


def route_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    try:
        if method != "__call__":
            load_every_rule()
            return UFUNC_METHODS[method](ufunc, *inputs, **keywords)
        if ufunc in RULES:
            return RULES[ufunc](*inputs, **keywords)
        return ufuncs.call_with_keywords(ufunc, *inputs, **keywords) if keywords else ufuncs.call(ufunc, *inputs)
    except NoNativeRule:
        pass
    return call_library(ufunc if method == "__call__" else getattr(ufunc, method), inputs, keywords)


def route_function(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    rule = rule_of(function)
    if rule is not None:
        try:
            return rule(*arguments, **keywords)
        except NoNativeRule:
            pass
    return call_library(function, arguments, keywords)
