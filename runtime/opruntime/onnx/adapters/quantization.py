"""Linear quantisation. Products of integers are taken in float64, where they are exact."""

from typing import Any

import numpy as np

from opruntime.nn.resampling import laid_along
from opruntime.onnx.adapters.common import Array, DType, along, axis_in, saturated, wide
from opruntime.onnx.adapters.windows import conv
from opruntime.onnx.registry import register

QUANTIZING_OPS = frozenset(
    [
        *("QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear"),
        *("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"),
    ]
)


def _spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or zero point for the whole of `x`, for each index along `axis`, or for each block along it."""
    if parameter is None:
        return 0
    if block_size:
        axis = axis_in(axis, x.ndim)
        return along(np.repeat(parameter, block_size, axis), axis, slice(x.shape[axis]))
    if parameter.size == 1:
        return parameter.reshape(())
    return laid_along(parameter, axis_in(axis, x.ndim), x.ndim) if parameter.ndim == 1 else parameter


def _centred(x: Array, zero: Array, axis: int) -> Array:
    return x.astype(np.float64) - _spread(zero, x, axis)


@register("QuantizeLinear")
def quantize(
    x: Array, scale: Array, zero: Array = None, *, axis: int = 1, block_size: int = 0, saturate: int = 1,
    output_dtype: DType | None = None, precision: DType | None = None,
) -> Array:  # fmt: skip
    working = scale.dtype if precision is None else precision
    steps = wide(np.rint(x.astype(working) / _spread(scale, x, axis, block_size).astype(working)))
    dtype = zero.dtype if zero is not None else np.dtype(np.uint8) if output_dtype is None else output_dtype
    return saturated(steps + _spread(zero, x, axis, block_size), dtype)


@register("DequantizeLinear")
def dequantize(
    x: Array, scale: Array, zero: Array = None, *, axis: int = 1, block_size: int = 0, output_dtype: DType | None = None
) -> Array:
    steps = (x.astype(np.int32) - _spread(zero, x, axis, block_size)).astype(np.float32)
    return (steps * _spread(scale, x, axis, block_size)).astype(scale.dtype if output_dtype is None else output_dtype)


@register("MatMulInteger")
def matmul_integer(a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Array:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).astype(np.int64).astype(np.int32)


@register("ConvInteger")
def conv_integer(x: Array, weight: Array, x_zero: Array = None, weight_zero: Array = None, **attributes: Any) -> Array:
    return conv(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), **attributes).astype(np.int32)


def _requantized(sums: Array, factor: Array, scale: Array, zero: Array) -> Array:
    return saturated(np.rint(sums * (factor / wide(scale).reshape(()))) + zero.reshape(()), zero.dtype)


@register("QLinearMatMul")
def quantized_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, scale: Array, zero: Array
) -> Array:
    factor = wide(_spread(a_scale, a, -2)) * wide(_spread(b_scale, b, -1))
    return _requantized(matmul_integer(a, b, a_zero, b_zero), factor, scale, zero)


@register("QLinearConv")
def quantized_conv(
    x: Array, x_scale: Array, x_zero: Array, weight: Array, weight_scale: Array, weight_zero: Array,
    scale: Array, zero: Array, bias: Array = None, **attributes: Any,
) -> Array:  # fmt: skip
    sums = conv_integer(x, weight, x_zero, weight_zero, **attributes) + _spread(bias, x, 1)
    return _requantized(sums, x_scale.reshape(()) * _spread(weight_scale, x, 1), scale, zero)
