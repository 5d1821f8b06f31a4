"""Decides whether the tape can answer for a backward pass without running it.

A program can see what depends on what: a gradient is None, or a tensor doesn't require grad. A derivative may depend on
less than its function does, as the fifth of `sin(x) + b * x**4` has lost `b`. But a term with a factor such as `sin(x)`
keeps all of its factors, however often it is differentiated by `x`. We say that the term *lasts* in `x`. A pass is
deferred only if such terms prove that the tape would have found each gradient, and that each would require grad.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import product
from operator import attrgetter, or_
from typing import Any, NoReturn

from stagejit.eager.engine import history
from stagejit.eager.tape import Edge, PrimitiveNode, TapeNode
from stagejit.ir.primitive import Family
from stagejit.ops.arithmetic import integer_power
from stagejit.stages.modes.nodes import CannotDeferError
from stagejit.stages.modes.sweeps import higher_slopes

# The terms that a value certainly has. Each key is the targets in which some terms last, and it maps to the targets on
# which those terms depend. Both are bit sets.
_Terms = dict[int, int]


class DeferredNode(TapeNode):
    """Stands for one gradient of a deferred pass. Any pass that goes through it must be deferred too."""

    __slots__ = ("cotangents", "outputs", "target")

    def __init__(self, target: Edge, outputs: Sequence[Edge | None], cotangents: Sequence[Edge | None]) -> None:
        super().__init__([*outputs, *cotangents])
        self.target, self.outputs, self.cotangents = target, outputs, cotangents

    def backward(self, *_arguments: Any) -> NoReturn:
        raise CannotDeferError


def _summed(terms: Iterable[tuple[int, int]]) -> _Terms:
    total: _Terms = {}
    for lasting, factors in terms:
        total[lasting] = total.get(lasting, 0) | factors
    return total


def _dependence(terms: _Terms) -> int:
    return reduce(or_, terms.values(), 0)


def _has_slope(node: PrimitiveNode, position: int, order: int) -> bool:
    """Whether an elementwise node certainly has a derivative of this order by one operand."""
    if node.operands is None:  # it has been freed
        return False
    dtypes = tuple(x.dtype for x in node.operands)
    return bool(higher_slopes(node.primitive, position, dtypes, tuple(node.attrs.items()))(order)[0].outputs)


class _TermAnalysis:
    def __init__(self, gradients: Sequence[DeferredNode]) -> None:
        nodes = sorted(history(filter(None, gradients[0].edges)), key=attrgetter("order"))
        targets = {node.target for node in (*gradients, *nodes) if type(node) is DeferredNode}
        self.bits = {target: 1 << position for position, target in enumerate(targets)}
        self._known: dict[TapeNode, _Terms] = {}
        for node in nodes:
            if type(node) is DeferredNode:
                self._known[node] = self.of_gradient(node)
            else:  # nothing is certain behind a `Function`, whose backward may give None
                self._known[node] = self._of_operation(node) if type(node) is PrimitiveNode else {}

    def of_edge(self, edge: Edge | None) -> _Terms:
        return _summed([(0, self.bits.get(edge, 0)), *self._known[edge[0]].items()]) if edge else {0: 0}

    def of_gradient(self, node: DeferredNode) -> _Terms:
        bit = self.bits[node.target]
        return _summed(
            (lasting, (factors if lasting & bit else lasting) | _dependence(self.of_edge(cotangent)))
            for output, cotangent in zip(node.outputs, node.cotangents)
            for lasting, factors in self.of_edge(output).items()
            if lasting and factors & bit
        )

    def _of_operation(self, node: PrimitiveNode) -> _Terms:
        primitive, operands = node.primitive, dict(enumerate(map(self.of_edge, node.edges)))
        if len(primitive.linear_in) == 2 or (primitive is integer_power and node.attrs["exponent"] > 1):
            pairs = product(operands[0].items(), operands[len(operands) - 1].items())
            return _summed((a | b, x | y) for (a, x), (b, y) in pairs)
        endless = []  # for each operand in which the node is no polynomial, the targets that it depends on
        if primitive.family is Family.ELEMENTWISE and not primitive.is_linear:
            # The gradient through a step function is zeros that depend on nothing.
            operands = {at: x for at, x in operands.items() if _dependence(x) and _has_slope(node, at, 1)}
            endless = [_dependence(x) for at, x in operands.items() if _has_slope(node, at, 2)]
        everything = reduce(or_, map(_dependence, operands.values()), 0)
        if everything in endless:
            return {everything: everything}
        return _summed([*(term for x in operands.values() for term in x.items()), *((x, everything) for x in endless)])


def can_defer(gradients: Sequence[DeferredNode], create_graph: bool) -> bool:
    """Whether each gradient of one pass is certainly not None, and with `create_graph`, certainly requires grad."""
    analysis = _TermAnalysis(gradients)
    if create_graph:
        return all(map(analysis.of_gradient, gradients))
    reached = reduce(or_, (_dependence(analysis.of_edge(output)) for output in gradients[0].outputs))
    return all(reached & analysis.bits[node.target] for node in gradients)
