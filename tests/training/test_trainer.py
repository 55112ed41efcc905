"""`Trainer.run`: its batches, its losses, and the ways in which it stops."""

import io
import itertools
import signal
import sys
import threading
import time

import numpy as np
import pytest

import opruntime as rt
from opruntime.training import loop
from support.arrays import to_device, to_host
from training import job


def add(state, x):
    state["total"] += x.sum()
    return state["total"] + 0


def adder(step=add, **options):
    return rt.Trainer(step, {"total": np.zeros(())}, **options)


def numbers(count):
    return (np.full(1, number, float) for number in range(1, count + 1))


def totals(count):
    return list(itertools.accumulate(range(1, count + 1)))


@pytest.fixture(params=["in turns", "overlapped"])
def reading(request, monkeypatch):
    """Both ways of reading ahead, whatever the clock says."""
    monkeypatch.setattr(loop, "_READING_WORTH_A_THREAD_SECONDS", -1 if request.param == "overlapped" else np.inf)
    monkeypatch.setattr(loop, "_LONGEST_TURN_SECONDS", 1e6)
    return request.param


def test_it_equals_a_bare_loop_with_a_ragged_last_batch(device):
    batches = to_device([*job.make_batches(20), *job.make_batches(1, rows=3)], device)
    rt.random.seed(0)
    state, step = rt.jit(job.make_state, device=device)(), rt.jit(job.step)
    wanted = [float(step(state, *batch)) for batch in batches]
    rt.random.seed(0)
    trainer = rt.Trainer(job.step, job.make_state, device=device)
    assert trainer.run(iter(batches)) == wanted
    assert trainer.step_count == 21
    np.testing.assert_equal(to_host(trainer.state["params"]), to_host(state["params"]))


def test_the_graphs_are_the_jobs(device):
    trainer = rt.Trainer(job.step, job.make_state, device=device)
    assert list(trainer.graphs) == ["init", "compute", "save", "restore", "broadcast"]
    assert all(graph.to_dot().startswith("digraph") for graph in trainer.graphs.values())
    trainer.run(job.make_batches(1))
    assert "random_bits" in trainer.graphs.init.to_dot()
    assert "matmul" in trainer.graphs["compute"].to_dot()
    assert len(trainer.graphs.restore.inputs) == 2 * len(trainer.graphs.save.inputs) == 2 * 10


def test_a_state_is_used_where_it_lies_or_moved_once(xp, device):
    own = {"total": xp.zeros(())}
    assert rt.Trainer(add, own).run(numbers(3)) == totals(3)
    assert float(own["total"]) == 6
    tied = np.ones(3)
    state = rt.Trainer(add, {"a": tied, "b": tied, "rate": 0.5}, device=device).state
    assert (type(state["a"]), state["a"] is state["b"], state["a"].tolist()) == (xp.ndarray, True, [1, 1, 1])


def test_a_state_function_that_calls_cupy_chooses_the_gpu(cuda):
    host = np.ones(2)
    for make in (lambda: cuda.ones(2), lambda: cuda.asarray(host)):
        assert type(rt.Trainer(np.sum, make).state) is type(rt.jit(make)()) is cuda.ndarray

    def upload_and_double(x):
        copy = cuda.asarray(host)
        copy *= 2
        return (copy * x).sum()

    for gradient in (rt.grad(upload_and_double), rt.jit(rt.grad(upload_and_double))):
        assert (gradient(cuda.ones(2)).tolist(), host.tolist()) == ([2, 2], [1, 1])


def test_tensors_are_not_moved_from_under_their_other_holders(cuda):
    with pytest.raises(rt.DeviceError, match=r"state\['w'\] is a Tensor on cpu"):
        rt.Trainer(np.sum, {"w": rt.asarray(np.ones(2))}, device="cuda")


def test_views_are_not_parted_by_a_move(cuda):
    flat = np.ones(4)
    with pytest.raises(ValueError, match="share memory"):
        rt.Trainer(add, [flat, flat[:2]], device="cuda")


def test_a_jitted_step_may_not_follow_its_batches_to_another_device(cuda):
    with pytest.raises(rt.DeviceError, match="give Trainer device='cuda:0'"):
        adder(rt.jit(add)).run([cuda.ones(2)])


def test_a_state_function_that_cannot_be_traced(tmp_path, xp, device):
    rt.save(tmp_path / "start", {"total": np.array(10.0)})
    trainer = rt.Trainer(add, lambda: rt.load(tmp_path / "start"), device=device)
    assert (trainer.run(numbers(2)), type(trainer.state["total"])) == ([11, 13], xp.ndarray)
    with pytest.raises(ZeroDivisionError):
        rt.Trainer(add, lambda: 1 / 0)


def test_forms_of_batches_and_of_results(device):
    assert adder(lambda state, batch: add(state, batch["x"])).run({"x": x} for x in numbers(3)) == totals(3)
    assert adder(lambda state, x, n: add(state, x * n)).run([[np.ones(2), n] for n in (1, 2, 3)]) == [2, 6, 12]
    assert adder().run(np.ones((2, 3))) == adder().run([rt.asarray(np.ones(3))] * 2) == [3, 6]
    assert adder(lambda state, x: None).run(numbers(2)) == [None, None]
    assert adder().run([]) == adder().run(numbers(3), 0) == []
    trainer = adder(lambda state, x: {"loss": add(state, x), "big": x[0] > 1}, device=device)
    assert trainer.run(numbers(2)) == [{"loss": 1, "big": False}, {"loss": 3, "big": True}]


def test_a_result_that_is_part_of_the_state_keeps_each_value(device, monkeypatch):
    monkeypatch.setattr("opruntime.training.losses._MOST_UNSETTLED", 2)
    assert adder(lambda state, x: (add(state, x), state["total"])[1], device=device).run(numbers(40)) == totals(40)


def test_a_jitted_method_is_used_as_it_is():
    class Model:
        @rt.jit
        def step(self, state, x):
            return add(state, x)

    assert adder(Model().step).run(numbers(3)) == totals(3)
    assert Model.step.cache_info()[:2] == (2, 1)


def test_a_pytorch_data_loader():
    torch = pytest.importorskip("torch")
    data = torch.utils.data.TensorDataset(torch.arange(10.0), torch.full((10,), 2))
    trainer = adder(lambda state, x, y: add(state, x * y))
    assert trainer.run(torch.utils.data.DataLoader(data, batch_size=4)) == [12, 56, 90]


def test_it_reads_ahead_on_the_callers_thread_but_never_past_steps(reading):
    trainer, leads = adder(), []

    def batches():
        for index, x in enumerate(numbers(100)):
            assert threading.current_thread() is threading.main_thread()
            leads.append(index - trainer.step_count)
            yield x

    shared = batches()
    assert trainer.run(shared, 37) + trainer.run(shared, steps=2) == totals(39)
    assert next(shared) == 40
    assert 1 < max(leads) <= 32
    leads.clear()
    trainer = adder()
    trainer.run(batches(), prefetch=False)
    assert set(leads) == {0}


def test_an_iterator_may_refill_one_buffer(reading):
    def batches(buffer):
        for x in numbers(50):
            buffer[...] = x
            yield {"x": buffer}

    assert adder(lambda state, batch: add(state, batch["x"])).run(batches(np.zeros(1))) == totals(50)


@pytest.mark.parametrize("source", ["rt.random", "numpy"])
def test_a_generator_shared_with_the_step_draws_in_a_bare_loops_order(reading, source):
    def losses(run):
        rt.random.seed(0)
        draw = rt.random.uniform if source == "rt.random" else np.random.default_rng(0).random
        return run(lambda state, x: x[0] - 2 * draw(1)[0], (draw(1) for _ in range(40)))

    wanted = losses(lambda step, batches: [step({}, x) for x in batches])
    assert losses(lambda step, batches: rt.Trainer(step, {}).run(batches)) == pytest.approx(wanted, abs=1e-6)


def test_autocast_holds_for_every_step(reading):
    x = np.full((2, 2), 1.0001, np.float32)
    with rt.autocast(np.float16):
        assert set(rt.Trainer(lambda state, x: (x @ x).max(), {}).run(iter([x] * 40))) == {2}


@pytest.mark.parametrize("error", [OSError("bad disk"), KeyboardInterrupt()], ids=["error", "interrupt"])
def test_an_iterators_exception_arrives_after_its_batches(reading, error):
    def batches():
        yield from numbers(25)
        raise error

    trainer = adder()
    with pytest.raises(type(error)) as raised:
        trainer.run(batches())
    assert (raised.value is error, trainer.step_count, trainer.losses) == (True, 25, totals(25))
    assert trainer.run(numbers(1)) == [326]


def test_a_failed_step_loses_no_other_batch(reading):
    trainer, batches = adder(), itertools.chain(numbers(9), ["text"], itertools.islice(numbers(50), 9, None))
    with pytest.raises(AttributeError):
        trainer.run(batches)
    assert trainer.step_count == 9
    assert trainer.run(batches) == totals(50)[9:]


def test_a_bad_index_in_the_last_step_is_raised(device):
    trainer = rt.Trainer(lambda table, index: table[index].sum(), np.ones(3), device=device)
    with pytest.raises(IndexError):
        trainer.run([np.array([0]), np.array([1]), np.array([7])])


def test_ctrl_c_waits_for_the_step_and_loses_no_batch(monkeypatch):
    monkeypatch.setattr(loop, "_READING_WORTH_A_THREAD_SECONDS", np.inf)

    def interrupt_at_twenty(row):
        if row[0] == 20:
            signal.raise_signal(signal.SIGINT)
        return row

    def step(state, x):
        return add(state, np.apply_along_axis(interrupt_at_twenty, 0, x))

    trainer, batches, handler = adder(step), numbers(100), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        trainer.run(batches)
    done = trainer.step_count
    assert 20 <= done < 36
    assert (trainer.losses, trainer.state["total"]) == (totals(done), totals(done)[-1])
    assert signal.getsignal(signal.SIGINT) is handler
    assert trainer.run(batches) == totals(100)[done:]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_schedulers_signal_is_handled_between_steps(reading, number, tmp_path):
    def signal_at_twenty(row):
        for _ in range(2 * (row[0] == 20)):
            signal.raise_signal(number)
        return row

    def save_and_exit(*_):
        signal.signal(number, signal.SIG_IGN)
        trainer.save(tmp_path / "checkpoint")
        sys.exit()

    trainer = adder(lambda state, x: add(state, np.apply_along_axis(signal_at_twenty, 0, x)))
    before = signal.signal(number, save_and_exit)
    try:
        with pytest.raises(SystemExit):
            trainer.run(numbers(100))
    finally:
        assert signal.signal(number, before) is signal.SIG_IGN
    saved = rt.load(tmp_path / "checkpoint")
    assert saved["step_count"] >= 20
    assert saved["state"]["total"] == totals(saved["step_count"])[-1]


def test_slow_reading_overlaps_the_steps(monkeypatch):
    monkeypatch.setattr(loop, "_READING_WORTH_A_THREAD_SECONDS", -1)
    trainer = adder()

    def batches():
        yield from numbers(2)
        deadline = time.monotonic() + 30
        while trainer.step_count < 2 and time.monotonic() < deadline:  # the second step runs meanwhile
            time.sleep(0.001)
        assert trainer.step_count == 2
        assert any(thread.name.startswith("opruntime-steps") for thread in threading.enumerate())

    assert trainer.run(batches()) == totals(2)


def test_it_runs_on_any_thread():
    trainer = adder()
    thread = threading.Thread(target=trainer.run, args=(numbers(3),))
    thread.start(), thread.join()
    assert trainer.losses == totals(3)


def test_only_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    adder().run(numbers(5))
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", Terminal())
    adder().run(list(numbers(5)))
    assert "5/5" in sys.stderr.getvalue()
    assert "loss=15" in sys.stderr.getvalue()


def test_misuse():
    with pytest.raises(TypeError, match="update it in place"):
        rt.Trainer(lambda state, x: ({"w": state["w"] - x}, x.sum()), {"w": np.ones(2)}).run(numbers(3))
    with pytest.raises(TypeError, match="step must be a function"):
        rt.Trainer({}, add)
    with pytest.raises(ValueError, match="at least 0"):
        adder().run([], -1)
