"""Runs a script as two MPI ranks on this machine."""

import os
import shutil
import subprocess
import sys

import pytest


def start_ranks(script, *arguments, **variables):
    """The finished job, which had these environment variables. The test is skipped without MPI."""
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    if mpiexec is None:
        pytest.skip("needs mpiexec")
    command = [mpiexec, "-n", "2", sys.executable, script, *arguments]
    environment = os.environ | variables | {"MPIEXEC_TIMEOUT": "100"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)


def run_ranks(script, *arguments):
    """What the ranks printed. The test fails if a rank does."""
    done = start_ranks(script, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
