"""Sizes that are only known at run time, in a normal form, so that equal ones compare equal.

A size is a polynomial in unknown integers, the atoms. A floor division that leaves a remainder
becomes an atom of its own, which is the same atom whenever the same division is made.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

# An expression past these limits becomes an unknown, which bounds the cost of each operation.
_MAX_TERMS = 16
_MAX_DEGREE = 8
_MAX_COEFFICIENT = 2**63


_serial_numbers = itertools.count()


class Atom(int):
    """An unknown integer, identified by a serial number so that it hashes and sorts quickly."""

    origin: tuple[Any, ...]  # the operation and operands that gave it


Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True)
class Symbol:
    """A polynomial in atoms that is not a constant."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: "Size") -> "Size":
        return self if other == 0 else _sum((*self.terms, *_terms(other)))

    def __mul__(self, other: "Size") -> "Size":
        if other == 1:
            return self
        pairs = itertools.product(self.terms, _terms(other))
        return _sum((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs)

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: "Size") -> "Size":
        return self * -1 + other

    def __floordiv__(self, other: "Size") -> "Size":
        return self if other == 1 else _divide(self, other)

    def __rfloordiv__(self, other: "Size") -> "Size":
        return _divide(other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Symbol


class Scaled(NamedTuple):
    """The float `size * factor`."""

    size: Size
    factor: float


def unknown(*origin: Any) -> Symbol:
    """Return a size that equals no other."""
    atom = Atom(next(_serial_numbers))
    atom.origin = origin or ("unknown",)
    return Symbol((((atom,), 1),))


@lru_cache(maxsize=1 << 16)
def result_of(*origin: Any) -> Symbol:
    """Return an unknown that is the same whenever the operation and its operands are."""
    return unknown(*origin)


def origin_of(size: Size) -> tuple[Any, ...]:
    """Return the arguments of `result_of`, if that made this size."""
    match _terms(size):
        case [((atom,), 1)]:
            return atom.origin
    return ("expression",)


def broadcast(a: Size, b: Size) -> Size:
    """Return the size that broadcasting gives. Either operand may turn out to be 1."""
    if b == 1 or a == b or (isinstance(a, int) and a != 1):
        return a
    if a == 1 or isinstance(b, int):
        return b
    operands: set[Size] = set()
    for size in a, b:
        kind, *nested = origin_of(size)
        operands.update(nested[0] if kind == "broadcast" else [size])
    return result_of("broadcast", frozenset(operands)) if len(operands) <= _MAX_TERMS else unknown()


class Equations:
    """Equalities between sizes, and all that follows from adding and scaling them."""

    def __init__(self) -> None:
        self._zeros: dict[Monomial, Symbol] = {}  # expressions that are 0, by their last term

    def add(self, a: Size, b: Size) -> None:
        if isinstance(rest := self._reduced(a - b), Symbol):
            self._zeros[rest.terms[-1][0]] = rest

    def imply(self, a: Size, b: Size) -> bool:
        return self._reduced(a - b) == 0

    def _reduced(self, size: Size) -> Size:
        """Gaussian elimination: each step cancels the last term."""
        while isinstance(size, Symbol) and (zero := self._zeros.get(size.terms[-1][0])):
            size = size * zero.terms[-1][1] - zero * size.terms[-1][1]
        return size


def truncated(number: Scaled) -> Size:
    """Return what a Cast to an integer type gives."""
    top, bottom = number.factor.as_integer_ratio()
    if 0 < top <= 256:  # float32 holds the product with any likely size exactly
        return number.size * top // bottom
    return result_of("scaled", *number)


def factor_of(size: Size, base: Size) -> float | None:
    """Return the f for which `size` is floor(`base` * f), if there is one."""
    kind, *operands = origin_of(size)
    if size == base:
        return 1.0
    if kind == "scaled" and operands[0] == base:
        return operands[1]
    top, bottom = operands if kind == "floor" else (size, 1)
    multiple = top // base if base != 0 else None
    if isinstance(multiple, int) and isinstance(bottom, int) and multiple * base == top:
        factor = multiple / bottom
        return factor if factor > 0 and Fraction(factor) * bottom == multiple else None
    for eighths in range(1, 8 * 8):  # `_divide` has taken the whole part out
        if base * eighths // 8 == size:
            return eighths / 8
    return None


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Symbol) else (((), int(size)),)


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: dict[Monomial, int] = {(): 0}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = sorted(term for term in totals.items() if term[1])
    if not any(monomial for monomial, _ in kept):
        return totals[()]
    if len(kept) > _MAX_TERMS or any(
        len(monomial) > _MAX_DEGREE or abs(n) > _MAX_COEFFICIENT for monomial, n in kept
    ):
        return unknown()
    return Symbol(tuple(kept))


@lru_cache(maxsize=1 << 12)
def _divide(top: Size, bottom: Size) -> Size:
    if isinstance(bottom, Symbol) or bottom <= 0:
        return _exact_quotient(top, bottom) or result_of("floor", top, bottom)
    whole = _sum((monomial, n // bottom) for monomial, n in _terms(top))
    rest = top - whole * bottom
    if isinstance(rest, int):
        return whole
    # floor((floor(a / b) + c) / d) is floor((a + b * c) / (b * d)).
    constant = dict(rest.terms).get((), 0)
    match origin_of(rest - constant):
        case ("floor", inner, int(divisor)) if 0 < divisor * bottom < _MAX_COEFFICIENT:
            rest, bottom = inner + divisor * constant, divisor * bottom
    common = math.gcd(bottom, *(n for monomial, n in _terms(rest) if monomial))
    return whole + result_of(
        "floor", _sum((m, n // common) for m, n in _terms(rest)), bottom // common
    )


def _exact_quotient(top: Size, bottom: Size) -> Size | None:
    """Return `top / bottom`, if that is a polynomial of one term."""
    (monomial, n), (divisor, m) = max(_terms(top), key=_degree), max(_terms(bottom), key=_degree)
    if m == 0:
        return None
    left = Counter(monomial) - Counter(divisor)
    quotient = _sum([(tuple(sorted(left.elements())), n // m)])
    return quotient if quotient * bottom == top else None


def _degree(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0]
