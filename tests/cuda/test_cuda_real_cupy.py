"""The back end without the simulator: with the real CuPy, and with none."""

import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest


def test_the_seam_against_the_real_cupy(request):
    if not (PathFinder.find_spec("cupy") or request.config.getoption("nvrtc")):
        pytest.skip("CuPy is not installed")
    checks = Path(__file__).with_name("real_cupy_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--device", "cpu", checks]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_missing_cupy_is_named_with_the_remedy():
    program = "import sys, opruntime as rt; sys.modules['cupy'] = None; rt.KernelGraph('cuda')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "DeviceError: the GPU needs CuPy" in done.stderr
    assert 'pip install "opruntime[cuda13]"' in done.stderr
