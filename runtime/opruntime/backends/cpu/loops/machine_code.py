"""Has a chain emitted as machine code, and makes that executable. See Note [Emitting] in pyx/kernels/emit_chain.cpp."""

import ctypes
import mmap
import os
from array import array
from collections.abc import Callable, Container
from functools import cache
from typing import NamedTuple
from weakref import WeakValueDictionary

from opruntime.backends.cpu.library import LIBRARY
from opruntime.backends.cpu.loops.routines import BOOL, FLOAT_LINKS, identity
from opruntime.backends.cpu.loops.values import Place, Value

# The kinds of `Instruction` in emit_chain.cpp.
_APPLY, _LITERAL, _LOAD, _LOAD_BOOLEANS, _TILE_SCALAR, _LINE_SCALAR, _LINE_BOOLEAN = range(7)
_STORE, _STORE_OUTPUT, _STORE_BOOLEANS, _FOLD = range(7, 11)
_INSTRUCTION_WORDS = 5

_FUNCTION_CYCLES = FLOAT_LINKS["exp"]  # and all that cost more
_MOST_NESTED_FUNCTIONS, _MOST_FUNCTIONS = 2, 32

_HAS_EMITTER = hasattr(LIBRARY, "loop_emit")


class EmittedChain(NamedTuple):
    code: bytes
    entry: int
    spill_bytes: int
    operands: dict[int, int]  # the item size in each view, or 0 if it holds a scalar


def is_enabled() -> bool:
    return _HAS_EMITTER and os.environ.get("OPRUNTIME_MACHINE_CODE") != "0"


def beats_links(chain: list[Value]) -> bool:
    """It does unless the chain is mostly functions such as `tanh`, beside which a step between links costs nothing.

    Links then win if the functions wait for each other, by taking twice as many vectors at a time; or if there are
    many, by sharing one copy of each in the instruction cache.
    """
    cycles = [FLOAT_LINKS.get(value.op, 0.5) for value in chain]
    functions = [cost for cost in cycles if cost >= _FUNCTION_CYCLES]
    if 3 * sum(functions) < 2 * sum(cycles):
        return True
    depths: dict[Value, int] = {}
    for value, cost in zip(chain, cycles, strict=True):
        depths[value] = max([depths.get(argument, 0) for argument in value.arguments]) + (cost >= _FUNCTION_CYCLES)
    return max(depths.values()) <= _MOST_NESTED_FUNCTIONS and len(functions) <= _MOST_FUNCTIONS


@cache
def _operation(name: str) -> int:
    number: int = LIBRARY.loop_find_operation(name.encode())
    if number < 0:
        raise NotImplementedError(f"{name} has a link, but the emitter does not know it")
    return number


def _bits(contents: bytes) -> int:
    return int.from_bytes(contents, "little", signed=True)


def emit(chain: list[Value], itemsize: int, view_of: Callable[[Place], int], folds: Container[Value]) -> EmittedChain:
    """A value that one of `folds` reduces is not stored: its place gets the total of each lane."""
    span = chain[0].span
    words: list[int] = []
    positions: dict[Value, int] = {}
    operands: dict[int, int] = {}

    def add(kind: int, detail: int, a: int = 0, b: int = 0, c: int = 0) -> int:
        words.extend((kind, detail, a, b, c))
        return len(words) // _INSTRUCTION_WORDS - 1

    def fetch(value: Value) -> int:
        place, is_boolean = value.place, value.dtype == BOOL
        assert place is not None
        if place.constant:
            return add(_LITERAL, -any(place.constant) if is_boolean else _bits(place.constant))
        view, varies = view_of(place), value.varies_within(span)
        operands[view] = place.itemsize * varies
        if is_boolean:
            return add(_LOAD_BOOLEANS if varies else _LINE_BOOLEAN, view)
        return add(_LOAD if varies else _LINE_SCALAR if value.span.outer else _TILE_SCALAR, view)

    for value in chain:
        for argument in value.arguments:
            if argument not in positions:
                positions[argument] = fetch(argument)
        position = positions[value] = add(_APPLY, _operation(value.op), *[positions[each] for each in value.arguments])
        if (place := value.place) is None:
            continue
        view = view_of(place)
        operands[view] = place.itemsize
        if fold := next((user for user in value.users if user in folds), None):
            ufunc = "add" if fold.detail == "compensated" else fold.detail
            add(_FOLD, view, position, add(_LITERAL, _bits(identity(ufunc, value.dtype))), _operation(ufunc))
        else:
            add(_STORE_BOOLEANS if value.dtype == BOOL else _STORE_OUTPUT if place.operand else _STORE, view, position)

    emitted = (ctypes.c_int64 * 4)()
    LIBRARY.loop_emit(array("q", words).tobytes(), len(words) // _INSTRUCTION_WORDS, itemsize, not any(span), emitted)
    address, size, entry, spill_bytes = emitted
    return EmittedChain(ctypes.string_at(address, size), entry, spill_bytes, operands)


_libc = ctypes.CDLL(None, use_errno=True)


class CodePages:
    """Written first and then made executable, so never both. They are private, and a child of `fork` has its own."""

    def __init__(self, code: bytes) -> None:
        self._memory = mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE)
        self._memory.write(code)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        if _libc.mprotect(ctypes.c_void_p(self.address), ctypes.c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "executable memory was refused")


_pages: WeakValueDictionary[bytes, CodePages] = WeakValueDictionary()


def load(code: bytes) -> CodePages:
    """Graphs with the same code share its pages, which go with the last of them. `OSError` if the system refuses."""
    return _pages.get(code) or _pages.setdefault(code, CodePages(code))
