"""Collects all that leaves a trace: results, updates, gradients, and the values that Python saw."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from stagejit.eager.engine import history
from stagejit.eager.handle import Step, Storage, follow, local, read, steps_of
from stagejit.eager.tape import Leaf, Var
from stagejit.eager.tensor import Tensor, wrap
from stagejit.ir.graph import Value
from stagejit.ir.interpreter import evaluate
from stagejit.ir.sizes import symbols_in
from stagejit.ir.types import Shape
from stagejit.ops.arithmetic import stop_gradient
from stagejit.ops.shaping import reshape
from stagejit.tracing.records import Check, NeedsEagerError, Result, SharedView, Update
from stagejit.tracing.tracer import Tracer


class Outputs:
    """Gives each tensor that leaves the trace a `Result`."""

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

    def updates(self) -> list[Update]:
        updates = []
        for position, operand in enumerate(self.tracer.operands):
            if (var := read(operand.proxy)) is not operand.initial:
                recorded = var.edge != operand.initial.edge
                data = var.data if recorded else self.tracer(stop_gradient, var.data)
                updates.append(Update(position, self.add(data), recorded))
        return updates

    def checks(self) -> list[Check]:
        return [Check(self.add(value), *seen) for value, seen in self.tracer.observed.items()]

    def grads_written(self) -> list[tuple[int, Result | None]]:
        written = [
            (at, x.proxy._grad) for at, x in enumerate(self.tracer.operands) if x.proxy._grad is not x.initial_grad
        ]
        return [
            (position, None if grad is None else self.result(grad))
            for position, grad in written
            if isinstance(self.tracer.operands[position].outer, Tensor)
        ]

    def new_leaves(self) -> list[Result]:
        """Such as the new parameters of a functional optimiser. A closure can't lead back to its own result."""
        edges = {tensor: edge for tensor in self.results if (edge := read(tensor).edge)}
        leaves = {
            tensor: edge[0]
            for tensor, edge in edges.items()
            if type(edge[0]) is Leaf and not self.results[tensor].is_operand
        }
        used = history([edge for tensor, edge in edges.items() if tensor not in leaves]) if leaves else set()
        if any(node in used or tensor._grad is not None for tensor, node in leaves.items()):
            raise NeedsEagerError("it returns a leaf that it made, together with that leaf's graph or its .grad")
        return [self.results[tensor] for tensor in leaves]

    def reshaped(self, updates: list[Update]) -> list[int]:
        """The operands for which a write may have gone through a reshape, which is a view only for some strides."""
        regrouped = {
            node.operands[0]
            for node in self.tracer.builder.nodes
            if node.primitive is reshape and _long_axes(node.operands[0].shape) != _long_axes(node.output.shape)
        }
        return [x.operand for x in updates if self.tracer.operands[x.operand].initial.data in regrouped]

    def views(self) -> list[SharedView]:
        families: dict[Storage, list[Tensor]] = {}
        for tensor in dict.fromkeys([*self.tracer.positions, *self.results]):
            if tensor._sharing is not None:
                families.setdefault(tensor._sharing.storage, []).append(tensor)
        return [view for storage, family in families.items() for view in self._views_of(storage, family)]

    def _views_of(self, storage: Storage, family: list[Tensor]) -> Iterable[SharedView]:
        sharings = [tensor._sharing for tensor in family if tensor._sharing]
        routes = [steps_of(sharing.route) for sharing in sharings]
        whole = [tensor for tensor, route in zip(family, routes) if not route]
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
        for tensor, sharing, route in zip(family, sharings, routes):
            if tensor is not source:
                yield SharedView(self.result(tensor), self.result(source), tuple(route), sharing.base is not source)


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _overlap(shape: Shape, routes: Sequence[Sequence[Step]]) -> bool:
    places = np.arange(math.prod(shape)).reshape(shape)
    taken = np.concatenate([follow(evaluate, places, route).ravel() for route in routes])
    return bool(np.bincount(taken, minlength=1).max() > 1)
