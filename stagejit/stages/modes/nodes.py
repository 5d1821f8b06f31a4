"""The nodes that stand for derivatives until a mode has been chosen, and the builder that the passes share."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from stagejit.ir.graph import Graph, Node, Value
from stagejit.ir.primitive import Attrs, Family, Primitive
from stagejit.ir.types import TAPE, Type
from stagejit.ops.arithmetic import mul
from stagejit.ops.shaping import broadcast
from stagejit.stages.modes.operators import Direction
from stagejit.stages.passes import Simplifier

# The tape's work grows exponentially with the order. From this one on, a trace leaves a pass to the compiler.
FIRST_DEFERRED_ORDER = 5


class CannotDeferError(BaseException):
    """A pass or a call that was left to the compiler is needed as the tape would run it, so the trace must start again.

    It may be raised within the user's code, whose handlers must not catch it.
    """


def _cannot_defer(*_operands: Any, **_attrs: Any) -> NoReturn:
    raise CannotDeferError


class _Unexpanded:
    """Says that gradients flow through a node. The node is always replaced before anything differentiates it."""

    def reads(self, *_arguments: Any) -> NoReturn:
        raise AssertionError("a node that stands for a derivative has outlived the choice of mode")

    pull_back = reads


def _first_inputs(count: int, **_attrs: Any) -> Graph:
    values = tuple(Value(TAPE) for _ in range(count))  # inlining doesn't look at their types
    return Graph(values, (), values)


# What the tracer leaves for each backward pass. It is the identity on its first `count` operands, the gradients as the
# tape computed them. The others are the operands of the `gradient` node that would compute the same.
traced_gradient = Primitive(
    "traced_gradient",
    Family.CALL,
    lambda *operands, count, axis: tuple(x.type for x in operands[:count]),
    lambda *arrays, count, axis: arrays[:count],
    _Unexpanded(),
    has_several_results=True,
    inlined=_first_inputs,
)


class BackwardPass(NamedTuple):
    """The operands of a `gradient` node: the gradients by `targets` of the `outputs`, weighted by the `cotangents`.

    If `axis` is not None, the cotangents and the gradients have one more axis there, along which they hold several
    passes over the same outputs. That is how `vmap` makes a Jacobian.
    """

    targets: Sequence[Any]
    outputs: Sequence[Any]
    cotangents: Sequence[Any]
    axis: int | None

    @staticmethod
    def of(operands: Sequence[Value], count: int, axis: int | None) -> "BackwardPass":
        middle = (len(operands) + count) // 2
        return BackwardPass(operands[:count], operands[count:middle], operands[middle:], axis)

    @staticmethod
    def of_node(node: Node) -> "BackwardPass":
        """That of a `gradient` or a `traced_gradient` node."""
        return BackwardPass.of(node.operands[len(node.outputs) * (node.primitive is traced_gradient) :], **node.attrs)

    @property
    def operands(self) -> tuple[Value, ...]:
        return (*self.targets, *self.outputs, *self.cotangents)

    @property
    def attrs(self) -> Attrs:
        return {"count": len(self.targets), "axis": self.axis}

    @property
    def passes(self) -> int:
        return 1 if self.axis is None else self.cotangents[0].shape[self.axis]

    def gradient_type(self, target: Value) -> Type:
        if self.axis is None:
            return target.type
        return Type(target.dtype, (*target.shape[: self.axis], self.passes, *target.shape[self.axis :]))


def _gradient_types(*operands: Value, count: int, axis: int | None) -> tuple[Type, ...]:
    backward = BackwardPass.of(operands, count, axis)
    return tuple(map(backward.gradient_type, backward.targets))


gradient = Primitive("gradient", Family.CALL, _gradient_types, _cannot_defer, _Unexpanded(), has_several_results=True)

# The differential `operator` applied to the first operand. The others are the weights of its terms, from number 1 on.
differential = Primitive(
    "differential", Family.CALL, lambda x, *_weights, operator: x.type, _cannot_defer, _Unexpanded()
)


class TargetBuilder(Simplifier):
    """A simplifying builder that knows which *targets*, the values that gradients are taken by, each value depends on.

    A target is pinned, since the gradient by it depends on exactly which nodes use it.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.targets: dict[int, Value] = {}  # by number
        self.numbers: dict[Value, int] = {}
        self.pinned: set[Value] = set()
        self.positions: dict[Value, int] = {}  # of the node that made each value
        self.after_poles: set[Value] = set()  # those with a target behind an operation whose slope may be infinite
        self.near_targets: set[Value] = set()  # those with no matrix product or selection between them and a target
        self._dependence: dict[Value, int] = {}  # as a bit set of the targets' numbers

    def dependence(self, value: Value) -> int:
        return self._dependence.get(value, 0)

    def depends_on(self, value: Value, target: int) -> bool:
        return bool(self.dependence(value) >> target & 1)

    def seed(self, direction: Direction) -> Value:
        """The tangent of a target in one of its own directions."""
        target = self.targets[direction.target]
        row = np.zeros(target.shape[direction.row_axes :], target.dtype)
        row.flat[direction.column] = 1
        return self(broadcast, row, shape=target.shape)

    def scaled(self, x: Value, coefficient: float) -> Value:
        """`x` times a number that may be a product of the program's constants, and so lie outside the dtype's range."""
        size, limits = abs(coefficient), np.finfo(x.dtype)
        if 0 < size < float(limits.tiny) or float(limits.max) < size < math.inf:
            root = math.sqrt(size)
            return self.scaled(self.scaled(x, root), coefficient / root)
        return self(mul, x, coefficient)

    def node_of(self, value: Value) -> Node | None:
        return self.nodes[self.positions[value]] if value in self.positions else None

    def add_target(self, value: Value, number: int) -> None:
        self.targets[number], self.numbers[value] = value, number
        self._dependence[value] = self.dependence(value) | 1 << number
        self.near_targets.add(value)

    def append(self, primitive: Primitive, operands: tuple[Value, ...], attrs: Attrs) -> Any:
        made, bits = super().append(primitive, operands, attrs), 0
        for operand in operands if primitive.derivative else ():
            bits |= self.dependence(operand)
        for output in primitive.results(made):
            self.positions[output] = len(self.nodes) - 1
            if bits and output.dtype.kind == "f":
                self._dependence[output] = bits
                self._classify(output, primitive, operands)
        return made

    def _classify(self, result: Value, primitive: Primitive, operands: Sequence[Value]) -> None:
        if primitive.has_poles or primitive.family is Family.LIBRARY or not self.after_poles.isdisjoint(operands):
            self.after_poles.add(result)
        is_near = all(x in self.near_targets for x in operands if self.dependence(x))
        if is_near and primitive.family is not Family.CONTRACTION and not primitive.selects:
            self.near_targets.add(result)

    def path(self, ends: Iterable[Value], is_wanted: Callable[[Value], object]) -> list[Node]:
        """The nodes that lead to `ends` through wanted values, in the order in which they run."""
        found: set[int] = set()
        unvisited = list(ends)
        while unvisited:
            value = unvisited.pop()
            if value in self.positions and self.positions[value] not in found and is_wanted(value):
                found.add(self.positions[value])
                unvisited += self.nodes[self.positions[value]].operands
        return [self.nodes[position] for position in sorted(found)]

    def rebuild(
        self,
        graph: Graph,
        targets: dict[Value, int],
        results: Collection[int],
        step: Callable[[Node, list[Any], bool], Sequence[Any]],
    ) -> list[Any]:
        """Interprets `graph`, whose targets and whose outputs at `results` are pinned. `step` is told if a node is."""
        pinned = {*targets, *(graph.outputs[position] for position in results)}
        for value in graph.inputs:
            if value in targets:
                self.add_target(value, targets[value])

        def pinning_step(node: Node, operands: list[Any]) -> Sequence[Any]:
            self.origin = node.origin
            made = step(node, operands, not pinned.isdisjoint(node.outputs))
            for old, new in zip(node.outputs, made):
                if old in pinned:
                    self.pinned.add(new)
                if old in targets:
                    self.add_target(new, targets[old])
            return made

        return self.inline(graph, graph.inputs, pinning_step)

    def copy_node(self, node: Node, operands: Sequence[Value], is_pinned: bool) -> Sequence[Value]:
        return self.copy_pinned(node, operands) if is_pinned else self.copy(node, operands)
