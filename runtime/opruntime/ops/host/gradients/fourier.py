"""Gradients of the Fourier transforms of NumPy and SciPy. The adjoint of each is its inverse, scaled the other way."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opruntime.ops.host.library_gradients import Terms, gradient_of

_OPPOSITE = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _resized(x: Any, axis: int, size: int) -> Any:
    """Cut, or padded with zeros."""
    if x.shape[axis] >= size:
        return x[(..., slice(size), *[slice(None)] * (-1 - axis))]
    return np.pad(x, [(0, size - x.shape[axis] if other == axis else 0) for other in range(-x.ndim, 0)])


def _adjoint(kind: str, cotangent: Any, a: Any, sizes: Sequence[Any] | None, axes: Sequence[int], norm: Any) -> Any:
    """`kind` is the name of the transform along one axis."""
    axes = [int(axis) % a.ndim - a.ndim for axis in axes]
    if not axes:
        return cotangent
    *others, last = axes
    is_inverse, norm = kind[0] == "i", _OPPOSITE[norm]
    whole = partial(np.fft.fft if is_inverse else np.fft.ifft, norm=norm)
    if kind in ("irfft", "hfft"):  # each element but the first and the middle one also stands for its mirror image
        length, cotangent = (
            int(cotangent.shape[last]),
            (np.fft.rfft if is_inverse else np.fft.ihfft)(cotangent, None, last, norm),
        )
        counts = np.where(2 * np.arange(length // 2 + 1) % length == 0, 1, 2).astype(np.float32)
        cotangent = cotangent * counts.reshape(-1, *[1] * (-1 - last))
    elif kind in ("rfft", "ihfft"):
        cotangent = whole(
            cotangent, int(a.shape[last] if sizes is None or sizes[-1] in (None, -1) else sizes[-1]), last
        )
    else:
        cotangent = whole(cotangent, None, last)
    for axis in others:
        cotangent = whole(cotangent, None, axis)
    for axis in axes:
        cotangent = _resized(cotangent, axis, a.shape[axis])
    return cotangent


def _first(named: dict[str, Any]) -> Any:
    return named.get("a", named.get("x"))


def _along_one(
    kind: str,
    cotangents: Any,
    outputs: Any,
    a: Any = None,
    n: Any = None,
    axis: Any = -1,
    norm: Any = None,
    *unused: Any,
    **named: Any,
) -> Terms:
    a = _first(named) if a is None else a
    return [(a, lambda: _adjoint(kind, cotangents[0], a, [n], [axis], norm))]


def _along_several(
    kind: str,
    cotangents: Any,
    outputs: Any,
    a: Any = None,
    s: Any = None,
    axes: Any = None,
    norm: Any = None,
    *unused: Any,
    **named: Any,
) -> Terms:
    a = _first(named) if a is None else a
    sizes, axes = (item if item is None or np.ndim(item) else [item] for item in (s, axes))
    axes = range(-(a.ndim if sizes is None else len(sizes)), 0) if axes is None else axes
    if len({axis % a.ndim for axis in axes}) < len(axes):
        return []
    return [(a, lambda: _adjoint(kind, cotangents[0], a, sizes, axes, norm))]


def _along_two(
    kind: str,
    cotangents: Any,
    outputs: Any,
    a: Any = None,
    s: Any = None,
    axes: Any = (-2, -1),
    *rest: Any,
    **named: Any,
) -> Terms:
    return _along_several(kind, cotangents, outputs, a, s, axes, *rest, **named)


def _shift(opposite: Any, cotangents: Any, outputs: Any, x: Any, axes: Any = None) -> Terms:
    return [(x, lambda: opposite(cotangents[0], axes))]


def _counts_from_the_end(a: Any = None, n: Any = None, axis: Any = -1, *unused: Any, **unread: Any) -> bool:
    return type(axis) is int and axis < 0


for _module in ("numpy.fft", "scipy.fft"):
    for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
        gradient_of(_module, _kind, takes_stacks=_counts_from_the_end)(partial(_along_one, _kind))
    for _kind in ("fft", "ifft", "rfft", "irfft"):
        gradient_of(_module, f"{_kind}2")(partial(_along_two, _kind))
        gradient_of(_module, f"{_kind}n")(partial(_along_several, _kind))
    gradient_of(_module, "fftshift")(partial(_shift, np.fft.ifftshift))
    gradient_of(_module, "ifftshift")(partial(_shift, np.fft.fftshift))
