"""A model of distilgpt2's shapes in plain NumPy, beside PyTorch: a token with a KV cache, and an AdamW step at 4x64."""

from collections.abc import Iterator

from harness import Figure
from real_sizes import lead, race


def measure() -> Iterator[Figure]:
    for mode, target in (("token", 1.5), ("training", 1.9)):
        (seconds,) = race(f"distilgpt2_{mode}", rounds=2).values()
        for name, value in seconds.items():
            yield Figure(f"{mode} in {name}", value * 1e3, "ms")
        yield Figure(f"{mode}: lead", lead(seconds), "x", at_least=target)
