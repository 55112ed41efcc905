"""One loop's program, launched for each part of its batch. See Note [Side by side] in passes/side_by_side.py."""

from collections.abc import Callable, Sequence

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cpu.library import kernel
from opruntime.backends.cpu.scalar import program_kernel
from opruntime.ir.kernel import Buffer, KernelSpec, Ref
from opruntime.ir.symbolic import Size


def side_by_side_kernel(spec: KernelSpec, kernels_for: Callable[[Sequence[KernelSpec]], list[KernelMod]]) -> KernelMod:
    specs, parts, steps = spec.attributes
    kernels = kernels_for(specs)
    program = program_kernel(list(zip(specs, kernels, strict=True)), {}, 0, attends_to_signals=False)
    ((function, words),) = program.launches
    module = KernelMod()
    module.keep_alive = kernels, program
    module.workspaces = [buffer for each in (*kernels, program) for buffer in each.workspaces]
    own = [*module.workspaces, *[ref.buffer for ref in spec.outputs if not steps.get(ref.buffer)]]
    carried = [ref.buffer for ref in specs[0].outputs if not steps.get(ref.buffer)]

    def word_for(word: Size | Ref, part: int, copies: dict[Buffer, Ref]) -> Size | Ref:
        if not isinstance(word, Ref):
            return word
        if word.buffer in copies:
            return Ref(copies[word.buffer].buffer, (), (), word.offset)
        return Ref(word.buffer, (), (), word.offset + part * steps.get(word.buffer, 0))

    all_words = list(words)
    for part in range(1, parts):
        copies = {buffer: module.workspace(buffer.dtype, buffer.count) for buffer in own}
        for buffer in carried:
            copy = [Ref(buffer, (), ()), copies[buffer], buffer.count * buffer.dtype.itemsize]
            module.launches.append(Launch(kernel("copy_bytes"), copy))
        all_words += [word_for(word, part, copies) for word in words]
    module.launches.append(Launch(kernel("run_side_by_side"), [function, parts, len(words), *all_words]))
    return module
