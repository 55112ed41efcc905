"""Sizes and Python scalars that are known only when a graph runs.

Integer expressions are polynomials over atoms, in one canonical form, and every expression is
interned. So `==` on sizes is structural: it holds only for sizes that are equal on every run, and
it records nothing. To compare sizes by value, use `primitives.dispatch.holds`, which records a guard.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, TypeAlias, Union
from weakref import WeakValueDictionary

Size: TypeAlias = Union[int, "Expr"]
Shape: TypeAlias = tuple[Size, ...]
Monomial: TypeAlias = tuple["Expr", ...]

_serials = count()
_interned: "WeakValueDictionary[Any, Expr]" = WeakValueDictionary()


class Expr:
    """A Python int, float or bool, as `kind` says. The operators are for ints; `call` builds the rest.

    `example` is its value in the traced call, once that has been found.
    """

    __slots__ = ("__weakref__", "example", "kind", "nonnegative", "serial", "symbols")

    def __init__(self, kind: type, symbols: frozenset["Symbol"], nonnegative: bool) -> None:
        self.kind = kind
        self.symbols = symbols
        self.nonnegative = nonnegative
        self.serial = next(_serials)
        self.example: Any = None

    @property
    def late(self) -> bool:
        """Whether the value is known only once some kernel has run."""
        return any(symbol.is_late for symbol in self.symbols)

    def __repr__(self) -> str:
        return _shown(self, _DEEPEST_SHOWN)

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        terms = dict(_terms(self))
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _polynomial(terms)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return self if other == 1 else _multiply(self, other)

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
    """An unknown. A late symbol may have no example yet, and may have an `upper_bound`."""

    __slots__ = ("is_dimension", "is_late", "name", "upper_bound")

    def __init__(self, name: str, example: Any, *, dimension: bool = True, late: bool = False) -> None:
        super().__init__(int if example is None else type(example), frozenset([self]), nonnegative=dimension)
        self.name = name
        self.example = example
        self.is_dimension = dimension
        self.is_late = late
        self.upper_bound: Size | None = None


class Call(Expr):
    __slots__ = ("arguments", "function")

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], kind: type, nonnegative: bool) -> None:
        super().__init__(kind, symbols_of(arguments), nonnegative)
        self.function = function
        self.arguments = arguments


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


_INFIX: dict[Callable[..., Any], str] = {
    operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/", operator.floordiv: "//",
    operator.mod: "%", operator.pow: "**", operator.eq: "==", operator.ne: "!=", operator.lt: "<",
    operator.le: "<=", operator.gt: ">", operator.ge: ">=",
}  # fmt: skip
_serial, _example = operator.attrgetter("serial"), operator.attrgetter("example")
_DEEPEST_SHOWN = 6


def _shown(item: Any, depth: int) -> str:
    if isinstance(item, Symbol):
        return item.name
    if not isinstance(item, Polynomial | Call):
        return repr(item)
    if not depth:
        return "..."
    if isinstance(item, Polynomial):
        return item.spell(lambda atom: _shown(atom, depth - 1))
    arguments = [_shown(argument, depth - 1) for argument in item.arguments]
    if item.function in _INFIX:
        arguments = [
            f"({s})" if isinstance(a, Polynomial) else s for a, s in zip(item.arguments, arguments, strict=True)
        ]
        return f"({f' {_INFIX[item.function]} '.join(arguments)})"
    return f"{item.function.__name__}({', '.join(arguments)})"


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


@lru_cache(maxsize=1024)  # every pass multiplies the same few shapes out
def _multiply(a: Size, b: Size) -> Size:
    terms: dict[Monomial, int] = {}
    for left, left_factor in _terms(a).items():
        for right, right_factor in _terms(b).items():
            monomial = tuple(sorted(left + right, key=_serial))
            terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
    return _polynomial(terms)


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


def from_end(position: int, size: int) -> int:
    return position + size if position < 0 else position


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
    result: Size = math.prod(sizes)
    return result


def atom_count(size: Size) -> int:
    """How long the polynomial is when written out."""
    return sum([1 + len(monomial) for monomial in _terms(size)])


def symbols_of(items: Iterable[Any]) -> frozenset[Symbol]:
    return frozenset().union(*(item.symbols for item in items if isinstance(item, Expr)))


def expressions_in(item: Any) -> list[Expr]:
    """The expressions in nested tuples, such as a node's attributes."""
    found, items = [], [item]
    for part in items:
        if type(part) is int:
            continue
        if isinstance(part, Expr):
            found.append(part)
        elif isinstance(part, tuple):
            items += part
    return found


def parts(expression: Expr) -> list[Expr]:
    if isinstance(expression, Polynomial):
        return [atom for monomial in expression.terms for atom in monomial]
    return [a for a in expression.arguments if isinstance(a, Expr)] if isinstance(expression, Call) else []


def in_order(expressions: Iterable[Expr], is_known: Callable[[Expr], bool]) -> list[Expr]:
    """What has to be computed for these expressions, each after its parts. A long chain meets no recursion limit."""
    found: set[Expr] = set()
    pending = list(expressions)
    while pending:
        expression = pending.pop()
        if expression not in found and not is_known(expression):
            found.add(expression)
            pending += parts(expression)
    return sorted(found, key=_serial)


def evaluate(item: Any, value_of: Callable[[Expr], Any]) -> Any:
    """`item` with numbers for its expressions, in nested tuples too. `value_of` returns None for an unknown."""
    if type(item) is tuple:
        return tuple([evaluate(part, value_of) for part in item])
    if not isinstance(item, Expr):
        return item
    if (known := value_of(item)) is not None:
        return known
    values: dict[Expr, Any] = {}

    def is_known(part: Expr) -> bool:
        values[part] = value_of(part)
        return values[part] is not None

    for part in in_order([item], is_known):
        if isinstance(part, Polynomial):
            values[part] = sum([factor * math.prod([values[a] for a in atoms]) for atoms, factor in part.terms.items()])
        elif isinstance(part, Call):
            values[part] = part.function(*[values[a] if isinstance(a, Expr) else a for a in part.arguments])
        else:
            raise LookupError(f"the size {part} is not known until the graph has run")
    return values[item]


def traced_value(item: Any) -> Any:
    """`item` as it is in the traced call."""
    value = evaluate(item, _example)
    if isinstance(item, Expr) and not item.late:
        item.example = value
    return value


_TYPICAL_SIZE = 64


def _likely(expression: Expr) -> Any:
    return _TYPICAL_SIZE if expression.example is None and isinstance(expression, Symbol) else expression.example


def hint(size: Size) -> int:
    """A likely value of `size`. It may steer speed, never results."""
    if isinstance(size, int):
        return size
    try:
        return int(evaluate(size, _likely))
    except ArithmeticError:
        return _TYPICAL_SIZE


def stride_length(stride: Size) -> int:
    """For putting strides in order. A late size counts as large, since it may be 0 or 1 in the traced call alone."""
    if isinstance(stride, int):
        return abs(stride)
    if stride.late:
        stride = evaluate(stride, lambda e: _TYPICAL_SIZE if e.late and type(e) is not Polynomial else e.example)
    return abs(hint(stride))


def compile_expressions(parameters: Sequence[Expr], results: Sequence[Any]) -> Callable[..., tuple[Any, ...]]:
    """A Python function from the values of `parameters` to the values of `results`."""
    names = {parameter: f"p{index}" for index, parameter in enumerate(parameters)}
    scope: dict[str, Any] = {}
    lines = [f"def evaluate({', '.join(f'p{index}' for index in range(len(parameters)))}):"]

    def name(item: Any) -> str:
        if not isinstance(item, Expr):
            scope[f"c{len(scope)}"] = item
            return f"c{len(scope) - 1}"
        return names[item]

    for item in in_order([item for item in results if isinstance(item, Expr)], names.__contains__):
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
    returned = "".join(f"{name(result)}, " for result in results)
    exec(compile("\n".join([*lines, f"    return ({returned})"]), "<opruntime sizes>", "exec"), scope)
    function: Callable[..., tuple[Any, ...]] = scope["evaluate"]
    return function
