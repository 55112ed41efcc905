"""Fourier transforms. ONNX keeps the real and imaginary parts of a signal along its last axis."""

from typing import Any

import numpy as np

from opruntime.onnx.adapters.common import Array, along, axis_in
from opruntime.onnx.registry import register
from opruntime.onnx.sizes import fixed


@register("DFT")
def dft(x: Array, length: Array = None, axis: Any = -2, *, inverse: int, onesided: int) -> Array:
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"a signal's last axis holds its real and imaginary parts, so it cannot have {x.shape[-1]}")
    axis, count = axis_in(axis, x.ndim), None if length is None else fixed(length)[0]
    signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
    if inverse and onesided:
        return np.fft.irfft(signal, count, axis)[..., None].astype(x.dtype)
    if onesided and x.shape[-1] == 1:  # its first and last bins are exactly real, so their phase is no noise
        spectrum = np.fft.rfft(signal, count, axis)
    else:
        spectrum = (np.fft.ifft if inverse else np.fft.fft)(signal, count, axis)
        spectrum = along(spectrum, axis, slice(spectrum.shape[axis] // 2 + 1)) if onesided else spectrum
    return np.stack([spectrum.real, spectrum.imag], -1).astype(x.dtype)


@register("STFT")
def short_time_dft(x: Array, step: Array, window: Array = None, length: Array = None, *, onesided: int) -> Array:
    """PyTorch writes a real signal without its last axis."""
    x = x[..., None] if x.ndim == 2 else x
    width = fixed(length)[0] if length is not None else x.shape[1] if window is None else window.shape[0]
    frames = np.lib.stride_tricks.sliding_window_view(x, width, axis=1)[:, :: fixed(step)[0]]
    return dft((frames if window is None else frames * window).swapaxes(-1, -2), inverse=0, onesided=onesided)
