"""Taylor mode: from the power series of a node's operands, along one path, to those of its results.

The *series* of a value lists its Taylor coefficients from order 1 on, so a series of length one is a tangent. A linear
primitive acts on each coefficient, a product convolves two series, and a quotient solves that convolution. Any other
`y = f(x)` satisfies `y' = f'(x) x'`, whose right side is the forward rule. Running that rule on series gives
coefficient k of `y` from lower ones, so the work is polynomial in the order, and no primitive needs another rule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, reduce
from typing import Any

from stagejit.ir.primitive import Apply, Attrs, Primitive, with_typed_numbers
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import add, mul, neg, sub
from stagejit.ops.shaping import broadcast
from stagejit.ops.tangent_masks import MaskCarrier, Tangent, as_tangent
from stagejit.stages.tangent import push_forward, push_masked, result_types

# A coefficient of None is absent, and so are all after it. If the first is absent, the whole series is None.
Series = Sequence[Tangent | None]


def push_series(
    ap: Apply,
    primitive: Primitive,
    series: Sequence[Series | None],
    outputs: Sequence[Any],
    operands: Sequence[Any],
    attrs: Attrs,
    order: int,
) -> Sequence[Series | None]:
    """The series of each result of one node. It reads the same operands and results as `push_forward`, at any order."""
    if order == 1:
        tangents = push_masked(ap, primitive, [x[0] if x else None for x in series], outputs, operands, attrs)
        return [(x,) if x else None for x in tangents]
    arithmetic = _SeriesArithmetic(MaskCarrier(ap))
    given = [x if terms is None else _Lazy(x, [x, *terms]) for x, terms in zip(operands, series)]
    results = arithmetic.extended(primitive, given, outputs, result_types(primitive, operands, attrs), attrs)
    # One order is finished for every result before the next begins, which keeps the recursion shallow.
    found = zip(*[[as_tangent(_coefficient(x, k)) for x in results] for k in range(1, order + 1)])
    kept = [terms if terms[0] else None for terms in found]
    arithmetic.release()
    return kept


class _Lazy:
    """A power series whose coefficients are computed on demand, in order. Coefficient 0 is the value itself."""

    def __init__(self, like: Any, known: list[Any], rule: Callable[[int], Any] | None = None) -> None:
        self.dtype, self.shape, self.known, self.rule = like.dtype, like.shape, known, rule


def _coefficient(x: Any, k: int) -> Any:
    """Anything but a `_Lazy` is constant along the path."""
    if type(x) is not _Lazy:
        return None if k else x
    while len(x.known) <= k:
        assert x.rule is not None
        x.known.append(x.rule(len(x.known)))
    return x.known[k]


class _SeriesArithmetic:
    """An `Apply` whose operands may be series.

    An operation that is applied twice is computed once. That ends the chain of rules that name each other, as those
    of `sin` and `cos` do.
    """

    def __init__(self, ap: Apply) -> None:
        self._ap = ap
        self._made: dict[Any, tuple[Any, Sequence[Any]]] = {}  # each result, and the operands whose ids are its key
        self._lazy: list[_Lazy] = []

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
        key = primitive, *[(x,) if isinstance(x, int | float) else id(x) for x in operands], *attrs.items()
        if key not in self._made:
            made = self._ap(primitive, *[_coefficient(x, 0) for x in operands], **attrs)
            if primitive.derivative is not None and any(type(x) is _Lazy for x in operands):
                values = primitive.results(made)
                results = self.extended(primitive, operands, values, values, attrs)
                made = tuple(results) if primitive.has_several_results else results[0]
            self._made[key] = made, operands
        return self._made[key][0]

    def extended(
        self, primitive: Primitive, operands: Sequence[Any], values: Sequence[Any], types: Sequence[Any], attrs: Attrs
    ) -> list[Any]:
        """The results as series, given their `values`."""
        results = [self._series(type, value) if type.dtype.kind == "f" else value for value, type in zip(values, types)]
        slopes = cache(
            lambda: push_forward(self, primitive, list(map(self._slope, operands)), results, operands, attrs)
        )
        for position, result in enumerate(results):
            if type(result) is not _Lazy:
                continue
            if primitive.is_linear:
                result.rule = partial(self._of_linear, primitive, operands, result, attrs)
            elif primitive.inverts:
                result.rule = partial(self._of_quotient, primitive, operands, result)
            elif primitive.linear_in == (0, 1):
                result.rule = partial(self._of_product, primitive, operands)
            else:
                result.rule = partial(self._of_integral, slopes, position)
        return results

    def release(self) -> None:
        """Breaks the reference cycles between series and their rules, so that the arrays are freed at once."""
        for series in self._lazy:
            series.rule = None
        self._lazy, self._made = [], {}

    def _series(self, like: Any, value: Any, rule: Callable[[int], Any] | None = None) -> _Lazy:
        self._lazy.append(_Lazy(like, [value], rule))
        return self._lazy[-1]

    def _slope(self, x: Any) -> _Lazy | None:
        """The series of the derivative of `x` along the path."""
        first = _coefficient(x, 1)
        return None if first is None else self._series(x, first, lambda k: self._times(_coefficient(x, k + 1), k + 1))

    def _times(self, term: Any, number: float) -> Any:
        return term if term is None or number == 1 else self._ap(mul, term, number)

    def _sum(self, multiply: Callable[[Any, Any], Any], x: Any, y: Any, k: int, start: int = 0) -> Any:
        """The sum of `x[j] * y[k - j]` for j from `start` to k."""
        pairs: Iterable[tuple[Any, Any]] = ((_coefficient(x, j), _coefficient(y, k - j)) for j in range(start, k + 1))
        terms = [multiply(first, second) for first, second in pairs if first is not None and second is not None]
        return reduce(partial(self._ap, add), terms) if terms else None

    def _of_linear(self, primitive: Primitive, operands: Sequence[Any], result: _Lazy, attrs: Attrs, k: int) -> Any:
        terms, values = (
            [_coefficient(x, k) for x in operands],
            [_coefficient(x, 0) for x in with_typed_numbers(operands)],
        )
        return push_forward(self._ap, primitive, terms, [Type(result.dtype, result.shape)], values, attrs)[0]

    def _of_product(self, primitive: Primitive, operands: Sequence[Any], k: int) -> Any:
        return self._sum(partial(self._ap, primitive), operands[0], operands[1], k)

    def _of_quotient(self, primitive: Primitive, operands: Sequence[Any], result: _Lazy, k: int) -> Any:
        """From `divisor * result = dividend`, in whose coefficient k only `result[k]` is unknown."""
        assert primitive.inverts is not None
        ap, step = self._ap, 1 if primitive.linear_in == (0,) else -1  # the direction from the dividend to the divisor
        dividend, divisor = operands[::step]
        rest = _coefficient(dividend, k)
        known = self._sum(partial(primitive.inverts, ap), divisor, result, k, start=1)
        if known is not None:
            rest = ap(neg, known) if rest is None else ap(sub, rest, known)
        if rest is None:
            return None
        term = ap(primitive, *[rest, _coefficient(divisor, 0)][::step])
        return term if term.shape == result.shape else ap(broadcast, term, shape=result.shape)

    def _of_integral(self, slopes: Callable[[], Sequence[Any]], position: int, k: int) -> Any:
        return self._times(_coefficient(slopes()[position], k - 1), 1 / k)
