"""What Python's instructions do, as functions. The interpreter applies them, so any of them can be left to the host."""

from collections.abc import Callable
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import Any, NoReturn

EXHAUSTED = object()  # what a `for` loop gets from an iterator that has ended
_MISSING = object()
IS_SEQUENCE, IS_MAPPING, MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 22  # in `type.__flags__`


def builtins_of(scope: dict[str, Any]) -> dict[str, Any]:
    found = scope["__builtins__"]
    return found if type(found) is dict else vars(found)


def load_global(scope: dict[str, Any], name: str) -> Any:
    found = scope.get(name, _MISSING)
    if found is _MISSING and (found := builtins_of(scope).get(name, _MISSING)) is _MISSING:
        raise NameError(f"name {name!r} is not defined", name=name)
    return found


def delete_global(scope: dict[str, Any], name: str) -> None:
    if scope.pop(name, _MISSING) is _MISSING:
        raise NameError(f"name {name!r} is not defined", name=name)


def unbound(name: str, is_free: bool = False) -> NameError:
    problem = f"variable {name!r} where it is not associated with a value"
    if is_free:
        return NameError(f"cannot access free {problem} in enclosing scope", name=name)
    return UnboundLocalError(f"cannot access local {problem}")


def load_cell(cell: CellType, name: str, is_free: bool) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        raise unbound(name, is_free) from None


def store_cell(item: Any, cell: CellType) -> None:
    cell.cell_contents = item


def delete_cell(cell: CellType, name: str, is_free: bool) -> None:
    load_cell(cell, name, is_free)
    del cell.cell_contents


def make_function(code: CodeType, scope: dict[str, Any], names: tuple[str, ...], *parts: Any) -> FunctionType:
    attributes = dict(zip(names, parts, strict=True))
    function = FunctionType(code, scope, closure=attributes.pop("__closure__", None))
    for name, part in attributes.items():
        is_flat = name == "__annotations__" and type(part) is tuple
        setattr(function, name, dict(zip(part[::2], part[1::2], strict=True)) if is_flat else part)
    return function


def make_set(*items: Any) -> set[Any]:
    return set(items)


def make_dict(*keys_and_values: Any) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


def make_dict_with_keys(*values_then_keys: Any) -> dict[Any, Any]:
    return dict(zip(values_then_keys[-1], values_then_keys, strict=False))


def merge_mapping(mapping: dict[Any, Any], more: Any) -> None:
    mapping.update({**more})


def merge_keywords(keywords: dict[str, Any], more: Any) -> None:
    for name, item in {**more}.items():
        if name in keywords:
            raise TypeError(f"got multiple values for keyword argument {name!r}")
        keywords[name] = item


def call_spread(function: Callable[..., Any], arguments: Any, keywords: Any = None) -> Any:
    return function(*arguments, **(keywords or {}))


def unpacked(iterable: Any, before: int, after: int | None) -> tuple[Any, ...]:
    """The values for `before` names, and then for a starred one and `after` more unless that is None."""
    return _unpacker(before, after)(iterable)


@cache
def _unpacker(before: int, after: int | None) -> Callable[[Any], tuple[Any, ...]]:
    """Python's own instruction, whose errors are worded differently in each version."""
    names = [f"item{index}," for index in range(before + (0 if after is None else after + 1))]
    targets = "".join("*" * (index == before) + name for index, name in enumerate(names))
    exec(f"def unpack(items): ({targets}) = items; return ({''.join(names)})", scope := {})  # type: ignore[var-annotated]
    return scope["unpack"]


def has_flag(kind: type, flag: int) -> bool:
    return bool(kind.__flags__ & flag)


def matched(subject: Any, kind: Any, names: tuple[str, ...], count: int) -> Any:
    """Python's own match of a class pattern, for its errors."""
    parts = [f"item{index}," for index in range(count + len(names))]
    patterns = "".join(name + part for name, part in zip([""] * count + [f"{x}=" for x in names], parts, strict=True))
    scope = {"subject": subject, "kind": kind, "found": None}
    exec(f"match subject:\n case kind({patterns}): found = ({''.join(parts)})", scope)
    return scope["found"]


def as_returned(conversion: Callable[[Any], Any], name: str, result: Any) -> Any:
    """What `conversion` makes of this result of the special method `name`, which may be an error."""
    return conversion(type("object", (), {name: lambda *_: result})())


def modulo(a: Any, b: Any) -> Any:
    return a % b  # a Tensor knows by this instruction that it is only being formatted


def modulo_in_place(a: Any, b: Any) -> Any:
    a %= b
    return a


def joined(*texts: str) -> str:
    return "".join(texts)


def special_method(manager: Any, name: str) -> Any:
    kind = type(manager)
    for base in kind.__mro__:
        if name in vars(base):
            method = vars(base)[name]
            return method.__get__(manager, kind) if hasattr(method, "__get__") else method
    raise TypeError(f"{kind.__name__!r} object does not support the context manager protocol")


def exit_with(exit_method: Callable[..., Any], error: BaseException) -> Any:
    return exit_method(type(error), error, error.__traceback__)


def throw(error: Any = EXHAUSTED, cause: Any = EXHAUSTED) -> NoReturn:
    if error is EXHAUSTED:
        raise
    try:
        if cause is EXHAUSTED:
            raise error
        raise error from cause
    finally:
        del error, cause  # or the traceback would hold them


def import_name(level: int, names: Any, scope: dict[str, Any], name: str) -> Any:
    return builtins_of(scope)["__import__"](name, scope, None, names, level)


def import_from(module: Any, name: str) -> Any:
    try:
        return getattr(module, name)
    except AttributeError:
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}", name=module.__name__) from None
