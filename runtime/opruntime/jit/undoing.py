"""For `strict`: a call may be refused only after a host node, and then what its earlier blocks wrote is put back."""

from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from opruntime.jit._dispatcher import Block
from opruntime.jit._steps import ABSENT, item_of
from opruntime.jit.stepping import checked, shallow_copy

_MOST_BYTES = 1 << 28


class Undoing:
    """A watcher that copies what each block is about to change. A call that changes too much is not undone."""

    def __init__(self) -> None:
        self._undos: dict[Any, Callable[[], Any]] = {}  # each keeps alive the object whose id is in its key
        self._bytes = 0

    def start(self, block: Block, values: list[Any]) -> bool:
        if block.successor is not None and self._bytes <= _MOST_BYTES and (registers := checked(block, values)):
            self._save(block, registers)
        return block.run_graph(values)

    def end(self, block: Block) -> Any:
        return block.run_finish()

    def undo(self) -> None:
        for undo in reversed(self._undos.values() if self._bytes <= _MOST_BYTES else ()):
            undo()

    def _save(self, block: Block, registers: list[Any]) -> None:
        for register, is_written in zip(
            block.inputs, block.executor.graph.written if block.inputs else (), strict=True
        ):
            if is_written and id(array := registers[register]) not in self._undos:
                self._bytes += array.nbytes
                if self._bytes <= _MOST_BYTES:
                    self._undos[id(array)] = partial(array.__setitem__, ..., array.copy())
        if block.rewind is not None:
            self._undos[id(registers)] = partial(block.rewind, registers)
        for store in block.stores:
            owner, key, *_ = [registers[register] for register in store.operands] + [None]
            if isinstance(owner, type | dict) and type(key) is str:  # so that other threads' variables stay
                old = item_of(owner, key) if isinstance(owner, dict) else vars(owner).get(key, ABSENT)
                self._undos.setdefault((id(owner), key), partial(_restore_name, owner, key, old))
            elif descriptor := getattr(store.function, "__self__", None):  # of a cell or a slot
                undo = partial(_restore_field, descriptor, owner, _field(descriptor, owner))
                self._undos.setdefault((id(owner), descriptor), undo)
            elif id(owner) not in self._undos:
                self._undos[id(owner)] = partial(_refill, owner, shallow_copy(owner))


def _restore_name(owner: Any, name: str, item: Any) -> None:
    base: Any = OrderedDict if isinstance(owner, OrderedDict) else dict
    if isinstance(owner, type):
        type.__setattr__(owner, name, item)
        if item is ABSENT:
            type.__delattr__(owner, name)
    elif item is ABSENT:
        base.pop(owner, name, None)
    else:
        base.__setitem__(owner, name, item)


def _field(descriptor: Any, owner: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):
        return ABSENT


def _restore_field(descriptor: Any, owner: Any, item: Any) -> None:
    if item is not ABSENT:
        descriptor.__set__(owner, item)
    elif _field(descriptor, owner) is not ABSENT:
        descriptor.__delete__(owner)


def _refill(container: Any, contents: Any) -> None:
    """A dict is never emptied, since it may be a module's globals."""
    base = type(contents)
    if isinstance(contents, dict):
        for key in dict.keys(container) - contents.keys():
            base.__delitem__(container, key)
        for key, item in contents.items():
            base.__setitem__(container, key, item)
    elif isinstance(contents, list | deque | set):
        base.clear(container)
        (base.update if base is set else base.extend)(container, contents)
    else:
        container[...] = contents
