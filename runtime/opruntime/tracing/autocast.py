"""`autocast`: matrix products in half precision, or in TF32."""

from contextlib import ContextDecorator, suppress
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.primitives._dispatch import AutocastBlock
from opruntime.primitives.dispatch import state
from opruntime.primitives.elementwise import cast
from opruntime.primitives.matmul import TF32
from opruntime.tracing.importing import bfloat16

_FLOAT32 = np.dtype(np.float32)


def autocast(dtype: Any) -> Any:
    """In this block or decorated function, products of float32 matrices round their operands to `dtype`.

    `dtype` is float16 or bfloat16, or None to turn that off again. Sums and results stay float32.
    With "tf32", a GPU that has that format may round to it, and other devices are left as they are.
    """
    if isinstance(dtype, str) and dtype == TF32:
        return _Block(TF32)
    return _Block(None if dtype is None else _half_dtype(dtype))


class _Block(AutocastBlock, ContextDecorator):
    pass


def _half_dtype(name: Any) -> np.dtype[Any]:
    if isinstance(name, str) and name == "bfloat16":
        return bfloat16("autocast's dtype")
    with suppress(TypeError):
        if (dtype := np.dtype(name)).name in ("float16", "bfloat16"):
            return dtype
    raise ValueError(f"autocast: dtype must be float16, bfloat16 or 'tf32', not {name!r}")


def rounded(x: Value) -> Value:
    """An operand of a matrix product, in the precision that `autocast` asks for."""
    return cast(x, state.autocast) if isinstance(state.autocast, np.dtype) and x.dtype == _FLOAT32 else x


def precision_for(a: Value, b: Value) -> tuple[str, ...]:
    """The attributes of their product. TF32 came with the GPUs that have bfloat16."""
    is_wanted = state.autocast is TF32 and a.dtype == _FLOAT32
    return (TF32,) if is_wanted and state.context.device_for("matmul", a, b).half_matmul else ()


def matmul_operands(a: Value, b: Value) -> tuple[Value, Value]:
    """Two floating values of one dtype as `matmul` takes them here. A device with no half products uses float32."""
    a, b = rounded(a), rounded(b)
    if a.dtype.itemsize == 2 and not state.context.device_for("matmul", a, b).half_matmul:
        a, b = cast(a, _FLOAT32), cast(b, _FLOAT32)
    return a, b
