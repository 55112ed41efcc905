"""Runs a script as two MPI ranks on this machine."""

import os
import shutil
import subprocess
import sys

import pytest


def run_ranks(script, *arguments):
    """What the ranks printed. The test is skipped without MPI, and fails if a rank does."""
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    if mpiexec is None:
        pytest.skip("needs mpiexec")
    command = [mpiexec, "-n", "2", sys.executable, script, *arguments]
    environment = os.environ | {"MPIEXEC_TIMEOUT": "100"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
