"""What a gradient is taken with respect to: an argument of the function, or a tensor that it reaches."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.autodiff.tape import GradientTape, hidden_from, outline
from opruntime.backends import may_share_memory
from opruntime.errors import trace_error, type_name
from opruntime.ir.graph import Value
from opruntime.primitives.dispatch import apply, state
from opruntime.primitives.views import IDENTITY, follow
from opruntime.tracing._tensor import dense_layout
from opruntime.tracing.eager import asarray, eager, place_with
from opruntime.tracing.tensor import Storage, Tensor, as_tensor, is_array, is_tensor, read, storage_of, wrap, write


class Source:
    """`name` is a callable, since most calls never need to spell it."""

    watched: Value

    def __init__(self, leaf: Any, name: Callable[[], str]) -> None:
        self.name = name
        self.is_tensor = type(leaf) is Tensor
        if not (self.is_tensor or isinstance(leaf, np.ndarray | np.generic | float | int) or is_array(leaf)):
            raise TypeError(f"{name()} is a {type_name(leaf)}; a gradient needs floating-point arrays")
        self.original: Tensor = leaf if self.is_tensor else as_tensor(leaf)
        if self.original._dtype.kind in "biu":
            remedy = "cast it to a floating dtype, or leave it out of what is differentiated"
            raise TypeError(f"{name()} has dtype {self.original.dtype}, which has no gradient; {remedy}")
        self.storage = storage_of(self.original)
        if self.is_tensor or not self.original._is_scalar:  # a number goes to the device of what it meets
            place_with(self.storage, self.storage)

    def finish(self) -> None:
        """The function has returned or raised."""

    def gradient(self, cotangent: Value) -> Tensor:
        tensor = wrap(cotangent, scalar=self.original._is_scalar)
        place_with(tensor._storage, self.storage)
        home = self.storage.value
        if state.context is eager and not home.constant and type(tensor._storage.value.array) is not type(home.array):
            return asarray(tensor, self.original.device)  # a function that was jitted for another device gave it
        return tensor


class Argument(Source):
    """The function gets `primal`, a copy whose writes also reach the caller's array.

    So the gradient flows through the argument alone, even if the function has another name for the array.
    """

    def __init__(self, leaf: Any, name: Callable[[], str], tape: GradientTape, peers: Sequence["Argument"]) -> None:
        super().__init__(leaf, name)
        self._tape, self._peers = tape, peers
        value, layout = apply(IDENTITY, (read(self.original),)), self.original._layout
        order = None if layout == dense_layout(layout.shape) or layout.is_row_major() else layout.axis_order()
        self.primal = wrap(value, scalar=self.original._is_scalar, order=order)
        self.primal._writeable = self.original._writeable
        self.primal._storage.on_write = self._write_back
        self.watched = outline(value)
        tape.watch(value)
        self._expected = self.storage.value.serial

    def _write_back(self, storage: Storage) -> None:
        for peer in self._peers:
            if peer is not self and self._overlaps(peer):
                problem = f"The function writes to {self.name()}, which shares memory with {peer.name()}"
                raise trace_error(f"{problem}, and both are differentiated", "Pass a copy of one.")
        self.check()
        with hidden_from(self._tape):
            write(self.original, apply(IDENTITY, (storage.value,)))
        self._expected = self.storage.value.serial

    def _overlaps(self, other: "Argument") -> bool:
        if self.storage is other.storage:
            return True
        mine, theirs = self.storage.value, other.storage.value
        return mine.borrowed and theirs.borrowed and may_share_memory(mine.array, theirs.array)

    def check(self) -> None:
        if self.storage.value.serial != self._expected:
            problem = f"The function changes the memory of {self.name()} under another name"
            raise trace_error(f"{problem} while that is differentiated", "Write through the argument, or pass a copy.")

    def finish(self) -> None:
        self.primal._storage.on_write = None
        del self.primal, self._peers, self._tape


_renaming = threading.RLock()


class Reached(Source):
    """A tensor in `wrt`. Its whole storage is watched, so that its views and its base count too."""

    def __init__(self, leaf: Any, name: Callable[[], str], tape: GradientTape, watching: dict[Storage, Value]) -> None:
        if not is_tensor(leaf):
            remedy = "Make each with rt.asarray and put several in a list or dict, or use argnums."
            raise TypeError(f"{name()} is a {type_name(leaf)}, and wrt takes Tensors. {remedy}")
        super().__init__(leaf, name)
        self._before: Value | None = None
        state.context.watching(self.storage)
        if self.storage not in watching:
            watching[self.storage] = self._renamed(tape)
        self.watched = watching[self.storage]

    def _renamed(self, tape: GradientTape) -> Value:
        """Give the storage a value of its own, since another that holds the same one must not be watched."""
        with _renaming:
            self._before = self.storage.value
            value = apply(IDENTITY, (self._before,))
            tape.watch(value)
            self.storage.value = value
        return outline(value)

    def finish(self) -> None:
        with _renaming:
            before, now = self._before, self.storage.value
            if before is not None and now.serial == self.watched.serial and before.borrowed == now.borrowed:
                self.storage.value = before
        self._before = None

    def gradient(self, cotangent: Value) -> Tensor:
        return super().gradient(follow(cotangent, self.original._path))
