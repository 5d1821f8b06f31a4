"""Taylor mode: the partial derivatives of a graph's values, as more nodes of the same graph.

Each partial derivative of each value is built once, from those of the node's operands. So the work is polynomial in
the order, where nesting first derivatives would double it with each order.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cache, lru_cache, partial, reduce
from typing import Any

import numpy as np

from stagejit.ir.graph import Constant, Graph, Node, Value
from stagejit.ir.primitive import Family, Primitive
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import add, copy, mul, sub
from stagejit.ops.shaping import broadcast, constant_of, reshaped
from stagejit.stages.modes.nodes import TargetBuilder
from stagejit.stages.modes.operators import Direction, MultiIndex, Operator, Term, composed, factored, joined, splits
from stagejit.stages.modes.rows import Obstacle, RowAnalysis
from stagejit.stages.modes.support import Supports
from stagejit.stages.passes import remove_dead_code
from stagejit.stages.tangent import NoForwardRuleError, push_forward

# A sum of products of values, as the coefficient of each product. A product's factors are in the graph's order.
Polynomial = dict[tuple[Value, ...], float]
# A computation that yields each derivative which it needs and is sent that, so that a deep graph needs no deep stack.
# None is a derivative that is zero by the graph's structure.
Steps = Generator[tuple[Value, Operator], Value | None, Any]

_MOST_OPEN_TERMS = 4  # a longer polynomial is computed, and not multiplied out further


def _partial(index: MultiIndex) -> Operator:
    return (Term(index),)


class TaylorSweeps:
    """Adds derivatives to `builder`. The partials in `separate` are never collapsed into a sum with others."""

    def __init__(self, builder: TargetBuilder, separate: Iterable[MultiIndex] = (), is_local: bool = False) -> None:
        self._builder, self._separate, self._is_local = builder, frozenset(separate), is_local
        self._known: dict[tuple[Value, Operator], Value | None] = {}
        self._bells: dict[tuple[Value, MultiIndex, int], Polynomial] = {}
        self._names: dict[Value, tuple[Value, Operator]] = {}
        self._supports, self._rows_of = Supports(builder), cache(partial(RowAnalysis, builder))
        self.weights: dict[int, Value] = {}  # that the operators' terms refer to

    def derivative(self, value: Value, operator: Operator) -> Value | None:
        stack: list[tuple[Any, Steps]] = [(None, self._in_sweeps(value, operator))]
        answer: Value | None = None
        origin = self._builder.origin
        while stack:
            request, steps = stack[-1]
            node = request and self._builder.node_of(request[0])
            self._builder.origin = node.origin if node else origin
            try:
                needed = steps.send(answer)
            except StopIteration as done:
                stack.pop()
                answer = self._known[request] = None if self._is_zero(done.value) else done.value
            else:
                answer = self._known.get(needed)
                if needed not in self._known:
                    stack.append((needed, self._swept(*needed)))
        return answer

    def named(self, result: Value, value: Value, operator: Operator) -> Value:
        """A copy of `result`, which is `operator` applied to `value`. Its derivatives come from those of `value`."""
        name = self._builder.append(copy, (result,), {})
        if not any(term.weight for term in operator):
            self._names[name] = value, operator
        return name

    def _is_zero(self, value: Value | None) -> bool:
        return value is None or ((array := constant_of(self._builder, value)) is not None and not array.any())

    # Sums of products

    def _times(self, polynomial: Polynomial, factor: Value) -> Polynomial:
        def order(x: Value) -> tuple[bool, int]:
            """Factors that all rows share come first, so that their product is computed once."""
            return self._builder.producer(x, broadcast) is None, self._builder.positions.get(x, -1)

        return {tuple(sorted((*factors, factor), key=order)): x for factors, x in polynomial.items()}

    def _scaled(self, polynomial: Polynomial, term: Term, value: Value, direction: Direction) -> Polynomial:
        """Multiplies a part of a derivative of `value` by the term's coefficient and weight."""
        polynomial = {factors: x * term.coefficient for factors, x in polynomial.items()}
        if not term.weight or not polynomial:
            return polynomial
        builder, weight, shape = self._builder, self.weights[term.weight], value.shape
        if weight.shape == () or weight.shape == shape:
            return self._times(polynomial, weight)
        rows = self._rows_of(direction.target, direction.row_axes).of(value)
        if isinstance(rows, Obstacle):
            raise NoForwardRuleError(rows.reason)
        axes, count = rows.axes(shape), math.prod(weight.shape)
        if math.prod(shape[axes.start : axes.stop]) == count:
            small = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
            return self._times(polynomial, reshaped(builder, weight, small))
        spread = builder(broadcast, reshaped(builder, weight, (count, 1)), shape=(rows.before, count, rows.after))
        return self._times(polynomial, reshaped(builder, spread, shape))

    def _computed(self, polynomial: Polynomial) -> Value | None:
        builder, total = self._builder, None
        by_coefficient: dict[float, list[Value]] = defaultdict(list)
        for factors, coefficient in polynomial.items():
            if coefficient:
                by_coefficient[coefficient].append(reduce(partial(builder, mul), factors))
        for coefficient, terms in sorted(by_coefficient.items(), key=lambda item: item[0] < 0):
            term = reduce(partial(builder, add), terms)
            if total is None:
                total = builder.scaled(term, coefficient)
            else:
                total = builder(add if coefficient > 0 else sub, total, builder.scaled(term, abs(coefficient)))
        return total

    # One derivative of one value

    def _in_sweeps(self, value: Value, operator: Operator) -> Steps:
        """Splits the operator into its separate partials and one collapsed sum."""
        parts: list[Operator] = [(term,) for term in operator if term.partial in self._separate]
        parts.append(tuple(term for term in operator if term.partial not in self._separate))
        total: Polynomial = {}
        for factor, part in map(factored, filter(None, parts)):
            if (found := (yield value, part)) is not None:
                found = self.named(found, value, part) if factor.weight else found
                _add(total, self._scaled({(found,): 1.0}, factor, value, part[0].partial[0]))
        return self._computed(total)

    def _swept(self, value: Value, operator: Operator) -> Steps:
        builder = self._builder
        present = tuple(x for x in operator if all(builder.depends_on(value, each.target) for each in x.partial))
        if present != operator:
            return (yield from self._in_sweeps(value, present))
        if value in self._names:
            inner, applied = self._names[value]
            return (yield from self._in_sweeps(inner, composed(applied, operator)))
        own = builder.numbers.get(value)
        if moving := [term for term in operator if any(each.target == own for each in term.partial)]:
            rest = yield from self._in_sweeps(value, tuple(x for x in operator if x not in moving))
            total: Polynomial = {(rest,): 1.0} if rest else {}
            for term in moving:  # a target moves linearly in its own directions
                if len(term.partial) == 1:
                    _add(total, self._scaled({(builder.seed(*term.partial),): 1.0}, term, value, *term.partial))
            return self._computed(total)
        node = builder.node_of(value)
        assert node is not None
        found = yield from self._by_rule(node, value, operator)
        may_be_sparse = value in builder.after_poles or value in builder.near_targets
        if found and may_be_sparse and not node.primitive.is_linear and not self._is_local:
            return self._supports.cleared(found, value, [term.partial for term in operator])
        return found

    def _by_rule(self, node: Node, value: Value, operator: Operator) -> Steps:
        builder, primitive = self._builder, node.primitive
        bits = sum({1 << each.target for term in operator for each in term.partial})
        active = [at for at, x in enumerate(node.operands) if builder.dependence(x) & bits]
        higher = tuple(term for term in operator if len(term.partial) > 1)
        is_linear = not higher or primitive.is_linear or (len(active) == 1 and active[0] in primitive.linear_in)
        is_elementwise = node.family is Family.ELEMENTWISE and len(node.outputs) == 1
        if not (is_linear or is_elementwise or node.family is Family.CONTRACTION):
            return (yield from self._by_nesting(node, value, operator))
        # The highest derivatives of the operands enter as tangents do. Products of lower ones are added to that.
        tangents = []
        for x in node.operands:
            tangents.append((yield x, operator) if builder.dependence(x) & bits else None)
        pushed = push_forward(builder, primitive, tangents, node.outputs, node.operands, node.attrs)
        terms = [pushed[node.outputs.index(value)]]
        if is_linear:
            pass
        elif not is_elementwise:
            terms.append((yield from self._by_product_rule(node, higher)))
        elif primitive.inverts:
            terms.append((yield from self._by_quotient_rule(node, higher)))
        elif len(active) == 1 and not self._is_local:
            terms += yield from self._by_higher_slopes(node, active[0], higher)
        else:
            terms.append((yield from self._by_varying_slopes(node, active, higher)))
        present = [term for term in terms if term is not None]
        return builder(broadcast, reduce(partial(builder, add), present), shape=value.shape) if present else None

    def _by_product_rule(self, node: Node, operator: Operator) -> Steps:
        """Leibniz's rule for a matrix product, without the two terms that leave one operand as it is."""
        total: Polynomial = {}
        for term in operator:
            for first, second, ways in splits(term.partial)[1:-1]:
                x, y = (yield node.operands[0], _partial(first)), (yield node.operands[1], _partial(second))
                if x is not None and y is not None:
                    product = self._builder(node.primitive, x, y)
                    _add(total, self._scaled({(product,): ways}, term, node.output, first[0]))
        return self._computed(total)

    def _by_quotient_rule(self, node: Node, operator: Operator) -> Steps:
        """Leibniz's rule for `divisor * quotient = dividend`, solved for the quotient's highest derivative.

        Each term is about as large as the dividend. Faà di Bruno's formula would take powers of the divisor's
        derivatives, which overflow in the tails of `1 / (1 + exp(x))` long before the tape does.
        """
        total: Polynomial = {}
        divisor = node.operands[1]
        for term in operator:
            for first, second, ways in splits(term.partial)[1:-1]:
                x, y = (yield divisor, _partial(first)), (yield node.output, _partial(second))
                if x is not None and y is not None:
                    _add(total, self._scaled(self._times({(x,): -ways}, y), term, node.output, first[0]))
        found = self._computed(total)
        return found and self._builder(node.primitive, found, divisor)

    def _by_varying_slopes(self, node: Node, active: Sequence[int], operator: Operator) -> Steps:
        """One direction gives each slope times an operand's tangent, and Leibniz's rule takes the others of that."""
        total: Polynomial = {}
        for position in active:
            if (slope := self._slope(node, position, 1)) is None:
                continue
            for term in operator:
                index = term.partial
                for first, second, ways in splits(index[1:])[1:]:
                    if (x := (yield node.operands[position], _partial(joined(index[:1], second)))) is None:
                        continue
                    if (y := (yield slope, _partial(first))) is not None:
                        _add(total, self._scaled(self._times({(x,): ways}, y), term, node.output, index[0]))
        return self._computed(total)

    def _by_higher_slopes(self, node: Node, position: int, operator: Operator) -> Steps:
        """Faà di Bruno's formula: the function's higher derivatives, times Bell polynomials in those of its operand."""
        terms = []
        for order in range(2, max(len(term.partial) for term in operator) + 1):
            if (slope := self._slope(node, position, order)) is None:
                break
            total: Polynomial = {}
            for term in operator:
                bell = yield from self._bell(node.operands[position], term.partial, order)
                _add(total, self._scaled(bell, term, node.output, term.partial[0]))
            if (factor := self._computed(total)) is not None:
                terms.append(self._builder(mul, slope, factor))
        return terms

    def _bell(self, x: Value, index: MultiIndex, factors: int) -> Steps:
        """The sum, over the ways to share the directions among this many derivatives of `x`, of their product."""
        if (x, index, factors) not in self._bells:
            total: Polynomial = {}
            for first, rest, ways in splits(index[1:]):
                if len(rest) < factors - 1 or (rest and factors == 1):
                    continue
                if (own := (yield x, _partial(joined(index[:1], first)))) is not None:
                    others = (yield from self._bell(x, rest, factors - 1)) if rest else {(): 1.0}
                    _add(total, self._times(others, own), ways)
            if len(total) > _MOST_OPEN_TERMS and (computed := self._computed(total)):
                total = {(computed,): 1.0}
            self._bells[x, index, factors] = total
        return self._bells[x, index, factors]

    def _by_nesting(self, node: Node, value: Value, operator: Operator) -> Steps:
        """For any other operation: its first derivative is a part of the graph, which has derivatives in turn."""
        total: Polynomial = {}
        for term in operator:
            index = term.partial
            first, tangents = _partial(index[:1]), []
            for x in node.operands:
                tangent = yield x, first
                tangents.append(tangent and self.named(tangent, x, first))
            pushed = push_forward(self._builder, node.primitive, tangents, node.outputs, node.operands, node.attrs)
            found = pushed[node.outputs.index(value)]
            if found is not None and (len(index) == 1 or (found := (yield found, _partial(index[1:]))) is not None):
                _add(total, self._scaled({(found,): 1.0}, term, value, index[0]))
        return self._computed(total)

    def _slope(self, node: Node, position: int, order: int) -> Value | None:
        """A derivative of an elementwise function by one operand."""
        builder = self._builder
        if order == 1:
            ones = [Constant(np.ones((), x.dtype)) if at == position else None for at, x in enumerate(node.operands)]
            return push_forward(builder, node.primitive, ones, node.outputs, node.operands, node.attrs)[0]
        dtypes = tuple(x.dtype for x in node.operands)
        graph, result = higher_slopes(node.primitive, position, dtypes, tuple(node.attrs.items()))(order)

        def step(inner: Node, operands: list[Value]) -> Sequence[Value]:
            return (
                node.outputs if inner.output is result else builder.copy(inner._replace(origin=node.origin), operands)
            )

        return builder.inline(graph, node.operands, step)[0] if graph.outputs else None


def _add(total: Polynomial, polynomial: Polynomial, factor: float = 1.0) -> None:
    for factors, coefficient in polynomial.items():
        total[factors] = total.get(factors, 0.0) + factor * coefficient


@lru_cache(maxsize=256)
def higher_slopes(
    primitive: Primitive, position: int, dtypes: tuple[np.dtype, ...], attrs: tuple[tuple[str, Any], ...]
) -> Callable[[int], tuple[Graph, Value]]:
    """For an order, the graph of that derivative on scalars, and the function's own result within it.

    It is found apart from the user's graph, where the operand might be merged with what it was computed from.
    """

    @lru_cache(maxsize=32)
    def of_order(order: int) -> tuple[Graph, Value]:
        builder = TargetBuilder(Graph(tuple(Value(Type(dtype, ())) for dtype in dtypes), (), ()))
        builder.add_target(builder.inputs[position], 0)
        result = builder.append(primitive, tuple(builder.inputs), dict(attrs))
        found = TaylorSweeps(builder, is_local=True).derivative(result, _partial((Direction(0, 0, 0),) * order))
        return remove_dead_code(builder.finish([found] if found else [])), result

    return of_order
