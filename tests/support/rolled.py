"""Python's `for`, `while` and `if` as functions, so that one program runs plainly or on the loop primitive."""

import numpy as np

import opruntime as rt
from support.arrays import to_device


class Plain:
    @staticmethod
    def count(start, stop, body, *carried, step=1):
        """`carried = body(i, *carried)` for each `i` in the range."""
        for index in range(start, stop, step):
            carried = body(np.int64(index), *carried) or ()
        return carried

    repeat = count

    @staticmethod
    def branch(condition, yes, no=lambda: None):
        return yes() if condition else no()


def _iteration(body, step):
    return lambda state: (state[0] + step, *(body(*state) or ()))


class Rolled:
    @staticmethod
    def count(start, stop, body, *carried, step=1):
        iteration, length = _iteration(body, step), len(range(start, stop, step))
        return rt.scan(lambda state, _: (iteration(state), None), (np.int64(start), *carried), length=length)[0][1:]

    @staticmethod
    def repeat(start, stop, body, *carried, step=1):
        """Its bounds may be traced."""
        return rt.while_loop(lambda state: state[0] < stop, _iteration(body, step), (np.int64(0) + start, *carried))[1:]

    @staticmethod
    def branch(condition, yes, no=lambda: None):
        return rt.cond(condition, yes, no)


def rolled(program, device="cpu", strict=True):
    """`program` takes `Plain` or `Rolled` first."""
    return rt.jit(lambda *arrays: program(Rolled, *arrays), strict=strict, device=device)


def both_ways(program, step, arrays, device="cpu"):
    """The result and the arguments afterwards, from the jitted `step` and then from plain Python."""
    ours, theirs = to_device([array.copy() for array in arrays], device), [array.copy() for array in arrays]
    with np.errstate(all="ignore"):
        return (step(*ours), ours), (program(Plain, *theirs), theirs)
