"""Checks gradients against central differences, along random directions."""

import numpy as np

import opruntime as rt
from opruntime import trees
from support.arrays import to_device, to_host

STEP = 1e-6
TOLERANCE = 2e-6


def _is_double(item):
    return hasattr(item, "shape") and item.dtype == np.float64


class Problem:
    """A scalar loss of all that `function(*arguments)` returns or writes, as a function of its float64 arrays."""

    def __init__(self, function, *arguments):
        self.function = function
        self.point = [leaf for leaf in trees.leaves(arguments) if _is_double(leaf) and isinstance(leaf, np.ndarray)]
        self.others = trees.map_leaves(lambda leaf: _Hole if any(leaf is x for x in self.point) else leaf, arguments)
        rng = np.random.default_rng(0)
        self.first, self.second = ([rng.uniform(-1, 1, x.shape) for x in self.point] for _ in range(2))
        self.weights = [np.asarray(rng.uniform(0.5, 1.5, np.shape(x))) for x in self._outputs(self.point)]

    def _outputs(self, point):
        remaining = iter(point)
        arguments = trees.map_leaves(lambda leaf: next(remaining).copy() if leaf is _Hole else leaf, self.others)
        return [leaf for leaf in trees.leaves([self.function(*arguments), arguments]) if _is_double(leaf)]

    def loss(self, point):
        """The square gives a linear function a second derivative, which goes through the rules of its rules."""
        pairs = zip(self.weights, [np.where(np.isnan(x), 0, x) for x in self._outputs(point)], strict=True)
        return sum(np.sum(weight * x * (x + 1)) for weight, x in pairs)

    def derivatives(self, point):
        """The gradient, and the product of the Hessian and the first direction."""

        def slope(point):
            gradient = rt.grad(self.loss)(point)
            return _dot(gradient, self.first), gradient

        return rt.grad(slope, has_aux=True)(point)[::-1]

    def _difference(self, function, direction):
        ahead, behind = (
            function([np.asarray(x + sign * STEP * v) for x, v in zip(self.point, direction, strict=True)])
            for sign in (1, -1)
        )
        return (ahead - behind) / (2 * STEP)

    def check(self, device="cpu", strict=False):
        """First and second order, eager and jitted."""
        assert any(x.size for x in self.point), "there is nothing to differentiate"
        slopes = [self._difference(self.loss, direction) for direction in (self.first, self.second)]
        bend = self._difference(lambda point: _dot(rt.grad(self.loss)(point), self.first), self.second)
        for mode, derivatives in {"eager": self.derivatives, "jitted": rt.jit(self.derivatives, strict=strict)}.items():
            gradient, curvature = to_host(derivatives(to_device(self.point, device)))
            assert [(x.shape, x.dtype) for x in gradient] == [(x.shape, x.dtype) for x in self.point]
            _assert_close(gradient, self.first, slopes[0], f"{mode}, first order")
            _assert_close(gradient, self.second, slopes[1], f"{mode}, first order")
            _assert_close(curvature, self.second, bend, f"{mode}, second order")


class _Hole:
    """Where a differentiated array goes among the arguments."""


def _dot(xs, ys):
    return sum(np.sum(x * y) for x, y in zip(xs, ys, strict=True))


def _assert_close(arrays, direction, expected, what):
    found, scale = _dot(arrays, direction), 1 + _dot(map(abs, arrays), map(abs, direction))
    assert abs(found - expected) <= TOLERANCE * scale, f"{what}: {found}, but differences give {expected}"


def check_gradients(function, *arguments, device="cpu", strict=False):
    Problem(function, *arguments).check(device, strict)
