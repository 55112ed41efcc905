"""`autocast`: matrix products in half precision."""

from contextlib import ContextDecorator, suppress
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.primitives._dispatch import AutocastBlock
from opruntime.primitives.dispatch import state
from opruntime.primitives.elementwise import cast

_FLOAT32 = np.dtype(np.float32)


def autocast(dtype: Any) -> Any:
    """In this block or decorated function, products of float32 matrices round their operands to `dtype`.

    `dtype` is float16 or bfloat16, or None to turn that off again. Sums and results stay float32.
    """
    return _Block(None if dtype is None else _half_dtype(dtype))


class _Block(AutocastBlock, ContextDecorator):
    pass


def _half_dtype(name: Any) -> np.dtype[Any]:
    if isinstance(name, str) and name == "bfloat16":
        try:
            import ml_dtypes
        except ImportError:
            raise ImportError("autocast to bfloat16 needs ml_dtypes: pip install ml_dtypes") from None
        name = ml_dtypes.bfloat16
    with suppress(TypeError):
        if (dtype := np.dtype(name)).name in ("float16", "bfloat16"):
            return dtype
    raise ValueError(f"autocast: dtype must be float16 or bfloat16, not {name!r}")


def rounded(x: Value) -> Value:
    """An operand of a matrix product, in the precision that `autocast` asks for."""
    return cast(x, state.autocast) if state.autocast is not None and x.dtype == _FLOAT32 else x


def matmul_operands(a: Value, b: Value) -> tuple[Value, Value]:
    """Two floating values of one dtype as `matmul` takes them here. A device with no half products uses float32."""
    a, b = rounded(a), rounded(b)
    if a.dtype.itemsize == 2 and not state.context.device_for("matmul", a, b).half_matmul:
        a, b = cast(a, _FLOAT32), cast(b, _FLOAT32)
    return a, b
