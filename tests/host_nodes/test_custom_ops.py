import ctypes
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import opruntime as rt
from support.arrays import to_device
from support.host import assert_same, check, floats

CUBE = """
extern "C" __global__ void cube(const double* x, double* out, long long count) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < count) out[i] = x[i] * x[i] * x[i];
}"""
TOTALS = """
extern "C" __global__ void totals(int count, const double* x, double* scratch, double* total, double* twice) {
    if (blockIdx.x >= count) return;
    atomicAdd(total, x[blockIdx.x]);
    scratch[blockIdx.x] += x[blockIdx.x];
    twice[blockIdx.x] = 2 * scratch[blockIdx.x];
}"""
FILL = """
extern "C" __global__ void fill(const double* x, const long long* sizes, double* out, long long count) {
    if (threadIdx.x < count) out[threadIdx.x] = x[0];
}"""


def same(x):
    return x.shape, x.dtype


cube = rt.define_op("cube", same, cpu=lambda x: x**3, cuda=CUBE, gradient=lambda g, out, x: 3 * g * x * x)


@ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.POINTER(ctypes.c_double)), ctypes.POINTER(ctypes.c_int64))
def c_totals(arrays, sizes):
    x, total, twice, scratch = arrays[:4]
    for i in range(sizes[0]):
        total[0] += x[i]
        scratch[i] += x[i]
        twice[i] = 2 * scratch[i]


def test_strided_inputs_and_changing_sizes(device):
    calls = [(floats(n, 3),) for n in (2, 2, 2, 4, 100, 0, 5)]
    jitted = check(lambda x: cube(x.T + 1) + 1, *calls, device=device, plain=lambda x: (x.T + 1) ** 3 + 1)
    assert jitted.cache_info().traces <= 3


def test_outside_jit(device):
    x = to_device(floats(3), device)
    assert type(cube(x)) is type(x) and type(cube(rt.asarray(x))) is rt.Tensor
    assert_same(cube(x), floats(3) ** 3)


@pytest.mark.parametrize("wrap", [rt.jit, lambda function: function], ids=["jit", "eager"])
def test_gradients(device, wrap):
    second = rt.grad(lambda x: rt.grad(lambda x: cube(x).sum())(x).sum())
    assert_same(wrap(second)(to_device(floats(3), device)), 6 * floats(3))


def test_native_kernels_with_zeroed_outputs_and_a_workspace_are_replayed(device, xp):
    totals = rt.define_op(
        "totals",
        lambda x: [((), x.dtype), x],
        cpu=c_totals,
        cuda=None if xp is np else xp.RawKernel(TOTALS, "totals"),
        launch=lambda x, total, twice, scratch: (x.size, 1, (np.int32(x.size), x, scratch, total, twice)),
        workspace=lambda x: x.nbytes,
        zeroed=True,
    )

    def step(x):
        total, twice = totals(x)
        return total, np.concatenate([x + 1, twice])

    calls = [(floats(n),) for n in (3, 3, 3, 5, 5, 5)]
    jitted = check(step, *calls, device=device, plain=lambda x: (x.sum(), np.concatenate([x + 1, 2 * x])))
    assert not any(node.is_host for node in jitted.graph(to_device(floats(3), device)).execution_order)


def test_a_shape_that_depends_on_values(device):
    seen = []

    def shape(x, sizes):
        seen.append((type(x).__name__, type(sizes).__name__))
        return tuple(sizes), x.dtype

    def on_cpu(x, sizes):
        return np.full(sizes, x[0])

    fill = rt.define_op("fill", shape, values=["sizes"], cpu=on_cpu, cuda=FILL)
    calls = [(floats(2), np.array(sizes)) for sizes in ((2, 3), (4, 1), (0, 2), (2, 3), (5, 6), (7, 2), (1, 9))]
    jitted = check(lambda x, s: fill(x, s + 1) * 2, *calls, device=device, plain=lambda x, s: on_cpu(x, s + 1) * 2)
    assert (
        jitted.cache_info().traces <= 3 and "plain" not in jitted.explain() and set(seen) == {("ArraySpec", "ndarray")}
    )


def test_calls_are_never_merged_dropped_or_reordered():
    log = []
    note = rt.define_op("note", same, cpu=lambda x: log.append(float(x)) or x)
    step = rt.jit(lambda x: [note(x + 1), note(x), note(x), note(np.float64(7))][1])
    for x in (1.0, 3.0):
        step(np.array(x))
    assert log == [2, 1, 1, 7, 4, 3, 3, 7]


def broken_shape(x):
    raise KeyError("oops")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shape": broken_shape}, ValueError, "mine: the shape function broken_shape raised KeyError.*test_custom_ops"),
        ({"shape": lambda x: "big"}, ValueError, "mine: the shape function <lambda> returned 'big'"),
        ({"shape": lambda x: ((-1,), x.dtype)}, ValueError, "negative"),
        ({"shape": lambda x: ((1.5,), x.dtype)}, ValueError, "returned"),
        ({"shape": lambda x: (x.shape, object)}, ValueError, "returned"),
        ({"shape": lambda x: ((7,), x.dtype)}, ValueError, "mine: the cpu kernel returned"),
        ({"workspace": lambda x: None}, ValueError, "workspace function"),
        ({"values": ["y"]}, ValueError, "values names 'y'"),
        ({"cpu": None}, ValueError, "needs a cpu or a cuda kernel"),
        ({"cpu": 3}, TypeError, "cpu must be a function"),
        ({"cpu": None, "cuda": CUBE}, rt.DeviceError, "without a cpu kernel"),
        ({"cuda": "int x;"}, ValueError, "__global__"),
        ({"cpu": lambda x: np.negative(x, out=x)}, ValueError, "read-only"),
        ({}, NotImplementedError, "mine has no gradient"),
        ({"gradient": lambda g, out, x: g[1:]}, ValueError, "gradient of input 0"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        op = rt.define_op("mine", **{"shape": same, "cpu": np.negative, **options})
        rt.jit(op)(floats(3))
        rt.jit(rt.grad(lambda x: op(x).sum()))(floats(3))


def test_the_function_stays_usable_after_a_shape_function_fails_in_a_run():
    op = rt.define_op("ones", lambda n: ((int(n),), float), values=["n"], cpu=np.ones)

    def step(n, count):
        count += 1
        return op(n)

    jitted, count = rt.jit(step), np.zeros(1)
    jitted(np.array(2), count)
    with pytest.raises(ValueError, match="ones: the shape function"):
        jitted(np.array(-1), count)
    assert_same((jitted(np.array(3), count), count), (np.ones(3), np.array([3.0])))


def test_cuda_source_that_does_not_compile(cuda):
    op = rt.define_op("mine", same, cuda='extern "C" __global__ void mine() { nonsense; }')
    with pytest.raises(rt.DeviceError, match="mine"):
        rt.jit(op)(to_device(floats(3), "cuda"))


def test_the_example(device):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_op.py"))
    losses = example["train"](device)
    assert losses[-1] < losses[0] / 10


def test_state_that_an_ops_functions_read_is_live():
    class Settings:
        def gradient(self, cotangent, out, x):
            return cotangent * self.slope

    settings = Settings()
    op = rt.define_op("scaled", same, cpu=lambda x: x * settings.scale, gradient=settings.gradient)
    f = rt.jit(rt.value_and_grad(lambda x: op(x).sum()))
    for settings.scale, settings.slope in [(1.0, 1.0), (2.0, 1.0), (3.0, 5.0), (4.0, 6.0)]:
        assert_same(f(np.ones(1)), (np.float64(settings.scale), np.full(1, settings.slope)))


@pytest.mark.parametrize(
    "change",
    [
        lambda state: setattr(state, "t", state.t + 1),
        lambda state: np.add(state.w, 1, out=state.w),
        lambda state: state.table.update(k=2),
    ],
)
def test_a_python_kernel_reads_what_the_step_has_changed(change):
    state = SimpleNamespace(t=1, w=np.ones(3), table={"k": 1})
    op = rt.define_op("scaled", same, cpu=lambda x: x * state.t * state.w * state.table["k"])
    f = rt.jit(lambda x: (change(state), op(x))[1], strict=True)
    for _ in range(3):
        assert f(np.ones(3))[0] == state.t * state.w[0] * state.table["k"] > 1


def test_a_python_kernel_may_close_over_a_scalar():
    f = rt.jit(lambda x, t: rt.define_op("scaled", same, cpu=lambda x: x * t)(x))
    assert [f(np.ones(1), t)[0] for t in (1.0, 2.0, 3.0)] == [1, 2, 3]
