"""`vmap`, `hessian` and `scan` beside JAX's. Both get the same functions, jitted, and their own kind of array."""

import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

import opruntime as rt
from harness import Figure, seconds_each

OURS = SimpleNamespace(xp=np, scan=rt.scan, **{name: getattr(rt, name) for name in ("grad", "vmap", "hessian", "tree")})
JAX = SimpleNamespace(xp=jax.numpy, scan=jax.lax.scan, grad=jax.grad, vmap=jax.vmap, hessian=jax.hessian, tree=jax.tree)
Case = tuple[Callable[..., Any], tuple[Any, ...]]


def normal(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def layers(widths: list[int], *stack: int) -> list[Any]:
    pairs = pairwise(widths)
    return [(normal(*stack, rows, columns) * rows**-0.5, normal(*stack, columns)) for rows, columns in pairs]


def mlp_loss(xp: Any, params: Any, x: Any, y: Any) -> Any:
    for weight, bias in params[:-1]:
        x = xp.tanh(x @ weight + bias)
    return xp.mean((x @ params[-1][0] + params[-1][1] - y) ** 2)


def per_example_gradients(lib: Any) -> Case:
    """Of a 64-128-128-10 MLP, for 128 examples."""
    gradient = lib.grad(lambda params, x, y: mlp_loss(lib.xp, params, x, y))
    return lib.vmap(gradient, (None, 0, 0)), (layers([64, 128, 128, 10]), normal(128, 64), normal(128, 10))


def ensemble(lib: Any) -> Case:
    """An SGD step of 16 MLPs of 32-64-64-10 on one batch of 64."""

    def step(params: Any, x: Any, y: Any) -> Any:
        gradients = lib.grad(lambda params: mlp_loss(lib.xp, params, x, y))(params)
        return lib.tree.map(lambda p, g: p - 0.1 * g, params, gradients)

    return lib.vmap(step, (0, None, None)), (layers([32, 64, 64, 10], 16), normal(64, 32), normal(64, 10))


def hessian(lib: Any) -> Case:
    """Of a logistic regression with 200 weights and 512 examples, plus Rosenbrock's function of those weights."""

    def objective(w: Any, x: Any) -> Any:
        valley = 100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2
        return lib.xp.sum(lib.xp.log1p(lib.xp.exp(x @ w))) + lib.xp.sum(valley)

    return lib.hessian(objective), (normal(200) / 20, normal(512, 200))


def runge_kutta(lib: Any) -> Case:
    """The gradient of 1,000 RK4 steps of a neural ODE with 16 states and 32 hidden units."""

    def loss(params: Any, start: Any) -> Any:
        def slope(y: Any) -> Any:
            return lib.xp.tanh(y @ params[0][0] + params[0][1]) @ params[1][0] - y

        def step(y: Any, _: None) -> Any:
            a = slope(y)
            b = slope(y + 0.005 * a)
            c = slope(y + 0.005 * b)
            return y + 0.01 / 6 * (a + 2 * b + 2 * c + slope(y + 0.01 * c)), None

        return lib.xp.sum(lib.scan(step, start, None, length=1000)[0] ** 2)

    return lib.grad(loss), (layers([16, 32, 16]), normal(16))


def first_call(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def compare(case: Callable[[Any], Case], lead: float | None) -> Iterator[Figure]:
    (function, arguments), (twin, _) = case(OURS), case(JAX)
    ours, theirs, on_jax = rt.jit(function, strict=True), jax.jit(twin), jax.device_put(arguments)
    calls = [lambda: ours(*arguments), lambda: jax.block_until_ready(theirs(*on_jax))]
    (our_first, got), (their_first, want) = map(first_call, calls)
    for mine, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(mine, other, rtol=0, atol=1e-3 * abs(other).max())
    our_time, their_time = seconds_each(*calls)
    name = case.__name__.replace("_", " ")
    yield Figure(name, our_time * 1e3, "ms")
    yield Figure(f"{name}: lead", their_time / our_time, "x", at_least=lead)
    yield Figure(f"{name}: first call", our_first * 1e3, "ms")
    yield Figure(f"{name}: first call's lead", their_first / our_first, "x", at_least=1)


def measure() -> Iterator[Figure]:
    for lib, jit in ((OURS, rt.jit), (JAX, jax.jit)):  # so that no case pays for starting up
        jit(lib.vmap(lib.grad(lib.xp.sum)))(normal(2, 2))
    for case, lead in ((per_example_gradients, 3), (ensemble, 3), (hessian, 1.5), (runge_kutta, None)):
        yield from compare(case, lead)
