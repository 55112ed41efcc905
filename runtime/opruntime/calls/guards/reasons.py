"""Why a call needed a new trace, in the user's words."""

from collections.abc import Sequence
from typing import Any

from opruntime.calls.guards.history import History
from opruntime.calls.guards.recipe import Note, describe
from opruntime.errors import at_line
from opruntime.jit._dispatcher import Entry


def reason_for_miss(
    entries: Sequence[Entry], arguments: tuple[Any, ...], keywords: dict[str, Any], history: History
) -> str:
    """What kept the closest of the recent entries from fitting. `history` learns which containers changed."""
    misfits = [misfit for entry in entries[:4] if (misfit := _misfit(entry, arguments, keywords))]
    if not misfits:
        return "its state changed during the call" if entries else "the first call"
    _, note, found = max(misfits, key=lambda misfit: misfit[0])
    if note.container is not None:
        history.unsteady.add(note.container)
    if note.register is None:
        return note.expected
    now = describe(found)
    change = f"{note.name} was {note.expected}, and is now {'another like it' if now == note.expected else now}"
    return at_line(f"{change}, and Python needs the number itself", note.line) if note.line else change


def _misfit(entry: Entry, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[bool, Note, Any] | None:
    """Whether it passed the guard, what it did not pass, and the value at fault."""
    registers = [arguments, keywords, *entry.blank[2:]]
    for program in (entry.guard, entry.prepare):
        if (index := program.run(registers)) >= 0:
            note = entry.notes[program.steps[index]]
            return program is entry.prepare, note, None if note.register is None else registers[note.register]
    return None


def library_nodes(entry: Entry) -> list[str]:
    nodes = entry.executor.graph.execution_order
    return list(dict.fromkeys(at_line(f"library node: {node.op}", node.line) for node in nodes if node.is_host))
