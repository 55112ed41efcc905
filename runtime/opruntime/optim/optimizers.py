"""The optimisers. Each is a dataclass whose fields are its state, so it is a tree that can be saved.

Settings are plain attributes. They belong to the program, and are not saved.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.backends.base import Array
from opruntime.optim.parameters import (
    gradients_for,
    is_floating,
    require,
    scalar_beside,
    trainable,
    widened,
    working_dtype,
)
from opruntime.optim.schedules import Schedule
from opruntime.trees import Path


@dataclass(init=False, repr=False, eq=False)
class Optimizer(ABC):
    lr: Array  # with a schedule, the rate of the latest update
    step_count: Array

    def __init__(self, params: Any, lr: float | Schedule, weight_decay: float) -> None:
        require(callable(lr) or lr >= 0, "lr", "at least 0, or a schedule", lr)
        require(weight_decay >= 0, "weight_decay", "at least 0", weight_decay)
        self.schedule = lr if callable(lr) else None
        self.weight_decay = float(weight_decay)
        self.lr = scalar_beside(params, lr(np.int64(0)) if callable(lr) else lr, np.float64)
        self.step_count = scalar_beside(params, 0, np.int64)

    @np.errstate(all="ignore")
    def update(self, params: Any, grads: Any, *, where: Any = None) -> None:
        """Take one step, in place. If the scalar `where` is false nothing changes, and the host is not asked."""
        arrays = trainable(params)
        gradients = gradients_for(arrays, grads)
        averages = [_checked_averages(tree, arrays) for tree in self._averages()]
        rate = self.lr if self.schedule is None else self.schedule(self.step_count)
        count = self.step_count + 1
        factors = [np.float64(0) + factor for factor in self._factors(rate, count)]
        for path, gradient in gradients.items():
            targets = [arrays[path], *[average[path] for average in averages]]
            dtype = working_dtype(arrays[path])
            operands = [gradient.astype(dtype, copy=False), *map(widened, targets)]
            results = self._updated([factor.astype(dtype) for factor in factors], *operands)
            for target, result in zip(targets, results, strict=True):
                _assign(target, result, where)
        if self.schedule is not None:
            _assign(self.lr, rate, where)
        _assign(self.step_count, count, where)

    @abstractmethod
    def _averages(self) -> list[Any]:
        """The trees that hold a running average for each parameter."""

    @abstractmethod
    def _factors(self, rate: Any, count: Array) -> list[Any]:
        """The scalars that all parameters share in update number `count`, in double precision."""

    @abstractmethod
    def _updated(self, factors: list[Array], gradient: Array, parameter: Array, *averages: Array) -> list[Array]:
        """The next value of a parameter and of each of its averages."""


def _assign(target: Array, value: Any, where: Any) -> None:
    target[...] = value if where is None else np.where(where, value, target)


def _zeros_for(params: Any) -> Any:
    return trees.map_leaves(lambda p: np.zeros_like(p, working_dtype(p)) if is_floating(p) else None, params)


def _checked_averages(tree: Any, arrays: dict[Path, Array]) -> dict[Path, Array]:
    averages = trees.leaves_by_path(tree)
    for path, array in arrays.items():
        if averages.get(path) is None or averages[path].shape != array.shape:
            name = trees.spell("params", path)
            raise ValueError(f"the optimiser was made for other parameters: it has no {name} of shape {array.shape}")
    return averages


@dataclass(init=False, repr=False, eq=False)
class SGD(Optimizer):
    """Gradient descent, with PyTorch's momentum and weight decay."""

    velocity: Any  # None without momentum

    def __init__(
        self,
        params: Any,
        lr: float | Schedule = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        require(momentum >= 0, "momentum", "at least 0", momentum)
        require(momentum or not nesterov, "momentum", "above 0 with nesterov", momentum)
        super().__init__(params, lr, weight_decay)
        self.momentum, self.nesterov = float(momentum), nesterov
        self.velocity = _zeros_for(params) if momentum else None

    def _averages(self) -> list[Any]:
        if self.velocity is None and self.momentum:
            raise ValueError("this SGD was made without momentum, so it keeps no velocity; make a new one")
        return [] if self.velocity is None else [self.velocity]

    def _factors(self, rate: Any, count: Array) -> list[Any]:
        return [rate]

    def _updated(self, factors: list[Array], gradient: Array, parameter: Array, *averages: Array) -> list[Array]:
        (rate,) = factors
        if self.weight_decay:
            gradient = gradient + self.weight_decay * parameter
        if not averages:
            return [parameter - rate * gradient]
        velocity = self.momentum * averages[0] + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return [parameter - rate * direction, velocity]


@dataclass(init=False, repr=False, eq=False)
class Adam(Optimizer):
    """Adam as in PyTorch. Its `weight_decay` is added to the gradient."""

    mean: Any
    mean_square: Any

    def __init__(
        self,
        params: Any,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        require(len(betas) == 2 and all(0 <= beta < 1 for beta in betas), "betas", "two numbers in [0, 1)", betas)
        require(eps >= 0, "eps", "at least 0", eps)
        super().__init__(params, lr, weight_decay)
        self.betas, self.eps = (float(betas[0]), float(betas[1])), float(eps)
        self.mean, self.mean_square = _zeros_for(params), _zeros_for(params)

    def _averages(self) -> list[Any]:
        return [self.mean, self.mean_square]

    def _factors(self, rate: Any, count: Array) -> list[Any]:
        """The bias corrections move into the rate and into epsilon, which leaves one division for each element."""
        first, second = self.betas
        root = np.sqrt(1 - second**count)
        return [rate * root / (1 - first**count), self.eps * root, 1 - rate * self.weight_decay]

    def _updated(self, factors: list[Array], gradient: Array, parameter: Array, *averages: Array) -> list[Array]:
        (rate, epsilon, kept), (first, second) = factors, self.betas
        if self.weight_decay:
            gradient, parameter = self._decayed(gradient, parameter, kept)
        mean = first * averages[0] + (1 - first) * gradient
        mean_square = second * averages[1] + (1 - second) * gradient * gradient
        return [parameter - rate * mean / (np.sqrt(mean_square) + epsilon), mean, mean_square]

    def _decayed(self, gradient: Array, parameter: Array, kept: Array) -> tuple[Array, Array]:
        return gradient + self.weight_decay * parameter, parameter


class AdamW(Adam):
    """Adam whose `weight_decay` shrinks the parameters themselves."""

    def __init__(
        self,
        params: Any,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _decayed(self, gradient: Array, parameter: Array, kept: Array) -> tuple[Array, Array]:
        return gradient, parameter * kept
