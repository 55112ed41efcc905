"""The batches of a job as the arguments that its step takes, and the place that it has reached among them.

Note: finding the place again
A loader cannot be saved, so a resumed job repeats what it did. The generators are put back as they were when the epoch
began, the loader is started, and the batches that were used are read and dropped. A loader that shuffles in place, or
counts its epochs, also depends on how each earlier epoch began, so those beginnings are repeated first.
"""

import copy
import warnings
from collections import deque
from collections.abc import Iterator, Sized
from itertools import chain, islice
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.tracing.eager import array_of, asarray
from opruntime.tracing.tensor import is_array
from opruntime.training import generators
from opruntime.training.leaves import from_other_library, is_numeric, real_array
from opruntime.training.reach import Reach
from opruntime.training.tensor_files import can_hold, crc_of
from opruntime.trees import Path

_MOST_BEGINNINGS = 1000  # each may take 5 kB

Batch = tuple[Any, ...]
Bookmark = dict[str, Any]


class Feed:
    """`iterator` is None between epochs. `ready` holds what was read ahead, and `failure` what was raised after it."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.iterator: Iterator[Any] | None = None
        self.ready: deque[Batch] = deque()
        self.failure: BaseException | None = None
        self.begun = 0  # epochs
        self.used = 0  # batches of the latest one
        self._is_fixed = type(source) in (list, tuple, np.ndarray)
        self._is_function = callable(source) and not hasattr(source, "__iter__") and not hasattr(source, "__getitem__")
        # An iterator whose `__iter__` only returns itself cannot start again, so its place is its owner's business.
        starter = getattr(getattr(type(source), "__iter__", None), "__code__", None)
        self._can_restart = not isinstance(source, Iterator) or bool(starter and starter.co_names)
        self._generators: dict[Path, Any] | None = None
        self._beginnings: dict[int, Any] = {}  # by epoch, the states of the generators that its start drew from
        self._start_states: dict[Path, Any] = {}
        self._first_batch: int | None = None

    @property
    def length(self) -> int | None:
        try:
            return len(self.source) if isinstance(self.source, Sized) else None
        except TypeError:  # a DataLoader over a stream
            return None

    @property
    def epoch(self) -> int:
        """How many are finished."""
        return self.begun - (self.iterator is not None and self.used != self.length)

    def begin_epoch(self) -> bool:
        """False if it has no batches."""
        is_watched = self._can_restart and not self._is_fixed
        before = generators.states_of(self._own_generators()) if is_watched else {}
        iterator = self._started(self.begun)
        first = [*islice(iterator, 1)]
        if not first:
            return False
        if is_watched:
            after = generators.states_of(self._own_generators())
            drawn = {name: state for name, state in before.items() if not generators.are_equal(state, after[name])}
            if self.begun < _MOST_BEGINNINGS:
                self._beginnings[self.begun] = drawn
            else:
                self._beginnings.clear()
            self._start_states, self._first_batch = before, _fingerprint(first[0])
        elif not self._can_restart:
            self._note_first_of_stream(_fingerprint(first[0]))
        self.iterator, self.begun, self.used = chain(first, iterator), self.begun + 1, 0
        return True

    def _note_first_of_stream(self, fingerprint: int) -> None:
        """An iterator's owner may have moved it on already, so none of its batches can be dropped."""
        if self._first_batch is None:
            self._first_batch = fingerprint
        elif self._first_batch == fingerprint and not self.begun:
            problem = (
                "this iterator starts with the batch that the restored job started with, so it may repeat them all"
            )
            remedy = "Skip step_count batches, or give a function that makes it: run(lambda epoch: batches())"
            warnings.warn(f"{problem}. {remedy}.", RuntimeWarning, 6)

    def _started(self, epoch: int) -> Iterator[Any]:
        """`islice` hides the iterator, since some loaders are their own and would start again at each `iter`."""
        return islice(self.source(epoch) if self._is_function else self.source, None)

    def _own_generators(self) -> dict[Path, Any]:
        if self._generators is None:
            self._generators = generators.global_generators() | Reach({"<data>": self.source}).generators()
        return self._generators

    def read_ahead(self, count: int) -> bool:
        """Up to `count` more batches of this epoch, as copies, since a loader may refill its buffers.

        False once there are no more.
        """
        try:
            for batch in islice(self.iterator or (), count if self.failure is None else 0):
                self.ready.append(arguments_of(batch) if self._is_fixed else tuple(map(_copied, arguments_of(batch))))
                count -= 1
        except BaseException as error:
            self.failure = error
        return count == 0 and self.failure is None

    def raise_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure

    def bookmark(self) -> Bookmark | None:
        """A tree that can be saved, from which `resume` finds this place."""
        if not self._can_restart and self.iterator is not None:
            return {"source": None, "first_batch": self._first_batch, "epoch": 0}
        if not (self._can_restart and self.begun):
            return None
        if self._is_fixed:
            self._first_batch = _fingerprint(self.source[:1])
        return {
            "source": [type(self.source).__name__, self.length],
            "first_batch": self._first_batch,
            "epoch": self.epoch,
            "begun": self.begun,
            "used": self.used,
            "ahead": len(self.ready),
            "is_open": self.iterator is not None,
            "beginnings": dict(self._beginnings),
            "start_states": self._start_states,
            "states": generators.states_of(self._own_generators()),
        }

    def resume(self, mark: Bookmark) -> None:
        """Go to the place, if this is the data that it lies in."""
        if not self._can_restart and mark["source"] is None:
            self._first_batch = mark["first_batch"]
        if not self._can_restart or mark["source"] != [type(self.source).__name__, self.length]:
            return
        own = self._own_generators()
        states = generators.states_of(own)
        try:
            if self._found_again(mark):
                states |= {name: state for name, state in mark["states"].items() if name[0] != "<global>"}
            elif mark["epoch"] < mark["begun"] and not self._is_fixed:
                problem = f"these batches are not those of the checkpoint, which had used {mark['used']} of an epoch"
                remedy = "To resume within one, give a loader whose order is fixed or comes from a generator it holds"
                warnings.warn(f"{problem}, so the epoch starts afresh. {remedy}.", RuntimeWarning, 4)
                self.begun = mark["epoch"]
        finally:
            generators.set_states(own, states)

    def _found_again(self, mark: Bookmark) -> bool:
        own, latest = self._own_generators(), mark["begun"] - 1
        for epoch, states in mark["beginnings"].items():
            if epoch < latest:
                generators.set_states(own, states)
                next(self._started(epoch), None)
        generators.set_states(own, mark["start_states"])
        iterator = self._started(latest)
        first = [*islice(iterator, 1)]
        if not first or mark["first_batch"] != _fingerprint(self.source[:1] if self._is_fixed else first[0]):
            return False
        self.begun, self.used, self._first_batch = mark["begun"], mark["used"], mark["first_batch"]
        self._beginnings, self._start_states = dict(mark["beginnings"]), mark["start_states"]
        if mark["is_open"]:
            self.iterator = chain(first, iterator)
            deque(islice(self.iterator, self.used), maxlen=0)
            self.read_ahead(mark["ahead"])
        return True


def arguments_of(batch: Any) -> Batch:
    if not isinstance(batch, tuple | list):
        return (batch if type(batch) is np.ndarray else _with_arrays(batch),)
    for part in batch:
        if type(part) is not np.ndarray:
            return tuple(map(_with_arrays, batch))
    return tuple(batch)


def _is_foreign(leaf: Any) -> bool:
    return hasattr(type(leaf), "__dlpack__") and not is_array(leaf)


def _with_arrays(part: Any) -> Any:
    """Other libraries' tensors become NumPy or CuPy arrays over the same memory."""
    if not any(map(_is_foreign, trees.leaves(part))):
        return part
    return trees.map_leaves(lambda leaf: array_of(asarray(leaf)) if _is_foreign(leaf) else leaf, part)


def _copied(part: Any) -> Any:
    def copied(leaf: Any) -> Any:
        return leaf.copy("K") if is_array(leaf) else leaf if generators.kind_of(leaf) else copy.deepcopy(leaf)

    return copied(part) if type(part) is np.ndarray else trees.map_leaves(copied, part)


def _fingerprint(batch: Any) -> int:
    crc = 0
    parts = batch if type(batch) in (tuple, list) else [batch]
    if not all(map(is_array, parts)):
        parts = [place.value for place in Reach({"": batch}).places.values()]
    for part in parts:
        leaf = real_array(from_other_library(part))
        if is_array(leaf) and can_hold(leaf.dtype):
            crc = crc_of(leaf, crc)
        elif not is_array(leaf) and (is_numeric(leaf) or type(leaf) is str):
            crc = crc_of(np.frombuffer(ascii(leaf).encode(), np.uint8), crc)
    return crc
