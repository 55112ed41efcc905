"""Runs a kernel over one axis as a loop of scalars, for the lengths at which that beats calling it."""

import numpy as np

from opruntime.backends.cpu.loops.routines import identity
from opruntime.backends.cpu.scalar.builder import INT, Op, Relation, Test
from opruntime.backends.cpu.scalar.elements import (
    can_spell,
    cost_of,
    is_spelled_out,
    operands_of,
    spell_out_loop,
    value_of,
)
from opruntime.backends.cpu.scalar.memory import Memory
from opruntime.ir.kernel import Instruction, KernelSpec, Level, Loop, Ref
from opruntime.ir.symbolic import Shape

# In instructions. A kernel also pays for each step outside its elements, and each term of a sum waits for the last.
_LAUNCH_COST, _STEP_COST, _LEAST_COST = 400, 80, 7
_LONGEST = 128  # beyond it, a sum in order would round worse than NumPy's


def short_loops(spec: KernelSpec) -> list[Loop]:
    """The loops that do the kernel's work, if each is spelled out or takes one pass over one axis."""
    is_dot = spec.op == "matmul" and spec.attributes == (False,) and spec.outputs[0].shape == (1, 1)
    loops = [_dot(spec)] if is_dot else list(spec.attributes) if spec.op == "fused" else []
    return loops if all(is_spelled_out(loop) or _is_one_pass(loop) for loop in loops) else []


def _dot(spec: KernelSpec) -> Loop:
    (a, b, *addends), (c,), shape = operands_of(spec), spec.outputs, spec.inputs[0].shape[1:]

    def access(op: str, arguments: tuple[int, ...], ref: Ref, strides: Shape) -> Instruction:
        level = Level.ELEMENT if any(strides) else Level.ROW
        return Instruction(op, c.dtype, arguments, Ref(ref.buffer, shape, strides, ref.offset), level)

    steps = [access("load", (), a, a.strides[1:]), access("load", (), b, b.strides[:1])]
    steps.append(Instruction("multiply", c.dtype, (0, 1), None, Level.ELEMENT))
    steps.append(Instruction("reduce", c.dtype, (2,), "add", Level.ROW))
    for addend in addends:
        steps += [access("load", (), addend, (0,)), Instruction("add", c.dtype, (3, 4), None, Level.ROW)]
    return Loop(shape, 0, (*steps, access("store", (len(steps) - 1,), c, (0,))))


def _phases(loop: Loop) -> tuple[list[int], list[int], list[int]]:
    """The instructions that come before the elements, those for each element, and those that need a total."""
    before, during, after = phases = list[int](), list[int](), list[int]()
    for at, step in enumerate(loop.instructions):
        is_late = any(each in after or loop.instructions[each].op == "reduce" for each in step.arguments)
        varies = step.level is Level.ELEMENT or step.op == "reduce"
        (during if varies else after if is_late or step.op == "store" else before).append(at)
    return phases


def _is_one_pass(loop: Loop) -> bool:
    steps = loop.instructions
    if len(loop.shape) != 1 or loop.row_rank or not all(can_spell(x, steps) and x.op != "column_sum" for x in steps):
        return False
    _, during, after = _phases(loop)
    totals = {*after, *[at for at in during if steps[at].op == "reduce"]}
    return all(totals.isdisjoint(steps[at].arguments) for at in during)


def _has_total(loop: Loop) -> bool:
    return any(step.op == "reduce" for step in loop.instructions)


def are_short(code: Memory, loops: list[Loop]) -> Test:
    """That none has too many elements. An empty one has nothing to do, unless it has a total."""
    tests = []
    for loop in loops:
        if not is_spelled_out(loop):
            before, during, after = _phases(loop)
            cost = max(sum([cost_of(loop.instructions[at]) for at in during]), _LEAST_COST)
            longest = min((_LAUNCH_COST + _STEP_COST * len(before + after)) // cost, _LONGEST)
            last = code.integer(Op.SUBTRACT, code.size(loop.shape[0]), code.constant(not _has_total(loop)))
            tests.append(Test(Relation.UNSIGNED_LESS, last, code.constant(longest)))
    test = tests.pop()
    for other in tests:
        test = code.test_of(code.select(other, code.boolean(test), code.constant(0, np.dtype(bool))))
    return test


def run_short(code: Memory, loops: list[Loop]) -> None:
    for loop in loops:
        (spell_out_loop if is_spelled_out(loop) else _one_pass)(code, loop)


def _one_pass(code: Memory, loop: Loop) -> None:
    steps, (before, during, after) = loop.instructions, _phases(loop)
    values: dict[int, int] = {}

    def compute(positions: list[int], index: int) -> None:
        """Loads yield what was there before the loop, so the stores come last."""
        for at in sorted(positions, key=lambda at: steps[at].op == "store"):
            op, dtype, sources, detail, _ = steps[at]
            arguments = [values[source] for source in sources]
            if op == "reduce":
                code.add(Op.MOVE, values[at], code.apply(detail, dtype, values[at], *arguments))
            elif op == "store":
                code.write(detail, (0,), arguments[0], [(index, detail.strides[0])])
            elif op == "load" or op == "gather":
                values[at] = code.read(detail, (0,), [(index, detail.strides[0]), *[(each, 1) for each in arguments]])
            else:
                values[at] = value_of(code, steps[at], (0,), arguments)
                if op == "iota":
                    advance = code.integer(Op.MULTIPLY, index, code.size(detail.strides[0]))
                    values[at] = code.integer(Op.ADD, values[at], advance)

    zero, length, top = code.constant(0), code.size(loop.shape[0]), code.label()
    compute(before, zero)
    folds = {at: steps[at] for at in during if steps[at].op == "reduce"}
    firsts = [code.constant(np.frombuffer(identity(x.detail, x.dtype), x.dtype)[0], x.dtype) for x in folds.values()]
    with code.scope(is_loop=True) as body:
        index = code.variable(INT)
        values.update({at: code.variable(fold.dtype) for at, fold in folds.items()})
        compute(during, index)
        code.add(Op.ADD, index, index, code.constant(1))
        code.jump(Test(Relation.LESS, index, length), top)
    for variable, first in zip([index, *map(values.__getitem__, folds)], [zero, *firsts], strict=True):
        code.add(Op.MOVE, variable, first)
        code.depths[variable] = len(code.scopes) - 1
    with code.unless(Test(Relation.EQUAL, length, zero), is_rare=False):
        code.place(top)
        code.scopes[-1].steps += body.steps
    compute(after, zero)
