"""All that a job must keep in order to go on, and the graphs that make, copy and overwrite it."""

import threading
from collections.abc import Callable
from inspect import ismethod
from itertools import combinations
from typing import Any

import numpy as np

from opruntime import distributed, models, trees
from opruntime.backends import clusters, device_of, get_device, is_cuda_array
from opruntime.backends.base import Array, Device
from opruntime.distributed.job import Job, current_job
from opruntime.errors import DeviceError
from opruntime.jit.function import Jitted, jit
from opruntime.kernels.graph import KernelGraph
from opruntime.tracing.random_state import state_on
from opruntime.tracing.tensor import is_array, is_tensor
from opruntime.training import generators
from opruntime.training.feed import Bookmark, Feed
from opruntime.training.leaves import from_other_library, is_numeric, is_writable, of_same_kind, on_host, real_array
from opruntime.training.objects import data_of, fixed_attributes, with_value
from opruntime.training.outline import take_apart
from opruntime.training.outside import Outside, Survey, generators_in
from opruntime.training.tensor_files import Stored
from opruntime.trees import Path


def _copies(arrays: list[Array]) -> list[Array]:
    return [array.copy() for array in arrays]


def _overwrite(targets: list[Array], sources: list[Array]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target[...] = source


def _broadcast(arrays: dict[str, Array]) -> None:
    distributed.broadcast(arrays)


def latest_graph(function: Jitted, device: Device) -> KernelGraph:
    """The graph that `function` ran last, or one without kernels if it has not run."""
    if not (executors := function._executors()):
        return jit(_copies, device=device.name).graph([])
    graph: KernelGraph = max(executors, key=lambda executor: len(executor.graph.execution_order)).graph
    return graph


class JobState:
    """The user's tree, the random state, the step count and the place in the data.

    `lock` is held while any of them changes. `ranks` is None unless this process shares the job with others.
    """

    def __init__(self, step: Callable[..., Any], state: Any, device: str | None, ranks: Job | None) -> None:
        self.step_count, self.ranks = 0, ranks
        self.lock = threading.RLock()
        maker = jit(state, device=device) if _is_maker(state) else None
        tree = state if maker is None else maker()
        _refuse_unsaveable(tree)
        self.device = get_device(device) if device else _home_of(tree)
        self.random = state_on(self.device)
        mover = self._rarely_run(_overwrite)
        self.tree = _moved(tree, self.device, mover)
        self.init_graph = latest_graph(maker if maker and maker._executors() else mover, self.device)
        self.fixed_attributes = fixed_attributes(data_of(self.contents()))
        self.outside = Outside(step)
        self.feed: Feed | None = None  # the latest run's
        self.bookmark: Bookmark | None = None  # a checkpoint's, until the next run
        self._other_ranks: list[Any] = []
        self._broadcast = self._rarely_run(_broadcast)
        self.broadcast()
        self.share()

    def __getstate__(self) -> dict[str, Any]:
        """What a copy or a pickle keeps. It finds its place in the data as a restored job does."""
        kept = {name: getattr(self, name) for name in ("tree", "step_count", "fixed_attributes", "outside")}
        kept |= {"bookmark": self._place(), "_other_ranks": self._other_ranks}
        return kept | {"device": self.device.name, "ranks": self.ranks is not None}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        """It must not look into the tree, which is still incomplete if one of its objects holds the Trainer."""
        vars(self).update(kept)
        self.device, self.ranks = get_device(kept["device"]), current_job() if kept["ranks"] else None
        self.lock, self.random, self.feed = threading.RLock(), state_on(self.device), None
        self._broadcast = self._rarely_run(_broadcast)
        self.init_graph = latest_graph(self._broadcast, self.device)

    @property
    def rank(self) -> int:
        return 0 if self.ranks is None else self.ranks.rank

    def _rarely_run(self, function: Callable[..., Any]) -> Jitted:
        """A capture would keep a second copy of the state on a GPU."""
        return jit(function, device=self.device.name, replay=False)

    def contents(self) -> dict[str, Any]:
        """What all ranks have alike."""
        return {"state": self.tree, "random": self.random._asdict(), "step_count": self.step_count}

    def _leaves(self) -> dict[Path, Any]:
        return trees.leaves_by_path(data_of(self.contents()))

    def survey(self) -> Survey:
        return self.outside.survey(self.tree, self.feed and self.feed.source)

    def _place(self) -> Bookmark | None:
        return self.bookmark if self.feed is None else self.feed.bookmark()

    def _own_part(self, survey: Survey) -> dict[str, Any]:
        return {"generators": generators.states_of(generators_in(survey)), "data": self._place()}

    def share(self) -> None:
        """Tell rank 0, which may save without the others, what they have of their own."""
        if self.ranks is not None:
            self.ranks.meet("a Trainer's pause")
            self._other_ranks = self.ranks.gather(self._own_part(self.survey()) if self.rank else None)[1:]

    def all_ranks(self, survey: Survey) -> list[Any]:
        return [self._own_part(survey), *self._other_ranks]

    def feed_for(self, source: Any) -> Feed:
        """The same object goes on where it stopped. After `restore`, the same data does."""
        if self.feed is None or not (self.feed.source is source or (ismethod(source) and source == self.feed.source)):
            feed = Feed(source)
            self.outside.start(self.tree)
            if self.bookmark is not None:
                feed.resume(self.bookmark)
            self.feed, self.bookmark = feed, None
        return self.feed

    def go_back_to(self, bookmark: Bookmark | None) -> None:
        self.feed, self.bookmark = None, bookmark
        self.share()

    def _arrays(self) -> dict[Path, Array]:
        """Those that can be overwritten. They are looked up each time, since a step may rebind them."""
        leaves = {path: real_array(leaf) for path, leaf in self._leaves().items()}
        return {path: leaf for path, leaf in leaves.items() if is_writable(leaf)}

    def _replace_others(self, arrays: dict[Path, Array], values: dict[Path, Any]) -> None:
        """Put `values` in place of the scalars and read-only arrays. Generators are each rank's own."""
        own = self._leaves()
        others = [path for path in values if path not in arrays and is_numeric(own.get(path))]
        self._put({path: of_same_kind(own[path], values[path]) for path in others})

    def _put(self, leaves: dict[Path, Any]) -> None:
        contents = self.contents()
        for path, leaf in leaves.items():
            with_value(contents, path, leaf)
        self.tree, self.step_count = contents["state"], contents["step_count"]

    def overwrite(self, values: dict[Path, Any] | None, retyped: dict[Path, Any]) -> None:
        """Every rank has `retyped`, so that all types agree in the broadcast. Only rank 0 has the `values`."""
        self._put(trees.map_leaves(lambda leaf: self.device.upload(leaf) if is_array(leaf) else leaf, retyped))
        if values is not None:
            arrays = self._arrays()
            for path, array in arrays.items():
                if isinstance(saved := values.get(path), Stored):
                    saved.read_into(array)
                elif saved is not None:
                    array[...] = self.device.upload(on_host(saved))
            self._replace_others(arrays, values)
        self.broadcast()

    def broadcast(self) -> None:
        if self.ranks is None:
            return
        with self.lock:
            arrays, leaves = self._arrays(), self._leaves()
            self._broadcast(_by_name(arrays))
            others = {path: on_host(x).copy() for path, x in leaves.items() if path not in arrays and is_numeric(x)}
            distributed.broadcast(_by_name(others))
            self._replace_others(arrays, others)

    def save_graph(self) -> KernelGraph:
        return self._rarely_run(_copies).graph([*self._arrays().values()])

    def restore_graph(self) -> KernelGraph:
        arrays = [*self._arrays().values()]
        return self._rarely_run(_overwrite).graph(arrays, [_empty_like(array, self.device) for array in arrays])

    def broadcast_graph(self) -> KernelGraph:
        return self._broadcast.graph(_by_name(self._arrays()))


def _by_name(leaves: dict[Path, Any]) -> dict[str, Any]:
    return {trees.spell(path[0], path[1:]): leaf for path, leaf in leaves.items()}


def _is_maker(state: Any) -> bool:
    """A model may be callable too."""
    return (
        callable(state)
        and trees.children(state) is None
        and not (models.is_object(state) and models.holds_array(state))
    )


def _refuse_unsaveable(tree: Any) -> None:
    """Now, and not once it has been trained."""
    for path, leaf in trees.leaves_by_path(data_of(tree)).items():
        if from_other_library(leaf) is not leaf:
            raise TypeError(f"{trees.spell('state', path)} is a PyTorch tensor; give its numpy()")
    take_apart(tree, "state")


def _home_of(tree: Any) -> Device:
    on_gpu = [array for array in map(real_array, trees.leaves(data_of(tree))) if is_cuda_array(array)]
    return device_of(on_gpu[0]) if on_gpu else get_device("cpu")


def _empty_like(array: Array, device: Device) -> Array:
    return device.allocate(array.nbytes).view(array.dtype).reshape(array.shape)


def _moved(tree: Any, device: Device, overwrite: Jitted) -> Any:
    """`tree` itself if all its arrays are on `device`, and else a new tree with copies of those that are not."""
    leaves = trees.leaves_by_path(data_of(tree))
    arrays = {id(leaf): real_array(leaf) for leaf in leaves.values() if is_array(leaf) or is_tensor(leaf)}
    sources = {key: array for key, array in arrays.items() if device_of(array) is not device}
    if not sources:
        return tree
    for path, leaf in leaves.items():
        if is_tensor(leaf) and id(leaf) in sources:  # the step may reach it by another name, and would miss a copy
            problem = f"{trees.spell('state', path)} is a Tensor on {leaf.device}, but the job runs on {device.name}"
            raise DeviceError(f"{problem}; make it there, as in rt.asarray(x, {device.name!r})")
    _refuse_shared_memory([array for array in sources.values() if not is_cuda_array(array)], device)
    targets = {key: _empty_like(array, device) for key, array in sources.items()}
    overwrite([*targets.values()], [*sources.values()])
    return models.map_leaves(lambda leaf: targets.get(id(leaf), leaf), tree, whole=True)


def _refuse_shared_memory(arrays: list[Array], device: Device) -> None:
    if any(np.shares_memory(arrays[a], arrays[b]) for group in clusters(arrays) for a, b in combinations(group, 2)):
        raise ValueError(f"arrays of the state share memory, which copies would not; make the state on {device.name}")
