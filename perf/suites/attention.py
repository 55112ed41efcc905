"""Causal attention of 12 heads of 2,048 by 64, forward and backward, beside PyTorch's fused kernel."""

from collections.abc import Iterator

from harness import Figure
from real_sizes import attention_step, lead, race


def measure() -> Iterator[Figure]:
    rows = race("attention", rounds=3)
    yield Figure("PyTorch", rows["rt.nn"]["PyTorch"] * 1e3, "ms")
    for form, seconds in rows.items():
        step, arguments = attention_step(is_plain=form != "rt.nn")
        yield Figure(form, seconds["opruntime"] * 1e3, "ms")
        yield Figure(f"{form}: lead", lead(seconds), "x", at_least=1.2)
        yield Figure(f"{form}: arena", step.graph(*arguments).arena_size / 2**20, "MiB", at_most=64)
