"""The state behind `rt.random`: a key and a counter in the memory of each device that has drawn.

A draw hashes consecutive counters, and then the counter moves on by the golden ratio of 2**64. Those multiples
lie as far apart as any can, so ten billion draws of 500 million elements never overlap. The state thus depends on how
many draws there were and not on their sizes, and ranks with unequal batches stay in step.
"""

import os
import threading
from typing import NamedTuple

import numpy as np

from opruntime.backends import device_of, get_device
from opruntime.backends.base import Array, Device
from opruntime.ir.graph import Value
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import using
from opruntime.tracing.eager import eager
from opruntime.tracing.eager_values import store
from opruntime.tracing.tensor import as_tensor, read, write

WORD = np.dtype(np.uint64)
_STRIDE = 0x9E3779B97F4A7C15
_LEAP = WORD.type((_STRIDE << 32) % 2**64)

KeyAndCounter = tuple[int, int]


class RandomState(NamedTuple):
    """Two 0-d arrays that never move, since graphs hold their addresses."""

    key: Array
    counter: Array


def words_for(seed: int) -> KeyAndCounter:
    """Philox's key has only 32 bits, so the seed chooses the first counter too."""
    return _hashed(hex(seed))


def _hashed(text: str) -> KeyAndCounter:
    import hashlib  # it takes milliseconds to import

    return _words_in(hashlib.sha256(text.encode()).digest())


def _words_in(noise: bytes) -> KeyAndCounter:
    return int.from_bytes(noise[:4], "little"), int.from_bytes(noise[4:12], "little")


lock = threading.RLock()  # held from reading the counter until it has moved on
_states: dict[Device, RandomState] = {}
_first_words = _words_in(os.urandom(12))  # for a device that has not drawn yet
_forks = 0  # since the seed was set


def state_on(device: Device) -> RandomState:
    with lock:
        if device not in _states:
            _states[device] = RandomState(*[device.upload(np.array(word, WORD)) for word in _first_words])
        return _states[device]


def get_words(device: Device) -> KeyAndCounter:
    key, counter = (int(device.download(array)) for array in state_on(device))
    return key, counter


def set_words(device: Device, words: KeyAndCounter) -> None:
    with lock, using(eager):
        for array, word in zip(state_on(device), words, strict=True):
            store(array, device.upload(np.array(word, WORD)))


def reset(words: KeyAndCounter) -> None:
    """Every device starts from these."""
    global _first_words, _forks
    with lock:
        _first_words, _forks = words, 0
        for device in _states:
            set_words(device, words)


def next_draw(device: Device) -> tuple[Value, Value]:
    """The key and the first counter of a new draw, in the current context."""
    with lock:
        key, counter = map(as_tensor, state_on(device))
        start = ew.add(read(counter), _STRIDE)
        write(counter, start)
    return read(key), start


class Loan:
    """A graph's inputs with a counter of its own, for a run that cannot hold the lock.

    Meanwhile the shared counter is billions of draws ahead. It comes back unless another thread has drawn from there.
    """

    def __init__(self, arrays: list[Array]) -> None:
        self._arrays = arrays[:]
        counters = [own.counter for own in list(_states.values())]
        self._places = [at for at, array in enumerate(arrays) if any(array is counter for counter in counters)]

    def __enter__(self) -> list[Array]:
        self._lent = []
        with lock:
            for at in self._places:
                shared = self._arrays[at]
                self._arrays[at] = shared.copy()
                shared += _LEAP
                self._lent.append((shared, shared.copy(), self._arrays[at]))
        return self._arrays

    def __exit__(self, *error: object) -> None:
        with lock:
            for shared, ahead, own in self._lent:
                shared[...] = device_of(shared).xp.where(shared == ahead, own, shared)


def is_state(array: Array) -> bool:
    """Whether it is ours, and so says nothing about the kind of array that the user works with."""
    return bool(_states) and any(array is word for words in list(_states.values()) for word in words)


def host_state() -> list[int]:
    """All that decides the draws on the CPU, and those of the processes that are forked from now on."""
    return [*get_words(get_device("cpu")), _forks]


def set_host_state(saved: list[int]) -> None:
    global _forks
    key, counter, _forks = saved
    set_words(get_device("cpu"), (key, counter))


def _count_fork() -> None:
    global _forks
    _forks += 1


def _branch_off() -> None:
    """A forked child gets a stream of its own, fixed by its parent's and by how many children came before it.

    It runs no kernel and takes no lock, since a thread that the child lacks may have held one.
    """
    global lock, _states, _first_words, _forks
    lock, _states = threading.RLock(), {device: own for device, own in _states.items() if device.name == "cpu"}
    parents = next((tuple(map(int, own)) for own in _states.values()), _first_words)
    _first_words, _forks = _hashed(f"{parents} {_forks}"), 0
    for own in _states.values():
        own.key[...], own.counter[...] = _first_words


os.register_at_fork(before=_count_fork, after_in_child=_branch_off)
