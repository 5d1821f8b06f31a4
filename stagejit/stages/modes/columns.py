"""Gradients whose columns are kept as formulas, so that only those which are used are computed, and sums collapse."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from stagejit.ir.evaluation import evaluate_quietly
from stagejit.ir.graph import Graph, Node, Value
from stagejit.ir.layout import Span
from stagejit.ir.primitive import Family
from stagejit.ir.types import Shape, Type
from stagejit.ops.arithmetic import add, mul, stop_gradient
from stagejit.ops.movement import concatenate, permuted, sliced
from stagejit.ops.shaping import broadcast, constant_of, filled, reshaped
from stagejit.stages.modes.nodes import TargetBuilder, differential, gradient
from stagejit.stages.modes.operators import Direction, MultiIndex, Operator, Term, joined, operator_of
from stagejit.stages.modes.rows import Rows, rows_of_result

MOST_ENTRIES = 4096  # of one row
_MOST_WEIGHTS = 256  # each has its own nodes in the graph


class Atom(NamedTuple):
    """A partial derivative of `value`, times any `weight`. Both have one number for each row."""

    value: Value
    partial: MultiIndex = ()
    weight: Value | None = None
    is_stopped: bool = False  # whether the partial derivative is cut off from gradients. The weight never is.


class Formula:
    """One number for each row, as a sum of atoms with their coefficients."""

    def __init__(self, terms: Iterable[tuple[Atom, float]] = ()) -> None:
        self.terms: dict[Atom, float] = {}
        for atom, coefficient in terms:
            self.terms[atom] = self.terms.get(atom, 0.0) + coefficient

    @staticmethod
    def of(value: Value) -> Formula:
        return Formula([(Atom(value), 1.0)])

    def __add__(self, other: Formula) -> Formula:
        return Formula([*self.terms.items(), *other.terms.items()])

    def __mul__(self, factor: float) -> Formula:
        return Formula((atom, coefficient * float(factor)) for atom, coefficient in self.terms.items() if factor)


@dataclass(frozen=True, eq=False)
class Columns:
    """An array of `type` whose rows lie along `row_axes`. `entries` has a formula for each element of one row.

    The shape of `entries` is the array's, with ones in place of the row axes.
    """

    type: Type
    row_axes: range
    entries: np.ndarray

    @property
    def row_shape(self) -> Shape:
        return self.type.shape[self.row_axes.start : self.row_axes.stop]

    @property
    def rows(self) -> Rows:
        shape = self.type.shape
        return Rows(math.prod(shape[: self.row_axes.start]), math.prod(shape[self.row_axes.stop :]))


def formulas(items: Iterable[Formula], shape: Shape) -> np.ndarray:
    return np.fromiter(items, object).reshape(shape)


def _for_one_row(items: Sequence[Any], row_axes: range, one: Any = 1) -> tuple[Any, ...]:
    return tuple(one if axis in row_axes else item for axis, item in enumerate(items))


def same_in_every_row(builder: TargetBuilder, value: Value, shape: Shape, row_axes: range) -> np.ndarray | None:
    """One row of `value` broadcast to `shape`, if it is a finite constant that all rows share."""
    array, small = constant_of(builder, value), _for_one_row(shape, row_axes)
    if array is None or not all(isinstance(size, int) for size in small) or math.prod(small) > MOST_ENTRIES:
        return None
    array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    first = array[_for_one_row([slice(None)] * len(shape), row_axes, slice(1))]
    return np.broadcast_to(first, small) if np.isfinite(first).all() and (array == first).all() else None


def guarded_values(graph: Graph, results: Collection[int]) -> set[Value]:
    """The values that may be infinite in some rows, and still lead to finite results.

    No such product may be multiplied out into a formula. Its factor would enter the sweeps, where infinities of both
    signs give NaN, and where the masks of a later backward pass don't reach. The caller may mask the `results`.
    """
    masked = {graph.outputs[position] for position in results if graph.outputs[position].shape}
    bounded: set[Value] = set()  # by a function such as `tanh`, or by a comparison
    for node in reversed(graph.nodes):
        primitive = node.primitive
        if primitive.selects or not masked.isdisjoint(node.outputs):
            masked.update(node.operands)
        elif primitive is gradient:  # the gradient of an infinite loss isn't finite, whatever an optimiser does to it
            continue
        elif not bounded.isdisjoint(node.outputs):
            bounded.update(node.operands)
        elif not (primitive.is_linear or primitive.stops_gradient or primitive.is_unbounded):
            bounded.update(x for at, x in enumerate(node.operands) if at not in primitive.linear_in)
    return masked | bounded


class ColumnAlgebra:
    """Applies linear operations to `Columns`, and turns those into nodes when something needs their values."""

    def __init__(self, builder: TargetBuilder, guarded: Collection[Value]) -> None:
        self._builder, self._guarded = builder, guarded
        self._values: dict[Columns, Value] = {}
        self._differentials: dict[tuple[Any, ...], Value] = {}
        self.formulas_of: dict[Value, Columns] = {}  # of the values that were made from them

    def differential(self, value: Value, operator: Operator, weights: Sequence[Value] = ()) -> Value:
        if (key := (value, operator, *weights)) not in self._differentials:
            self._differentials[key] = self._builder(differential, value, *weights, operator=operator)
        return self._differentials[key]

    def derivative(self, formula: Formula, direction: Direction) -> Formula:
        terms = []
        for atom, coefficient in formula.terms.items():
            if not atom.is_stopped and self._builder.depends_on(atom.value, direction.target):
                terms.append((atom._replace(partial=joined(atom.partial, (direction,))), coefficient))
            if atom.weight and self._builder.depends_on(atom.weight, direction.target):
                terms.append((atom._replace(weight=self.differential(atom.weight, (Term((direction,)),))), coefficient))
        return Formula(terms)

    def column(self, x: Value, row_axes: range, place: Sequence[int]) -> Value:
        """One element of each row. `place` has a position for every axis, and those for the row axes are ignored."""
        window = tuple(Span(0, x.shape[axis]) if axis in row_axes else Span(at, 1) for axis, at in enumerate(place))
        return reshaped(self._builder, sliced(self._builder, x, window), x.shape[row_axes.start : row_axes.stop])

    def value(self, x: Value | Columns) -> Value:
        if isinstance(x, Value):
            return x
        if x not in self._values:
            self._values[x] = self._stacked(x)
            self.formulas_of.setdefault(self._values[x], x)
        return self._values[x]

    def _stacked(self, x: Columns) -> Value:
        builder, (before, after), row_shape = self._builder, x.rows, x.row_shape
        entries = [self._entry(each, Type(x.type.dtype, row_shape)) for each in x.entries.flat]
        if len(entries) == 1:
            return reshaped(builder, entries[0], x.type.shape)
        columns = [reshaped(builder, each, (*row_shape, 1)) for each in entries]
        table = builder(concatenate, *columns, axis=len(row_shape))
        if before != 1:
            table = permuted(builder, reshaped(builder, table, (math.prod(row_shape), before, after)), (1, 0, 2))
        return reshaped(builder, table, x.type.shape)

    def _entry(self, formula: Formula, type: Type) -> Value:
        builder, parts = self._builder, []
        groups: dict[Atom, list[tuple[Atom, float]]] = defaultdict(list)  # by what the atoms in each have in common
        for atom, coefficient in formula.terms.items():
            if atom.partial:
                common = Atom(atom.value, (), atom.weight if atom.is_stopped else None, atom.is_stopped)
                groups[common].append((atom._replace(weight=None) if atom.is_stopped else atom, coefficient))
            else:
                parts.append(builder.scaled(self._finished(atom, atom.value), coefficient))
        for common, atoms in groups.items():
            weights = list(dict.fromkeys([None, *(atom.weight for atom, _ in atoms)]))
            if operator := operator_of(Term(x.partial, weights.index(x.weight), number) for x, number in atoms):
                parts.append(
                    self._finished(common, self.differential(common.value, operator, [*filter(None, weights)]))
                )
        return reduce(partial(builder, add), parts) if parts else filled(builder, 0, type)

    def _finished(self, atom: Atom, derivative: Value) -> Value:
        stopped = self._builder(stop_gradient, derivative) if atom.is_stopped else derivative
        return self._builder(mul, stopped, atom.weight or 1)

    def _stopped(self, formula: Formula) -> Formula:
        return Formula(
            (atom._replace(weight=atom.weight and self._builder(stop_gradient, atom.weight), is_stopped=True), number)
            for atom, number in formula.terms.items()
        )

    def _weighted(self, node: Node, operands: Sequence[Any], position: int, row_axes: range) -> np.ndarray | None:
        """A product of formulas with factors that differ from row to row, or are known only at run time."""
        builder, shape = self._builder, node.output.shape
        entries = np.broadcast_to(operands[position].entries, _for_one_row(shape, row_axes))
        if entries.size > _MOST_WEIGHTS or node.output in self._guarded:
            return None
        factors = builder(node.primitive, *operands[:position], 1, *operands[position + 1 :], **node.attrs)
        factors, products = builder(broadcast, factors, shape=shape), []
        for place, formula in np.ndenumerate(entries):
            factor = self.column(factors, row_axes, place)
            terms = formula.terms.items()
            products.append(Formula((x._replace(weight=builder(mul, factor, x.weight or 1)), c) for x, c in terms))
        return formulas(products, entries.shape)

    def applied(self, node: Node, operands: Sequence[Any]) -> Columns | None:
        """The result of `node`, if it is a linear function of the same row of its operands."""
        given = [x for x in operands if isinstance(x, Columns)]
        first, (dtype, shape) = given[0], node.output.type
        if node.primitive.stops_gradient:
            return replace(first, entries=formulas(map(self._stopped, first.entries.flat), first.entries.shape))
        if not (node.primitive.is_linear or node.primitive.linear_in) or dtype != first.type.dtype or 0 in shape:
            return None
        if any(x.row_shape != first.row_shape for x in given):
            return None
        row_axes = range(0)
        if first.row_shape:
            rows = rows_of_result(node, node.output, [x.rows if isinstance(x, Columns) else None for x in operands])
            if rows is None or shape[(row_axes := rows.axes(shape)).start : row_axes.stop] != first.row_shape:
                return None
        small = _for_one_row(shape, row_axes)
        if not all(isinstance(size, int) for size in small) or math.prod(small) > MOST_ENTRIES:
            return None
        if node.family is Family.ELEMENTWISE:
            entries = self._combined(node, operands, row_axes, small)
        elif node.family is Family.REDUCTION:
            entries = np.asarray(np.add.reduce(first.entries, node.attrs["axes"]))
        elif node.family in (Family.VIEW, Family.ASSEMBLY, Family.GATHER):
            entries = self._moved(node, operands, row_axes)
        else:
            return None
        return None if entries is None else Columns(node.output.type, row_axes, entries)

    def _moved(self, node: Node, operands: Sequence[Any], row_axes: range) -> np.ndarray | None:
        """Evaluates a movement on the positions of the formulas in a list. Padding gives position 0."""
        listed, arrays = [Formula()], []
        for x in operands:
            if isinstance(x, Columns):
                arrays.append(np.arange(len(listed), len(listed) + x.entries.size).reshape(x.entries.shape))
                listed += x.entries.flat
            elif x.dtype.kind != "f" and (index := same_in_every_row(self._builder, x, x.shape, range(0))) is not None:
                arrays.append(index)
            else:
                return None
        attrs = dict(node.attrs)
        if "shape" in attrs:
            attrs["shape"] = _for_one_row(attrs["shape"], row_axes)
        if "window" in attrs:
            attrs["window"] = _for_one_row(attrs["window"], row_axes, Span(0, 1))
        try:
            positions = evaluate_quietly(node.primitive, arrays, attrs)
        except IndexError:  # which is for the running stage to raise
            return None
        return formulas((listed[at] for at in positions.flat), positions.shape)

    def _combined(self, node: Node, operands: Sequence[Any], row_axes: range, small: Shape) -> np.ndarray | None:
        """An elementwise result, as the sum of each linear operand times the result that a 1 in its place gives."""
        builder, primitive, (dtype, shape) = self._builder, node.primitive, node.output.type
        lazy = [at for at, x in enumerate(operands) if isinstance(x, Columns)]
        if not primitive.is_linear and (len(lazy) > 1 or lazy[0] not in primitive.linear_in):
            return None
        linear: dict[int, np.ndarray] = {}
        numbers: list[Any] = []
        for at, x in enumerate(operands):
            numbers.append(np.zeros(small, dtype))
            if isinstance(x, Columns):
                linear[at] = x.entries
            elif not (primitive.is_linear and x.dtype.kind == "f"):
                numbers[at] = same_in_every_row(builder, x, shape, row_axes)
            elif (constant := constant_of(builder, x)) is None or constant.any():
                if math.prod(small) != 1:
                    return None
                whole = reshaped(builder, builder(broadcast, x, shape=shape), shape[row_axes.start : row_axes.stop])
                linear[at] = formulas([Formula.of(whole)], ())
        if any(x is None for x in numbers):
            return None if primitive.is_linear else self._weighted(node, operands, lazy[0], row_axes)
        total = formulas([Formula()], ())
        for at, entries in linear.items():
            weights = evaluate_quietly(primitive, [*numbers[:at], numbers[at] + 1, *numbers[at + 1 :]], node.attrs)
            if not np.isfinite(weights).all():
                return None
            total = total + entries * weights.astype(object)
        return np.asarray(total, object).reshape(small)
