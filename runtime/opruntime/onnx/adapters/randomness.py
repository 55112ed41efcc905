"""Dropout and the ops that draw numbers. They use `rt.random`, but a node with a `seed` has a generator of its own."""

from typing import Any

import numpy as np

from opruntime import random
from opruntime.onnx.adapters.common import Array, DType, wide
from opruntime.onnx.registry import register
from opruntime.onnx.sizes import known
from opruntime.primitives.dispatch import state
from opruntime.tracing.tensor import as_tensor

Seed = np.random.RandomState | None  # loading turns the attribute into the generator


def _draw(kind: str, shape: Any, seed: Seed) -> Array:
    """From the standard "uniform" or "normal" distribution."""
    if seed is None:
        return as_tensor(getattr(random, kind)(shape, device=state.context.device.name))
    return as_tensor(state.context.draw(seed, kind, 0.0, 1.0, tuple(shape)))


@register("Dropout", training=False)
def dropout(x: Array, ratio: Any = None, training_mode: Array = False, *, seed: Seed = None) -> tuple[Array, Array]:
    ratio = 0.5 if ratio is None else ratio
    if known(training_mode) == [False] or known(ratio) == [0]:
        return x, np.ones_like(x, bool)
    rate = as_tensor(ratio).astype(np.float32).reshape(()) * as_tensor(training_mode).reshape(())
    kept = _draw("uniform", x.shape, seed) >= rate
    return np.where(kept, wide(x) * (1 / (1 - rate)), 0).astype(x.dtype), kept


@register("Dropout", training=True)
def dropout_in_training(x: Array, ratio: Any = None, training_mode: Array = True, *, seed: Seed = None) -> Any:
    return dropout(x, ratio, training_mode, seed=seed)


@register("RandomUniform")
def uniform(*, shape: Any, dtype: DType, low: float, high: float, seed: Seed = None) -> Array:
    return (low + (high - low) * _draw("uniform", shape, seed)).astype(dtype)


@register("RandomNormal")
def normal(*, shape: Any, dtype: DType, mean: float, scale: float, seed: Seed = None) -> Array:
    return (mean + scale * _draw("normal", shape, seed)).astype(dtype)


@register("RandomUniformLike")
def uniform_like(x: Array, *, dtype: DType | None = None, **attributes: Any) -> Array:
    return uniform(shape=x.shape, dtype=x.dtype if dtype is None else dtype, **attributes)


@register("RandomNormalLike")
def normal_like(x: Array, *, dtype: DType | None = None, **attributes: Any) -> Array:
    return normal(shape=x.shape, dtype=x.dtype if dtype is None else dtype, **attributes)


@register("Bernoulli")
def bernoulli(chances: Array, *, dtype: DType | None = None, seed: Seed = None) -> Array:
    return (_draw("uniform", chances.shape, seed) < chances).astype(chances.dtype if dtype is None else dtype)
