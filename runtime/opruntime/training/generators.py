"""The states of random generators, as trees that can be saved."""

import random
import sys
from typing import Any

import numpy as np

from opruntime.tracing import random_state
from opruntime.trees import Path

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def kind_of(item: Any) -> str | None:
    """The name of its kind, if it is a generator whose state can be read."""
    kind = type(item)
    for base in (np.random.Generator, np.random.RandomState, np.random.BitGenerator):
        if issubclass(kind, base):
            return f"{base.__name__}({type(_bits_of(item)).__name__})"
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return "Random"
    if issubclass(kind, getattr(sys.modules.get("torch"), "Generator", ())):
        return f"torch({item.device.type})"
    return "rt.random" if item is random_state else None


def can_be_rebuilt(item: Any) -> bool:
    kind = kind_of(item) or ""
    return kind == "Random" or kind.partition("(")[2][:-1] in _BIT_GENERATORS


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "_bit_generator", generator)


def global_generators() -> dict[Path, Any]:
    """Those behind the functions of modules. PyTorch's shuffles a `DataLoader`."""
    found = {"numpy.random": np.random.rand.__self__, "random": random.seed.__self__}  # type: ignore[attr-defined]
    found["rt.random"] = random_state
    if "torch" in sys.modules:
        found["torch"] = sys.modules["torch"].default_generator
    return {("<global>", name): generator for name, generator in found.items()}


def state_of(generator: Any) -> dict[str, Any]:
    state: dict[str, Any] = {"kind": kind_of(generator)}
    if generator is random_state:
        return state | {"words": random_state.host_state()}
    if isinstance(generator, random.Random):
        version, words, spare = generator.getstate()
        return state | {"version": version, "words": np.array(words, np.uint32), "spare": spare}
    if isinstance(generator, np.random.RandomState):
        return state | {"bits": generator.get_state(legacy=False)}
    if not isinstance(bits := _bits_of(generator), np.random.BitGenerator):
        return state | {"bytes": generator.get_state().numpy()}
    seeds = bits.seed_seq  # `spawn` draws from it
    return state | {"bits": bits.state, "seeds": seeds.state if isinstance(seeds, np.random.SeedSequence) else None}


def set_state(generator: Any, state: dict[str, Any]) -> None:
    if generator is random_state:
        random_state.set_host_state(state["words"])
    elif isinstance(generator, random.Random):
        generator.setstate((state["version"], tuple(state["words"].tolist()), state["spare"]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state["bits"])
    elif "bytes" in state:
        generator.set_state(sys.modules["torch"].from_numpy(state["bytes"]))
    else:
        seeds = state["seeds"] and np.random.SeedSequence(**state["seeds"])
        _bits_of(generator).__setstate__((state["bits"], seeds))


def rebuilt(state: dict[str, Any]) -> Any:
    """A new generator in this state."""
    outer, _, inner = state["kind"].removesuffix(")").partition("(")
    if outer == "Random":
        generator: Any = random.Random()
    elif inner in _BIT_GENERATORS and outer in ("Generator", "RandomState", "BitGenerator"):
        bits = getattr(np.random, inner)(0)
        generator = bits if outer == "BitGenerator" else getattr(np.random, outer)(bits)
    else:
        raise ValueError(f"no generator of the kind {state['kind']!r} can be made")
    set_state(generator, state)
    return generator


def states_of(generators: dict[Path, Any]) -> dict[Path, dict[str, Any]]:
    return {name: state_of(generator) for name, generator in generators.items()}


def set_states(generators: dict[Path, Any], states: dict[Path, dict[str, Any]]) -> None:
    """Those whose name and kind match."""
    for name, state in states.items():
        if kind_of(generators.get(name)) == state["kind"]:
            set_state(generators[name], state)


def are_equal(a: Any, b: Any) -> bool:
    """Of two states."""
    if isinstance(a, dict):
        return isinstance(b, dict) and a.keys() == b.keys() and all(are_equal(a[key], b[key]) for key in a)
    return bool(np.array_equal(a, b))
