"""Lets a loop over neighbouring floats take a vector of iterations at a time, where none waits for another.

The vector loop goes at the top of the body and always leaves an iteration over. So all that the loop carries, but for
its counters, still comes from the scalar steps.
"""

from collections.abc import Mapping, Sequence

from opruntime.backends.cpu.scalar.builder import ABSENT, INT, Builder, Op, Relation, Scope, Step, Test

_VECTOR_BYTES = 32
_ON_VECTORS = {Op.LOAD, Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.AND, Op.XOR, Op.SQRT, Op.SELECT}


def vectorise(code: Builder, body: Scope, lasts: Mapping[int, int], repeats: Test, journals: Sequence[int]) -> None:
    """For a body with no jump or call but those for journals. `journals` are the addresses of those."""
    depth = len(code.scopes) - 1
    counters = {x for x, last in lasts.items() if code.dtypes[x] == INT and code.sum_of(last) == ({x: 1}, 1)}
    counter = next((x for x in counters if lasts[x] == repeats.a), None)
    if counter is None or repeats.relation != Relation.LESS or code.depths[repeats.b] >= depth:
        return
    for step in body.steps:
        may_fail = step.op is Op.FAIL or (step.op in (Op.ADD, Op.MULTIPLY) and step.number)
        if may_fail or any(x in lasts and x not in counters for x in step[2:6]):
            return
    steps = _for_stores(code, body, counters)
    if not steps or (obstacles := _overlaps(code, steps)) is None:
        return
    lanes = code.constant(_VECTOR_BYTES // code.dtypes[steps[-1].c].itemsize)
    zero, scalar_steps, top, after = code.constant(0), body.steps, code.label(), code.label()
    body.steps = []
    for journal in journals:  # its first word says whether it holds all
        obstacles.append(Test(Relation.EQUAL, code.computed(Op.LOAD, INT, journal), zero))
    for test in [Test(Relation.LESS_OR_EQUAL, repeats.b, code.computed(Op.ADD, INT, counter, lanes)), *obstacles]:
        code.jump(test, after)
    _translate(code, steps, top)
    for each in counters:
        code.add(Op.ADD, each, each, lanes)
    code.jump(Test(Relation.LESS, code.computed(Op.ADD, INT, counter, lanes), repeats.b), top)
    code.add(Op.LEAVE_VECTORS)
    code.place(after)
    body.steps += scalar_steps


def _for_stores(code: Builder, body: Scope, counters: set[int]) -> list[Step]:
    """The body's stores and all that they need, if that is arithmetic on floats of one type."""
    depth, needed, steps = len(code.scopes) - 1, set[int](), list[Step]()
    for step in reversed(body.steps):
        is_store = step.op is Op.STORE and id(step) in body.accesses
        if not (is_store or step.out in needed):
            continue
        values = [step.c] if is_store else [step.out] if step.op is Op.LOAD else [x for x in step[1:6] if x != ABSENT]
        dtype = code.dtypes[steps[0].c if steps else step.c]
        if (
            dtype.kind != "f"
            or any(code.dtypes[x] != dtype for x in values)
            or not (is_store or step.op in _ON_VECTORS)
        ):
            return []
        if is_store or step.op is Op.LOAD:
            is_fixed = not is_store and (step.b == ABSENT or code.depths[step.b] < depth)
            if code.depths[step.a] >= depth or not (is_fixed or step.b in counters):
                return []
        needed.update(values)
        steps.append(step)
    return steps[::-1]


def _overlaps(code: Builder, steps: Sequence[Step]) -> list[Test] | None:
    """What would say that a store is less than a vector away from another access. None if that may be so anyway."""
    tests = []
    for store in [step for step in steps if step.op is Op.STORE]:
        for other in [step for step in steps if step.op in (Op.LOAD, Op.STORE) and step.detail == store.detail]:
            gap = store.number - other.number
            if other.b != store.b or (other.a == store.a and 0 < abs(gap) < _VECTOR_BYTES):
                return None
            if other.a != store.a:
                distance = code.integer(Op.SUBTRACT, store.a, other.a)
                shifted = code.integer(Op.ADD, distance, code.constant(gap + _VECTOR_BYTES - 1))
                tests.append(Test(Relation.UNSIGNED_LESS, shifted, code.constant(2 * _VECTOR_BYTES - 1)))
    return list(dict.fromkeys(tests))


def _translate(code: Builder, steps: Sequence[Step], top: int) -> None:
    """What is the same in every iteration is spread over the lanes ahead of the label."""
    depth, vectors = len(code.scopes) - 1, {ABSENT: ABSENT}

    def spread(x: int, scalar: int) -> None:
        vectors[x] = code.vector(code.dtypes[x], _VECTOR_BYTES)
        code.add(Op.SPREAD, vectors[x], scalar)

    for step in steps:
        if step.op is Op.LOAD and (step.b == ABSENT or code.depths[step.b] < depth):
            spread(step.out, code.computed(Op.LOAD, code.dtypes[step.out], step.a, step.b, number=step.number))
        for x in () if step.op is Op.LOAD else [step.c] if step.op is Op.STORE else step[2:6]:
            if x not in vectors and code.depths[x] < depth:
                spread(x, x)
    code.place(top)
    for step in steps:
        if step.op is Op.STORE:
            code.add(*step._replace(c=vectors[step.c]))
        elif step.out not in vectors:
            vectors[step.out] = code.vector(code.dtypes[step.out], _VECTOR_BYTES)
            operands = step[2:6] if step.op is Op.LOAD else map(vectors.__getitem__, step[2:6])
            code.add(step.op, vectors[step.out], *operands, number=step.number)
