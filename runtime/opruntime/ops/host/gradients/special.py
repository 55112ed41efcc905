"""Gradients of the functions of `scipy.special` that run in SciPy. See also ops/elementwise/special.py."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ops.host.library import call_library
from opruntime.ops.host.library_gradients import Terms, gradient_of
from opruntime.tracing.tensor import is_tensor


def _special(name: str, *arguments: Any) -> Any:
    return call_library(getattr(sys.modules["scipy.special"], name), arguments, {})


def _log_ndtr(out: Any, x: Any) -> Any:
    """The density over the distribution function. In the lower tail both vanish, and their ratio does not."""
    is_low = x < 0
    tail = math.sqrt(2 / math.pi) / _special("erfcx", np.where(is_low, x, 0) * -math.sqrt(0.5))
    return np.where(is_low, tail, np.exp(np.where(is_low, 0, -x * x / 2 - out)) / math.sqrt(2 * math.pi))


def _log_beta(a: Any, b: Any) -> Any:
    return _special("psi", a) - _special("psi", a + b)


# For each argument, the partial derivative as a function of the result and the arguments.
_SLOPES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "gammaln": (lambda out, x: _special("psi", x),),
    "gamma": (lambda out, x: out * _special("psi", x),),
    "psi": (lambda out, x: _special("zeta", 2, x),),
    "polygamma": (None, lambda out, n, x: _special("polygamma", n + 1, x)),
    "zeta": (None, lambda out, s, q: -s * _special("zeta", s + 1, q)),
    "betaln": (lambda out, a, b: _log_beta(a, b), lambda out, a, b: _log_beta(b, a)),
    "log_ndtr": (_log_ndtr,),
    "ndtri": (lambda out, p: math.sqrt(2 * math.pi) * np.exp(out * out / 2),),
    "erfinv": (lambda out, y: math.sqrt(math.pi) / 2 * np.exp(out * out),),
    "erfcx": (lambda out, x: 2 * x * out - 2 / math.sqrt(math.pi),),
}


def _have_one_rank(*arguments: Any, **options: Any) -> bool:
    return len({item.ndim for item in arguments if is_tensor(item)}) == 1 and not options


def _register(name: str, slopes: tuple[Callable[..., Any] | None, ...]) -> None:
    @gradient_of("scipy.special", name, takes_stacks=_have_one_rank)
    def rule(cotangents: Any, outputs: Any, *arguments: Any, **options: Any) -> Terms:
        if options or len(arguments) != len(slopes) or outputs[0].dtype.kind == "c":
            return []
        return [
            (argument, lambda slope=slope: cotangents[0] * slope(outputs[0], *arguments))  # type: ignore[misc]
            for argument, slope in zip(arguments, slopes, strict=True)
            if slope
        ]


for _name, _slopes in _SLOPES.items():
    _register(_name, _slopes)
