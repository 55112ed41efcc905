"""`f.profile()`: where a call's time goes, in guards, kernels, stores and host nodes."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from opruntime.backends import copy_with_strides
from opruntime.backends.base import Device
from opruntime.errors import Line
from opruntime.executor import Executor
from opruntime.ir.graph import Graph
from opruntime.jit._dispatcher import Block
from opruntime.jit.blocks import Job, trace_block
from opruntime.jit.places import Obstacle
from opruntime.jit.stepping import checked, put_outputs, without_stores
from opruntime.profiling import KernelTime, Profile, profile
from opruntime.promotions import promoting_lines

_RUNS = 7


def profile_call(jitted: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Profile:
    twin = type(jitted)(jitted._function, jitted._device, jitted._replay, jitted._dynamic, strict=False)
    promotions: list[Line] = []

    def build(graph: Graph, device: Device) -> Executor:
        if not promotions:  # a later graph is given float64 by the one that promoted
            promotions.extend(promoting_lines(graph))
        return type(twin)._build(twin, graph, device)

    twin._has_warned, twin._build = True, build
    return Profile(_timed_parts(twin, [jitted._function, arguments, keywords]), promotions)


def _timed_parts(twin: Any, values: list[Any]) -> list[KernelTime]:
    """On copies if the call can be one graph. Otherwise the host needs the real state, so the call really runs."""
    job = Job(twin._start, values, twin._history, twin._package, twin._device, twin._build, is_single=True)
    try:
        block = trace_block(job)
    except Obstacle:
        return _RealCall(twin).parts(*values[1:])
    guards, registers = _best_time(partial(checked, block, values)), checked(block, values) or []
    inputs = zip(block.inputs, block.executor.graph.written, strict=True)
    arrays = [copy_with_strides(registers[at]) if is_written else registers[at] for at, is_written in inputs]
    kernels, outputs = profile(block.executor, arrays, registers[block.parameters], _runs_for(block))
    put_outputs(block, registers, outputs)
    building = without_stores(block)
    results = _best_time(lambda: building.run(registers[:]))
    return [_host_time("guards", guards), *kernels, _host_time("results", results)]


def _runs_for(block: Block) -> int:
    return 1 if block.has_effects else _RUNS


def _best_time(action: Callable[[], Any], runs: int = _RUNS) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def _host_time(what: str, seconds: float, line: Line | None = None) -> KernelTime:
    return KernelTime(what, seconds, 0, 0, "{}:{}".format(*line) if line else "", is_kernel=False)


class _RealCall:
    """What happens several times, as in a loop, adds up in one row."""

    def __init__(self, jitted: Any) -> None:
        self._jitted = jitted
        self._kernels: dict[Block, list[KernelTime]] = {}
        self._rows: dict[tuple[Any, Any], KernelTime] = {}

    def parts(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[KernelTime]:
        self._plain_since: float | None = time.perf_counter()
        self._jitted._call_compiled(arguments, keywords, self)
        if self._plain_since is not None:
            self._add(_host_time("plain Python", time.perf_counter() - self._plain_since))
        return list(self._rows.values())

    def end(self, block: Block) -> Any:
        registers, self._plain_since = self._registers, None
        self._add(_host_time("results", _best_time(partial(block.finish.run, registers), 1)))
        if block.successor is None:
            return registers[block.result]
        *operation, values = registers[block.result]
        return self._call_host, (block, *operation), {}, values

    def _call_host(self, block: Block, *operation: Any) -> Any:
        line, start = (block.caller.__code__.co_filename, block.caller.__code__.co_firstlineno), time.perf_counter()
        try:
            return block.caller(*operation)
        finally:
            self._plain_since = time.perf_counter()
            self._add(_host_time(block.summary[-1].partition(" (at ")[0], self._plain_since - start, line))

    def start(self, block: Block, values: list[Any]) -> bool:
        guards = _best_time(partial(checked, block, values), 2)
        if (registers := checked(block, values, keeps_draws=True)) is None:
            return False
        self._registers = registers
        if block.executor is not None:
            given = [registers[at] for at in block.inputs], registers[block.parameters]
            try:
                if block in self._kernels:
                    outputs = block.executor.call(*given)
                else:
                    self._kernels[block], outputs = profile(block.executor, *given, _runs_for(block))
            except BaseException:
                if block.rewind is not None:
                    block.rewind(registers)
                raise
            put_outputs(block, registers, outputs)
        self._add(_host_time("guards", guards))
        for index, kernel in enumerate(self._kernels.get(block, ())):
            self._add(kernel, (block, index))
        return True

    def _add(self, row: KernelTime, key: tuple[Any, Any] | None = None) -> None:
        key = key or (row.op, row.source)
        if old := self._rows.get(key):
            row = replace(
                row, seconds=old.seconds + row.seconds, bytes=old.bytes + row.bytes, flops=old.flops + row.flops
            )
        self._rows[key] = row
