"""A loop of small kernels as one kernel. See Note [Scalar programs] in pyx/kernels/scalar_program.h."""

import ctypes
from array import array
from collections.abc import Mapping, Sequence

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cpu.library import LIBRARY, kernel
from opruntime.backends.cpu.loops import machine_code
from opruntime.backends.cpu.scalar.builder import INT, Step
from opruntime.backends.cpu.scalar.control import Part, translate
from opruntime.ir.kernel import Ref
from opruntime.ir.symbolic import Size, Symbol


def program_kernel(
    parts: Sequence[Part], cells: Mapping[Symbol, Ref], overflow: int, *, attends_to_signals: bool = True
) -> KernelMod:
    def kernel_for(emits: bool) -> KernelMod:
        code = translate(parts, cells, overflow, attends_to_signals=attends_to_signals, has_vectors=emits)
        steps, types, vectors = code.encoded()
        count = len(steps) // len(Step._fields)
        program = array("q", [steps.buffer_info()[0], count, *types.buffer_info(), vectors.buffer_info()[0]])
        pages = _emitted(program) if emits else None
        module = KernelMod()
        module.keep_alive = steps, types, vectors, program, pages
        frame = module.workspace(INT, len(types) + len(code.words))
        words: list[Size | Ref] = [program.buffer_info()[0], pages.address if pages else 0, frame, len(code.words)]
        module.launches.append(Launch(kernel("run_scalar_program"), words + code.words))
        return module

    return machine_code.if_possible(kernel_for)


def _emitted(program: "array[int]") -> machine_code.CodePages:
    emitted = (ctypes.c_int64 * 2)()
    LIBRARY.scalar_emit(program.tobytes(), emitted)
    return machine_code.load(ctypes.string_at(*emitted))
