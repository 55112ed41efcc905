"""`Trainer.run`: its batches, its losses, and the ways in which it stops."""

import collections
import copy
import functools
import io
import itertools
import pickle
import queue
import signal
import sys
import threading
import time
import types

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


@pytest.fixture(params=["singly", "in turns", "overlapped"])
def prefetch(request, monkeypatch):
    """Each way of reading, whatever the clock says."""
    monkeypatch.setattr(loop, "_READING_WORTH_A_THREAD_SECONDS", -1 if request.param == "overlapped" else np.inf)
    monkeypatch.setattr(loop, "_LONGEST_TURN_SECONDS", 1e6)
    return request.param != "singly"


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
    assert len(trainer.graphs.restore.inputs) == 2 * len(trainer.graphs.save.inputs) == 2 * 11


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


def test_a_state_function_that_reads_a_file_or_raises(tmp_path, xp, device):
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


def test_it_reads_ahead_on_the_callers_thread_but_never_past_steps(prefetch):
    trainer, leads = adder(), []

    def batches():
        for index, x in enumerate(numbers(100)):
            assert threading.current_thread() is threading.main_thread()
            leads.append(index - trainer.step_count)
            yield x

    shared = batches()
    assert trainer.run(shared, 37, prefetch=prefetch) + trainer.run(shared, 2, prefetch=prefetch) == totals(39)
    assert next(shared) == 40
    assert 1 < max(leads) <= 32 if prefetch else set(leads) == {0}


@pytest.mark.parametrize("kind", [dict, collections.UserDict, types.SimpleNamespace])
def test_an_iterator_may_refill_one_buffer(prefetch, kind):
    def batches(buffer):
        for x in numbers(50):
            buffer[...] = x
            yield kind(x=buffer)

    trainer = adder(lambda state, batch: add(state, batch.x if kind is types.SimpleNamespace else batch["x"]))
    assert trainer.run(batches(np.zeros(1)), prefetch=prefetch) == totals(50)


def test_batches_may_depend_on_the_state():
    trainer = adder()
    assert trainer.run(trainer.state["total"] + np.ones(1) for _ in range(40)) == [2**n - 1 for n in range(1, 41)]


@pytest.mark.filterwarnings("error")
def test_the_same_loader_goes_on_where_it_stopped_and_then_starts_again(prefetch):
    trainer, loader = adder(lambda state, x: x[0]), list(numbers(6))
    run = functools.partial(trainer.run, loader, prefetch=prefetch)
    assert [run(2), run(2), run(), run(6), run()] == [[1, 2], [3, 4], [5, 6], *[[1, 2, 3, 4, 5, 6]] * 2]
    assert (run(100), trainer.epoch) == (([1, 2, 3, 4, 5, 6] * 17)[:100], 19)
    assert [len(run(epochs=2)), len(run(4, epochs=2)), len(run(99, epochs=1)), run(epochs=0)] == [8, 4, 2, []]
    assert trainer.run(lambda epoch: numbers(epoch + 1), epochs=3, prefetch=prefetch) == [1, 1, 2, 1, 2, 3]


def test_an_iterator_that_runs_out_says_so():
    with pytest.warns(RuntimeWarning, match="ran out after 6 steps, short of 100") as caught:
        assert adder().run(numbers(6), 100) == totals(6)
    assert caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match="short of 2 more epochs"):
        adder().run(numbers(6), epochs=3)


@pytest.mark.parametrize("loader", [list(numbers(6)), lambda epoch: numbers(6)], ids=["sized", "unsized"])
def test_the_callback(prefetch, loader, device):
    def note(trainer):
        assert trainer.losses[-1] == float(trainer.state["total"]) and type(trainer.losses[-1]) is float
        calls.append((trainer.step_count, trainer.epoch))
        return np.int64(trainer.step_count) == 25

    calls, trainer = [], adder(device=device)
    trainer.run(loader, epochs=2, callback=note, prefetch=prefetch)
    trainer.run(loader, 4, callback=note, every=5, prefetch=prefetch)
    trainer.run(loader, 99, callback=note, every=5, prefetch=prefetch)
    assert (calls, trainer.step_count) == ([(6, 1), (12, 2), (15, 2), (20, 3), (25, 4)], 25)


def test_a_callback_may_roll_back_and_go_on(tmp_path):
    trainer = adder()
    trainer.save(tmp_path / "start")
    assert trainer.run(list(numbers(4)), callback=lambda t: t.restore(tmp_path / "start"), every=2) == [1, 3, 3, 7]


def test_a_handler_frees_an_iterator_that_waits_for_it(monkeypatch):
    monkeypatch.setattr("opruntime.training.signals._LONGEST_READ_SECONDS", 0.01)
    stop = queue.SimpleQueue()

    def batches():
        yield from numbers(2)
        signal.raise_signal(signal.SIGTERM)
        stop.get(timeout=30)

    before = signal.signal(signal.SIGTERM, lambda *_: stop.put(None))
    try:
        assert adder().run(batches()) == totals(2)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert stop.empty()


@pytest.mark.parametrize("source", ["rt.random", "numpy"])
def test_a_generator_shared_with_the_step_draws_in_a_bare_loops_order(source):
    def losses(run):
        rt.random.seed(0)
        draw = rt.random.uniform if source == "rt.random" else np.random.default_rng(0).random
        return run(lambda state, x: x[0] - 2 * draw(1)[0], (draw(1) for _ in range(40)))

    wanted = losses(lambda step, batches: [step({}, x) for x in batches])
    assert losses(lambda step, batches: rt.Trainer(step, {}).run(batches)) == pytest.approx(wanted, abs=1e-6)


def test_autocast_holds_for_every_step(prefetch):
    x = np.full((2, 2), 1.0001, np.float32)
    with rt.autocast(np.float16):
        assert set(rt.Trainer(lambda state, x: (x @ x).max(), {}).run(iter([x] * 40), prefetch=prefetch)) == {2}


@pytest.mark.parametrize("error", [OSError("bad disk"), KeyboardInterrupt()], ids=["error", "interrupt"])
def test_an_iterators_exception_arrives_after_its_batches(prefetch, error):
    def batches():
        yield from numbers(25)
        raise error

    trainer = adder()
    with pytest.raises(type(error)) as raised:
        trainer.run(batches(), prefetch=prefetch)
    assert (raised.value is error, trainer.step_count, trainer.losses) == (True, 25, totals(25))
    assert trainer.run(numbers(1)) == [326]


def test_a_failed_step_loses_no_other_batch(prefetch):
    trainer, batches = adder(), itertools.chain(numbers(9), ["text"], itertools.islice(numbers(50), 9, None))
    with pytest.raises(AttributeError):
        trainer.run(batches, prefetch=prefetch)
    assert trainer.step_count == 9
    assert trainer.run(batches) == totals(50)[9:]


def test_a_bad_index_in_the_last_step_is_raised(device):
    trainer = rt.Trainer(lambda table, index: table.take(index, mode="raise").sum(), np.ones(3), device=device)
    with pytest.raises(IndexError):
        trainer.run([np.array([0]), np.array([1]), np.array([7])])


def test_ctrl_c_waits_for_the_step_and_loses_no_batch():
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
    assert done == 20
    assert (trainer.losses, trainer.state["total"]) == (totals(done), totals(done)[-1])
    assert signal.getsignal(signal.SIGINT) is handler
    assert trainer.run(batches) == totals(100)[done:]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_schedulers_signal_is_handled_between_steps(prefetch, number, tmp_path):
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
            trainer.run(numbers(100), prefetch=prefetch)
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

    assert trainer.run(batches(), prefetch=True) == totals(2)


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


def descend(state, x):
    loss, gradient = rt.value_and_grad(lambda w: ((x @ w - 1) ** 2).mean())(state["w"])
    state["optimizer"].update(state["w"], gradient)
    return loss


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda trainer: pickle.loads(pickle.dumps(trainer))])
def test_a_copy_goes_on_by_itself_from_the_same_place(copier):
    w, batches, copies = np.zeros(3), list(np.random.default_rng(0).normal(size=(10, 4, 3))), []
    trainer = rt.Trainer(descend, {"w": w, "optimizer": rt.optim.Adam(w, rt.optim.cosine_schedule(0.1, 10))})
    losses = trainer.run(batches, callback=lambda running: copies.append(copier(running)), every=6)
    (twin,), final = copies, w.copy()
    assert (twin.step_count, twin.losses) == (6, losses[:6])
    assert twin.run(batches) == losses[6:]
    assert (twin.state["w"] == final).all() and (w == final).all() and twin.graphs.compute.execution_order


def test_a_model_that_holds_its_trainer_is_copied_with_it(device):
    class Model:
        def __init__(self):
            self.total = to_device(np.zeros(1), device)
            self.trainer = rt.Trainer(self.step, {"total": self.total})

        def step(self, state, x):
            self.total += x
            return state["total"].sum()

    model = Model()
    model.trainer.run(numbers(2))
    twin = copy.deepcopy(model)
    assert twin.trainer.run(numbers(2)) == [4, 6]
    assert (to_host(model.total), to_host(twin.total)) == (3, 6)
