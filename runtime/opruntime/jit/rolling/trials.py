"""Tracing a stretch of code on trial: what it changes in Python's objects is listed, and then undone."""

from collections.abc import Callable, Sequence
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from opruntime.control_flow.regions import Region
from opruntime.ir.graph import Node, Value
from opruntime.ir.symbolic import symbols_of
from opruntime.jit.interpreter import NULL, Frame, Generator
from opruntime.jit.places import Place, Stop, Unlike
from opruntime.jit.rolling import flow
from opruntime.jit.rolling.lists import Rows
from opruntime.jit.stand_ins import Cursor
from opruntime.jit.tracer import Tracer
from opruntime.passes.simplify import sizes_used
from opruntime.primitives.dispatch import state
from opruntime.primitives.host import ReadNumber
from opruntime.tracing.scalars import unwrapped, wrapped
from opruntime.tracing.tensor import Storage, Tensor

Contents = dict[Any, Any]


class Spot:
    """Somewhere that holds an item: a variable, an attribute, an entry of a container, or an iterator's position."""

    def __init__(self, owner: Any, key: Any) -> None:
        self.owner, self.key = owner, key

    def __hash__(self) -> int:
        return hash((id(self.owner), self.key))

    def __eq__(self, other: Any) -> bool:
        return bool(self.owner is other.owner and self.key == other.key)

    def get(self, t: Tracer) -> Any:
        """NULL if it is empty, or lies outside and has not been looked at."""
        if type(self.owner) is Place:
            return t.heap.known(self.owner, self.key, NULL)
        return self.owner[self.key] if type(self.owner) is list else _contents(t, self.owner).get(self.key, NULL)

    def put(self, t: Tracer, item: Any) -> None:
        owner, key = self.owner, self.key
        if type(owner) is not Frame:
            t.changing(owner)
        if type(owner) in (Frame, Generator):
            _put_in_frame(owner if type(owner) is Frame else owner.frame, key, item)
        elif type(owner) is Place:
            t.heap.store_again(owner, key, item)
        elif type(owner) is CellType:
            owner.cell_contents = item
        elif type(owner) is Cursor:
            owner.position = unwrapped(item)
        else:
            owner[key] = item


def _put_in_frame(frame: Frame, index: Any, item: Any) -> None:
    if index < len(frame.slots):
        frame.slots[index] = item
    else:
        frame.stack[index - len(frame.slots)] = item


def _contents(t: Tracer, owner: Any) -> Contents:
    kind = type(owner)
    if kind is Frame or (kind is Generator and owner.frame):
        frame = owner if kind is Frame else owner.frame
        return dict(enumerate(frame.slots + frame.stack))
    if t.heap.is_rewritten(owner):
        raise Stop("a loop that changes a list that the step has rearranged")
    if kind is list or kind is dict:
        return dict(enumerate(owner) if kind is list else owner)
    if kind is CellType:
        return {} if owner == CellType() else {None: owner.cell_contents}
    if kind is Cursor and owner.is_positional:
        return {None: wrapped(owner.position)}
    if kind is Place and type(owner.value) in (dict, list, CellType):
        return t.heap.stores(owner, is_resize_known=True) if not t.heap.is_blurred(owner) else {}
    raise Stop(f"a loop that changes a {t.type_of(owner).__name__}")


def _snapshot(t: Tracer, owner: Any) -> tuple[Any, Callable[[], None]]:
    """What must stay as it is for only items to have changed, and a function that puts everything back."""
    kind = type(owner)
    if kind is Place:
        return t.heap.snapshot(owner)
    frame = owner if kind is Frame else owner.frame if kind is Generator else None
    saved = (frame.pc, frame.slots[:], frame.stack[:]) if frame else owner.copy() if kind in (list, dict) else None
    fields = dict(vars(owner)) if kind in (Cursor, Generator) else {}
    contents = _contents(t, owner) if kind is CellType else {}

    def restore() -> None:
        if fields:
            vars(owner).update(fields)
        if frame:
            frame.pc, frame.slots[:], frame.stack[:] = saved  # type: ignore[misc]
        elif kind in (list, dict):
            owner.clear()
            (owner.extend if kind is list else owner.update)(saved)
        elif contents:
            owner.cell_contents = contents[None]
        elif kind is CellType and owner != CellType():
            del owner.cell_contents

    return (frame and frame.pc) if kind is Generator else id(owner.source) if kind is Cursor else None, restore


class Exit(NamedTuple):
    """The way out of a loop that is being rolled. An arm of a branch that comes there goes to the head instead."""

    pc: int
    dropped: int  # from the stack
    stack: list[Any]  # at the head
    flag: CellType

    @property
    def is_taken(self) -> Any:
        """False, or a run-time bool."""
        return self.flag.cell_contents


class _Saved(NamedTuple):
    owner: Any
    contents: Contents
    appended: int  # to a list from outside
    state: Any
    restore: Callable[[], None]


class Trial:
    """While it runs, the tracer tells it of each object from before that is about to change."""

    def __init__(self, t: Tracer, frame: Frame, carried: Sequence[Value] = ()) -> None:
        self._t, self._frame = t, frame
        self.region = Region(carried)
        self.context: Any = None  # of the storages and containers that it makes
        self._saved: dict[int, _Saved] = {}
        self._serial = Value((), np.dtype(bool)).serial

    def note(self, owner: Any) -> None:
        if id(owner) not in self._saved:
            t = self._t
            appended = len(t.heap.appended(owner)) if type(owner) is Place else 0
            self._saved[id(owner)] = _Saved(owner, _contents(t, owner), appended, *_snapshot(t, owner))

    def has_changed(self, owner: Any) -> bool:
        return id(owner) in self._saved

    def has_made(self, item: Any) -> bool:
        """An array's memory, or a container."""
        return (item._storage.owner if type(item) is Tensor else self._t.context_of(item)) is self.context

    def is_older(self, tensor: Tensor) -> bool:
        """Whether its memory was there before. A check that the trial has added may make an input anew."""
        storage = tensor._storage
        is_new_input = storage.origin is not None and storage.origin.serial > self._serial
        return type(storage) is Storage and storage.owner is not self.context and not is_new_input and tensor._writeable

    def run(self, function: Callable[[], Any]) -> Any:
        t = self._t
        outer = t.trial, t.handled, state.autocast, t.autocasts[:]
        frames, effects = len(t.frames), t.heap.effects[:]

        def within_region() -> Any:
            t.trial, self.context = self, state.context
            self.note(self._frame)
            result = function()
            if t.handled is not outer[1] or t.autocasts != outer[3]:
                raise Stop
            return result

        try:
            return self.region.run(within_region)
        finally:
            t.trial, t.handled, state.autocast, t.autocasts = outer
            t.frames[frames:], t.heap.effects[:] = [], effects
            for saved in self._saved.values():
                saved.restore()

    def changes(self, way_out: Exit | None) -> tuple[list[Spot], list[tuple[Any, list[Any]]]]:
        """So far: the spots that hold something else and may still be read, and what each list has gained."""
        t, spots, growths = self._t, [], []
        for owner, before, appended, fixed, _ in self._saved.values():
            kind = type(owner)
            if kind is Generator and not owner.frame:
                raise Stop
            after = _contents(t, owner)
            if kind is not Frame and (fixed != _snapshot(t, owner)[0] or list(after)[: len(before)] != list(before)):
                raise Unlike
            if kind is list and any(type(item) is Rows and item is not after[index] for index, item in before.items()):
                raise Unlike
            if kind is list or (kind is Place and type(owner.value) is list):
                added = t.heap.appended(owner)[appended:] if kind is Place else owner[len(before) :]
                growths += [(owner, added)] * bool(added)
                after = after if kind is Place else {index: after[index] for index in before}
            elif kind in (Frame, Generator):
                frame = owner if kind is Frame else owner.frame
                live = frame.code.live[frame.pc] | -1 << len(frame.slots)
                if frame is self._frame and way_out and way_out.is_taken is not False:
                    live |= frame.code.live[way_out.pc]
                after = {index: item for index, item in after.items() if live >> index & 1}
            spots += [Spot(owner, key) for key, item in after.items() if item is not before.get(key, NULL)]
        return spots, growths

    def nodes(self) -> list[Node]:
        """Those recorded, but for the ones that bring to the host a number that only kernels use."""
        nodes = self.region.nodes
        used = symbols_of(size for node in nodes for size in sizes_used(node))
        return [node for node in nodes if type(node.primitive) is not ReadNumber or node.primitive.defines[0] in used]


def run_until(t: Tracer, frame: Frame, ends: tuple[int, ...], loop: range | None, way_out: Exit | None = None) -> None:
    """Run the frame until it comes to one of `ends`, within `loop` or by `way_out`. A `return` goes to the very end."""
    code = frame.code
    while frame.pc not in ends:
        is_bare = way_out and len(frame.stack) == len(way_out.stack) - way_out.dropped
        if loop and way_out and is_bare and flow.is_like(code, frame.pc, way_out.pc):
            Spot(way_out.flag, None).put(t, True)
            frame.pc, frame.stack[:] = loop.start, way_out.stack
            return
        if loop and not loop.start <= frame.pc < (way_out.pc if way_out else loop.stop):
            raise Stop("a loop that is left early")
        instruction, argument = code.instructions[frame.pc]
        frame.pc += 1
        if (outcome := instruction(t, frame, argument)) is frame:
            if loop or code.is_generator:
                raise Stop("a loop that is left early")
            frame.pc = len(code.instructions)
            return
        if outcome is not None:
            frame.stack.append(t.run(outcome))
