"""Hands what one iteration stores to the next one's load in a register, as for `c[i] += ...` or `x[j] = f(x[j - 1])`.

A trip through memory takes longer than the arithmetic between the two, and every later iteration waits for it.
"""

from collections.abc import Container, Mapping

from opruntime.backends.cpu.scalar.builder import ABSENT, Builder, Op, Scope, Step


def forward_stores(
    code: Builder, body: Scope, lasts: Mapping[int, int], written_by_calls: Container[int]
) -> list[Step]:
    """Rewrites the body, and gives the loads for the first iteration. `lasts` has each carried variable's next value.

    The `detail` of a load or a store is the number of its buffer.
    """
    steps, depth = body.steps, len(code.scopes) - 1
    last_stores = {step.detail: step for step in steps if step.op is Op.STORE}
    firsts, stored = [], set()
    for at, load in enumerate(steps):
        if load.op is Op.FAIL:  # a later address may be out of bounds
            break
        if load.op is Op.STORE:
            stored.add(load.detail)
        store = last_stores.get(load.detail) if load.op is Op.LOAD and load.detail not in stored else None
        if store is None or load.detail in written_by_calls or not {id(load), id(store)} <= body.accesses:
            continue
        if (store.a, store.b) != (load.a, load.b) or code.depths[load.a] >= depth:
            continue
        advance: int | None = 0
        if load.b != ABSENT and code.depths[load.b] >= depth:
            terms, advance = code.sum_of(lasts[load.b]) if load.b in lasts else ({}, None)
            advance = advance if terms == {load.b: 1} else None
        dtype = code.dtypes[load.out]
        if advance is not None and store.number == load.number + advance * dtype.itemsize:
            kept = code.variable(dtype)
            firsts.append((load._replace(out=kept), store))
            steps[at] = Step(Op.MOVE, load.out, kept)
    for first, store in firsts:
        steps.insert(next(at for at, step in enumerate(steps) if step is store), Step(Op.MOVE, first.out, store.c))
    return [first for first, _ in firsts]
