"""The optimisers. Each is a dataclass whose fields are its state, so it is a tree that can be saved.

Settings are plain attributes. They belong to the program, and are not saved.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime import models, trees
from opruntime.backends.base import Array
from opruntime.optim.parameters import (
    gradients_for,
    is_half,
    map_parameters,
    require,
    scalar_beside,
    trainable,
    widened,
    working_dtype,
)
from opruntime.optim.schedules import Schedule
from opruntime.trees import Path

DTypes = dict[Path, np.dtype[Any]]  # in which each parameter that has a gradient is updated


@dataclass(init=False, repr=False, eq=False)
class Optimizer(ABC):
    lr: Array  # with a schedule, the rate of the latest update
    step_count: Array
    master: Any  # float32 copies of the half-precision parameters, or None if there are none

    def __init__(self, params: Any, lr: float | Schedule, weight_decay: float) -> None:
        for name, number in [("lr", lr), ("weight_decay", weight_decay)]:
            if isinstance(number, str):  # as YAML reads 1e-3
                raise TypeError(f"{name} must be a number, not the string {number!r}")
        require(callable(lr) or lr >= 0, "lr", "at least 0, or a schedule", lr)
        require(weight_decay >= 0, "weight_decay", "at least 0", weight_decay)
        self.schedule = lr if callable(lr) else None
        self.weight_decay = float(weight_decay)
        self.lr = scalar_beside(params, lr(np.int64(0)) if callable(lr) else lr, np.float64)
        self.step_count = scalar_beside(params, 0, np.int64)
        self._paths = frozenset(arrays := trainable(params))
        has_halves = any(map(is_half, arrays.values()))
        self.master = map_parameters(lambda p: widened(p) if is_half(p) else None, params) if has_halves else None

    @np.errstate(all="ignore")
    def update(self, params: Any, grads: Any, *, where: Any = None) -> None:
        """Take one step, in place. If the scalar `where` is false nothing changes, and the host is not asked."""
        arrays = trainable(params)
        gradients = gradients_for(arrays, grads, self._paths)
        arrays = {path: arrays[path] for path in gradients}
        averages = [_checked(tree, arrays) for tree in self._averages()]
        masters = _checked(self.master, {path: array for path, array in arrays.items() if is_half(array)})
        rate = self.lr if self.schedule is None else self.schedule(self.step_count)
        count = self.step_count + 1
        factors = self._factors(np.float64(0) + rate, count, {path: working_dtype(arrays[path]) for path in gradients})
        for path, gradient in gradients.items():
            parameter, master, own = arrays[path], masters.get(path), [average[path] for average in averages]
            value = parameter if master is None else _unrounded(parameter, master)
            gradient = gradient.astype(value.dtype, copy=False)
            value, *results = self._updated(factors[path], gradient, value, *map(widened, own))
            if master is not None:
                _assign(master, value, where)
            for target, result in zip([parameter, *own], [value, *results], strict=True):
                _assign(target, result, where)
        self._note_skipped(gradients, where)
        if self.schedule is not None:
            _assign(self.lr, rate, where)
        _assign(self.step_count, count, where)

    @abstractmethod
    def _averages(self) -> list[Any]:
        """The trees that hold a running average for each parameter."""

    @abstractmethod
    def _factors(self, rate: Any, count: Array, dtypes: DTypes) -> dict[Path, list[Array]]:
        """The scalars of each parameter in update number `count`. `rate` is in double precision."""

    def _note_skipped(self, gradients: dict[Path, Array], where: Any) -> None:  # noqa: B027 - most need not
        """Called once in an update, with the gradients that it had."""

    @abstractmethod
    def _updated(self, factors: list[Array], gradient: Array, parameter: Array, *averages: Array) -> list[Array]:
        """The next value of a parameter and of each of its averages."""


def _assign(target: Array, value: Any, where: Any) -> None:
    target[...] = value if where is None else np.where(where, value, target)


def _zeros_for(params: Any) -> Any:
    return map_parameters(lambda parameter: np.zeros_like(parameter, working_dtype(parameter)), params)


def _unrounded(parameter: Array, master: Array) -> Array:
    """The master copy counts only where it rounds to the parameter, which the user may have loaded or clipped since."""
    current = widened(parameter)
    return np.where(widened(master.astype(parameter.dtype)) == current, master, current)


def _checked(tree: Any, arrays: dict[Path, Array]) -> dict[Path, Array]:
    """What `tree` holds for each of `arrays`."""
    own = models.leaves_by_path(tree)
    for path, array in arrays.items():
        if own.get(path) is None or own[path].shape != array.shape:
            wanted = f"{trees.spell('params', path)} of {array.dtype} and shape {array.shape}"
            raise ValueError(f"the optimiser was made for other parameters: it has no {wanted}")
    return {path: own[path] for path in arrays}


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

    def _factors(self, rate: Any, count: Array, dtypes: DTypes) -> dict[Path, list[Array]]:
        return {path: [rate.astype(dtype)] for path, dtype in dtypes.items()}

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
    skipped: Array  # how many updates each parameter has sat out, in the order of `_places`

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
        self.skipped = np.zeros_like(self.step_count, shape=len(self._places()))

    def _averages(self) -> list[Any]:
        return [self.mean, self.mean_square]

    def _places(self) -> dict[Path, int]:
        """Sorted, so that a checkpoint fits however the dicts were filled."""
        paths = models.arrays_by_path(self.mean)
        return {path: place for place, path in enumerate(sorted(paths, key=trees.dotted))}

    def _factors(self, rate: Any, count: Array, dtypes: DTypes) -> dict[Path, list[Array]]:
        """The bias corrections move into the rate and into epsilon, which leaves one division for each element.

        Each parameter has its own, since it counts only its own updates. As vectors they are still one loop.
        """
        (first, second), places = self.betas, self._places()
        counts = np.maximum(count - self.skipped, 1)  # the user may have set step_count back
        root = np.sqrt(1 - second**counts)
        exact = [rate * root / (1 - first**counts), self.eps * root, 1 - rate * self.weight_decay]
        rounded = {dtype: [factor.astype(dtype) for factor in exact] for dtype in dict.fromkeys(dtypes.values())}
        factors = {}
        for path, dtype in dtypes.items():
            rates, epsilons, kept = rounded[dtype]
            factors[path] = [rates[places[path]], epsilons[places[path]], kept]
        return factors

    def _note_skipped(self, gradients: dict[Path, Array], where: Any) -> None:
        is_left_out = [path not in gradients for path in self._places()]
        if any(is_left_out):
            _assign(self.skipped, self.skipped + np.asarray(is_left_out, like=self.skipped), where)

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
