"""Sizes and Python scalars that are known only when a graph runs.

Integer expressions are polynomials over atoms, in one canonical form, and every expression is
interned. So `==` on sizes is structural: it holds only for sizes that are equal on every run, and
it records nothing. To compare sizes by value, use `primitives.dispatch.holds`, which records a guard.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, TypeAlias, Union
from weakref import WeakValueDictionary

Size: TypeAlias = Union[int, "Expr"]
Shape: TypeAlias = tuple[Size, ...]
Monomial: TypeAlias = tuple["Expr", ...]

_serials = count()
_interned: "WeakValueDictionary[Any, Expr]" = WeakValueDictionary()


class Expr:
    """A Python int, float or bool, as `kind` says. The operators are for ints; `call` builds the rest."""

    __slots__ = ("__weakref__", "kind", "nonnegative", "serial", "symbols")

    def __init__(self, kind: type, symbols: frozenset["Symbol"], nonnegative: bool) -> None:
        self.kind = kind
        self.symbols = symbols
        self.nonnegative = nonnegative
        self.serial = next(_serials)

    @property
    def late(self) -> bool:
        """Whether the value is known only once some kernel has run."""
        return any(symbol.is_late for symbol in self.symbols)

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        terms = dict(_terms(self))
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _polynomial(terms)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else _polynomial({m: factor * other for m, factor in _terms(self).items()})
        if not isinstance(other, Expr):
            return NotImplemented
        terms: dict[Monomial, int] = {}
        for left, left_factor in _terms(self).items():
            for right, right_factor in _terms(other).items():
                monomial = tuple(sorted(left + right, key=_serial))
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return _remainder(self, other)

    def __rmod__(self, other: int) -> Size:
        return _remainder(other, self)


class Symbol(Expr):
    """An unknown. `example` is its value in the traced call; a late symbol may have none yet."""

    __slots__ = ("example", "is_dimension", "is_late", "name")

    def __init__(self, name: str, example: Any, *, dimension: bool = True, late: bool = False) -> None:
        super().__init__(int if example is None else type(example), frozenset([self]), nonnegative=dimension)
        self.name = name
        self.example = example
        self.is_dimension = dimension
        self.is_late = late

    def __repr__(self) -> str:
        return self.name


class Call(Expr):
    __slots__ = ("arguments", "function")

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], kind: type, nonnegative: bool) -> None:
        super().__init__(kind, symbols_of(arguments), nonnegative)
        self.function = function
        self.arguments = arguments

    def __repr__(self) -> str:
        if self.function in _INFIX:
            return f"({self.arguments[0]!r} {_INFIX[self.function]} {self.arguments[1]!r})"
        return f"{self.function.__name__}({', '.join(map(repr, self.arguments))})"


class Polynomial(Expr):
    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, int]) -> None:
        atoms = [atom for monomial in terms for atom in monomial]
        super().__init__(int, symbols_of(atoms), min(terms.values()) > 0 and all(a.nonnegative for a in atoms))
        self.terms = terms

    def spell(self, name: Callable[[Expr], str]) -> str:
        return " + ".join(
            "*".join([str(factor)] * (factor != 1 or not monomial) + [name(atom) for atom in monomial])
            for monomial, factor in self.terms.items()
        )

    def __repr__(self) -> str:
        return self.spell(repr)


_INFIX: dict[Callable[..., Any], str] = {
    operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/", operator.floordiv: "//",
    operator.mod: "%", operator.pow: "**", operator.eq: "==", operator.ne: "!=", operator.lt: "<",
    operator.le: "<=", operator.gt: ">", operator.ge: ">=",
}  # fmt: skip
_serial = operator.attrgetter("serial")


def _terms(size: Size) -> Mapping[Monomial, int]:
    if isinstance(size, Polynomial):
        return size.terms
    return {(size,): 1} if isinstance(size, Expr) else {(): int(size)}


def _polynomial(terms: dict[Monomial, int]) -> Size:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if len(terms) <= 1:
        monomial, factor = next(iter(terms.items()), ((), 0))
        if not monomial:
            return factor
        if len(monomial) == 1 and factor == 1 and monomial[0].kind is int:
            return monomial[0]
    key = frozenset(terms.items())
    return _interned.get(key) or _interned.setdefault(key, Polynomial(terms))


def call(function: Callable[..., Any], *arguments: Any, kind: type, nonnegative: bool = False) -> Any:
    """`function(*arguments)` for a pure function whose result always has type `kind`."""
    if not any(isinstance(argument, Expr) for argument in arguments):
        return function(*arguments)
    key = (function, *(a if isinstance(a, Expr) else repr(a) for a in arguments))  # repr tells 1, 1.0 and -0.0 apart
    return _interned.get(key) or _interned.setdefault(key, Call(function, arguments, kind, nonnegative))


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` where that is a whole number on every run, else None."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    remainder, quotient = size, {}
    lead, lead_factor = _leading_term(divisor)
    while remainder != 0:
        monomial, factor = _leading_term(remainder)
        if not lead_factor or factor % lead_factor or any(monomial.count(a) < lead.count(a) for a in lead):
            return None
        rest = list(monomial)
        for atom in lead:
            rest.remove(atom)
        quotient[tuple(rest)] = factor // lead_factor
        remainder = remainder - _polynomial({tuple(rest): factor // lead_factor}) * divisor
    return _polynomial(quotient)


def _leading_term(size: Size) -> tuple[Monomial, int]:
    return max(_terms(size).items(), key=lambda term: (len(term[0]), [atom.serial for atom in term[0]]))


def _floor_divide(size: Size, divisor: Size) -> Size:
    quotient = exact_quotient(size, divisor) if isinstance(divisor, int) else None
    if quotient is not None:
        return quotient
    nonnegative = is_nonnegative(size) and is_nonnegative(divisor)
    result: Size = call(operator.floordiv, size, divisor, kind=int, nonnegative=nonnegative)
    return result


def _remainder(size: Size, divisor: Size) -> Size:
    if isinstance(divisor, int) and exact_quotient(size, divisor) is not None:
        return 0
    result: Size = call(operator.mod, size, divisor, kind=int, nonnegative=is_nonnegative(divisor))
    return result


def is_nonnegative(size: Size) -> bool:
    """Whether `size >= 0` on every run."""
    return size.nonnegative if isinstance(size, Expr) else size >= 0


def maximum(a: Size, b: Size) -> Size:
    if is_nonnegative(a - b) or is_nonnegative(b - a):
        return a if is_nonnegative(a - b) else b
    result: Size = call(max, a, b, kind=int, nonnegative=is_nonnegative(a) or is_nonnegative(b))
    return result


def minimum(a: Size, b: Size) -> Size:
    if is_nonnegative(a - b) or is_nonnegative(b - a):
        return b if is_nonnegative(a - b) else a
    result: Size = call(min, a, b, kind=int, nonnegative=is_nonnegative(a) and is_nonnegative(b))
    return result


def compare(relation: Callable[[Any, Any], bool], a: Any, b: Any) -> bool | Expr:
    """`relation(a, b)` for one of `operator`'s six comparisons: a bool where every run agrees."""
    if all((x.kind if isinstance(x, Expr) else type(x)) is int for x in (a, b)):
        gap = a - b
        if isinstance(gap, int):
            return relation(gap, 0)
        for sign in (1, -1):
            if is_nonnegative(gap * sign - 1) or (is_nonnegative(gap * sign) and relation(sign, 0) == relation(0, 0)):
                return relation(sign, 0)
    result: bool | Expr = call(relation, a, b, kind=bool, nonnegative=True)
    return result


def product(sizes: Iterable[Size]) -> Size:
    result: Size = math.prod(sizes)  # type: ignore[arg-type]
    return result


def symbols_of(items: Iterable[Any]) -> frozenset[Symbol]:
    return frozenset().union(*(item.symbols for item in items if isinstance(item, Expr)))


def expressions_in(item: Any) -> list[Expr]:
    """The expressions in nested tuples, such as a node's attributes."""
    if isinstance(item, tuple):
        return [found for part in item if type(part) is not int for found in expressions_in(part)]
    return [item] if isinstance(item, Expr) else []


def parts(expression: Expr) -> list[Expr]:
    if isinstance(expression, Polynomial):
        return [atom for monomial in expression.terms for atom in monomial]
    return [a for a in expression.arguments if isinstance(a, Expr)] if isinstance(expression, Call) else []


def evaluate(item: Any, value_of: Callable[[Expr], Any]) -> Any:
    """`item` with numbers for its expressions, in nested tuples too. `value_of` returns None for an unknown."""
    if type(item) is tuple:
        return tuple([evaluate(part, value_of) for part in item])
    if not isinstance(item, Expr):
        return item
    if (known := value_of(item)) is not None:
        return known
    if isinstance(item, Polynomial):
        return sum(factor * math.prod(evaluate(monomial, value_of)) for monomial, factor in item.terms.items())
    if isinstance(item, Call):
        return item.function(*evaluate(item.arguments, value_of))
    raise LookupError(f"the size {item} is not known until the graph has run")


_TYPICAL_SIZE = 64


def _example(expression: Expr) -> Any:
    if isinstance(expression, Symbol):
        return _TYPICAL_SIZE if expression.example is None else expression.example
    return None


def hint(size: Size) -> int:
    """A likely value of `size`. It may steer speed, never results."""
    if isinstance(size, int):
        return size
    try:
        return int(evaluate(size, _example))
    except ArithmeticError:
        return _TYPICAL_SIZE


def compile_expressions(parameters: Sequence[Expr], results: Sequence[Any]) -> Callable[..., tuple[Any, ...]]:
    """A Python function from the values of `parameters` to the values of `results`."""
    names = {parameter: f"p{index}" for index, parameter in enumerate(parameters)}
    scope: dict[str, Any] = {}
    lines = [f"def evaluate({', '.join(f'p{index}' for index in range(len(parameters)))}):"]

    def name(item: Any) -> str:
        if not isinstance(item, Expr):
            scope[f"c{len(scope)}"] = item
            return f"c{len(scope) - 1}"
        if item not in names:
            if isinstance(item, Polynomial):
                source = item.spell(name)
            elif isinstance(item, Call) and item.function in _INFIX:
                source = f" {_INFIX[item.function]} ".join(map(name, item.arguments))
            elif isinstance(item, Call):
                source = f"{name(item.function)}({', '.join(map(name, item.arguments))})"
            else:
                raise LookupError(f"the size {item} is not among the parameters")
            names[item] = f"v{len(lines)}"
            lines.append(f"    {names[item]} = {source}")
        return names[item]

    returned = "".join(f"{name(result)}, " for result in results)
    exec(compile("\n".join([*lines, f"    return ({returned})"]), "<opruntime sizes>", "exec"), scope)
    function: Callable[..., tuple[Any, ...]] = scope["evaluate"]
    return function
