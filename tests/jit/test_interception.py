import math
from math import sqrt

import numpy as np
import pytest
from numpy import array, tile, zeros
from numpy.lib.stride_tricks import as_strided

import opruntime as rt
from support.arrays import to_device
from support.host import assert_same, check, floats


def filled(make):
    def step(x):
        out = make()
        out[1] = x[0]
        return out

    return step


CREATIONS = {
    "zeros": filled(lambda: np.zeros(3)),
    "imported zeros": filled(lambda: zeros(3, np.float32)),
    "array of numbers": filled(lambda: np.array([1.0, 2.0])),
    "asarray of numbers": filled(lambda: np.asarray([1.0, 2.0])),
    "linspace": filled(lambda: np.linspace(0, 1, 4)),
    "tile of a list": filled(lambda: np.tile([1.0, 2.0], 2)),
    "ufunc of a list": filled(lambda: np.exp([1.0, 2.0])),
    "window": filled(lambda: np.hanning(5)),
    "fftfreq": filled(lambda: np.fft.fftfreq(4)),
    "meshgrid": filled(lambda: np.meshgrid([1.0, 2.0], [3.0, 4.0])[0]),
    "mgrid": filled(lambda: np.mgrid[0:1:3j]),
    "scalar type of a list": filled(lambda: np.float32([1, 2])),
    "array of tensors": lambda x: array([[x[0], 1], [x[1], x[2]]]),
    "function of a list of tensors": lambda x: (np.mean([x[0], x[1]]), np.sum([x, 2 * x], axis=0)),
    "ufunc of a list of tensors": lambda x: np.sqrt([x[0] ** 2, 4.0]),
    "function as a value": lambda x: list(map(np.asarray, [x, [x[0]]])),
    "imported tile": filled(lambda: tile([1.0, 2.0], 2)),
    "ufunc methods of lists": lambda x: (
        np.maximum.reduce([x, -x]),
        np.add.reduce([x, x], (0, 1)),
        np.add.outer([1], [x[0]]),
    ),
    "vectorize": lambda x: np.vectorize(lambda item: item if item > 0 else 0.0)(x),
    "by getattr": filled(lambda name="ones": getattr(np, name)(3)),
    "compiled code is left alone": lambda x: x * int(np.random.SeedSequence(1).generate_state(1)[0]),
    "constant table": lambda x: np.array([5, 6, 7])[np.argmax(x)],
    "scalar types": lambda x: (np.float32(x[0]), np.int64(x * 9), np.float64(x[1]) * 2),
    "r_ and c_": lambda x: (np.r_[0, x, 1:3], np.c_[x, x]),
    "as_strided": lambda x: as_strided(x, (2, 2), x.strides * 2) + 1,
    "constants stay usable": lambda x: sum(x * i for i in range(np.arange(4).sum()) if np.ones(2)[0] > 0),
    "other dtypes": lambda x: x * len(np.array(["a", "b"])) * len(np.empty(3, dtype=object)),
}


@pytest.mark.parametrize("name", CREATIONS)
def test_creation_and_conversion(name):
    jitted = check(CREATIONS[name], *[(floats(3) + i * floats(1, 3)[0],) for i in range(3)])
    assert jitted.cache_info().traces == 1


def test_scalar_types_and_functions_keep_their_identity():
    def step(x, dtype=np.float32, pool=np.max, act=np.tanh):
        assert dtype is np.float32 and x.dtype.type is np.float64 and pool is np.max and act is np.tanh
        assert isinstance(np.float32(1), np.float32) and np.issubdtype(x.dtype, np.floating)
        return np.float32(x.astype(np.float32).sum()) * np.finfo(np.float32).eps

    check(step, (floats(3),))


def test_math_on_a_changing_scalar_stays_in_the_graph(device):
    def step(x, t):
        return x * math.sqrt(1 - 0.9**t) * math.cos(math.pi * t / 20) / sqrt(t) if math.isfinite(t) else x

    jitted = check(step, *[(floats(3, dtype=np.float32), t) for t in range(1, 12)], device=device)
    assert jitted.cache_info().traces <= 2


def test_a_math_domain_error_is_pythons():
    jitted = check(lambda x, t: x * math.log(t), *[(floats(2), t) for t in (1.0, 2.0, 3.0)])
    with pytest.raises(ValueError, match=r"domain|positive"):
        jitted(floats(2), -1.0)


def test_sizes_that_change_reach_creation_functions():
    def step(x):
        out = np.zeros((x.shape[0], 2))
        out[np.arange(x.shape[0]), 1] = x
        return out

    assert check(step, *[(floats(n),) for n in range(2, 9)]).cache_info().traces <= 2


def test_eager_gradients_are_intercepted_too(device, xp):
    def loss(x):
        out = xp.zeros(2)
        out[0] = xp.exp(x[1])
        return (out + xp.array([x[0], 1.0])).sum()

    assert_same(rt.grad(loss)(to_device(np.array([1.0, 0.0]), device)), np.array([1.0, 1.0]))


def cupy_style(xp):
    def step(w, x, labels):
        module = getattr(xp, "get_array_module", lambda _: np)(x)
        logits = xp.matmul(x, w)
        e = module.exp(logits - xp.max(logits, axis=1, keepdims=True))
        p = e / xp.sum(e, axis=1, keepdims=True)
        target = xp.zeros_like(p)
        target[xp.arange(len(x)), labels] = 1
        counts = xp.zeros(3, dtype=xp.float32)
        xp.add.at(counts, labels, 1)
        xp.subtract(w, 0.1 * xp.dot(x.T, p - target), out=w)
        return xp.concatenate([counts, xp.asarray([1, 2], dtype=xp.float32)]), xp.linalg.norm(w), xp.float32(2) * p

    return step


def test_a_step_written_for_cupy(device, xp):
    arguments = floats(4, 3, dtype=np.float32), floats(5, 4, dtype=np.float32), np.array([0, 2, 1, 1, 0])
    check(cupy_style(xp), arguments, arguments, device=device, plain=cupy_style(np))


def test_cupy_ufuncs_take_eager_tensors(cuda):
    x = rt.asarray(floats(3), "cuda")
    assert_same(cuda.asarray(cuda.add(cuda.exp(x), cuda.ones(3))), np.exp(floats(3)) + 1)


@pytest.mark.filterwarnings("ignore:.*more calls for the host")  # the simulated RawKernel is Python, and is traced
def test_a_raw_kernel_is_launched_on_every_call(cuda):
    kernel = cuda.RawKernel('extern "C" __global__ void bump(double* x) { x[threadIdx.x] += 1; }', "bump")

    def step(x):
        x *= 2
        kernel((1,), (3,), (x,))
        return x.sum()

    f, x = rt.jit(step), cuda.zeros(3)
    assert [float(f(x)) for _ in range(4)] == [3, 9, 21, 45]
