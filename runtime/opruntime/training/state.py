"""All that a job must keep in order to go on, and the graphs that make, copy and overwrite it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np

from opruntime import distributed, trees
from opruntime.backends import bounds, device_of, get_device, is_cuda_array
from opruntime.backends.base import Array, Device
from opruntime.calls.guards.overlaps import clusters
from opruntime.calls.jit import Jitted, jit
from opruntime.errors import DeviceError
from opruntime.kernels.graph import KernelGraph
from opruntime.tracing.random_state import state_on
from opruntime.tracing.tensor import is_array, is_tensor
from opruntime.training import files
from opruntime.training.leaves import differences, is_numeric, is_untyped, of_same_kind, on_host, real_array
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
    if not function._entries:
        return jit(_copies, device=device.name).graph([])
    graph: KernelGraph = function._entries[0].executor.graph
    return graph


class JobState:
    """The user's tree, the random state and the step count. `lock` is held while any of them changes."""

    def __init__(self, state: Any, device: str | None) -> None:
        self.step_count = 0
        self.lock = threading.RLock()
        maker = jit(state, device=device) if callable(state) and trees.children(state) is None else None
        tree = state if maker is None else _made(maker)
        self.device = get_device(device) if device else _home_of(tree)
        self.random = state_on(self.device)
        mover = self._rarely_run(_overwrite)
        self.tree = _moved(tree, self.device, mover)
        self.init_graph = latest_graph(maker if maker and maker._entries else mover, self.device)
        self._save = self._rarely_run(_copies)
        self._restore = self._rarely_run(_overwrite)
        self._broadcast = self._rarely_run(_broadcast)
        self.broadcast()

    def _rarely_run(self, function: Callable[..., Any]) -> Jitted:
        """A capture would keep a second copy of the state on a GPU."""
        return jit(function, device=self.device.name, replay=False)

    def _contents(self) -> dict[str, Any]:
        return {"state": self.tree, "random": self.random._asdict(), "step_count": self.step_count}

    def _arrays(self) -> dict[Path, Array]:
        """Those that can be overwritten. They are looked up each time, since a step may rebind them."""
        leaves = {path: real_array(leaf) for path, leaf in trees.leaves_by_path(self._contents()).items()}
        return {path: x for path, x in leaves.items() if is_array(x) and getattr(x.flags, "writeable", True)}

    def _replace_others(self, arrays: dict[Path, Array], values: dict[Path, Any]) -> None:
        """Put `values` in place of the scalars and read-only arrays."""
        own = trees.leaves_by_path(self._contents())
        self._put({path: of_same_kind(own[path], x) for path, x in values.items() if path not in arrays})

    def _put(self, leaves: dict[Path, Any]) -> None:
        contents = _refilled(self._contents(), leaves, ())
        self.tree, self.step_count = contents["state"], contents["step_count"]

    def save(self, path: files.FilePath) -> None:
        with self.lock:
            arrays = self._arrays()
            copies = dict(zip(arrays, self._save([*arrays.values()]), strict=True))
            snapshot = trees.map_with_paths(copies.get, self._contents())
        files.save(path, snapshot)

    def written_outside(self, step: Jitted) -> list[str]:
        """The names of the arrays that `step` updates and that share no memory with the state."""
        own = [bounds(array) for array in self._arrays().values()]
        written = {name: extent for entry in step._entries[:1] for name, extent in entry.hidden_writes.items()}
        return [name for name, (low, high) in written.items() if not any(a < high and low < b for a, b in own)]

    def read(self, path: files.FilePath) -> dict[Path, Any]:
        """The leaves of a checkpoint that fits."""
        saved, own = files.load(path), self._contents()
        if not isinstance(saved, dict) or saved.keys() != own.keys():
            raise ValueError(f"{path} is not a checkpoint that Trainer.save wrote; rt.load can read it")
        parts = [(name, trees.leaves_by_path(own[name]), trees.leaves_by_path(saved[name])) for name in own]
        files.refuse_differences(path, [line for part in parts for line in differences(*part)])
        return trees.leaves_by_path(saved)

    def numbers_in(self, values: dict[Path, Any]) -> dict[Path, Any]:
        """What a checkpoint has where the state has Python numbers. The steps may have given them another type."""
        return {path: values[path] for path, x in trees.leaves_by_path(self._contents()).items() if is_untyped(x)}

    def restore(self, values: dict[Path, Any] | None, numbers: dict[Path, Any]) -> None:
        """Every rank has the `numbers`, so that their types agree in the broadcast. Only rank 0 has the `values`."""
        with self.lock:
            self._put({path: self.device.upload(x) if is_array(x) else x for path, x in numbers.items()})
            if values is not None:
                arrays = self._arrays()
                self._restore([*arrays.values()], [self.device.upload(on_host(values[path])) for path in arrays])
                self._replace_others(arrays, values)
            self.broadcast()

    def broadcast(self) -> None:
        if distributed.size() == 1:
            return
        with self.lock:
            arrays, leaves = self._arrays(), trees.leaves_by_path(self._contents())
            self._broadcast(_by_name(arrays))
            others = {path: on_host(x).copy() for path, x in leaves.items() if path not in arrays and is_numeric(x)}
            distributed.broadcast(_by_name(others))
            self._replace_others(arrays, others)

    def save_graph(self) -> KernelGraph:
        return self._save.graph([*self._arrays().values()])

    def restore_graph(self) -> KernelGraph:
        arrays = [*self._arrays().values()]
        return self._restore.graph(arrays, [_empty_like(array, self.device) for array in arrays])

    def broadcast_graph(self) -> KernelGraph:
        return self._broadcast.graph(_by_name(self._arrays()))


def _by_name(leaves: dict[Path, Any]) -> dict[str, Any]:
    return {trees.spell(path[0], path[1:]): leaf for path, leaf in leaves.items()}


def _made(maker: Jitted) -> Any:
    """It runs once, so one that cannot be traced, as when it reads a file, loses nothing by running as it is."""
    with suppress(Exception):
        return maker()
    maker.cache_clear()
    return maker.__wrapped__()


def _home_of(tree: Any) -> Device:
    on_gpu = [array for array in map(real_array, trees.leaves(tree)) if is_cuda_array(array)]
    return device_of(on_gpu[0]) if on_gpu else get_device("cpu")


def _empty_like(array: Array, device: Device) -> Array:
    return device.allocate(array.nbytes).view(array.dtype).reshape(array.shape)


def _moved(tree: Any, device: Device, overwrite: Jitted) -> Any:
    """`tree` itself if all its arrays are on `device`, and else a new tree with copies of those that are not."""
    arrays = {id(leaf): real_array(leaf) for leaf in trees.leaves(tree) if is_array(leaf) or is_tensor(leaf)}
    sources = {key: array for key, array in arrays.items() if device_of(array) is not device}
    if not sources:
        return tree
    for path, leaf in trees.leaves_by_path(tree).items():
        if is_tensor(leaf) and id(leaf) in sources:  # the step may reach it by another name, and would miss a copy
            problem = f"{trees.spell('state', path)} is a Tensor on {leaf.device}, but the job runs on {device.name}"
            raise DeviceError(f"{problem}; make it there, as in rt.asarray(x, {device.name!r})")
    _refuse_shared_memory([array for array in sources.values() if not is_cuda_array(array)], device)
    targets = {key: _empty_like(array, device) for key, array in sources.items()}
    overwrite([*targets.values()], [*sources.values()])
    return trees.map_leaves(lambda leaf: targets.get(id(leaf), leaf), tree)


def _refuse_shared_memory(arrays: list[Array], device: Device) -> None:
    if any(np.shares_memory(arrays[a], arrays[b]) for group in clusters(arrays) for a, b in combinations(group, 2)):
        raise ValueError(f"arrays of the state share memory, which copies would not; make the state on {device.name}")


def _refilled(tree: Any, values: dict[Path, Any], path: Path) -> Any:
    """`tree` with the leaves in `values`. All containers but tuples change in place, since the user holds them."""
    pairs = trees.children(tree)
    if pairs is None:
        return values.get(path, tree)
    before = dict(pairs)
    after = {key: _refilled(child, values, (*path, key)) for key, child in before.items()}
    changed = [key for key in before if after[key] is not before[key]]
    if changed and isinstance(tree, tuple):
        return trees.rebuilt_tuple(type(tree), after.values())
    for key in changed:
        if isinstance(tree, dict | list):
            tree[key] = after[key]
        else:
            object.__setattr__(tree, key, after[key])
    return tree
