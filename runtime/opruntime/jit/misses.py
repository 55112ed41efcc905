"""Why a call needed a new trace, in the user's words."""

from typing import Any

from opruntime.errors import at_line
from opruntime.jit._dispatcher import Block, Point
from opruntime.jit.places import Note, describe

_MOST_BLOCKS_ASKED = 4


def reason_for_miss(point: Point, values: list[Any]) -> tuple[str, bool]:
    """What kept the closest of the recent blocks from fitting, and whether Python needed a changing number there."""
    misfits = [misfit for block in point.blocks[:_MOST_BLOCKS_ASKED] if (misfit := _misfit(block, values))]
    if not misfits:
        if point.blocks:
            return "autocast or the taking of a gradient has changed", False
        return "the first call" if point.traces <= 1 else "the earlier calls raised", False
    _, note, found = max(misfits, key=lambda misfit: misfit[0])
    if note.register is None:
        return note.expected, False
    now = describe(found)
    change = f"{note.name} was {note.expected}, and is now {'another like it' if now == note.expected else now}"
    return at_line(change, note.line), note.line is not None


def _misfit(block: Block, values: list[Any]) -> tuple[int, Note, Any] | None:
    """How far it got, what it did not pass, and the value at fault."""
    registers = [*values, *block.blank[len(values) :]]
    try:
        index = block.check.run(registers)
    finally:
        if block.rewind is not None:
            block.rewind(registers)
    if index < 0:
        return None
    note = block.notes[block.check.steps[index]]
    return index, note, None if note.register is None else registers[note.register]
