"""Where a function's instructions lead: the extent of its loops, and where the two arms of a branch meet."""

from functools import lru_cache

from opruntime.jit import _instructions as do
from opruntime.jit import operations
from opruntime.jit.bytecode import Code


def _successors(code: Code, at: int) -> list[int]:
    """A `return` leads to one past the last instruction, and a `raise` nowhere."""
    instruction, argument = code.instructions[at]
    if instruction is do.return_:
        return [len(code.instructions)]
    if instruction is do.reraise or (instruction is do.apply and argument[0] is operations.throw):
        return []
    if instruction is do.jump:
        return [argument[0]]
    return [at + 1, argument[0]] if instruction in (do.jump_if, do.jump_if_exhausted) else [at + 1]


@lru_cache(maxsize=256)
def loops_of(code: Code) -> dict[int, range]:
    """The instructions of each loop, by its head. Those that only an exception leads to are left out."""
    reached, loops = {0}, {}
    for at in range(len(code.instructions)):
        for following in _successors(code, at) if at in reached else ():
            reached.add(following)
            if following <= at:
                loops[following] = range(following, at + 1)
    return loops


def loop_around(code: Code, at: int) -> range | None:
    return min((loop for loop in loops_of(code).values() if at in loop), key=len, default=None)


def yields(code: Code, loop: range) -> bool:
    return code.is_generator and any(code.instructions[at][0] is do.yield_ for at in loop)


def _advanced(code: Code, frontier: set[int], start: int) -> set[int]:
    """`frontier`, one instruction further. To go back to a loop around `start` counts as a `return`."""
    at, end = min(frontier), len(code.instructions)
    onward = [to if to > at else end for to in _successors(code, at) if not start < to <= at]
    return (frontier - {at}).union(onward)


@lru_cache(maxsize=1024)
def always_raises(code: Code, at: int, branch: int) -> bool:
    frontier, end = {at}, len(code.instructions)
    while frontier and end not in frontier and at > branch:
        frontier = _advanced(code, frontier, branch)
    return not frontier


@lru_cache(maxsize=1024)
def meeting_point(code: Code, branch: int, target: int) -> int:
    """The first instruction that both arms of the jump at `branch` come to, or else one past the last."""
    frontier = {branch + 1, target if target > branch else len(code.instructions)}
    while len(frontier) > 1:
        frontier = _advanced(code, frontier, branch)
    return min(frontier, default=len(code.instructions))
