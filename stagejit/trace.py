"""Runs a Python function on traced values, and records it as a graph.

The function's *operands* are the arrays among its arguments, followed by the tensors that it captured.
Each has a proxy inside the trace, so tracing never changes anything outside it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.context import tracing
from stagejit.eager.engine import history
from stagejit.eager.handle import Step, Storage, follow, local, read, steps_of
from stagejit.eager.tape import Edge, Leaf, TapeNode, Var, new_var
from stagejit.eager.tensor import Tensor, as_supported_array, wrap
from stagejit.errors import GradientError, TracingError
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Value
from stagejit.ir.interpreter import array_of, evaluate, evaluate_node
from stagejit.ir.primitive import Family, Primitive, with_typed_numbers
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import stop_gradient
from stagejit.ops.shaping import broadcast
from stagejit.trees import Tree, flatten, unflatten

ARRAYS = (Tensor, np.ndarray)


class NeedsEagerError(Exception):
    """No graph can stand for this call."""


class Input(NamedTuple):
    operand: int
    requires_grad: bool


class Result(NamedTuple):
    """A tensor that a call returns: one of its operands, or an output of the graph."""

    is_operand: bool
    position: int


class Update(NamedTuple):
    operand: int
    output: int
    recorded: bool  # False where the write was made under `no_grad`


class SharedView(NamedTuple):
    """A result that must go on seeing writes to `source`."""

    view: Result
    source: Result
    steps: list[Step]
    detached: bool


class InnerGradient(NamedTuple):
    """A backward pass that visited the `reached` operands, for the gradient by the `targets`."""

    reached: frozenset[int]
    targets: frozenset[int]

    def leaves_trace(self, edges: list[Edge | None]) -> bool:
        """Whether an operand was computed from a target, so that the gradient has a path outside."""
        targets = {edge for index in self.targets if (edge := edges[index])}
        roots = [edge for index in self.reached if (edge := edges[index])]
        earlier = history(roots, min(node.order for node, _ in targets))
        if any(edge in targets for node in earlier for edge in node.edges):
            return True
        feeding = {(node, index) for node, index in targets if index in node.feeding}
        onward = [*roots, *(edge for node in earlier for edge in node.edges if edge)]
        return any(edge[0] is target[0] and edge != target for edge in onward for target in feeding)


@dataclass(frozen=True)
class Traced:
    """A function's graph, and how a call maps onto it."""

    graph: Graph
    inputs: tuple[Input, ...]
    captured: tuple[Tensor, ...]
    tree: Tree | None
    leaves: tuple[Any, ...]  # of the returned value: a `Result`, or something to pass through
    updates: tuple[Update, ...]
    views: tuple[SharedView, ...]
    started: tuple[int, ...]  # the operands that the function makes require grad
    gradients: tuple[InnerGradient, ...]
    runs_backward: bool


@dataclass
class _Operand:
    outer: Any
    edge: Edge | None
    proxy: Tensor
    initial: Var


class _Tracer:
    def __init__(self) -> None:
        self.builder = GraphBuilder()
        self.operands: list[_Operand] = []
        self.inputs: list[Input] = []
        self.started: list[int] = []
        self.gradients: list[InnerGradient] = []
        self.runs_backward = self.leaves_trace = False
        self.positions: dict[Tensor, int] = {}  # of the proxies
        self._captured: dict[Tensor, Tensor] = {}
        self._boundaries: dict[Any, Edge] = {}
        self._stops: dict[Value, Value] = {}
        self._inert: set[Value] = set()  # no gradient can reach an input from these
        self._known: dict[Value, np.ndarray] = {}
        self._evaluated = 0

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
        if primitive.family is not Family.OPAQUE and not any(isinstance(x, Value) for x in operands):
            return evaluate(primitive, *operands, **attrs)
        if primitive is stop_gradient:
            return self._stopped(operands[0])
        if not all(isinstance(x, Value) for x in operands):
            operands = tuple(map(self.value, with_typed_numbers(operands)))
        result = self.builder.emit(primitive, operands, attrs)
        if primitive.derivative is None or all(x in self._inert for x in operands):
            self._inert.update(self.builder.nodes[-1].outputs)
        return result

    def _stopped(self, value: Value) -> Value:
        if value not in self._inert and value not in self._stops:
            self._stops[value] = self.builder(stop_gradient, value)
            self._inert.add(self._stops[value])
        return self._stops.get(value, value)

    def value(self, data: Value | np.ndarray) -> Value:
        """An array becomes a snapshot, of one element if they are all the same."""
        if isinstance(data, Value):
            return data
        bits = data.view(f"u{data.itemsize}") if data.size > 1 and data.dtype.kind != "O" else None
        if bits is not None and bits.min() == bits.max():
            value = self.builder(broadcast, np.array(data.flat[0]), shape=data.shape)
        else:
            value = Constant(np.array(data, order="C"))
        self._inert.add(value)
        return value

    def _input(self, position: int, array: np.ndarray, key: Any, proxy: Tensor) -> Var:
        """Operands with one `key` are one tensor to an inner backward pass."""
        value = self.builder.input(Type(array.dtype, array.shape))
        self.inputs.append(Input(position, key is not None))
        self._known[value] = array
        if key is not None and key not in self._boundaries:
            leaf = Leaf(proxy)
            leaf.order = -1  # it stands for all that happened before the call
            self._boundaries[key] = (leaf, 0)
        return new_var((value, self._boundaries.get(key)))

    def add_operand(self, outer: Any) -> Tensor:
        with tracing(None):
            array, edge = read(outer) if isinstance(outer, Tensor) else (as_supported_array(outer), None)
        proxy, position = wrap(new_var((array, None))), len(self.operands)
        proxy._var = self._input(position, array, edge, proxy)
        self.positions[proxy] = position
        self.operands.append(_Operand(outer, edge, proxy, proxy._var))
        return proxy

    def proxy(self, tensor: Tensor) -> Tensor:
        if tensor not in self._captured:
            self._captured[tensor] = self.add_operand(tensor)
        return self._captured[tensor]

    def is_proxy(self, tensor: Tensor) -> bool:
        return tensor in self.positions

    def start_gradient(self, proxy: Tensor) -> None:
        position = self.positions[proxy]
        operand = self.operands[position]
        if proxy._var is not operand.initial:
            raise TracingError("a compiled function can't make an input require grad after writing to it")
        if isinstance(operand.outer, Tensor):
            # An input of its own, since what was computed from the first one has no gradient.
            proxy._var = self._input(position, self._known[operand.initial.data], position, proxy)
            self.started.append(position)
        else:
            proxy._var = new_var((proxy._var.data, (Leaf(proxy), 0)))
        operand.initial = proxy._var

    def concrete(self, data: Value | np.ndarray) -> np.ndarray:
        for node in self.builder.nodes[self._evaluated :]:
            evaluate_node(node, self._known)
            self._evaluated += 1
        return array_of(data, self._known) if isinstance(data, Value) else data

    def note_gradient(self, reached: Collection[TapeNode], targets: Collection[Edge] | None) -> None:
        self.runs_backward = True
        edges = {index: edge for index, x in enumerate(self.operands) if x.edge and (edge := x.initial.edge)}
        if targets is None and any(edge[0] in reached for edge in self._boundaries.values()):
            raise TracingError(
                "backward() can't fill the .grad of a tensor from outside a compiled function; use sj.grad"
            )
        gradient = InnerGradient(
            frozenset(index for index, edge in edges.items() if edge[0] in reached),
            frozenset(index for index, edge in edges.items() if edge in (targets or ())),
        )
        if gradient.targets and gradient not in self.gradients:
            self.gradients.append(gradient)
            self.leaves_trace |= gradient.leaves_trace([x.edge for x in self.operands])


class _Outputs:
    """Gives each tensor that leaves the trace a `Result`."""

    def __init__(self, tracer: _Tracer) -> None:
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
            source = whole[0] if whole[0] in self.tracer.positions else max(whole, key=lambda x: x.requires_grad)
        elif _overlap(storage, routes):
            bases = [x.base for x in sharings if isinstance(x.base, Tensor)]
            owners = [base for base in bases if base._sharing and not base._sharing.route]
            source = owners[0] if owners else wrap(Var(storage.data, None))
        else:
            return
        for tensor, sharing, route in zip(family, sharings, routes):
            if tensor is not source:
                yield SharedView(self.result(tensor), self.result(source), route, sharing.base is not source)


def _overlap(storage: Storage, routes: list[list[Step]]) -> bool:
    if len(routes) < 2:
        return False
    places = np.arange(np.prod(storage.data.shape, dtype=int)).reshape(storage.data.shape)
    taken = np.concatenate([follow(evaluate, places, route).ravel() for route in routes])
    return bool(np.bincount(taken, minlength=1).max() > 1)


def trace_function(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    tracer = _Tracer()
    leaves, tree = flatten((args, kwargs))
    with tracing(tracer):
        leaves = [tracer.add_operand(x) if isinstance(x, ARRAYS) else x for x in leaves]
        arguments = len(tracer.operands)
        call = unflatten(tree, iter(leaves))
        try:
            returned = fn(*call[0], **call[1])
        except GradientError as error:
            if tracer.leaves_trace:
                raise NeedsEagerError from error
            raise
        if [id(x) for x in flatten(call)[0] if isinstance(x, ARRAYS)] != [
            id(x) for x in leaves if isinstance(x, ARRAYS)
        ]:
            raise TracingError(
                "a compiled function can't add or replace arrays in a list or dict that it was passed. "
                "Return the new ones, or update the old ones in place."
            )
        results, result_tree = flatten(returned)
        outputs = _Outputs(tracer)
        results = [Tensor(x) if isinstance(x, np.ndarray) else x for x in results]
        results = [outputs.result(x) if isinstance(x, Tensor) else x for x in results]
        views, updates = outputs.views(), outputs.updates()
    return Traced(
        tracer.builder.finish(outputs.values),
        tuple(tracer.inputs),
        tuple(x.outer for x in tracer.operands[arguments:]),
        result_tree,
        tuple(results),
        tuple(updates),
        tuple(views),
        tuple(tracer.started),
        tuple(tracer.gradients),
        tracer.runs_backward,
    )
