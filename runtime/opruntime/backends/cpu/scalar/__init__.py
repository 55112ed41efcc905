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
from opruntime.ir.symbolic import Symbol


def program_kernel(
    parts: Sequence[Part], cells: Mapping[Symbol, Ref], overflow: int, *, attends_to_signals: bool = True
) -> KernelMod:
    code = translate(parts, cells, overflow, attends_to_signals)
    steps, types = code.encoded()
    program = array("q", [steps.buffer_info()[0], len(steps) // len(Step._fields), *types.buffer_info()])
    pages = _emitted(program) if machine_code.is_enabled() else None
    module = KernelMod()
    module.keep_alive = steps, types, program, pages
    frame = module.workspace(INT, len(types) + len(code.words))
    words = [program.buffer_info()[0], pages.address if pages else 0, frame, len(code.words), *code.words]
    module.launches.append(Launch(kernel("run_scalar_program"), words))
    return module


def _emitted(program: "array[int]") -> machine_code.CodePages | None:
    emitted = (ctypes.c_int64 * 2)()
    LIBRARY.scalar_emit(program.tobytes(), emitted)
    try:
        return machine_code.load(ctypes.string_at(*emitted))
    except OSError as error:  # no executable memory is to be had
        if error.errno is None:  # such as a signal handler's TimeoutError
            raise
        return None
