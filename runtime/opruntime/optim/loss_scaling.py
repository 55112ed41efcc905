"""Dynamic loss scaling, which keeps small float16 gradients from becoming zero."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from opruntime import models
from opruntime.backends.base import Array
from opruntime.optim.optimizers import Optimizer
from opruntime.optim.parameters import require, scalar_beside, widened
from opruntime.transforms.gradients import value_and_grad


@dataclass(init=False, repr=False, eq=False)
class LossScaler:
    """PyTorch's `GradScaler`, decided on the device of `params`. Like an optimiser, it is a tree of its state."""

    scale: Array
    good_steps: Array  # since the scale last changed

    def __init__(
        self,
        params: Any,
        *,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        require(init_scale > 0, "init_scale", "above 0", init_scale)
        require(growth_factor >= 1, "growth_factor", "at least 1", growth_factor)
        require(0 < backoff_factor <= 1, "backoff_factor", "in (0, 1]", backoff_factor)
        require(growth_interval >= 1, "growth_interval", "at least 1", growth_interval)
        self.growth_factor, self.backoff_factor = float(growth_factor), float(backoff_factor)
        self.growth_interval = growth_interval
        self.scale = scalar_beside(params, init_scale, np.float32)
        self.good_steps = scalar_beside(params, 0, np.int64)

    def value_and_grad(
        self, fun: Callable[..., Any], argnums: Any = None, has_aux: bool = False, *, wrt: Any = None
    ) -> Callable[..., Any]:
        """`rt.value_and_grad` with a scaled backward pass. The loss and the gradients come back unscaled."""

        def scaled(*arguments: Any, **keywords: Any) -> tuple[Any, Any]:
            result = fun(*arguments, **keywords)
            return (result[0] if has_aux else result) * self.scale, result

        def unscaled(*arguments: Any, **keywords: Any) -> tuple[Any, Any]:
            (_, result), grads = value_and_grad(scaled, argnums, has_aux=True, wrt=wrt)(*arguments, **keywords)
            inverse = 1 / self.scale
            return result, models.map_arrays(lambda g: widened(g) * inverse, grads)

        return unscaled

    def update(self, optimizer: Optimizer, params: Any, grads: Any) -> Any:
        """`optimizer.update` if all of `grads` is finite, which it returns. Then the scale is adjusted."""
        checks = [np.isfinite(gradient).all() for gradient in models.arrays_by_path(grads).values()]
        require(checks, "grads", "a tree with an array in it", grads)
        is_finite = reduce(operator.and_, checks)
        optimizer.update(params, grads, where=is_finite)
        good_steps = (self.good_steps + 1) * is_finite
        is_due = good_steps >= self.growth_interval
        wanted = self.scale * np.where(is_finite, np.where(is_due, self.growth_factor, 1.0), self.backoff_factor)
        is_usable = (wanted >= 2.0**-126) & (wanted <= 2.0**127)  # from 0 or infinity it would never come back
        self.scale[...] = np.where(is_usable, wanted, self.scale)
        self.good_steps[...] = good_steps * ~is_due
        return is_finite
