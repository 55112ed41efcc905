"""ResNet-20 on 64 images of 32 by 32, beside PyTorch with channels last: an Adam step, and inference."""

from collections.abc import Iterator

from harness import Figure
from real_sizes import lead, race


def measure() -> Iterator[Figure]:
    for mode, target in (("training", 1.6), ("inference", 1.2)):
        (seconds,) = race(f"resnet_{mode}", rounds=3).values()
        for name, value in seconds.items():
            yield Figure(f"{mode} in {name}", value * 1e3, "ms")
        yield Figure(f"{mode}: lead", lead(seconds), "x", at_least=target)
