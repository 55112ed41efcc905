"""The installed package: what importing it loads, which way its imports run, and the first example."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import opruntime as rt

PACKAGE = Path(rt.__file__).parent
STAGES = [
    {"errors", "trees", "models", "launcher"},
    {"ir"},
    {"backends"},
    {"primitives"},
    {"passes"},
    {"kernels"},
    {"executor"},
    {"pipeline", "profiling", "promotions"},
    {"tracing"},
    {"autodiff"},
    {"ops"},
    {"control_flow"},
    {"jit"},
    {"transforms", "tree", "custom_ops", "hand_built"},
    {"random", "distributed"},
    {"nn", "optim"},
    {"training", "onnx"},
]


CYTHON = Path(__file__).parents[2] / "pyx" / "opruntime"


def sources():
    """Each module's stage, path and text: Python, stubs and Cython."""
    for root, patterns in ((PACKAGE, ["*.py", "*.pyi"]), (CYTHON, ["*.pyx", "*.pxd"])):
        for path in {path for pattern in patterns for path in root.rglob(pattern)} - {PACKAGE / "__init__.py"}:
            yield path.relative_to(root).parts[0].removesuffix(".py"), path, path.read_text(encoding="utf-8")


def imported_stages(text):
    yield from re.findall(r"(?m)^\s*(?:from|c?import) opruntime\.(\w+)", text)
    for names in re.findall(r"(?m)^\s*from opruntime c?import (.*)", text):
        yield from (name.split()[0] for name in names.split(","))


def test_imports_run_down_the_stages():
    height = {stage: index for index, stages in enumerate(STAGES) for stage in stages}
    imports = [(path, own, stage) for own, path, text in sources() for stage in imported_stages(text)]
    assert {path.suffix for path, _, _ in imports} == {".py", ".pyi", ".pyx", ".pxd"}
    assert [(str(path), stage) for path, own, stage in imports if height[stage] > height[own]] == []


def test_no_stage_probes_the_context_for_what_it_does_not_declare():
    probe = re.compile(r"(getattr|hasattr)\((state\.|thread\.)?context\b")
    assert [str(path) for own, path, text in sources() if own != "jit" and probe.search(text)] == []


def test_the_import_loads_nothing_heavy():
    program = "import sys, opruntime; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"cupy", "scipy", "onnx", "mpi4py", "safetensors", "tqdm", "torch", "ml_dtypes"}.isdisjoint(loaded)


LATE_RULES = """
import sys, numpy as np, opruntime as rt
from opruntime.ops import registry

def early():
    ufuncs = {function for function in registry.RULES if isinstance(function, np.ufunc)}
    return ufuncs, {k: v for k, v in vars(rt.Tensor).items() if not isinstance(v, registry._DeferredAttribute)}

def step(x):
    {use}

ufuncs, attributes = early()
rt.jit(lambda x: rt.grad(lambda x: np.tanh(x @ x).mean())(x).reshape(-1)[1:] + np.zeros(3))(np.eye(2))
assert "opruntime.ops.algebra.einsum" not in sys.modules
jitted = rt.jit(step)
for n in range(3):
    ours, theirs = np.array([3.0, 1, n]), np.array([3.0, 1, n])
    np.testing.assert_equal((np.asarray({runner}), ours), (step(theirs), theirs))
assert jitted.cache_info().traces <= 1 and "library" not in jitted.explain()
assert early()[0] == ufuncs and attributes.items() <= early()[1].items()
assert not [name for name in early()[1].keys() - attributes.keys() if name.startswith("_")]
"""


@pytest.mark.parametrize(
    "use, runner",
    [
        ("return np.einsum('i,i', x, x)", "jitted(ours)"),
        ("return np.add.outer(x, x)", "jitted(ours)"),
        ("x.sort(); return x", "jitted(ours)"),
        ("x.flat = 7; return x", "step(rt.asarray(ours))"),
    ],
)
def test_a_rare_rule_loads_when_a_step_first_needs_it(use, runner):
    subprocess.run([sys.executable, "-c", LATE_RULES.replace("{use}", use).replace("{runner}", runner)], check=True)


def test_every_compiled_module_has_a_stub():
    compiled = [path.with_name(path.name.partition(".")[0]) for path in PACKAGE.rglob("*.so")]
    assert (PACKAGE / "py.typed").exists() and PACKAGE / "kernels" / "_runtime_info" in compiled
    assert [path for path in compiled if not (path.with_suffix(".pyi").exists() or "_kernels_" in path.name)] == []


@pytest.mark.slow
def test_the_digits_example_learns(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "train_digits.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(re.search(r"test accuracy: ([\d.]+)%", done.stdout)[1]) >= 96


FIRST_USE = """
import numpy as np, opruntime as rt

@rt.jit
def step(x):
    halved = rt.while_loop(lambda y: y.sum() > 4, lambda y: y / 2, x)
    return rt.cond(x.sum() > 0, lambda: halved + np.zeros(2), lambda: -x)

assert [step(np.full(2, n)).tolist() for n in (8.0, -1.0, 3.0)] == [[2, 2], [1, 1], [1.5, 1.5]]
assert step.cache_info().traces == 1
"""


def test_names_that_load_late_may_be_first_used_in_a_step():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)
