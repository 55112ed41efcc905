"""Hands an interpreted frame back to CPython at the head of a loop, where the two hold the same stack.

A copy of the function's code gets a preamble that fills the variables and the stack, and jumps there. Jumps are
relative, so only the tables of handlers and lines have to move.
"""

import dis
import sys
from collections.abc import Callable
from functools import partial
from inspect import CO_VARARGS, CO_VARKEYWORDS
from itertools import repeat
from types import CellType, CodeType, FunctionType
from typing import Any

from opruntime.jit.interpreter import NULL, Frame

IS_SUPPORTED = sys.version_info < (3, 15)  # a stack that another version lays out otherwise would crash it
_NO_LINE = b"\xf8"  # for one code unit


def _instruction(name: str, argument: int = 0) -> bytes:
    prefixes = [(dis.EXTENDED_ARG, argument >> shift & 255) for shift in (24, 16, 8) if argument >> shift]
    cache = [(0, 0)] * (name == "UNPACK_SEQUENCE")
    return bytes([byte for unit in (*prefixes, (dis.opmap[name], argument & 255), *cache) for byte in unit])


def _handlers(code: CodeType, shift: int) -> bytes:
    """The exception table, with each place `shift` bytes later."""

    def encoded(number: int) -> list[int]:
        groups = [number >> bits & 63 | 64 for bits in (24, 18, 12, 6) if number >> bits]
        return [*groups, number & 63]

    table = []
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        places = (entry.start + shift, entry.end - entry.start, entry.target + shift)
        first, *rest = [
            x for number in (*[p // 2 for p in places], entry.depth << 1 | entry.lasti) for x in encoded(number)
        ]
        table += [first | 128, *rest]
    return bytes(table)


def resumed(frame: Frame) -> Callable[[], Any]:
    """What runs the rest of the frame's call, from the loop whose head it has just passed. The frame is left empty."""
    code = frame.code.code
    parameters = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)).bit_count()
    values = [item for item in (*frame.slots, *frame.stack) if item is not NULL][::-1]
    takers: list[Any] = []  # each gives up one value, so that the code keeps none alive
    preamble = b""
    for slot, item in enumerate((*frame.slots, *frame.stack)):
        if item is not NULL:
            preamble += _instruction("LOAD_CONST", len(code.co_consts) + len(takers)) + _instruction(
                "UNPACK_SEQUENCE", 1
            )
            takers.append(map(list.pop, repeat(values, 1)))
        if slot >= len(frame.slots):
            preamble += _instruction("PUSH_NULL") * (item is NULL)
        elif item is not NULL:
            preamble += _instruction("STORE_FAST", slot)
        elif slot < parameters:
            preamble += _instruction("DELETE_FAST", slot)
    preamble += _instruction("JUMP_FORWARD", frame.code.heads[frame.pc - 1] // 2)
    twin = code.replace(
        co_code=preamble + code.co_code,
        co_consts=(*code.co_consts, *takers),
        co_stacksize=code.co_stacksize + 1,
        co_linetable=_NO_LINE * (len(preamble) // 2) + code.co_linetable,
        co_exceptiontable=_handlers(code, len(preamble)),
    )
    frame.slots.clear()
    frame.stack.clear()
    function = FunctionType(twin, frame.scope, closure=tuple([CellType() for _ in code.co_freevars]))
    named = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return partial(function, *[None] * code.co_argcount, **dict.fromkeys(named))
