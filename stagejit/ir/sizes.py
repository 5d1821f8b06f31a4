"""Symbolic sizes: polynomials in sizes that are given at run time.

A `Size` stands wherever a shape has an int. Equality is structural, so sizes that differ as polynomials
are different even in a call where they agree. An ordering must follow from the symbols' ranges; during a
trace the `JUDGE` may settle it with a guard, and anywhere else it raises `UndecidedError`.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from itertools import compress, product
from typing import Any, NamedTuple, NoReturn, Protocol

_TYPICAL_SIZE = 256
_MOST_EXPANDED_DEGREE = 4  # expanding a term takes twice as long for each further atom


class UndecidedError(TypeError):
    """The answer depends on the values of the symbols."""


class Judge(Protocol):
    def is_positive(self, size: Size) -> bool:
        """Whether `size` is positive in the call being traced. The answer becomes a guard of the trace."""

    def refuse(self, size: Size) -> NoReturn:
        """Raises, because some code needs this symbolic size as a plain int."""


JUDGE: ContextVar[Judge | None] = ContextVar("judge", default=None)


class Symbol(NamedTuple):
    number: int
    low: int = 2  # 0 and 1 are never symbols, since they change what broadcasting does
    high: float = math.inf

    def __repr__(self) -> str:
        return f"n{self.number}" if self.number >= 0 else "capacity"


class _Quotient(NamedTuple):
    """The floor of a size divided by an int. A polynomial treats it as an atom, like a symbol."""

    dividend: Size
    divisor: int

    def __repr__(self) -> str:
        return f"(({self.dividend!r}) // {self.divisor})"

    @property
    def low(self) -> float:
        return _floor_divide(self.dividend.low, self.divisor)

    @property
    def high(self) -> float:
        return _floor_divide(self.dividend.high, self.divisor)


def _floor_divide(bound: float, divisor: int) -> float:
    return bound if math.isinf(bound) else bound // divisor


_Monomial = tuple[Symbol | _Quotient, ...]


def _terms(value: Any) -> Mapping[_Monomial, int]:
    return value.terms if isinstance(value, Size) else {(): value} if value else {}


def _polynomial(terms: Iterable[tuple[_Monomial, int]]) -> Any:
    totals: dict[_Monomial, int] = {}
    for monomial, factor in terms:
        totals[monomial] = totals.get(monomial, 0) + factor
    totals = {monomial: factor for monomial, factor in totals.items() if factor}
    return Size(totals) if any(totals) else totals.get((), 0)


def _leading(terms: Mapping[_Monomial, int]) -> _Monomial:
    return max(terms, key=lambda monomial: (len(monomial), repr(monomial)))


def _interval(terms: Mapping[_Monomial, float], range_of: Callable[[Any], tuple[float, float]]) -> tuple[float, float]:
    """Bounds a polynomial by interval arithmetic, which sums the least and the greatest value of each term."""
    total_low = total_high = 0.0
    for monomial, factor in terms.items():
        low = high = float(factor)
        for atom in monomial:
            corners = [x * y if x and y else 0 for x in (low, high) for y in range_of(atom)]
            low, high = min(corners), max(corners)
        total_low, total_high = total_low + low, total_high + high
    return total_low, total_high


def _bounds(terms: Mapping[_Monomial, int]) -> tuple[float, float]:
    """A lower and an upper bound of the polynomial.

    Interval arithmetic alone is too loose. It finds that `(n - 2) * (m - 2)` may be negative, since `-2 * n` is least
    where `n * m` is greatest. So the polynomial is also expanded in each atom's distance above its lower bound, which
    leaves such a product with no negative term.
    """
    low, high = _interval(terms, lambda atom: (atom.low, atom.high))
    if not 1 < max(map(len, terms)) <= _MOST_EXPANDED_DEGREE or min(terms.values()) > 0 or max(terms.values()) < 0:
        return low, high
    if any(math.isinf(atom.low) for monomial in terms for atom in monomial):
        return low, high
    shifted: dict[_Monomial, float] = defaultdict(int)
    for monomial, factor in terms.items():
        for kept in product((True, False), repeat=len(monomial)):
            lows = [int(atom.low) for atom, is_kept in zip(monomial, kept) if not is_kept]
            shifted[tuple(compress(monomial, kept))] += factor * math.prod(lows)
    other_low, other_high = _interval(shifted, lambda atom: (0, atom.high - atom.low))
    return max(low, other_low), min(high, other_high)


class Size:
    """A polynomial in symbols, with integer coefficients. Its `repr` is a Python expression in the symbols' names."""

    __slots__ = ("_hash", "high", "low", "terms")

    def __init__(self, terms: Mapping[_Monomial, int]) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))
        self.low, self.high = _bounds(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __repr__(self) -> str:
        ordered = sorted(self.terms.items(), key=lambda term: (-len(term[0]), repr(term[0])))
        products = [[str(factor)] * (factor != 1 or not atoms) + list(map(repr, atoms)) for atoms, factor in ordered]
        return " + ".join("*".join(product) for product in products).replace("+ -", "- ")

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Size | int):
            return NotImplemented
        return _polynomial([*self.terms.items(), *_terms(other).items()]) if other != 0 else self

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, Size | int):
            return NotImplemented
        if other == 1:
            return self
        pairs = [(a + b, x * y) for a, x in self.terms.items() for b, y in _terms(other).items()]
        return _polynomial((tuple(sorted(atoms, key=repr)), factor) for atoms, factor in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        if (exact := exact_quotient(self, other)) is not None:
            return exact
        if not isinstance(other, int) or other <= 0:
            raise UndecidedError(f"({self}) // ({other}) is not a size")
        whole = _polynomial((atoms, factor // other) for atoms, factor in self.terms.items() if factor % other == 0)
        rest = self - whole * other
        return whole + (Size({(_Quotient(rest, other),): 1}) if isinstance(rest, Size) else rest // other)

    def __rfloordiv__(self, other: int) -> int:
        if other != 0:
            raise UndecidedError(f"{other} // ({self}) is not a size")
        return 0

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __gt__(self, other: Any) -> bool:
        return _is_positive(self - other)

    def __ge__(self, other: Any) -> bool:
        return _is_positive(self - other + 1)

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __index__(self) -> int:
        if judge := JUDGE.get():
            judge.refuse(self)
        raise UndecidedError(f"the size {self} is not known until run time")


def _is_positive(value: Any) -> bool:
    if not isinstance(value, Size):
        return value > 0
    if value.low > 0 or value.high <= 0:
        return value.low > 0
    if judge := JUDGE.get():
        return judge.is_positive(value)
    raise UndecidedError(f"the sign of {value} is not known until run time")


def symbol(number: int, low: int = 2, high: float = math.inf) -> Any:
    return Size({(Symbol(number, low, high),): 1})


# The room in the stacks of a loop whose count depends on data. It is no size of a call, so `substitute` and
# `symbols_in` pass it over. `stages/loops/counted_call.py` gives it its value.
CAPACITY = symbol(-1, _TYPICAL_SIZE, _TYPICAL_SIZE)


def exact_quotient(dividend: Any, divisor: Any) -> Any:
    """The quotient of two sizes, or None unless it leaves no remainder for all values of the symbols."""
    if not isinstance(dividend, Size) and not isinstance(divisor, Size):
        return None if dividend % divisor else dividend // divisor
    by, quotient = _terms(divisor), 0
    while dividend != 0:
        terms = _terms(dividend)
        top, bottom = _leading(terms), _leading(by)
        if Counter(bottom) - Counter(top) or terms[top] % by[bottom]:
            return None
        part = _polynomial([(tuple((Counter(top) - Counter(bottom)).elements()), terms[top] // by[bottom])])
        dividend, quotient = dividend - part * divisor, quotient + part
    return quotient


class HoldsSizes:
    """An object that `substitute` and `symbols_in` look into, such as a graph that is a node's attribute."""

    @property
    def symbols(self) -> frozenset[int]:
        raise NotImplementedError

    def with_sizes(self, sizes: Sequence[Any]) -> Any:
        raise NotImplementedError


def substitute(value: Any, sizes: Sequence[Any]) -> Any:
    """`value`, which may nest in tuples and dicts, with each symbol replaced by its item of `sizes`."""
    if isinstance(value, Size):
        return sum(factor * math.prod(substitute(x, sizes) for x in atoms) for atoms, factor in value.terms.items())
    if isinstance(value, Symbol):
        return sizes[value.number] if value.number >= 0 else CAPACITY
    if isinstance(value, _Quotient):
        return substitute(value.dividend, sizes) // value.divisor
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [substitute(item, sizes) for item in value])
    if isinstance(value, HoldsSizes):
        return value.with_sizes(sizes) if value.symbols else value
    return {key: substitute(item, sizes) for key, item in value.items()} if isinstance(value, dict) else value


def symbols_in(value: Any) -> set[int]:
    if isinstance(value, Symbol):
        return {value.number} if value.number >= 0 else set()
    if isinstance(value, HoldsSizes):
        return set(value.symbols)
    items = value.terms if isinstance(value, Size) else value.values() if isinstance(value, dict) else value
    return set().union(*map(symbols_in, items)) if isinstance(value, Size | tuple | dict) else set()


def least(size: Any) -> int:
    return int(max(size.low, 0)) if isinstance(size, Size) else size


def most(size: Any) -> int:
    """The greatest value of a size. Its symbols must have upper bounds."""
    return int(size.high) if isinstance(size, Size) else size


def estimate(size: Any) -> int:
    """A typical value of a size, for heuristics that affect only speed."""
    if not isinstance(size, Size):
        return size
    if math.isinf(size.high) or math.isinf(size.low):
        return max(1, estimate(substitute(size, [_TYPICAL_SIZE] * (max(symbols_in(size)) + 1))))
    return max(1, int(size.low + size.high) // 2)


def evaluator(values: tuple[Any, ...]) -> Callable[[Sequence[int]], tuple[Any, ...]]:
    """Compiles a fast equivalent of `substitute`, for what nests in tuples and dicts. Named tuples become plain."""
    if not (symbols := symbols_in(values)):
        return lambda sizes: values
    constants: list[Any] = []

    def source(value: Any) -> str:
        if isinstance(value, Size) or type(value) is int:
            return repr(value)
        if isinstance(value, tuple) and symbols_in(value):
            return f"({''.join(f'{source(item)}, ' for item in value)})"
        if isinstance(value, dict) and symbols_in(value):
            return f"{{{''.join(f'{source(key)}: {source(item)}, ' for key, item in value.items())}}}"
        constants.append(value)
        return f"constants[{len(constants) - 1}]"

    names = ", ".join(repr(Symbol(number)) for number in range(max(symbols) + 1))
    function = eval(f"lambda {names}, *_: {source(values)}", {"constants": constants})
    return lambda sizes: function(*sizes)
