"""Jobs of two real MPI ranks on this machine, and the same calls in a process that runs alone."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import opruntime as rt
from opruntime import launcher
from support import simulated
from support.ranks import start_ranks

HERE = Path(__file__).parent


@pytest.fixture
def job(device):
    """Runs scenarios of ranks.py, and gives the exit status and the output."""
    kind = "simulated" if device == "cuda" and simulated.is_installed() else device
    path = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])

    def run(*scenarios, **variables):
        done = start_ranks(HERE / "ranks.py", kind, *scenarios, PYTHONPATH=path, **variables)
        return done.returncode, done.stdout + done.stderr

    return run


def test_two_ranks(job, device):
    status, output = job(
        "nccl_is_captured_on_own_gpu"
        if device == "cuda" and simulated.is_installed()
        else "halves_match_whole_batches",
        "trees_of_every_kind",
        "long_vectors_travel_in_parts",
        "exchanges_happen_once_each",
        "a_step_is_not_run_twice",
        "different_trees_are_refused",
    )
    assert (status, output.count("finished")) == (0, 2), output


def test_an_mpi_without_threads_is_called_from_the_main_thread_alone(job):
    status, output = job("steps_stay_on_the_main_thread", MPI4PY_RC_THREAD_LEVEL="funneled")
    assert status == 0, output


def test_ranks_that_share_a_gpu_go_through_the_host(job, device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    status, output = job("halves_match_whole_batches", SIMULATED_GPUS="1", CUDA_VISIBLE_DEVICES="0")
    assert status == 0, output
    assert "ranks share a GPU" in output


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("one_rank_raises", "ZeroDivisionError"),
        ("one_rank_exits", "rank 1 has exited"),
        ("one_rank_raises_before_joining", "FileNotFoundError"),
    ],
)
def test_the_job_ends_when_one_rank_fails(job, scenario, message):
    status, output = job(scenario)
    assert status != 0
    assert message in output
    assert "finished" not in output and "TIMED OUT" not in output


def test_alone_nothing_is_exchanged(xp):
    assert (rt.distributed.rank(), rt.distributed.size()) == (0, 1)
    tree = {"w": xp.asarray(np.float32([1, 2])), "n": xp.asarray(np.int32([3])), "rest": (2, None)}
    assert rt.distributed.broadcast(tree) is tree
    for mean in (rt.distributed.mean, rt.jit(rt.distributed.mean)):
        means = mean(tree)
        assert means["w"] is not tree["w"]
        assert (means["w"].tolist(), means["w"].dtype, means["n"].dtype) == ([1, 2], np.float32, np.float64)
        assert means["rest"] == (2.0, None)
    assert len(rt.jit(lambda w: rt.distributed.mean(w * 2) + 1).graph(tree["w"]).execution_order) == 1


def test_an_object_that_cannot_be_averaged_is_refused():
    with pytest.raises(TypeError, match=r"tree\['model'\] is a object"):
        rt.distributed.mean({"model": object()})


def test_without_mpi4py_only_a_launched_rank_fails(monkeypatch):
    from opruntime.distributed.job import current_job

    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert current_job.__wrapped__() is None
    monkeypatch.setenv("PMI_SIZE", "2")
    with pytest.raises(ImportError, match=r"one of 2 ranks.*opruntime\[mpi\]"):
        current_job.__wrapped__()


@pytest.mark.parametrize(
    ("ranks", "quota", "share"), [(1, None, None), (1, 3, 3), (2, None, 4), (2, 4, 2), (9, None, 1)]
)
def test_ranks_on_one_machine_share_its_cores(monkeypatch, ranks, quota, share):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8)), raising=False)
    monkeypatch.setenv("MPI_LOCALNRANKS", str(ranks))
    assert launcher.share_of_cores(quota) == share
