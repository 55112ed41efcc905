"""Checks a function of layers against the same function on PyTorch."""

import numpy as np
import pytest

import opruntime as rt
from support.arrays import to_device, to_host


def normal(*shapes, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    rounding = 200 * np.finfo(expected.dtype).eps if expected.dtype.kind == "f" else 0
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=rounding * largest)


def by_torch(function, arrays, fixed=()):
    """The result of `function(nn, *arrays, *fixed)`, a cotangent for it, and the gradients of `arrays`."""
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)
    tensors = [torch.tensor(array.copy(), requires_grad=True) for array in arrays]
    result = function(torch.nn.functional, *tensors, *[torch.tensor(array) for array in fixed])
    value = result.detach().numpy()
    (cotangent,) = normal(value.shape, dtype=value.dtype, seed=1)
    gradients = torch.autograd.grad(result, tensors, torch.tensor(cotangent), materialize_grads=True)
    return value, cotangent, [gradient.numpy() for gradient in gradients]


def with_gradients(function):
    def step(cotangent, arrays, fixed):
        value, pullback = rt.vjp(lambda *primals: function(rt.nn, *primals, *fixed), *arrays)
        return value, *pullback(cotangent)

    return step


def check_step(step, function, arrays, fixed=(), device="cpu"):
    value, cotangent, gradients = by_torch(function, arrays, fixed)
    found = to_host(step(*to_device((cotangent, list(arrays), list(fixed)), device)))
    for actual, expected in zip(found, [value, *gradients], strict=True):
        assert_close(np.asarray(actual), expected)


def check(function, arrays, fixed=(), *, device="cpu", reference=None):
    """In value and gradient: jitted, and on the CPU eagerly too. `reference` stands for `function` in PyTorch."""
    step = with_gradients(function)
    for run in [rt.jit(step), step] if device == "cpu" else [rt.jit(step)]:
        check_step(run, reference or function, arrays, fixed, device)
