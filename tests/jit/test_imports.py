"""A module that a traced step is the first to import is loaded as it would be anywhere else."""

import builtins
import subprocess
import sys

import numpy as np

import opruntime as rt
from support.outcomes import assert_same

HELPER = """
import numpy as np
from numpy import zeros

calls, table, rng = 0, np.ones(3), np.random.default_rng(0)

def apply(x):
    global calls
    calls += 1
    table[:] += 1
    copy = zeros(3)
    copy[:] = x
    return copy * calls * (table * 2) + rng.random(3)
"""

FIRST_USE = """
import sys
import numpy as np
import opruntime as rt

def step(x):
    modules = rt.optim, rt.distributed
    return rt.nn.softmax(x) + rt.random.uniform(x.shape)

assert not {"opruntime.nn", "opruntime.optim", "opruntime.random", "opruntime.distributed"} & set(sys.modules)
f, x = rt.jit(step), np.zeros(4, np.float32)
first, second = f(x), f(x)
assert (first != second).all() and f.cache_info().traces == 1
for name, module in list(sys.modules.items()):
    if name.startswith("opruntime"):
        kinds = {type(item).__name__ for item in vars(module).values()}
        assert not kinds & {"Tensor", "StandIn", "Symbolic"}, name
"""


def test_its_state_is_live(tmp_path, monkeypatch):
    def step(x):
        import imported_by_a_step

        return imported_by_a_step.apply(x)

    def history(f):
        results, module = [f(np.arange(3.0) + i) for i in range(4)], sys.modules.pop("imported_by_a_step")
        assert module.zeros is np.zeros
        return results, module.calls, module.table

    (tmp_path / "imported_by_a_step.py").write_text(HELPER)
    monkeypatch.syspath_prepend(tmp_path)
    plain_import = builtins.__import__
    assert_same(history(rt.jit(step)), history(step))
    assert builtins.__import__ is plain_import


def test_the_modules_that_load_at_first_use():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)
