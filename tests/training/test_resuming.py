"""A job that is restored in a new process goes on as an unbroken one: its draws, its batches and its variables."""

import copy
import itertools
import random
import signal
import sys
import types
from functools import partial

import numpy as np
import pytest
import scipy.stats

import opruntime as rt
from opruntime import trees
from opruntime.training.reach import Reach
from support.arrays import to_host
from training import format1_jobs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ONES = [np.ones(1)] * 3


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture(params=["jit", "plain"])
def mode(request, monkeypatch):
    monkeypatch.setenv("OPRUNTIME_DISABLE", str(int(request.param == "plain")))


def start_process():
    np.random.seed(0), random.seed(0), rt.random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)


def add(state, x):
    state["w"] += x
    return state["w"].sum()


class Noisy:
    __slots__ = ("parts",)

    def __init__(self):
        self.parts = {"noise": [np.random.RandomState(1)]}

    def step(self, state, x):
        return add(state, x * self.parts["noise"][0].randn(1))


def from_module():
    helpers = types.ModuleType("helpers")
    exec("import numpy as np\nrng = np.random.default_rng(1)\ndef draw(): return rng.random(1)", vars(helpers))
    return lambda state, x: add(state, helpers.draw())


def from_closure(rng):
    return lambda state, x: add(state, x * rng.random())


def from_default(rng):
    return lambda state, x, draw=rng.random: add(state, draw(1))


DRAWING_STEPS = {
    "closure": lambda: from_closure(np.random.default_rng(1)),
    "Philox": lambda: from_closure(np.random.Generator(np.random.Philox(1))),
    "Python's": lambda: from_closure(random.Random(1)),
    "NumPy's global": lambda: lambda state, x: add(state, np.random.randn(1)),
    "Python's global": lambda: lambda state, x: add(state, x * random.gauss()),
    "default": lambda: from_default(np.random.default_rng(1)),
    "partial": lambda: partial(lambda rng, state, x: add(state, rng.random(1)), np.random.default_rng(1)),
    "attribute": lambda: Noisy().step,
    "jitted": lambda: rt.jit(from_closure(np.random.default_rng(1))),
    "module": from_module,
    "state": lambda: lambda state, x: add(state, state["rng"].random(1)),
}


def assert_resumes(make_step, path):
    def job():
        start_process()
        return rt.Trainer(make_step(), {"w": np.zeros(1), "rng": np.random.default_rng(2)})

    first = job()
    first.run(ONES)
    first.save(path)
    wanted = first.run(ONES)
    for trainer in (job(), first):
        trainer.restore(path)
        assert trainer.run(ONES) == wanted


@pytest.mark.parametrize("name", DRAWING_STEPS)
def test_the_generators_that_the_step_draws_from(mode, path, name):
    assert_resumes(DRAWING_STEPS[name], path)


def test_generators_in_libraries_and_those_that_a_step_makes(monkeypatch, path):
    monkeypatch.setenv("OPRUNTIME_DISABLE", "1")

    def make_step():
        noise, made = scipy.stats.norm(), {}
        noise.random_state = np.random.default_rng(1)

        def step(state, x):
            made["rng"] = made["alias"] = made.get("rng") or np.random.default_rng(3)
            return add(state, noise.rvs(1) + made["rng"].random() + made["alias"].random())

        return step

    assert_resumes(make_step, path)


def test_what_the_step_updates_outside_the_state(mode, path):
    def make_step():
        params, data, count, log = {"w": np.ones(1, np.float16)}, np.ones(100_000), 0, types.SimpleNamespace(mean=None)
        optimizer, velocity = rt.optim.Adam(params, 0.01), {}

        def step(state, x):
            nonlocal count
            count += 1
            optimizer.update(params, {"w": params["w"] * count})
            velocity["w"] = 0.9 * velocity.get("w", 0) + x
            log.mean = x * 1 if log.mean is None else log.mean + data[:1]
            return add(state, params["w"] + velocity["w"] + log.mean)

        return step

    assert_resumes(make_step, path)
    assert path.stat().st_size < 100_000  # the data has not changed


def test_an_optimiser_outside_the_state_on_each_device(path, xp):
    def job():
        params = {"w": xp.ones(2)}
        optimizer = rt.optim.Adam(params, 0.1)
        return rt.Trainer(lambda p: (optimizer.update(p, {"w": p["w"] ** 2}), p["w"].sum())[1], params)

    first, resumed = job(), job()
    first.run([()] * 3)
    first.save(path)
    resumed.restore(path)
    assert resumed.run([()] * 3) == first.run([()] * 3)


def test_a_setting_comes_from_the_code_and_a_lost_generator_is_named(path):
    def job(rate):
        return rt.Trainer(lambda state, x: add(state, x * rate), {"w": np.zeros(1)})

    first, resumed = job(1.0), job(10.0)
    first.run(ONES)
    first.save(path)
    resumed.restore(path)
    assert resumed.run(ONES) == [13, 23, 33]
    rt.Trainer(Noisy().step, {"w": np.zeros(1)}).save(path)
    with pytest.warns(RuntimeWarning, match=r"parts\.noise\.0 could not be restored"):
        resumed.restore(path)


class ShuffledInPlace:
    def __init__(self):
        self.items = [np.full(1, float(number)) for number in range(5)]

    def __iter__(self):
        random.shuffle(self.items)
        return iter(self.items)


class OwnIterator:
    def __init__(self):
        self.rng, self.order = np.random.default_rng(4), np.arange(5.0)

    def __len__(self):
        return 5

    def __iter__(self):
        self.rng.shuffle(self.order)
        self.place = 0
        return self

    def __next__(self):
        if self.place == 5:
            raise StopIteration
        self.place += 1
        return self.order[self.place - 1 : self.place] + self.rng.random()


def sharing_the_steps_generator(epoch):
    for number in np.random.permutation(5):
        yield np.random.rand(1) + number + epoch + rt.random.uniform()


def data_loader(**options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch.utils.data.DataLoader(torch.arange(5.0).double(), shuffle=True, **options)


LOADERS = {
    "list": lambda: list(np.arange(5.0)[:, None]),
    "array": lambda: np.arange(5.0)[:, None],
    "shuffled in place": ShuffledInPlace,
    "its own iterator": OwnIterator,
    "function": lambda: sharing_the_steps_generator,
    "DataLoader": data_loader,
    "DataLoader with a generator": lambda: data_loader(generator=pytest.importorskip("torch").Generator()),
}


def job_with(name):
    start_process()
    return rt.Trainer(lambda state, x: add(state, x + np.random.rand(1)), {"w": np.zeros(1)}), LOADERS[name]()


@pytest.mark.parametrize("stop", [0, 3, 5, 12, 15])
@pytest.mark.parametrize("name", LOADERS)
def test_the_place_in_the_data(path, name, stop):
    trainer, loader = job_with(name)
    wanted = trainer.run(loader, epochs=5)
    trainer, loader = job_with(name)
    found = trainer.run(loader, stop)
    trainer.save(path)
    for _ in range(2):  # the second checkpoint is a resumed job's
        trainer, loader = job_with(name)
        trainer.restore(path)
        trainer.save(path)
        found += trainer.run(loader, 3)
        trainer.save(path)
    trainer, loader = job_with(name)
    trainer.restore(path)
    assert found + trainer.run(loader, epochs=5 - trainer.epoch) == wanted


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_signal_in_the_middle_of_a_read(path, prefetch):
    def job(signalled):
        rng = np.random.default_rng(0)

        def batches(epoch):
            for number in range(40):
                x = rng.random(1)
                if number == signalled:
                    signal.raise_signal(signal.SIGTERM)
                yield x + rng.random()

        return rt.Trainer(add, {"w": np.zeros(1)}), batches

    trainer, batches = job(20)
    before = signal.signal(signal.SIGTERM, lambda *_: trainer.save(path))
    try:
        wanted = trainer.run(batches, prefetch=prefetch)
    finally:
        signal.signal(signal.SIGTERM, before)
    resumed, batches = job(None)
    resumed.restore(path)
    assert wanted[resumed.step_count :] == resumed.run(batches)


class Augmented:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + rt.random.uniform(dtype=float) + np.random.rand()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_whose_workers_draw(path):
    torch = pytest.importorskip("torch")

    def job():
        start_process()
        loader = torch.utils.data.DataLoader(Augmented(), shuffle=True, num_workers=1, multiprocessing_context="fork")
        return rt.Trainer(lambda state, x: x.sum(), {}), loader

    trainer, loader = job()
    trainer.run(loader, 8)
    trainer.save(path)
    wanted = trainer.run(loader, 10)
    trainer, loader = job()
    trainer.restore(path)
    assert trainer.run(loader, 10) == wanted


def test_other_data_starts_at_its_beginning(path):
    def resumed():
        trainer = rt.Trainer(lambda state, x: x.sum(), {})
        trainer.restore(path)
        return trainer

    batches, trainer = list(np.arange(4.0)[:, None]), rt.Trainer(lambda state, x: x.sum(), {})
    trainer.run(batches, 2)
    trainer.save(path)
    assert resumed().run(batches) == resumed().run(batches[2:]) == resumed().run(iter(batches[2:])) == [2, 3]
    assert resumed().run(batches[::-1]) == [3, 2, 1, 0]

    def unseeded(epoch):
        return np.random.default_rng().random((4, 1))

    trainer.run(unseeded, 6)
    trainer.save(path)
    trainer = resumed()
    with pytest.warns(RuntimeWarning, match="epoch starts afresh"):
        assert (len(trainer.run(unseeded)), trainer.epoch) == (4, 2)


@pytest.mark.parametrize("name", format1_jobs.JOBS)
def test_a_checkpoint_of_format_1_goes_on_training(name, device, path):
    old, later = format1_jobs.FOLDER / name, rt.load(format1_jobs.FOLDER / f"{name}.later")
    trainer, saved = format1_jobs.new_trainer(name, device), rt.load(old)
    trainer.run(format1_jobs.BATCHES[:2])
    trainer.restore(old)
    restored = trees.leaves_by_path(trainer.state)
    for keys, leaf in trees.leaves_by_path(saved["state"]).items():
        np.testing.assert_array_equal(to_host(restored[keys]), leaf, strict=True)
    tolerance = 1e-2 if "16" in name else 1e-5  # that release lost what a half-precision weight rounded away
    np.testing.assert_allclose(trainer.run(format1_jobs.BATCHES[5:]), later["losses"], tolerance)
    found, wanted = (to_host(params["w"]).astype(float) for params in (trainer.state["params"], later["params"]))
    np.testing.assert_allclose(found, wanted, tolerance, tolerance)
    assert trainer.step_count == int(trainer.state["optimizer"].step_count) == 10

    like = {"state": trainer.state, "random": saved["random"], "step_count": 0}
    state = rt.load(old, like=like)["state"]
    state["optimizer"].update(state["params"], state["params"])
    assert int(state["optimizer"].step_count) == 6


def test_an_iterator_that_starts_over_is_pointed_out(path):
    def batches():
        rng = np.random.default_rng(0)
        while True:
            yield {"x": rng.random(1)}

    def job():
        trainer = rt.Trainer(lambda state, batch: batch["x"].sum(), {})
        if path.exists():
            trainer.restore(path)
        return trainer

    wanted = job().run(batches(), 5)
    first = job()
    first.run(batches(), 3)
    first.save(path)
    assert job().run(itertools.islice(batches(), 3, None), 2) == wanted[3:]
    with pytest.warns(RuntimeWarning, match="may repeat them all") as caught:
        job().run(batches(), 2)
    assert caught[0].filename == __file__


def test_data_is_not_searched():
    rows, tree, rng = [list(range(1000))] * 2000, 0, random.Random()
    for _ in range(4):
        tree = [copy.deepcopy(tree) for _ in range(20)]
    reach = Reach({"step": lambda: (rows, tree, rng)})
    assert list(reach.generators()) == [("rng",)]
    assert ("rows", 0) not in reach.places and len(reach.places) <= 50_000


def test_nan_outside_the_state_counts_unless_it_was_there_at_first(path):
    log, weights = np.full(3, np.nan), np.ones(1)

    def step(state, x):
        log[0] = weights[0] = x[0]

    trainer = rt.Trainer(step, {})
    trainer.save(path)
    trainer.run(ONES)
    trainer.save(path)
    trainer.run([np.full(1, np.nan)])
    with pytest.raises(ValueError, match="weights holds NaN"):
        trainer.save(path)
