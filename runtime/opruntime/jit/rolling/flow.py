"""Where a function's instructions lead: the extent of its loops, and where the two arms of a branch meet."""

import sys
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


def exit_of(code: Code, loop: range) -> tuple[int, int]:
    """Where the loop goes on when it ends, and how much of the stack is gone by then."""
    if not code.instructions[loop.start][1]:
        jumps = [at for at in loop if code.instructions[at][0] in (do.jump, do.jump_if)]
        end = max([loop.stop, *[to for at in jumps for to in _successors(code, at)]])
        if sys.version_info >= (3, 14):  # a last `break` lies behind the loop, and leads past the `else` at `end`
            end = next((at for at in range(end, len(code.instructions)) if is_like(code, loop.stop, at)), end)
        return end, 0
    target, dropped = next(code.instructions[at][1] for at in loop if code.instructions[at][0] is do.jump_if_exhausted)
    return target + 2 - dropped, 1


@lru_cache(maxsize=256)
def may_be_left(code: Code, loop: range) -> bool:
    """Whether it is a `while`, or has a `break`."""
    ways_out = [at for at in loop if not all(to in loop or always_raises(code, to, at) for to in _successors(code, at))]
    return len(ways_out) > code.instructions[loop.start][1]


@lru_cache(maxsize=4096)
def is_like(code: Code, at: int, other: int) -> bool:
    """Whether the same is done from both on. Python's compiler copies short endings, and jumps past jumps."""
    for _ in code.instructions:
        at, other = _after_jumps(code, at), _after_jumps(code, other)
        if at == other:
            return True
        if len({repr((code.instructions[x], code.lines[x])) for x in (at, other)}) > 1:
            return False
        if (returns := code.instructions[at][0] is do.return_) or _successors(code, at) != [at + 1]:
            return returns
        at, other = at + 1, other + 1
    return False


def _after_jumps(code: Code, at: int) -> int:
    while code.instructions[at][0] is do.jump and code.instructions[at][1][0] != at:
        at = code.instructions[at][1][0]
    return at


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
