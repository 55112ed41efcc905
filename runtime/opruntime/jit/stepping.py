"""The parts of a block's run, for the watchers: the check, the profile and `strict`."""

from collections import OrderedDict, deque
from typing import Any

from opruntime.jit._dispatcher import Block
from opruntime.jit._steps import Script

Registers = list[Any]


def checked(block: Block, values: list[Any], *, keeps_draws: bool = False) -> Registers | None:
    """The registers after the block's guards, or None if it does not fit."""
    registers, fits = [*values, *block.blank[len(values) :]], False
    try:
        fits = block.check.run(registers) < 0
    finally:
        if block.rewind is not None and not (fits and keeps_draws):
            block.rewind(registers)
    return registers if fits else None


def without_stores(block: Block) -> Script:
    """The part of `block.finish` that only builds new objects."""
    stores = {store.step for store in block.stores}
    return Script([step for step in block.finish.steps if step not in stores])


def put_outputs(block: Block, registers: Registers, outputs: list[Any]) -> None:
    for register, output in zip(block.outputs, outputs, strict=True):
        registers[register] = output


def shallow_copy(container: Any) -> Any:
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        return base(base.items(container))
    if isinstance(container, deque):
        return deque(deque.__iter__(container), container.maxlen)
    if isinstance(container, set):
        return set(set.__iter__(container))
    return list.copy(container) if isinstance(container, list) else container.copy()
