"""Fused loops on the CPU. Each becomes a program of steps over tiles: chains of float operations, and other routines.

In pyx/kernels, see Note [Tiles] in loop.h, Note [Chains] in loop_chain.h and Note [Emitting] in emit_chain.cpp.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cpu import library
from opruntime.backends.cpu.loops import machine_code
from opruntime.backends.cpu.loops._encoding import LoopProgram, encode
from opruntime.backends.cpu.loops._lowering import lower
from opruntime.backends.cpu.loops._nest import is_plain, nest_of, outline_of
from opruntime.backends.cpu.loops._schedule import schedule
from opruntime.backends.cpu.loops.splitting import Splitter
from opruntime.ir.kernel import KernelSpec, Loop, Ref
from opruntime.ir.symbolic import Shape, Size, product


class Compiled(NamedTuple):
    programs: list[LoopProgram]  # each needs the one before it to have finished
    workspaces: list[tuple[np.dtype[Any], Size]]
    is_plain: bool


@lru_cache(maxsize=4096)
def _compile(outline: tuple[Any, ...], address_count: int, emits: bool) -> Compiled:
    splitter = Splitter(address_count)
    nest = lower(nest_of(outline))
    programs = [encode(piece, schedule(piece.nest), emits) for piece in splitter.split(nest)]
    return Compiled(programs, splitter.workspaces, is_plain(nest.instructions))


class _BoundLoop(NamedTuple):
    compiled: Compiled
    addresses: list[Size | Ref]
    shape: Shape


def _bound(loop: Loop, emits: bool) -> _BoundLoop:
    addresses: list[Size | Ref] = []
    return _BoundLoop(_compile(outline_of(loop, addresses), len(addresses), emits), addresses, loop.shape)


def fused_kernels(specs: Sequence[KernelSpec]) -> list[KernelMod]:
    """The kernels of one graph, whose machine code lies together."""
    return machine_code.if_possible(lambda emits: _kernels(specs, emits))


def _kernels(specs: Sequence[KernelSpec], emits: bool) -> list[KernelMod]:
    kernels = [[_bound(loop, emits) for loop in spec.attributes] for spec in specs]
    codes = {program.code: None for loops in kernels for loop in loops for program in loop.compiled.programs}
    pages = machine_code.load(b"".join(codes)) if any(codes) else None
    starts = dict(zip(codes, accumulate(map(len, codes), initial=pages.address if pages else 0), strict=False))
    return [_kernel(loops, pages, starts) for loops in kernels]


def _kernel(loops: list[_BoundLoop], pages: machine_code.CodePages | None, starts: dict[bytes, int]) -> KernelMod:
    module = KernelMod(work=0)
    module.keep_alive = pages, [loop.compiled for loop in loops]
    launches: list[list[Any]] = []
    for compiled, addresses, shape in loops:
        module.work += product(shape) if compiled.is_plain else 1  # even an empty row has a sum
        addresses += [module.workspace(dtype, count) for dtype, count in compiled.workspaces]
        for position, program in enumerate(compiled.programs):
            if position == len(launches):
                launches.append([0])
            launches[position][0] += 1
            launches[position] += program.words(addresses, starts[program.code])
    module.launches = [Launch(library.kernel("run_loops"), words) for words in launches]
    return module
