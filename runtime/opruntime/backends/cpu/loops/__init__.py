"""Fused loops on the CPU. With no compiler at hand, each becomes a program of precompiled routines.

See Note [Tiles] in pyx/kernels/loop.h and Note [Chains] in pyx/kernels/loop_chain.h for how one runs.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cpu import library
from opruntime.backends.cpu.loops.encoding import Program, encode
from opruntime.backends.cpu.loops.lowering import lower
from opruntime.backends.cpu.loops.nest import Outline, is_plain, nest_of, outline_of
from opruntime.backends.cpu.loops.schedule import schedule
from opruntime.backends.cpu.loops.splitting import Splitter
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import Size, product


class Compiled(NamedTuple):
    programs: list[Program]  # each needs the one before it to have finished
    workspaces: list[tuple[np.dtype[Any], Size]]
    is_plain: bool


@lru_cache(maxsize=4096)
def _compile(outline: Outline, address_count: int) -> Compiled:
    splitter = Splitter(address_count)
    nest = lower(nest_of(outline))
    programs = [encode(piece, schedule(piece.nest)) for piece in splitter.split(nest)]
    return Compiled(programs, splitter.workspaces, is_plain(nest.instructions))


def fused_kernel(spec: KernelSpec) -> KernelMod:
    module = KernelMod(work=0)
    module.keep_alive = []
    launches: list[list[Any]] = []
    for loop in spec.attributes:
        addresses: list[Size | Ref] = []
        compiled = _compile(outline_of(loop, addresses), len(addresses))
        module.keep_alive.append(compiled)
        module.work += product(loop.shape) if compiled.is_plain else 1  # even an empty row has a sum
        addresses += [module.workspace(dtype, count) for dtype, count in compiled.workspaces]
        for position, program in enumerate(compiled.programs):
            if position == len(launches):
                launches.append([0])
            launches[position][0] += 1
            launches[position] += program.words(addresses)
    module.launches = [Launch(library.kernel("run_loops"), words) for words in launches]
    return module
