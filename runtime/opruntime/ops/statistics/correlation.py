"""Covariances, and the correlation and convolution of sequences."""

import operator
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ops.algebra.contraction import regrouped, sum_of_products
from opruntime.ops.algebra.products import conjugated, promoted_pair
from opruntime.ops.operands import FLOAT64, require_elements
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.primitives.dispatch import apply, holds, shape_error, shown
from opruntime.primitives.views import WINDOWS, concatenate, flipped, full
from opruntime.tracing.ranges import is_late
from opruntime.tracing.tensor import Tensor, as_tensor, wrap


def _variables_in_rows(x: Tensor, rowvar: bool, dtype: Any) -> Any:
    if x.ndim > 2:
        raise shape_error(f"cov: an array of shape {shown(x._layout.shape)} has more than 2 dimensions")
    if x.ndim == 2 and not rowvar and not is_late(x._layout.shape[0]) and holds(x._layout.shape[0], operator.eq, 1):
        raise NoNativeRule  # whether NumPy transposes a single row depends on the argument and on its version
    x = x.astype(dtype)
    return x.reshape(1, -1) if x.ndim < 2 else x if rowvar else x.T


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    if fweights is not None or aweights is not None:
        raise NoNativeRule
    if ddof is not None and ddof % 1:
        raise ValueError("ddof must be integer")
    given = [as_tensor(item) for item in (m, y) if item is not None]
    dtype = np.result_type(FLOAT64, *[x._dtype for x in given]) if dtype is None else dtype
    rows = [_variables_in_rows(x, rowvar, dtype) for x in given]
    samples = rows[0] if y is None else np.concatenate(rows)
    centred = samples - samples.mean(1, keepdims=True)
    freedom: Any = np.maximum(as_tensor(samples.shape[1]) - (int(not bias) if ddof is None else ddof), 0)
    return (centred @ centred.T.conj() / freedom.astype(dtype)).squeeze()


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if covariance.dtype.kind == "c":
        raise NoNativeRule
    if not covariance.ndim:
        return covariance / covariance
    deviations = np.sqrt(covariance.diagonal())
    return (covariance / deviations[:, None] / deviations).clip(-1, 1)


def _sequences(name: str, a: Any, v: Any) -> tuple[Value, Value, bool]:
    """The longer, the shorter, and whether that swapped them."""
    x, y = (regrouped(value, (1,)) if name == "convolve" and not value.ndim else value for value in promoted_pair(a, v))
    if x.ndim != 1 or y.ndim != 1:
        raise shape_error(f"{name}: needs two arrays of one dimension, not {shown(x.shape)} and {shown(y.shape)}")
    swapped = holds(x.shape[0], operator.lt, y.shape[0])
    x, y = (y, x) if swapped else (x, y)
    require_elements(y.shape[0], f"{name}: an operand is empty")
    return x, y, swapped


def _slid(signal: Value, taps: Value, mode: Any) -> Value:
    """The dot product of `taps` with each window of the signal, padded as `mode` says."""
    (width,) = taps.shape
    if mode not in ("valid", "same", "full"):
        raise NoNativeRule  # NumPy takes the modes' numbers too
    if mode != "valid":
        margins = (width - 1, width - 1) if mode == "full" else (width // 2, width - 1 - width // 2)
        before, after = (full((margin,), 0, signal.dtype) for margin in margins)
        signal = concatenate([before, signal, after], 0)
    sums = sum_of_products(apply(WINDOWS, (signal,), 0, width), taps, [1])
    return regrouped(sums, sums.shape[:1])


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Tensor:
    signal, taps, _ = _sequences("convolve", a, v)
    return wrap(_slid(signal, flipped(taps), mode))


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Tensor:
    signal, taps, swapped = _sequences("correlate", a, v)
    return wrap(flipped(_slid(conjugated(signal), taps, mode)) if swapped else _slid(signal, conjugated(taps), mode))
