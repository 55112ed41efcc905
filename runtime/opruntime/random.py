"""Counter-based random numbers, whose state lies in device memory, so that a replay draws afresh.

In a step, a draw is on the step's device. Outside one it is a NumPy array, or a CuPy array with `device="cuda"`.
A seed gives the same numbers with and without `jit`, on every device.
"""

import math
import operator
from typing import Any

import numpy as np

from opruntime.backends import get_device
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Shape, hint, product
from opruntime.ops.conversion import converted, new_dtype
from opruntime.ops.shape_arguments import sizes_of
from opruntime.primitives import elementwise as ew
from opruntime.primitives import views
from opruntime.primitives.dispatch import holds, is_tracing, state
from opruntime.tracing import random_state
from opruntime.tracing.eager import plain
from opruntime.tracing.random_state import WORD
from opruntime.tracing.scalars import as_size
from opruntime.tracing.tensor import Tensor, as_tensor, is_tensor, wrap, write

__all__ = ["bernoulli", "integers", "normal", "permutation", "seed", "uniform"]

_FLOAT32, _FLOAT64, _INT32, _INT64 = map(np.dtype, ("float32", "float64", "int32", "int64"))
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def seed(seed: int) -> None:
    """Start every device's numbers again. Graphs stay as they are. In a step it seeds the step's device."""
    words = random_state.words_for(operator.index(seed))
    if not is_tracing():
        random_state.reset(words)
        return
    for array, word in zip(random_state.state_on(state.context.device), words, strict=True):
        write(as_tensor(array), converted(word, WORD))


def uniform(
    shape: Any = None, *, low: Any = 0.0, high: Any = 1.0, dtype: Any = np.float32, device: str | None = None
) -> Any:
    """Floats spread evenly from `low` up to `high`."""
    dtype, sizes = _float_dtype("uniform", dtype), _sizes("uniform", shape, low, high)
    working = _working_dtype(dtype)
    first, last = (_parameter(bound, working, sizes) for bound in (low, high))
    fraction = _fraction(_bits(sizes, device), _SIGNIFICANT_BITS[dtype.name], working)
    if not _are_numbers((low, 0), (high, 1)):
        fraction = ew.add(ew.multiply(fraction, ew.subtract(last, first)), first)
    return _result(ew.cast(fraction, dtype), low, high)


def normal(
    shape: Any = None, *, mean: Any = 0.0, std: Any = 1.0, dtype: Any = np.float32, device: str | None = None
) -> Any:
    """Floats from a normal distribution."""
    dtype, sizes = _float_dtype("normal", dtype), _sizes("normal", shape, mean, std)
    if _is_number(std) and not std >= 0:
        raise ValueError(f"normal: std must be at least 0, not {std}")
    working = _working_dtype(dtype)
    centre, spread = (_parameter(item, working, sizes) for item in (mean, std))
    bits = _bits(sizes, device)
    if working == _FLOAT64:
        height, turn = _fraction(bits, 53, working), _fraction(_bits(sizes, device), 53, working)
        height = ew.add(height, 2.0**-53)
    else:  # each half of the word gives one
        height, turn = _fraction(bits, 31, working), _fraction(ew.primitive_for(np.left_shift)(bits, 32), 24, working)
        height = ew.add(height, 2.0**-32)
    radius = ew.sqrt(ew.multiply(ew.log(height), -2))  # Box and Muller's transform
    value = ew.multiply(radius, ew.sin(ew.multiply(ew.subtract(turn, 0.5), 2 * math.pi)))
    if not _are_numbers((mean, 0), (std, 1)):
        value = ew.add(ew.multiply(value, spread), centre)
    return _result(ew.cast(value, dtype), mean, std)


def bernoulli(shape: Any = None, *, p: Any = 0.5, device: str | None = None) -> Any:
    """Booleans that are true with probability `p`, to within 2**-24."""
    sizes = _sizes("bernoulli", shape, p)
    if _is_number(p) and not 0 <= p <= 1:
        raise ValueError(f"bernoulli: p must be between 0 and 1, not {p}")
    threshold = ew.multiply(_parameter(p, _FLOAT32, sizes), 2.0**24)
    return _result(ew.less(_top_bits(_bits(sizes, device), 24, _FLOAT32), threshold), p)


def integers(shape: Any = None, *, low: Any = 0, high: Any, dtype: Any = np.int64, device: str | None = None) -> Any:
    """Integers from `low` up to but not including `high`."""
    dtype, sizes, first, end = new_dtype(dtype), _sizes("integers", shape), as_size(low), as_size(high)
    if dtype.kind not in "iu":
        raise TypeError(f"integers: dtype must be an integer type, not {dtype}")
    if not holds(first, operator.lt, end):
        raise ValueError(f"integers: low must be less than high, but they are {hint(first)} and {hint(end)}")
    least, most = np.iinfo(dtype).min, min(np.iinfo(dtype).max, np.iinfo(_INT64).max)
    if holds(first, operator.lt, least) or holds(end - 1, operator.gt, most):
        raise ValueError(f"integers: {dtype} draws lie from {least} to {most}, not {hint(first)} to {hint(end) - 1}")
    lowest, highest = (ew.cast(views.size_value(bound), WORD) for bound in (first, end - 1))
    span, bits = ew.add(ew.subtract(highest, lowest), 1), _bits(sizes, device)
    offset = bits if end - first == 2**64 else ew.remainder(bits, span)
    return _result(ew.cast(ew.cast(ew.add(offset, lowest), _INT64), dtype))


def permutation(n: Any, *, device: str | None = None) -> Any:
    """The integers from 0 to `n - 1` in a random order."""
    if isinstance(n, list | tuple) or getattr(n, "shape", None):
        raise TypeError("permutation: n must be a number; shuffle an array with x[rt.random.permutation(len(x))]")
    order: Any = np.argsort(wrap(_bits(sizes_of((n,)), device)), stable=True)
    return _handed_over(order)


def _sizes(name: str, shape: Any, *parameters: Any) -> Shape:
    """By default the shape that the parameters broadcast to, as in NumPy."""
    if shape is None:
        shapes = [as_tensor(item)._layout.shape for item in parameters if not _is_number(item)]
        return ew.common_shape(name, shapes, shapes) if shapes else ()
    if isinstance(shape, float):
        raise TypeError(f"{name}: the first argument is the shape, not {shape}; give the others by keyword")
    return sizes_of(shape)


def _bits(shape: Shape, device: str | None) -> Value:
    """64 random bits for each element."""
    home = state.context.device if is_tracing() else get_device(device or "cpu")
    key, start = random_state.next_draw(home)
    positions = views.reshape(views.iota(product(shape)), shape)
    return ew.random_bits(key, ew.add(ew.cast(positions, WORD), start))


def _top_bits(bits: Value, count: int, dtype: np.dtype[Any]) -> Value:
    """They pass through a signed integer, which processors convert faster."""
    top = ew.primitive_for(np.right_shift)(bits, 64 - count)
    return ew.cast(ew.cast(top, _INT32 if count < 32 else _INT64), dtype)


def _fraction(bits: Value, count: int, dtype: np.dtype[Any]) -> Value:
    return ew.multiply(_top_bits(bits, count, dtype), 2.0**-count)


def _float_dtype(name: str, dtype: Any) -> np.dtype[Any]:
    result = new_dtype(dtype)
    if result.name not in _SIGNIFICANT_BITS:
        raise TypeError(f"{name}: dtype must be a floating-point type, not {result}")
    return result


def _working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _FLOAT64 if dtype == _FLOAT64 else _FLOAT32


def _parameter(item: Any, dtype: np.dtype[Any], shape: Shape) -> Value:
    """It may not be larger than the draw, or several elements would share one random number."""
    value = converted(item, dtype)
    return views.broadcast_to(value, shape) if value.shape else value


def _is_number(item: Any) -> bool:
    """Whether it is known now, and the same on every call."""
    return issubclass(type(item), int | float | np.number)


def _are_numbers(*pairs: tuple[Any, float]) -> bool:
    return all(_is_number(item) and item == number for item, number in pairs)


def _result(value: Value, *parameters: Any) -> Any:
    tensor = wrap(value, scalar=not value.shape)
    return tensor if any(map(is_tensor, parameters)) else _handed_over(tensor)


def _handed_over(tensor: Tensor) -> Any:
    return tensor if is_tracing() or state.tapes else plain(tensor)
