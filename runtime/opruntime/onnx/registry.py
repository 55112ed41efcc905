"""Which function stands for each ONNX op."""

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

OUTPUT_COUNT = "output_count"  # an adapter with a parameter of this name is told how many outputs its node has


class Adapter:
    def __init__(self, function: Callable[..., Any], since: int, training: bool | None) -> None:
        self.function, self.since, self.training = function, since, training
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters.values()
        self.keywords = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self.takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    @property
    def is_built_in(self) -> bool:
        return str(getattr(self.function, "__module__", "")).startswith("opruntime.")

    def takes(self, attribute: str, value: Any) -> bool:
        """An annotation may limit the values: a `Literal`, a list of those, or `Annotated` with a predicate."""
        if attribute not in self.keywords:
            return self.takes_any_keyword
        annotation = self.keywords[attribute].annotation
        if typing.get_origin(annotation) is typing.Annotated:
            return all(accepts(value) for accepts in annotation.__metadata__ if inspect.isfunction(accepts))
        if typing.get_origin(annotation) is Sequence:
            annotation = typing.get_args(annotation)[0]
        if typing.get_origin(annotation) is not typing.Literal:
            return True
        return all(item in typing.get_args(annotation) for item in (value if isinstance(value, list) else [value]))


_adapters: dict[tuple[str, str], list[Adapter]] = {}


def domain_key(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def register(
    op_type: str, *, domain: str = "", since: int = 1, training: bool | None = None
) -> Callable[[Function], Function]:
    """A decorator that makes a function the adapter of an op, in the models that are loaded from then on.

    The function takes the node's inputs by position, with None for one that is left out, and its attributes
    by name. It returns an array, or a tuple of them. It applies from the opset `since`, and with
    `training=True` or `False` only to models that are loaded so.
    """
    if not isinstance(op_type, str):
        raise TypeError(f'register takes the name of an op, as in @register("Relu"), not {op_type!r}')

    def decorator(function: Function) -> Function:
        _adapters.setdefault((domain_key(domain), op_type), []).append(Adapter(function, since, training))
        return function

    return decorator


def find(domain: str, op_type: str, opset: int, training: bool) -> Adapter | None:
    """A user's adapter wins over ours, then the one for the newest opset, then the one that was registered last."""
    fitting = [
        adapter
        for adapter in reversed(_adapters.get((domain, op_type), ()))
        if adapter.since <= opset and adapter.training in (None, training)
    ]
    return max(fitting, key=lambda a: (not a.is_built_in, a.since, a.training is not None), default=None)
