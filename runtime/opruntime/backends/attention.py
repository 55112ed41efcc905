"""The words of `Arguments`, which the attention kernels of both devices take."""

from opruntime.ir.attention import MOST_BATCH_AXES, Kind
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import Size


def _stack(ref: Ref | None) -> list[Size | Ref]:
    strides = ref.strides if ref else ()
    return [ref or 0, *[0] * (MOST_BATCH_AXES + 2 - len(strides)), *strides]


def attention_words(spec: KernelSpec) -> list[Size | Ref]:
    steps, blind_gives_zeros = spec.attributes
    fixed = 3 if spec.op == "attention" else 6
    arrays: list[Ref | None] = [*spec.inputs[:fixed], *spec.outputs]
    (*batch, queries, depth), (keys, features) = spec.inputs[0].shape, spec.inputs[2].shape[-2:]
    words: list[Size | Ref] = [*[1] * (MOST_BATCH_AXES - len(batch)), *batch, queries, keys, depth, features]
    words.append(int(blind_gives_zeros))
    for ref in arrays + [None] * (9 - len(arrays)):
        words += _stack(ref)
    words.append(len(steps))
    operands = iter(spec.inputs[fixed:])
    for kind, is_differentiated in steps:
        words += (int(kind), int(is_differentiated), 0 if kind is Kind.ADD else next(operands))
        mask = next(operands) if kind in (Kind.ADD, Kind.KEEP, Kind.HIDE) else None
        words += _stack(mask and Ref(mask.buffer, *mask.layout.broadcast((*batch, queries, keys))))
    return words
