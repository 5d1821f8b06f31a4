"""`counted_call`, the node that holds the stacks of a loop whose count depends on data.

The derivative of a `while_loop` runs the loop again, now that the count is known, stacks what its rules read, and runs
back over those stacks. Their length is the symbol `CAPACITY`, which appears only inside this node's body, so no other
part of the compiler meets a size that depends on data. The first operand says how many rows are needed. The body takes
the other operands, and gives the same results with any capacity that is large enough.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from stagejit.devices import to_host
from stagejit.ir.evaluation import evaluate_graph
from stagejit.ir.graph import Graph, GraphBuilder, Node, Value
from stagejit.ir.primitive import Apply, Attrs, Family, Primitive
from stagejit.ir.sizes import CAPACITY
from stagejit.ir.types import Type
from stagejit.ops.batching import Batch, Flags, batched_graph
from stagejit.ops.masking import CarriesMasks, Mask
from stagejit.ops.reductions import max_
from stagejit.ops.shaping import filled
from stagejit.stages.activity import downstream
from stagejit.stages.derive import derive, keeping_masks
from stagejit.stages.loops.form import COUNT_TYPE
from stagejit.stages.passes import add_saved_results, remove_dead_code


def with_capacity(body: Graph, capacity: int) -> Graph:
    """`body` with a number in place of `CAPACITY`. A `counted_call` within it has a capacity of its own."""

    def sized(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(sized, value))
        if isinstance(value, Graph):
            return with_capacity(value, capacity)
        return capacity if type(value) is type(CAPACITY) and value == CAPACITY else value

    def step(node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.primitive is not counted_call:
            node = node._replace(attrs={name: sized(value) for name, value in node.attrs.items()})
        return builder.copy(node, operands)

    builder = GraphBuilder(body.stage)
    inputs = [builder.input(sized(x.type) if x.shape else x.type) for x in body.inputs]
    return builder.finish(builder.inline(body, inputs, step))


def capacity_for(rows: Any) -> int:
    """A power of two, so that few capacities are ever compiled for. It is never 1, which would broadcast."""
    return 1 << max(int(to_host(rows)) - 1, 1).bit_length()


def _result_types(rows: Value, *operands: Value, body: Graph) -> tuple[Type, ...]:
    if [x.type for x in (rows, *operands)] != [COUNT_TYPE, *(x.type for x in body.inputs)]:
        raise TypeError(f"the call takes a count and ({', '.join(str(x.type) for x in body.inputs)})")
    return tuple(x.type for x in body.outputs)


def _active_results(needed: tuple[bool, ...], attrs: Attrs) -> list[bool]:
    body = attrs["body"]
    active = downstream(body, compress(body.inputs, needed[1:]))
    return [x in active for x in body.outputs]


class _Backward(NamedTuple):
    body: Graph  # gives the gradients, and then their masks
    takes: list[bool]  # which it takes of the first body's inputs, the cotangents and their masks
    gradients: list[int]  # the inputs that have one
    masks: list[int]


def _backward(body: Graph, needed: tuple[bool, ...], seeded: tuple[int, ...], masked: tuple[int, ...]) -> _Backward:
    targets = list(compress(body.inputs, needed))
    body = add_saved_results(body, downstream(body, targets))
    seeds = [body.outputs[position] for position in seeded]
    builder, gradients, masks = derive(body, body.inputs, seeds, targets, seeds, [body.outputs[at] for at in masked])
    arrays = [mask.spread(builder, x.shape) for x, mask in masks.items()]
    graph = remove_dead_code(builder.finish([*gradients.values(), *arrays]))
    used = {*graph.outputs, *(x for node in graph.nodes for x in node.operands)}
    takes = [x in used for x in graph.inputs]
    graph = Graph(tuple(compress(graph.inputs, takes)), graph.nodes, graph.outputs, graph.stage)
    return _Backward(graph, takes, *([body.inputs.index(x) for x in found] for found in (gradients, masks)))


class CountedCallDerivative(CarriesMasks):
    """Another such call, whose body computes again what it needs of this one's."""

    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
        return False, (True,) * len(needed)

    def starts_masks(self, attrs: Attrs) -> bool:
        return True

    def masked_pull_back(
        self,
        ap: Apply,
        masks: Sequence[Mask | None],
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> tuple[Sequence[Any], Sequence[Mask | None]]:
        body, is_active = attrs["body"], _active_results(tuple(needed), attrs)
        seeded = tuple(at for at, cotangent in enumerate(cotangents) if cotangent is not None and is_active[at])
        masked = keeping_masks(body.outputs, seeded, [position for position in seeded if masks[position]])
        given = {position: mask for position in masked if (mask := masks[position])}
        if (key := (_backward, tuple(needed[1:]), seeded, tuple(given))) not in body.memo:
            body.memo[key] = _backward(body, *key[1:])
        backward, results = body.memo[key], iter(())
        if backward.gradients:
            arrays = [mask.spread(ap, cotangents[position].shape) for position, mask in given.items()]
            inputs = compress([*operands[1:], *(cotangents[position] for position in seeded), *arrays], backward.takes)
            results = iter(ap(counted_call, operands[0], *inputs, body=backward.body))
        gradients = {1 + position: next(results) for position in backward.gradients}
        found = {1 + position: Mask(next(results)) for position in backward.masks}
        return list(map(gradients.get, range(len(needed)))), list(map(found.get, range(len(needed))))


def _batched(batch: Batch, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> tuple[Any, ...]:
    ap, (rows, *inputs) = batch.ap, operands
    if batch.size == 0:
        return tuple(batch.spread(filled(ap, 0, x), False) for x in attrs["body"].outputs)
    body, is_batched = batched_graph(attrs["body"], flags[1:], batch.size)
    rows = ap(max_, rows, axes=(0,)) if flags[0] else rows
    return tuple(map(batch.spread, ap(counted_call, rows, *inputs, body=body), is_batched))


counted_call: Primitive = Primitive(
    "counted_call",
    Family.CONTROL,
    _result_types,
    lambda rows, *arrays, body: tuple(evaluate_graph(with_capacity(body, capacity_for(rows)), arrays)),
    CountedCallDerivative(),
    has_several_results=True,
    batching=_batched,
    active_results=_active_results,
)
