"""Proves that each row of a value depends only on the same row of a target.

Then one forward sweep, which moves one column in all rows at once, gives that column of the gradient for every row.
"""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from stagejit.ir.graph import Node, Value
from stagejit.ir.layout import Layout, Span
from stagejit.ir.primitive import Family
from stagejit.ir.sizes import exact_quotient
from stagejit.ir.types import Shape
from stagejit.ops.library import CORE_AXES
from stagejit.ops.masking import Role, role_of
from stagejit.stages.modes.nodes import TargetBuilder, differential, gradient


class Rows(NamedTuple):
    """Where a value's rows are: in row-major order, it is an array of shape (before, rows, after).

    A reshape doesn't change that, even one that merges the rows with other axes.
    """

    before: int
    after: int

    def axes(self, shape: Shape) -> range:
        """The shortest run of axes that holds the rows."""
        start, stop = 0, len(shape)
        while start < stop and exact_quotient(self.before, math.prod(shape[: start + 1])) is not None:
            start += 1
        while start < stop and exact_quotient(self.after, math.prod(shape[stop - 1 :])) is not None:
            stop -= 1
        return range(start, stop)


def _start_in_view(node: Node, shape: Shape, axes: range) -> int | None:
    dense = Layout.dense(shape)
    moved, wanted = node.primitive.body(dense, **node.attrs), [(shape[at], dense.strides[at]) for at in axes]
    found = list(zip(moved.shape, moved.strides))
    return next((at for at in range(len(found)) if found[at : at + len(axes)] == wanted), None)


def _start_in_result(node: Node, position: int, axes: range) -> int | None:
    """The axis of the result at which these axes of one operand turn up, if each row of it goes to one row there."""
    shape, rank, start = node.operands[position].shape, len(node.output.shape), axes.start
    match node.family:
        case Family.ELEMENTWISE:
            return start + rank - len(shape)
        case Family.VIEW:
            return _start_in_view(node, shape, axes)
        case Family.ASSEMBLY:
            window = node.primitive.body(*node.operands, **node.attrs)[position]
            return start if all(window[at] == Span(0, shape[at]) for at in axes) else None
        case Family.REDUCTION if not any(at in axes for at in node.attrs["axes"]):
            return start - sum(at < start for at in node.attrs["axes"])
        case Family.CONTRACTION if rank - 1 - position not in axes:
            return start
        case Family.GATHER if start >= 1:
            return start + rank - len(shape)
        case Family.SCATTER if start >= len(node.operands[1].shape):
            return start + rank - len(shape)
        case Family.LIBRARY if node.primitive.body in CORE_AXES:
            return start if axes.stop <= len(shape) - CORE_AXES[node.primitive.body] else None
    return None


def rows_of_result(node: Node, result: Value, given: Sequence[Rows | None]) -> Rows | None:
    """Where the rows of the operands that have any are in a result, or None if the node mixes them."""
    found = set()
    for position, (operand, rows) in enumerate(zip(node.operands, given)):
        if rows is None:
            continue
        if node.primitive is differential or node.primitive.body is Layout.reshaped:
            found.add(rows)
            continue
        axes, old, new = rows.axes(operand.shape), operand.shape, result.shape
        start = _start_in_result(node, position, axes)
        if start is None or new[start : start + len(axes)] != old[axes.start : axes.stop]:
            return None
        before = exact_quotient(rows.before, math.prod(old[: axes.start])) * math.prod(new[:start])
        after = exact_quotient(rows.after, math.prod(old[axes.stop :])) * math.prod(new[start + len(axes) :])
        found.add(Rows(before, after))
    return found.pop() if len(found) == 1 else None


class Obstacle(NamedTuple):
    """Why forward mode can't give a value's derivatives."""

    reason: str
    mixes_rows: bool = False


def describe(node: Node) -> str:
    return f"{node.primitive.name}{node.origin.line and f' at {node.origin.line}'}"


class RowAnalysis:
    """Follows the rows of one target, which are its first `row_axes` axes. With none, all of it is one row."""

    def __init__(self, builder: TargetBuilder, target: int, row_axes: int) -> None:
        self._builder, self.target, self.row_axes = builder, target, row_axes
        value = builder.targets[target]
        self.row_shape, self.columns = value.shape[:row_axes], math.prod(value.shape[row_axes:])
        self._known: dict[Value, Rows | Obstacle] = {value: Rows(1, self.columns)}

    def is_active(self, value: Value) -> bool:
        return self._builder.depends_on(value, self.target)

    def of(self, value: Value) -> Rows | Obstacle:
        """For a value that depends on the target."""
        for node in self._builder.path([value], lambda x: self.is_active(x) and x not in self._known):
            given = [self._known[x] if self.is_active(x) else None for x in node.operands]
            obstacles = [x for x in given if isinstance(x, Obstacle)]
            obstacle = min(obstacles, key=attrgetter("mixes_rows"), default=None)
            rows = [x if isinstance(x, Rows) else None for x in given]
            self._known.update((x, obstacle or self._result(node, x, rows)) for x in node.outputs)
        return self._known[value]

    def _result(self, node: Node, result: Value, given: Sequence[Rows | None]) -> Rows | Obstacle:
        if node.primitive is gradient:
            return Obstacle(f"it depends on the {describe(node)}, which is taken in reverse")
        if role_of(node.primitive) is Role.READS or node.primitive.differs_forward:
            return Obstacle(f"the forward rule of {describe(node)} treats singular points differently")
        if 0 in result.shape:
            return Obstacle(f"{describe(node)} gives an empty array")
        if not self.row_axes:
            return Rows(1, result.type.size)
        return rows_of_result(node, result, given) or Obstacle(f"{describe(node)} mixes rows", mixes_rows=True)
