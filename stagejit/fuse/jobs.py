"""Gives every value of a lowered graph a place in memory, and lists the work that fills those places.

A view costs nothing: it is a layout over its operand's buffer. An assembly is one copy for each part,
which fuses with whatever computes that part.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stagejit.fuse.loop_ir import Buffer, View, identity
from stagejit.fuse.terms import Terms
from stagejit.ir.graph import Constant, Graph, Node, Value
from stagejit.ir.layout import Layout, Span, Window, whole, window_shape
from stagejit.ir.primitive import Family
from stagejit.ir.types import Shape
from stagejit.stages.loops.form import Scan, reads_first_values
from stagejit.stages.loops.primitive import scan


@dataclass(eq=False)
class Job:
    """Computes `node` into `target`; without a node, copies its one operand there.

    A node with several results is never fused, and `target` is the place of its first one.
    """

    node: Node | None
    shape: Shape  # of the loop that does it
    operands: tuple[Value, ...]
    target: View
    follows: bool = False  # must run after the earlier jobs that write to the same buffer
    accumulates: bool = False  # for a copy or a reduction, whether it adds to what the target holds

    @property
    def family(self) -> Family | None:
        """A node that runs in Python counts as a call, whatever it computes."""
        if self.node is None:
            return None
        return Family.CALL if self.node.primitive.runs_in_python else self.node.family

    @property
    def reduced(self) -> tuple[int, ...]:
        return self.node.attrs["axes"] if self.node and self.family is Family.REDUCTION else ()

    @property
    def streamed(self) -> tuple[Value, ...]:
        """The operands of which each point of the loop reads its own element."""
        if self.family in (Family.GATHER, Family.CONTRACTION, Family.LIBRARY, Family.CALL, Family.CONTROL):
            return ()
        return self.operands[:1] if self.family is Family.SCATTER else self.operands

    @property
    def register(self) -> Value | None:
        """The value that it leaves in a register, for jobs in the same loop."""
        return self.node.output if self.node and self.family in (Family.ELEMENTWISE, Family.GATHER) else None


def _summed_products(graph: Graph) -> dict[Value, tuple[Value, bool]]:
    """Finds the trees of sums and transposes whose leaves are products that nothing else uses.

    Maps each value in one to its root, and whether it lies transposed there. The products can then
    accumulate in the root's buffer.
    """
    uses = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.operands)])
    products, inner = set(), []
    for node in graph.nodes:
        if node.family is Family.CONTRACTION:
            products.add(node.output)
        elif all(x in products and uses[x] == 1 for x in node.operands):
            flips = node.primitive.body is Layout.transposed and node.attrs["axes"] in ((1, 0), (0, 2, 1))
            if flips or (node.primitive.is_addition and node.operands[0].shape == node.operands[1].shape):
                products.add(node.output)
                inner.append((node, flips))
    roots: dict[Value, tuple[Value, bool]] = {}
    for node, flips in reversed(inner):
        root, flipped = roots.setdefault(node.output, (node.output, False))
        roots.update(dict.fromkeys(node.operands, (root, flipped != flips)))
    return roots


def _dense_view(value: Value) -> View:
    return View(Buffer(value.dtype, value.type.size), Layout.dense(value.shape))


def _around(window: Window, shape: Shape) -> Iterator[Window]:
    """Slabs that cover all of `shape` except a window without gaps."""
    for axis, (span, size) in enumerate(zip(window, shape)):
        for start, stop in ((0, span.start), (span.start + span.length, size)):
            yield (*window[:axis], Span(start, stop - start), *whole(shape[axis + 1 :]))


class Jobs:
    """For the body of a scan, `layouts` are those of the inputs, and it adds to the outputs at `sums`."""

    def __init__(self, graph: Graph, layouts: Sequence[Layout] = (), sums: Collection[int] = ()) -> None:
        self.jobs: list[Job] = []
        self._views: dict[Value, View] = {}
        self._roots = _summed_products(graph)
        self.arguments = [self._new_view(value).buffer for value in graph.inputs]
        self._views.update(zip(graph.inputs, map(View, self.arguments, layouts)))
        totals = {at: _dense_view(graph.outputs[at]) for at in sums}
        self._terms = Terms(graph, [(graph.outputs[at], view) for at, view in totals.items()])
        for position, buffer in enumerate(self.arguments):
            buffer.argument = position
        for node in graph.nodes:
            self._add(node)
        for value, target in self._terms.others:
            self._append(Job(None, value.shape, (value,), target, follows=True, accumulates=True))
        for position, value in enumerate(graph.outputs):
            self.arguments.append(totals[position].buffer if position in totals else self._dense_scratch(value))
            self.arguments[-1].argument = len(graph.inputs) + position

    def view(self, value: Value) -> View:
        if isinstance(value, Constant) and value not in self._views:
            self._new_view(value).buffer.constant = value.array
        return self._views[value]

    def _new_view(self, value: Value) -> View:
        self._views[value] = _dense_view(value)
        return self._views[value]

    def _dense_scratch(self, value: Value) -> Buffer:
        """A buffer that holds just this value, in order, and that has no other role."""
        buffer = self.view(value).buffer
        if buffer.is_scratch and buffer.size == value.type.size and self._is_dense(value):
            return buffer
        return self.view(self._dense_copy(value)).buffer

    def _is_dense(self, value: Value) -> bool:
        flat = self.view(value).layout.reshaped((value.type.size,))
        return flat is not None and (value.type.size in (0, 1) or flat.strides == (1,))

    def _dense_copy(self, value: Value) -> Value:
        copy = Value(value.type)
        self._copy(value, self._new_view(copy))
        return copy

    def _append(self, job: Job) -> None:
        if 0 not in job.shape:
            self.jobs.append(job)

    def _copy(self, value: Value, target: View, follows: bool = False) -> None:
        self._append(Job(None, target.layout.shape, (value,), target, follows))

    def _add(self, node: Node) -> None:
        output, first = node.output, node.operands[0]
        if output in self._terms.direct:
            if first.type.size != 0:
                shape = output.shape if node.family is Family.CONTRACTION else first.shape
                self._append(Job(node, shape, node.operands, self._terms.direct[output], True, accumulates=True))
        elif output in self._terms.skipped or (output in self._roots and node.family is not Family.CONTRACTION):
            pass
        elif node.primitive is scan:
            self._repeat(node)
        elif node.primitive.runs_in_python or node.family is Family.CONTROL:  # such a graph is only listed here
            targets = [self._new_view(each) for each in node.outputs]
            self._append(Job(node, output.shape, node.operands, targets[0]))
        elif node.family is Family.VIEW:
            buffer, layout = self.view(first)
            moved = node.primitive.body(layout, **node.attrs)
            self._views[output] = (
                View(buffer, moved) if moved else View(self._dense_scratch(first), Layout.dense(output.shape))
            )
        elif node.family is Family.ASSEMBLY:
            self._assemble(node)
        elif node.family is Family.CONTRACTION:
            root, flipped = self._roots.get(output, (output, False))
            follows = root in self._views
            target = self._views[root] if follows else self._new_view(root)
            target = target.flipped() if flipped else target
            if first.shape[-1] != 0:
                self._append(Job(node, output.shape, node.operands, target, follows))
            elif not follows:
                self._copy(Constant(identity("add", output.dtype)), target)
        elif node.family in (Family.REDUCTION, Family.SCATTER):
            target, scatters = self._new_view(output), node.family is Family.SCATTER
            if scatters or first.type.size == 0:
                self._copy(Constant(identity("add" if scatters else node.primitive.body, output.dtype)), target)
            self._append(Job(node, first.shape, node.operands, target, follows=scatters))
        elif node.family is Family.LIBRARY:
            operands = tuple(x if self._is_dense(x) else self._dense_copy(x) for x in node.operands)
            targets = [self._new_view(each) for each in node.outputs]
            if any(0 not in each.shape for each in node.outputs):
                self.jobs.append(Job(node, output.shape, operands, targets[0]))
        else:
            self._append(Job(node, output.shape, node.operands, self._new_view(output)))

    def _repeat(self, node: Node) -> None:
        """The job's operands are the node's, followed by its sums, which must have been set to zero."""
        loop, targets = Scan(**node.attrs), [self._new_view(each) for each in node.outputs]
        firsts = zip(node.operands, reads_first_values(loop))
        carries = [self._dense_copy(x) if is_read and not self._is_dense(x) else x for x, is_read in firsts]
        sums = loop.split_results(node.outputs)[1]
        for total in sums:
            self._copy(Constant(np.zeros((), total.dtype)), self.view(total))
        self.jobs.append(Job(node, (), (*carries, *node.operands[loop.carries :], *sums), targets[0]))

    def _assemble(self, node: Node) -> None:
        buffer, layout = self._new_view(node.output)
        windows = node.primitive.body(*node.operands, **node.attrs)
        has_gaps = any(span.step != 1 for window in windows for span in window)
        if sum(part.type.size for part in node.operands) != buffer.size:
            zero = Constant(np.zeros((), buffer.dtype))
            for window in [whole(layout.shape)] if has_gaps else _around(windows[0], layout.shape):
                if 0 not in window_shape(window):
                    self._copy(zero, View(buffer, layout.sliced(window)))
        for part, window in zip(node.operands, windows):
            self._copy(part, View(buffer, layout.sliced(window)), follows=has_gaps)
