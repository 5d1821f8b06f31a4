"""Collects the outputs of a finished trace, and its effects."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from stagejit.eager.engine import history
from stagejit.eager.handle import Step, Storage, follow, local, read, steps_of
from stagejit.eager.tape import Leaf, Var
from stagejit.eager.tensor import UNREAD, Tensor, wrap
from stagejit.ir.evaluation import evaluate
from stagejit.ir.graph import Value
from stagejit.ir.sizes import symbols_in
from stagejit.ir.types import Shape
from stagejit.ops.arithmetic import stop_gradient
from stagejit.ops.shaping import reshape
from stagejit.tracing.effects import (
    AdvancesGenerator,
    CheckedValue,
    Computation,
    ContiguousOperand,
    Draws,
    Effect,
    FilledGrad,
    NewLeaf,
    ReadGrad,
    RequireGrad,
    RunsBackward,
    SameTensors,
    SharedView,
    Update,
    sameness,
)
from stagejit.tracing.records import NeedsEagerError, Result
from stagejit.tracing.tracer import Tracer


class Outputs:
    """Builds the list of the graph's outputs, and gives each tensor that leaves the trace a `Result`."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.values: list[Value] = []
        self.results: dict[Tensor, Result] = {x: Result(True, index) for x, index in tracer.positions.items()}

    def add(self, data: Value | np.ndarray) -> int:
        self.values.append(self.tracer.value(data))
        return len(self.values) - 1

    def result(self, tensor: Tensor) -> Result:
        tensor = local(tensor)
        if tensor in self.tracer.positions:
            return Result(True, self.tracer.positions[tensor])
        if tensor not in self.results:
            self.results[tensor] = Result(False, self.add(read(tensor).data))
        return self.results[tensor]

    def effects(self) -> list[Effect]:
        """Every effect of the trace. Call it once, after `result` has been called for each tensor that is returned."""
        tracer = self.tracer
        # These add outputs, which a saved file refers to by position, so their order is fixed.
        filled, views, updates = self._filled_grads(), self._views(), self._updates()
        checks = [CheckedValue(self.add(value), *seen) for value, seen in tracer.observed.items()]
        return [
            *self._read_grads(),
            *tracer.assumptions,
            *map(Computation, tracer.formulas),
            *([RunsBackward()] if tracer.runs_backward else []),
            *([SameTensors(sameness([x.edge for x in tracer.operands]))] if tracer.gradients else []),
            *tracer.gradients,
            *self._contiguous_operands(updates),
            *checks,
            *map(Draws, tracer.generators),
            *(AdvancesGenerator(generator, self.add(state)) for generator, state in tracer.states.items()),
            *map(RequireGrad, tracer.started),
            *updates,
            *views,
            *self._new_leaves(),
            *filled,
        ]

    def _updates(self) -> list[Update]:
        updates = []
        for position, operand in enumerate(self.tracer.operands):
            if (var := read(operand.proxy)) is not operand.initial:
                recorded = var.edge != operand.initial.edge
                data = var.data if recorded else self.tracer(stop_gradient, var.data)
                updates.append(Update(position, self.add(data), recorded))
        return updates

    def _read_grads(self) -> list[ReadGrad]:
        grads = [(at, x.initial_grad) for at, x in enumerate(self.tracer.operands) if x.initial_grad is not UNREAD]
        return [ReadGrad(position, self.tracer.positions.get(grad)) for position, grad in grads]

    def _filled_grads(self) -> list[FilledGrad]:
        written = [
            (at, x.proxy._grad) for at, x in enumerate(self.tracer.operands) if x.proxy._grad is not x.initial_grad
        ]
        return [
            FilledGrad(position, None if grad is None else self.result(grad))
            for position, grad in written
            if isinstance(self.tracer.operands[position].outer, Tensor)
        ]

    def _new_leaves(self) -> list[NewLeaf]:
        """A call is one node on the tape, so none of its results can be differentiated by a leaf that is another."""
        edges = {tensor: edge for tensor in self.results if (edge := read(tensor).edge)}
        leaves = {
            tensor: edge[0]
            for tensor, edge in edges.items()
            if type(edge[0]) is Leaf and not self.results[tensor].is_operand
        }
        used = history([edge for tensor, edge in edges.items() if tensor not in leaves]) if leaves else set()
        if any(node in used or tensor._grad is not None for tensor, node in leaves.items()):
            raise NeedsEagerError("it returns a leaf that it made, together with that leaf's graph or its .grad")
        return [NewLeaf(self.results[tensor]) for tensor in leaves]

    def _contiguous_operands(self, updates: list[Update]) -> list[ContiguousOperand]:
        """The updated operands that are also reshaped by more than axes of length 1."""
        regrouped = {
            node.operands[0]
            for node in self.tracer.builder.nodes
            if node.primitive is reshape and _long_axes(node.operands[0].shape) != _long_axes(node.output.shape)
        }
        operands = self.tracer.operands
        return [ContiguousOperand(x.operand) for x in updates if operands[x.operand].initial.data in regrouped]

    def _views(self) -> list[SharedView]:
        by_storage: dict[Storage, list[Tensor]] = {}
        for tensor in dict.fromkeys([*self.tracer.positions, *self.results]):
            if tensor._sharing is not None:
                by_storage.setdefault(tensor._sharing.storage, []).append(tensor)
        return [view for storage, tensors in by_storage.items() for view in self._views_of(storage, tensors)]

    def _views_of(self, storage: Storage, tensors: list[Tensor]) -> Iterable[SharedView]:
        """Describes tensors that share one storage as views of a single source, unless none can see another."""
        sharings = [tensor._sharing for tensor in tensors if tensor._sharing]
        routes = [steps_of(sharing.route) for sharing in sharings]
        whole = [tensor for tensor, route in zip(tensors, routes) if not route]
        if whole:
            source = (
                whole[0] if whole[0] in self.tracer.positions else max(whole, key=lambda x: read(x).edge is not None)
            )
        elif len(routes) > 1 and (symbols_in(storage.data.shape) or _overlap(storage.data.shape, routes)):
            bases = [x.base for x in sharings if isinstance(x.base, Tensor)]
            owners = [base for base in bases if base._sharing and not base._sharing.route]
            source = owners[0] if owners else wrap(Var(storage.data, None))
        else:
            return
        for tensor, sharing, route in zip(tensors, sharings, routes):
            if tensor is not source:
                yield SharedView(self.result(tensor), self.result(source), tuple(route), sharing.base is not source)


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _overlap(shape: Shape, routes: Sequence[Sequence[Step]]) -> bool:
    """Whether any element of an array of this shape is in two of the views that `routes` lead to."""
    places = np.arange(math.prod(shape)).reshape(shape)
    taken = np.concatenate([follow(evaluate, places, route).ravel() for route in routes])
    return bool(np.bincount(taken, minlength=1).max() > 1)
