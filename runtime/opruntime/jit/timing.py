"""`f.profile()`."""

from typing import Any

from opruntime.jit.overlaps import copy_with_strides
from opruntime.profiling import Profile, profile


def profile_call(jitted: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Profile:
    block = jitted._trace_aside(arguments, keywords)
    registers = [jitted._function, arguments, keywords, *block.blank[3:]]
    try:
        block.check.run(registers)
    finally:
        if block.rewind is not None:
            block.rewind(registers)
    inputs = zip(block.inputs, block.executor.graph.written, strict=True)
    arrays = [copy_with_strides(registers[at]) if is_written else registers[at] for at, is_written in inputs]
    return profile(block.executor, arrays, registers[block.parameters])
