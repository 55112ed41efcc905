"""`Trainer.save` and `Trainer.restore`, in one process, across a kill, and over MPI ranks."""

import enum
import os
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import opruntime as rt
from opruntime import trees
from support.arrays import to_host
from support.ranks import run_ranks
from training import job


def arrays_in(tree):
    return [np.array(leaf) for leaf in trees.leaves(to_host(trees.leaves(tree)))]


def test_restoring_repeats_a_run_in_the_same_memory_without_a_trace(tmp_path, device):
    step, batches = rt.jit(job.step, device=device), job.make_batches(10)
    trainer = rt.Trainer(step, job.make_state)
    trainer.run(batches[:4])
    trainer.save(tmp_path / "checkpoint")
    first, leaves, graph = trainer.run(batches[4:]), trees.leaves(trainer.state), trainer.graphs.compute
    binding = step._executors()[0].binding
    generation = getattr(binding, "generation", None)  # on a GPU, it changes when a CUDA graph is lost
    rt.random.seed(99)
    trainer.restore(tmp_path / "checkpoint")
    assert trainer.step_count == 4
    assert trainer.run(batches[4:]) == first
    assert all(a is b for a, b in zip(leaves, trees.leaves(trainer.state), strict=True))
    assert (step.cache_info().traces, trainer.graphs.compute, getattr(binding, "generation", None)) == (
        1,
        graph,
        generation,
    )


def test_a_killed_run_continues_bit_for_bit(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    whole.mkdir(), broken.mkdir()
    job.train(whole)
    command = [sys.executable, job.__file__, "train", broken]
    assert subprocess.run([*command, "11"], check=False).returncode == -signal.SIGKILL
    subprocess.run(command, check=True)
    (losses, *rest), (later_losses, *resumed) = rt.load(whole / "result"), rt.load(broken / "result")
    assert later_losses == losses[11:]
    np.testing.assert_equal(arrays_in(resumed), arrays_in(rest))


def test_scalars_rebound_arrays_views_and_tensors_are_restored(tmp_path):
    def step(state):
        state["count"] += 1
        state["pair"] = (state["pair"][0] * 2, state["pair"][1] + 1)
        state["view"] += 1
        state["tensor"] += 1

    flat = np.zeros(4)
    state = {"count": 0, "pair": (np.float32(1), np.zeros(2)), "flat": flat, "view": flat[::2], "tied": flat}
    state |= {"tensor": rt.asarray(np.zeros(2)), "fixed": np.broadcast_to(1.0, 3), "name": "x", "nothing": None}
    trainer = rt.Trainer(step, state)
    trainer.run([()] * 2)
    trainer.save(tmp_path / "checkpoint")
    saved, kinds = arrays_in(state), list(map(type, trees.leaves(state)))
    trainer.run([()] * 3)
    trainer.restore(tmp_path / "checkpoint")
    np.testing.assert_equal(arrays_in(state), saved)
    assert (state["count"], flat.tolist(), list(map(type, trees.leaves(state)))) == (2, [2, 0, 2, 0], kinds)


def test_python_numbers_come_back_as_what_the_steps_made_of_them(tmp_path, xp, device):
    def step(state, x):
        state["mean"] = 0.9 * state["mean"] + x.sum()
        state["rate"] /= 3
        return state["mean"] * state["rate"]

    def new_trainer():
        settings = enum.IntEnum("Level", "low").low, enum.StrEnum("Mode", "fast").fast, np.str_("name")
        return rt.Trainer(step, {"mean": 0.0, "rate": 1, "big": 0, "settings": settings}, device=device)

    first, second, batches = new_trainer(), new_trainer(), [xp.full(2, 0.1, np.float32)] * 3
    first.run(batches)
    first.state["big"] = 2**100
    first.save(tmp_path / "checkpoint")
    second.restore(tmp_path / "checkpoint")
    assert (second.state["mean"].dtype, second.state["big"]) == (np.float32, 2**100)
    assert second.run(batches) == first.run(batches)


def test_a_state_that_cannot_be_saved_is_refused_at_once():
    with pytest.raises(TypeError, match=r"state\['names'\] is a set, which cannot be saved"):
        rt.Trainer(job.step, lambda: {"w": np.ones(2), "names": {"w"}})


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, ml_dtypes.bfloat16, float])
def test_nan_does_not_replace_a_checkpoint(tmp_path, xp, dtype):
    path, trainer = tmp_path / "checkpoint", rt.Trainer(job.step, {"w": xp.ones(2), "best": np.inf})
    trainer.save(path)
    trainer.state["w"] = np.nan if dtype is float else xp.asarray(np.array([1, np.nan], dtype))
    with pytest.raises(ValueError, match=r"state\['w'\] holds NaN.*allow_nan=True"):
        trainer.save(path)
    assert rt.load(path)["state"]["w"].tolist() == [1, 1]
    trainer.save(tmp_path / "diverged")
    trainer.save(path, allow_nan=True)
    assert np.isnan(rt.load(path)["state"]["w"]).any()


def test_a_generator_that_cupy_hides_is_named(tmp_path, real_cupy):
    rng = real_cupy.random.RandomState(0)
    with pytest.warns(RuntimeWarning, match="state of rng"):
        rt.Trainer(lambda state: rng.rand(2), {}).save(tmp_path / "checkpoint")


def test_a_checkpoint_moves_between_devices(tmp_path, cuda):
    batches, trainers = job.make_batches(5), [rt.Trainer(job.step, job.make_state, device=d) for d in ("cpu", "cuda")]
    trainers[0].run(batches[:2])
    trainers[0].save(tmp_path / "checkpoint")
    trainers[1].restore(tmp_path / "checkpoint")
    np.testing.assert_allclose(*[trainer.run(batches[2:]) for trainer in trainers], 1e-4)


def test_a_checkpoint_that_does_not_fit_is_refused_whole(tmp_path):
    path = tmp_path / "checkpoint"
    rt.Trainer(job.step, {name: np.ones(2) for name in ("fits", "shape", "dtype", "extra")}).save(path)
    state = {"fits": np.zeros(2), "shape": np.zeros(3), "dtype": np.zeros(2, np.float32), "new": np.zeros(2)}
    trainer = rt.Trainer(job.step, state)
    rt.random.seed(0)
    with pytest.raises(ValueError, match="does not fit") as refusal:
        trainer.restore(path)
    assert str(refusal.value).splitlines()[1:] == [
        "  state['shape'] is float64 of shape (2,) in the file, but float64 of shape (3,) here",
        "  state['dtype'] is float64 of shape (2,) in the file, but float32 of shape (2,) here",
        "  state['new'] is missing from the file",
        "  state['extra'] is only in the file",
    ]
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match="checksum"):
        trainer.restore(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        trainer.restore(path)
    rt.save(path, state)
    with pytest.raises(ValueError, match="not a checkpoint"):
        trainer.restore(path)
    drawn = rt.random.uniform()
    rt.random.seed(0)
    assert drawn == rt.random.uniform()
    assert not any(array.any() for array in state.values())


def test_two_ranks(tmp_path):
    run_ranks(job.__file__, "as_rank", tmp_path)
    first, second = (rt.load(tmp_path / f"result{rank}") for rank in range(2))
    rt.random.seed(0)
    alone = rt.Trainer(job.step, job.make_state)
    losses = alone.run([(*batch, 1.0) for batch in job.make_batches(12)[:4]])
    for found in (first, second):
        np.testing.assert_allclose(found["losses"], losses, 1e-5)
        for name, array in alone.state["params"].items():
            np.testing.assert_allclose(found["params"][name], array, 1e-4, 1e-6)
        assert (found["again"], found["step_count"]) == (first["first"], 12)
        assert found["resumed"] == found["unbroken"][4:]
        assert (found["refusal"], found["steps before refusal"]) == ("the step exchanges nothing", 0)
        assert "missing" in found["error"]
        assert (found["total"], found["total"].dtype) == (2, np.float32)
        assert "distributed.broadcast" in found["graph"]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint0", "own0", "own1", "result0", "result1"]
    assert [rt.load(tmp_path / f"own{rank}")["state"].tolist() for rank in range(2)] == [[1], [2]]
    assert len({*first["draws"], *second["draws"]}) == 6
    assert first["unbroken"] != second["unbroken"]
    assert first["shared draw"] == second["shared draw"]
