"""About 470 elementwise ops with long-lived values, on 250,000 doubles, beside `jax.jit`."""

from collections.abc import Iterator

from harness import Figure
from real_sizes import lead, race


def measure() -> Iterator[Figure]:
    (seconds,) = race("long_formula", rounds=2).values()
    for name, value in seconds.items():
        yield Figure(name, value * 1e3, "ms")
    yield Figure("lead", lead(seconds), "x", at_least=1)
