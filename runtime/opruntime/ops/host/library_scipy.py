"""Rules for the few SciPy functions that layers and losses are built from, so that they fuse and have gradients."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opruntime.ops.operands import result_order
from opruntime.ops.registry import NoNativeRule
from opruntime.primitives.dispatch import apply
from opruntime.primitives.views import STOP_GRADIENT
from opruntime.tracing.ranges import is_late
from opruntime.tracing.tensor import as_tensor, read, wrap


def _shifted(x: Any, axis: Any, *, finite_only: bool, **options: Any) -> tuple[Any, Any]:
    """`x` less its maximum, and that maximum."""
    x = as_tensor(x)
    if x.dtype.kind != "f" or not x.ndim or 0 in read(x).shape:
        raise NoNativeRule
    fixed = wrap(apply(STOP_GRADIENT, (read(x),)), order=result_order(x._layout.shape, [x]))
    top = np.max(fixed, axis=axis, keepdims=True, **options)
    if finite_only:
        top = np.where(np.isfinite(top), top, 0)
    return x - top, top


def _softmax(x: Any, axis: Any = None) -> Any:
    weights = np.exp(_shifted(x, axis, finite_only=False)[0])
    return weights / np.sum(weights, axis=axis, keepdims=True)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    shifted, _ = _shifted(x, axis, finite_only=True)
    return shifted - np.log(np.sum(np.exp(shifted), axis=axis, keepdims=True))


def _logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    if b is not None or return_sign:
        raise NoNativeRule
    if_empty = {"initial": -np.inf} if any(map(is_late, as_tensor(a)._layout.shape)) else {}  # as `a[mask]` may be
    shifted, top = _shifted(a, axis, finite_only=True, **if_empty)
    total = np.sum(np.exp(shifted), axis=axis, keepdims=keepdims)
    return np.log(total) + (top if keepdims else np.squeeze(top, axis))


def _softplus(x: Any, **options: Any) -> Any:
    return np.logaddexp(0, x, **options)


def _correlated(image: Any, kernel: Any, mode: Any, *, is_flipped: bool) -> Any:
    """Only for a kernel that fits in the image, since SciPy swaps the two otherwise."""
    image, kernel = as_tensor(image), as_tensor(kernel)
    if image.ndim != 2 or kernel.ndim != 2 or mode not in ("valid", "same", "full"):
        raise NoNativeRule
    if any(x.dtype not in (np.float32, np.float64) for x in (image, kernel)):
        raise NoNativeRule
    if not all(0 < size <= whole for size, whole in zip(kernel.shape, image.shape, strict=True)):
        raise NoNativeRule
    if mode == "full":
        image = np.pad(image, [(size - 1, size - 1) for size in kernel.shape])
    elif mode == "same":
        image = np.pad(image, [(size // 2, (size - 1) // 2)[:: 1 if is_flipped else -1] for size in kernel.shape])
    windows = np.lib.stride_tricks.sliding_window_view(image, kernel.shape)
    return (windows * (kernel[::-1, ::-1] if is_flipped else kernel)).sum((2, 3)).copy()


def _over_planes(is_flipped: bool, in1: Any, in2: Any, mode: Any = "full", *others: Any, **options: Any) -> Any:
    if others or options:
        raise NoNativeRule
    return _correlated(in1, in2, mode, is_flipped=is_flipped)


def special(name: str, x: Any) -> Any:
    return getattr(sys.modules["scipy.special"], name)(x)


def _no_rule(*arguments: Any, **keywords: Any) -> Any:
    raise NoNativeRule


_RULES: dict[str, Callable[..., Any]] = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "softplus": _softplus,
}
_SIGNAL_RULES = {"correlate2d": partial(_over_planes, False), "convolve2d": partial(_over_planes, True)}


def rule_for(function: Any) -> Callable[..., Any]:
    """The rule for a function of SciPy or `cupyx.scipy`. It raises `NoNativeRule` if there is none."""
    module = getattr(function, "__module__", None) or ""
    rules: dict[str, Any] = (
        _RULES if "scipy.special" in module else _SIGNAL_RULES if module.startswith("scipy.signal") else {}
    )
    rule: Callable[..., Any] = rules.get(getattr(function, "__name__", ""), _no_rule)
    return rule
