"""Lets the caller's arrays be written ahead of a check, by saving what each such write overwrites.

Note [Journals]. A run that fails must leave the caller's arrays as it found them, so that plain Python can do the call
again. Waiting for the last check would take a copy of a whole table to change a few rows. On a device that
`undoes_writes` they are changed in place instead, and a `save` kernel first adds their old contents to the array's
journal. A failed run puts those back, and one that succeeds ends in `forget`. A journal that has grown to a fraction
of its array saves all of that once, and nothing after it, so a loop pays for the lesser of its writes and one copy.
"""

from collections.abc import Sequence

import numpy as np

from opruntime.ir.kernel import Buffer, Home, KernelSpec, Ref
from opruntime.primitives.views import INDEX

_JOURNAL_WORDS = 3


def _may_fail(spec: KernelSpec) -> bool:
    """A signal may end a loop."""
    return spec.was_opaque or "check_index" in spec.names or spec.names == ["repeat"]


def _stored_part(ref: Ref) -> Ref:
    """A loop stores a row's value once, even if the row is empty."""
    axes = zip(ref.shape, ref.strides, strict=True)
    return ref._replace(shape=tuple([1 if stride == 0 else size for size, stride in axes]))


def _writes(spec: KernelSpec) -> list[list[Ref]]:
    """Each array that it writes, with the indices that pick the part."""
    if spec.op == "fused":
        steps = [step for loop in spec.attributes for step in loop.instructions]
        return [[_stored_part(step.detail)] for step in steps if step.op in ("store", "column_sum")]
    if spec.op == "scatter":
        return [spec.outputs + spec.inputs[1:]]
    return [] if spec.op == "jump" else [[ref] for ref in spec.outputs]


def with_journals(specs: list[KernelSpec], inputs: Sequence[Ref]) -> list[KernelSpec]:
    end = next((at + 1 for at in reversed(range(len(specs))) if _may_fail(specs[at])), 0)
    wholes = {ref.buffer: ref for ref in inputs} if end else {}
    journals: dict[Buffer, Ref] = {}
    found = []
    for spec in specs[:end]:
        for part, *indices in _writes(spec) if any(ref.buffer in wholes for ref in spec.outputs) else ():
            if part.buffer in wholes:
                journal = journals.get(part.buffer) or journals.setdefault(part.buffer, _new_journal())
                saved = [wholes[part.buffer], part, *indices]
                found.append(KernelSpec("save", saved, [journal], line=spec.line, names=["save"]))
        found.append(spec)
    if not journals:
        return specs
    return [*found, *specs[end:], KernelSpec("forget", [], list(journals.values()), names=["forget"])]


def _new_journal() -> Ref:
    """It lies outside the arena, where a failed run can find it."""
    return Ref(Buffer(Home.CONSTANT, INDEX, _JOURNAL_WORDS, np.zeros(_JOURNAL_WORDS, INDEX)), (_JOURNAL_WORDS,), (1,))
