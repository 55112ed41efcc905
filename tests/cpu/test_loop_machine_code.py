"""Chains as machine code: the interpreter's bits, and the life of the code's pages."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import opruntime as rt
from opruntime.backends.cpu.loops import machine_code
from opruntime.ir.kernel import Level
from support.arrays import assert_same_bits
from support.loops import LoopBuilder

pytestmark = pytest.mark.skipif(not machine_code.is_enabled(), reason="this instruction set has no emitter")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or calls prctl")

PROGRAMS = int(os.environ.get("OPRUNTIME_TEST_LOOPS", "200"))
UNARY = ["negative", "absolute", "square", "sign", "sqrt", "exp", "expm1", "log", "log1p", "tanh"]
BINARY = ["add", "add", "subtract", "multiply", "multiply", "divide", "maximum", "minimum"]
COMPARISONS = ["less", "less_equal", "greater", "equal", "not_equal"]
LOGICAL = ["logical_and", "logical_or", "logical_xor"]
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-42, 1e-310, 88.5, -104.0, 709.5, 3e38]


class Formula:
    """A loop of floats that round, with up to hundreds of values alive and dozens of operands."""

    def __init__(self, seed):
        rng = self.rng = np.random.default_rng(seed)
        self.dtype = self.pick([np.float32, np.float64])
        length = self.pick([int(rng.integers(1, 150))] * 3 + [int(rng.integers(150, 3000)), 20011])
        self.builder = LoopBuilder((self.pick([1, 2, 5, 19]), length), 1)
        self.has_special_values, self.folds = rng.random() < 0.3, rng.random() < 0.5
        self.numbers, self.masks = [self.input(self.dtype)], []
        for _ in range(self.pick([3, 10, 40, 200])):
            term = self.operation()
            (self.masks if term.values.dtype == bool else self.numbers).append(term)
        for term in [self.numbers[-1], *(self.pick(self.numbers + self.masks) for _ in range(self.pick([0, 3, 30])))]:
            self.builder.store(term, max(term.level, Level.ROW))

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def input(self, dtype):
        shape = [size if self.rng.random() < 0.8 else 1 for size in self.builder.shape]
        values = self.rng.standard_normal(shape)
        if self.has_special_values:
            values = np.where(self.rng.random(shape) < 0.05, self.rng.choice(SPECIAL, shape), values)
        return self.builder.input(values > 0 if dtype is bool else values.astype(dtype))

    def number(self):
        choice = self.rng.random()
        if choice < 0.1:
            return self.builder.literal(self.dtype(self.rng.standard_normal()))
        return self.input(self.dtype) if choice < 0.25 else self.pick(self.numbers[-2 if choice < 0.6 else 0 :])

    def mask(self):
        return self.pick(self.masks) if self.masks and self.rng.random() < 0.7 else self.input(bool)

    def operation(self):
        apply, choice, x = self.builder.apply, self.rng.random(), self.number()
        if choice < 0.2:
            op = self.pick(UNARY)
            is_bounded = op in ("sqrt", "log", "log1p") and not self.has_special_values  # or all would soon be NaN
            return apply(op, apply("absolute", x) if is_bounded else x)
        if choice < 0.28:
            return apply(self.pick(COMPARISONS), x, self.number())
        if choice < 0.32:
            return apply(self.pick(LOGICAL), self.mask(), apply("logical_not", self.mask()))
        if choice < 0.4:
            return apply("where", self.mask(), x, self.number())
        if choice < 0.42:
            return self.builder.cast(self.mask(), self.dtype)
        if choice < 0.5 and self.folds:
            ufunc = self.pick(["add", "add", "maximum", "minimum", "multiply"])
            return self.builder.reduce(ufunc, apply("subtract", x, self.number()))
        return apply(self.pick(BINARY), x, self.number())

    def results(self):
        self.builder.run()
        return [actual for actual, _ in self.builder.outputs]


@pytest.mark.filterwarnings("ignore:.*encountered in")
@pytest.mark.slow
def test_random_formulas_have_the_interpreters_bits(monkeypatch):
    for seed in range(PROGRAMS):
        monkeypatch.setenv("OPRUNTIME_MACHINE_CODE", "0")
        interpreted = Formula(seed).results()
        monkeypatch.setenv("OPRUNTIME_MACHINE_CODE", "1")
        try:
            for got, expected in zip(Formula(seed).results(), interpreted, strict=True):
                assert_same_bits(got, expected)
        except AssertionError as error:
            error.add_note(f"the seed was {seed}")
            raise


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [*UNARY, "erf"])
def test_each_function_has_the_interpreters_bits_over_the_whole_range(name, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    patterns = np.frombuffer(rng.bytes(40_000), dtype)
    x = np.concatenate([patterns, rng.standard_normal(5000) * 4, SPECIAL], dtype=dtype)
    function = pytest.importorskip("scipy.special").erf if name == "erf" else getattr(np, name)
    emitted = rt.jit(lambda x: function(x))(x)
    monkeypatch.setenv("OPRUNTIME_MACHINE_CODE", "0")
    assert_same_bits(emitted, rt.jit(lambda x: function(x))(x))


@pytest.fixture
def loaded(monkeypatch):
    """Weak references to the pages of each graph that is built."""
    found, load = [], machine_code.load

    def recording(code):
        pages = load(code)
        found.append(weakref.ref(pages))
        return pages

    monkeypatch.setattr(machine_code, "load", recording)
    return found


def permissions_at(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        bounds, permissions, *_ = line.split()
        low, high = (int(bound, 16) for bound in bounds.split("-"))
        if low <= address < high:
            return permissions
    return None


@on_linux
def test_code_is_not_writable_and_goes_with_its_graph(loaded):
    step = rt.jit(lambda x: x * 1.2345 + 6.789)
    step(np.ones(100))
    (pages,) = loaded
    address = pages().address
    assert permissions_at(address) == "r-xp"
    del step
    gc.collect()
    assert pages() is None
    assert permissions_at(address) != "r-xp"


def test_functions_of_functions_stay_links(loaded):
    x = np.linspace(-2, 2, 100)
    np.testing.assert_allclose(rt.jit(lambda x: np.tanh(np.exp(np.tanh(x) * 3)))(x), np.tanh(np.exp(np.tanh(x) * 3)))
    assert not loaded


def test_the_switch_leaves_the_interpreter(loaded, monkeypatch):
    monkeypatch.setenv("OPRUNTIME_MACHINE_CODE", "0")
    assert rt.jit(lambda x: x * 3 + 1)(np.ones(3)).tolist() == [4, 4, 4]
    assert not loaded


def run_python(source):
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@on_linux
def test_the_interpreter_runs_where_executable_memory_is_refused():
    output = run_python("""
import ctypes, numpy as np, opruntime as rt
from opruntime.backends.cpu.loops import machine_code
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    raise SystemExit(print("unsupported"))
step = rt.jit(lambda x: x * 3 + 1)
print(step(np.ones(3)), len(machine_code._pages))
""")
    if output == "unsupported":
        pytest.skip("Linux before 6.3 cannot refuse executable memory to one process")
    assert output == "[4. 4. 4.] 0"


def test_the_interpreter_runs_when_the_pages_cannot_be_protected(monkeypatch):
    monkeypatch.setattr(machine_code._libc, "mprotect", lambda *arguments: -1)
    before = set(machine_code._pages)
    step = rt.jit(lambda x: x * 7.25 - 0.125)
    assert step(np.ones(3)).tolist() == [7.125] * 3
    assert set(machine_code._pages) <= before


def test_a_child_of_fork_and_its_parent_keep_their_own_code():
    output = run_python("""
import gc, os, numpy as np, opruntime as rt
x, step = np.ones(100_000), rt.jit(lambda x: x * 3 + 1)
step(x)
if os.fork() == 0:
    is_right = (step(x) == 4).all()
    del step
    gc.collect()
    os._exit(0 if is_right and (rt.jit(lambda x: x * 5 - 2)(x) == 3).all() else 1)
print(os.wait()[1], (step(x) == 4).all())
""")
    assert output == "0 True"
