"""A process uses one instruction set, so the others get a process each."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from opruntime.backends.cpu import library

HERE = Path(__file__)
RUNNABLE = library.runnable_instruction_sets()
OTHERS = [name for name in RUNNABLE if name != library.INSTRUCTION_SET]


def run_python(instruction_set, *arguments):
    environment = {**os.environ, "OPRUNTIME_ISA": instruction_set}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_the_kernels_on_another_instruction_set(name):
    same_everywhere = [f"--ignore={path}" for path in (HERE, HERE.with_name("test_threads.py"))]
    elsewhere = [str(HERE.parents[1] / name) for name in ("ops/test_exact_values.py", "nn/test_attention.py")]
    tests = [str(HERE.parent), *elsewhere, *same_everywhere]
    done = run_python(name, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--device=cpu", *tests)
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_instruction_set_can_be_forced():
    done = run_python(RUNNABLE[0], "-c", "from opruntime.backends.cpu.library import LIBRARY; print(LIBRARY)")
    assert f"_kernels_{RUNNABLE[0]}." in done.stdout


def test_an_instruction_set_that_cannot_run_is_refused():
    done = run_python("mmx", "-c", "import opruntime.backends.cpu")
    assert "DeviceError: OPRUNTIME_ISA is 'mmx', which cannot run here" in done.stderr
    assert RUNNABLE[0] in done.stderr
