"""Convolution and pooling over any number of spatial axes, on tensors shaped (batch, channels, *spatial)."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

Pads = Sequence[tuple[Any, Any]]


def _taps(x: Any, window: Any, strides: Any, pads: Pads, dilations: Any, fill: Any, ceil_mode: bool = False) -> Any:
    counts, widths = [], [(0, 0), (0, 0)]
    for size, k, s, (before, after), d in zip(x.shape[2:], window, strides, pads, dilations, strict=True):
        count = (size + before + after - d * (k - 1) - 1 + (s - 1) * ceil_mode) // s + 1
        counts.append(count - 1 if ceil_mode and (count - 1) * s >= size + before else count)
        widths.append((before, after + s * ceil_mode))
    x = np.pad(x, widths, constant_values=fill)
    axes = [
        [slice(t * d, t * d + (n - 1) * s + 1, s) for t in range(k)]
        for k, s, d, n in zip(window, strides, dilations, counts, strict=True)
    ]
    return np.stack([x[(..., *key)] for key in product(*axes)], 2)


def convolve(
    x: Any, weight: Any, bias: Any = None, *, strides: Any, pads: Pads, dilations: Any, groups: int = 1
) -> Any:
    taps = _taps(x, weight.shape[2:], strides, pads, dilations, 0)
    places = int(np.prod(taps.shape[3:]))
    y = weight.reshape(groups, weight.shape[0] // groups, -1) @ taps.reshape(x.shape[0], groups, -1, places)
    y = y.reshape(x.shape[0], weight.shape[0], *taps.shape[3:])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(pads))


def convolve_transposed(
    x: Any, weight: Any, bias: Any = None, *, strides: Any, pads: Pads, dilations: Any, groups: int = 1
) -> Any:
    window, rank = weight.shape[2:], len(pads)
    spread = np.zeros_like(
        x, shape=(*x.shape[:2], *[(n - 1) * s + 1 for n, s in zip(x.shape[2:], strides, strict=True)])
    )
    spread[(..., *[slice(None, None, s) for s in strides])] = x
    turned = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape[1] * groups, -1, *window)
    reach = [d * (k - 1) for d, k in zip(dilations, window, strict=True)]
    grown = [(r - min(a, 0), r - min(b, 0)) for r, (a, b) in zip(reach, pads, strict=True)]
    flipped = np.flip(turned, tuple(range(2, 2 + rank)))
    y = convolve(spread, flipped, bias, strides=(1,) * rank, pads=grown, dilations=dilations, groups=groups)
    return y[(..., *[slice(max(a, 0), n - max(b, 0)) for n, (a, b) in zip(y.shape[2:], pads, strict=True)])]


def max_pool(x: Any, window: Any, *, strides: Any, pads: Pads, dilations: Any, ceil_mode: bool = False) -> Any:
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    return _taps(x, window, strides, pads, dilations, lowest, ceil_mode).max(2)


def max_pool_indices(x: Any, window: Any, *, strides: Any, pads: Pads, dilations: Any, ceil_mode: bool = False) -> Any:
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    places = np.cumsum(np.ones_like(x[:1, :1], np.int64)).reshape(1, 1, *x.shape[2:]) - 1
    best = _taps(x, window, strides, pads, dilations, lowest, ceil_mode).argmax(2, keepdims=True)
    return np.take_along_axis(_taps(places, window, strides, pads, dilations, 0, ceil_mode), best, 2)[:, :, 0]


def average_pool(
    x: Any,
    window: Any,
    *,
    strides: Any,
    pads: Pads,
    dilations: Any,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Any:
    sums = _taps(x, window, strides, pads, dilations, 0, ceil_mode).sum(2)
    ones = np.ones_like(x[:1, :1])
    if count_include_pad:
        ones, pads = np.pad(ones, [(0, 0), (0, 0), *pads], constant_values=1), [(0, 0)] * len(pads)
    counts = _taps(ones, window, strides, pads, dilations, 0, ceil_mode).sum(2)
    return sums / counts[tuple([slice(n) for n in sums.shape])]
