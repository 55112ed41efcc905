"""The kernels `attention` and `attention_gradient`, which `passes/attention.py` makes and no trace holds.

| op                 | inputs                                          | outputs         |
|--------------------|-------------------------------------------------|-----------------|
| attention          | q, k, v, the steps' operands                    | out, statistics |
| attention_gradient | q, k, v, out, statistics, cotangent, the steps' | dq, dk, dv      |

`out` is `softmax(steps(q @ k.mT)) @ v`. All arrays have any strides, and the same leading axes but for the masks,
which broadcast. For each query, `statistics` holds what the softmax subtracts and the inverse of what it divides by.
The attributes are the `Step`s, and whether a query whose scores are all -inf gives zeros rather than NaN.
"""

from enum import IntEnum
from typing import NamedTuple

MOST_BATCH_AXES, MOST_STEPS, MOST_FEATURES = 3, 6, 256


class Kind(IntEnum):
    """What a step does to the scores. Its operands are a 0-d `number` and then a `mask`, if it names them."""

    MULTIPLY = 0  # scores * number
    DIVIDE = 1  # scores / number
    ADD = 2  # scores + mask
    KEEP = 3  # where(mask, scores, number)
    HIDE = 4  # where(mask, number, scores)
    CAUSAL = 5  # where(key <= query, scores, number)


class Step(NamedTuple):
    kind: Kind
    is_differentiated: bool  # whether the gradient goes back through it; one written by hand may leave it out
