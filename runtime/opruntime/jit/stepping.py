"""Runs a call's blocks part by part, for the check and the profile. `_dispatcher.pyx` runs them whole."""

from collections.abc import Callable
from typing import Any, TypeVar

from opruntime.errors import AssumptionFailed
from opruntime.jit._dispatcher import Block, Point
from opruntime.jit._steps import Script
from opruntime.primitives.dispatch import state

Registers = list[Any]
Result = TypeVar("Result")


def checked(block: Block, values: list[Any], *, keeps_draws: bool = False) -> Registers | None:
    """The registers after the block's guards, or None if it does not fit."""
    registers, fits = [*values, *block.blank[len(values) :]], False
    try:
        fits = block.check.run(registers) < 0
    finally:
        if block.rewind is not None and not (fits and keeps_draws):
            block.rewind(registers)
    return registers if fits else None


def with_fitting_block(
    jitted: Any, point: Point, values: list[Any], run: Callable[[Block], Result]
) -> tuple[Block, Result] | None:
    """The first block that fits, traced now if need be, and what `run` gives. None if the call goes on plainly."""
    failure = None
    for known in [*point.blocks, None]:
        if known is None:
            known = jitted._trace(point, values, failure)
        if known is not None and known.autocast is state.autocast and not known.is_differentiated:
            try:
                if checked(known, values) is not None:
                    point.hits, point.misses = point.hits + 1, 0
                    return known, run(known)
            except AssumptionFailed as error:
                failure = str(error)
            except Exception as error:
                if not jitted._may_repeat(known, error):
                    raise
                break
    return None


def without_stores(block: Block) -> Script:
    """The part of `block.finish` that only builds new objects."""
    stores = {store.step for store in block.stores}
    return Script([step for step in block.finish.steps if step not in stores])


def put_outputs(block: Block, registers: Registers, outputs: list[Any]) -> None:
    for register, output in zip(block.outputs, outputs, strict=True):
        registers[register] = output
