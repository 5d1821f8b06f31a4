"""Replaces each backward pass that forward sweeps can do by the derivatives that it asks for, still as formulas."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stagejit.ir.graph import Graph, Node, Value
from stagejit.ir.layout import Span, along
from stagejit.ir.primitive import Family
from stagejit.ir.types import Shape
from stagejit.ops.arithmetic import add, copy, mul
from stagejit.ops.movement import sliced
from stagejit.ops.shaping import reshaped, sum_
from stagejit.stages.activity import reads_of
from stagejit.stages.modes.columns import (
    MOST_ENTRIES,
    ColumnAlgebra,
    Columns,
    Formula,
    formulas,
    guarded_values,
    same_in_every_row,
)
from stagejit.stages.modes.nodes import BackwardPass, TargetBuilder, gradient
from stagejit.stages.modes.operators import Direction, Term
from stagejit.stages.modes.rows import Obstacle, RowAnalysis, Rows, describe
from stagejit.stages.passes import remove_dead_code

# Each column and each cotangent has its own nodes in the graph, so more would be slow to compile.
_MOST_COLUMNS, _MOST_COLUMNS_WITHOUT_ROWS, _MOST_PASSES = 256, 64, 64
_MOST_PICKED = 8  # the columns of an output that a constant cotangent may pick one by one


class _StaysReverseError(Exception):
    """The message says why."""


class Choice(NamedTuple):
    """What became of one `gradient` node."""

    refusal: str | None  # why it stays in reverse
    row_shape: Shape = ()
    columns: int = 0
    is_of_formulas: bool = False  # whether it differentiates nothing but the target's function and its derivatives
    reverse_sweeps: int = 0  # an estimate of what it would cost in reverse


class Formulated(NamedTuple):
    graph: Graph
    targets: dict[Value, int]
    choices: dict[int, Choice]  # by the `id` of the original node


class _Formulator:
    def __init__(self, graph: Graph, results: Collection[int], refusals: dict[int, str]) -> None:
        self.builder = TargetBuilder(graph)
        self.algebra = ColumnAlgebra(self.builder, guarded_values(graph, results))
        self.choices: dict[int, Choice] = {}
        self._refusals = refusals
        self._analyses: dict[tuple[int, int], RowAnalysis] = {}
        self._repeats: dict[BackwardPass, tuple[Sequence[Any], Choice]] = {}

    def step(self, node: Node, operands: list[Any], is_pinned: bool) -> Sequence[Any]:
        builder, algebra = self.builder, self.algebra
        has_columns = any(isinstance(x, Columns) for x in operands)
        if has_columns and not is_pinned and len(node.outputs) == 1 and (result := algebra.applied(node, operands)):
            return [result]
        values = tuple(map(algebra.value, operands))
        if node.primitive is not gradient:
            return builder.copy_node(node, values, is_pinned)
        backward = BackwardPass.of(values, **node.attrs)
        if backward not in self._repeats:
            self._repeats[backward] = self._gradients(node, backward)
            self.choices[id(node)] = self._repeats[backward][1]
        results, choice = self._repeats[backward]
        self.choices.setdefault(id(node), choice._replace(reverse_sweeps=0))
        return [builder.append(copy, (algebra.value(x),), {}) for x in results] if is_pinned else results

    def _gradients(self, node: Node, backward: BackwardPass) -> tuple[Sequence[Any], Choice]:
        try:
            if id(node) in self._refusals:
                raise _StaysReverseError(self._refusals[id(node)])
            found = [self._by_target(backward, target) for target in backward.targets]
        except _StaysReverseError as refusal:
            return self.builder.copy(node, backward.operands), Choice(str(refusal))
        atoms = [atom for x in found for formula in x.entries.flat for atom in formula.terms]
        is_of_formulas = not self._holds_derivatives({atom.value for atom in atoms})
        order = max((len(atom.partial) for atom in atoms), default=1) + (not is_of_formulas)
        columns = sum(x.entries.size for x in found) // backward.passes
        return found, Choice(None, found[0].row_shape, columns, is_of_formulas, backward.passes * 2 ** (order - 1))

    def _holds_derivatives(self, values: Collection[Value]) -> bool:
        return any(node.family is Family.CALL for node in self.builder.path(values, self.builder.dependence))

    def _by_target(self, backward: BackwardPass, target: Value) -> Columns:
        """Tries the ways to see the target as rows, from the fewest columns to the most."""
        producer, shape = self.builder.node_of(target), target.shape
        if producer and producer.primitive.derivative and reads_of(producer, (True,) * len(producer.operands))[0]:
            raise _StaysReverseError(f"its target is the result of {describe(producer)}, whose own rule reads that")
        if not isinstance(backward.passes, int) or not 0 < backward.passes <= _MOST_PASSES or 0 in shape:
            raise _StaysReverseError(f"it has a batch of {backward.passes} cotangents, or an empty target")
        refusal = _StaysReverseError("a row of its target has too many columns")
        for row_axes in reversed(range(len(shape) + 1)):
            columns = math.prod(shape[row_axes:])
            most = _MOST_COLUMNS if row_axes else _MOST_COLUMNS_WITHOUT_ROWS
            if not isinstance(columns, int) or columns > most or columns * backward.passes > MOST_ENTRIES:
                break
            if (row_axes and 1 in (shape[0], shape[row_axes - 1])) or 0 < (backward.axis or 0) < row_axes:
                continue
            key = self.builder.numbers[target], row_axes
            if key not in self._analyses:
                self._analyses[key] = RowAnalysis(self.builder, *key)
            try:
                return self._columns(backward, target, self._analyses[key])
            except _StaysReverseError as error:
                refusal = error
        raise refusal

    def _columns(self, backward: BackwardPass, target: Value, analysis: RowAnalysis) -> Columns:
        row_axes, axis, passes = analysis.row_axes, backward.axis, []
        directions = [Direction(analysis.target, row_axes, column) for column in range(analysis.columns)]
        for number in range(backward.passes):
            cotangents = [x if axis is None else self._taken(x, axis, number) for x in backward.cotangents]
            entries = [Formula()] * len(directions)
            for value, cotangent in self._down_to_rows(analysis, backward.outputs, cotangents).items():
                terms = self._contracted(analysis, value, cotangent, directions, target.dtype)
                entries = [x + y for x, y in zip(entries, terms)]
            passes.append(formulas(entries, (1,) * row_axes + target.shape[row_axes:]))
        start = int(axis == 0 and row_axes > 0)
        table = passes[0] if axis is None else np.stack(passes, axis)
        return Columns(backward.gradient_type(target), range(start, start + row_axes), table)

    def _taken(self, x: Value, axis: int, position: int) -> Value:
        part = sliced(self.builder, x, along(x.shape, axis, Span(position, 1)))
        return reshaped(self.builder, part, x.shape[:axis] + x.shape[axis + 1 :])

    def _down_to_rows(
        self, analysis: RowAnalysis, outputs: Sequence[Value], cotangents: Sequence[Value]
    ) -> dict[Value, Value]:
        """Takes the cotangents back, in reverse, through the sums and means that end the outputs.

        Gives the values with independent rows at which they arrive, each with its cotangent.
        """
        builder, pending = self.builder, dict[Value, Value]()

        def accumulate(value: Value, term: Value | None) -> None:
            if term is not None and analysis.is_active(value):
                pending[value] = builder(add, pending[value], term) if value in pending else term

        for output, cotangent in zip(outputs, cotangents):
            accumulate(output, cotangent)
        mixed = builder.path(outputs, lambda x: analysis.is_active(x) and isinstance(analysis.of(x), Obstacle))
        for node in reversed(mixed):
            needed = tuple(map(analysis.is_active, node.operands))
            obstacle = analysis.of(next(filter(analysis.is_active, node.outputs)))
            assert isinstance(obstacle, Obstacle)
            if not obstacle.mixes_rows or not _is_linear(node, needed):
                raise _StaysReverseError(obstacle.reason)
            if node.output in pending:
                assert node.primitive.derivative is not None
                given = [pending.pop(node.output)]
                terms = node.primitive.derivative.pull_back(
                    builder, given, node.outputs, node.operands, needed, node.attrs
                )
                for operand, term in zip(node.operands, terms):
                    accumulate(operand, term)
        return pending

    def _contracted(
        self, analysis: RowAnalysis, value: Value, cotangent: Value, directions: Sequence[Direction], dtype: np.dtype
    ) -> list[Formula]:
        """For each direction, the sum over one row of `cotangent` times the derivative of `value`."""
        builder, found = self.builder, analysis.of(value)
        assert isinstance(found, Rows)
        if value.dtype != dtype:
            raise _StaysReverseError(f"it is the gradient of {value.dtype} values by a {dtype} target")
        total = partial(self._row_sums, found, analysis.row_shape)
        if analysis.is_active(cotangent):
            slopes = [self.algebra.differential(value, (Term((each,)),)) for each in directions]
            return [Formula.of(total(builder(mul, cotangent, slope))) for slope in slopes]
        formula = self._picked(analysis, value, found, cotangent) or Formula.of(total(builder(mul, cotangent, value)))
        return [self.algebra.derivative(formula, each) for each in directions]

    def _picked(self, analysis: RowAnalysis, value: Value, rows: Rows, cotangent: Value) -> Formula | None:
        """The weighted sum of the columns of `value` as a formula, if the weights are constants."""
        builder, shape = self.builder, value.shape
        row_axes = rows.axes(shape) if analysis.row_axes else range(0)
        weights = same_in_every_row(builder, cotangent, shape, row_axes)
        if weights is None or shape[row_axes.start : row_axes.stop] != analysis.row_shape:
            return None
        places = [tuple(place) for place in np.argwhere(weights).tolist()]
        known = self.algebra.formulas_of.get(value)
        if known and known.row_axes == row_axes and value not in builder.pinned:
            return sum((known.entries[place] * weights[place] for place in places), Formula())
        if len(places) > _MOST_PICKED:
            return None
        return sum((Formula.of(self.algebra.column(value, row_axes, at)) * weights[at] for at in places), Formula())

    def _row_sums(self, rows: Rows, row_shape: Shape, x: Value) -> Value:
        if rows != (1, 1):
            x = self.builder(
                sum_, reshaped(self.builder, x, (rows.before, math.prod(row_shape), rows.after)), axes=(0, 2)
            )
        return reshaped(self.builder, x, row_shape)


def _is_linear(node: Node, needed: Sequence[bool]) -> bool:
    """Whether the node is linear in the `needed` operands, and starts no mask."""
    primitive, positions = node.primitive, [at for at, flag in enumerate(needed) if flag]
    return not primitive.selects and (
        primitive.is_linear or (len(positions) == 1 and positions[0] in primitive.linear_in)
    )


def formulate(
    graph: Graph, targets: dict[Value, int], results: Collection[int], refusals: dict[int, str]
) -> Formulated:
    """`graph` with `differential` nodes in place of `gradient` nodes, but for those whose `id` is in `refusals`."""
    formulator = _Formulator(graph, results, refusals)
    builder = formulator.builder
    outputs = [formulator.algebra.value(x) for x in builder.rebuild(graph, targets, results, formulator.step)]
    return Formulated(remove_dead_code(builder.finish(outputs)), builder.numbers, formulator.choices)
