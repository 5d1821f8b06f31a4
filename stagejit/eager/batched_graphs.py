"""Batching for whole graphs, and for the two nodes that stand for a `Function`."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stagejit.eager.custom_gradient import TracedBackward, custom_gradient, cut_out
from stagejit.eager.opaque import Callback, PrivateTape, boxed, opaque, private_start
from stagejit.eager.tape import Var, record
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Value
from stagejit.ir.layout import Span, along
from stagejit.ir.primitive import Attrs, Family, Primitive
from stagejit.ir.types import TAPE, Type
from stagejit.ops.batching import RULES, Batch, Flags
from stagejit.ops.movement import concatenate, slice_
from stagejit.ops.shaping import reshaped, sum_


def apply_batched(batch: Batch, primitive: Primitive, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    """The results are batched if any operand is."""
    if True not in flags:
        return batch.ap(primitive, *operands, **attrs)
    if primitive is opaque:
        return _looped(batch, operands, flags, attrs)
    if primitive is custom_gradient:
        return _with_batched_backward(batch, operands, flags, attrs["call"])
    return RULES[primitive.family](batch, primitive, operands, flags, attrs)


def _batched_type(type: Type, size: int) -> Type:
    """The handles of a batch's private tapes are kept in one handle."""
    return type if type == TAPE else Type(type.dtype, (size, *type.shape))


def _emit(batch: Batch, steps: Iterable[Any], known: dict[Any, tuple[Value, bool]]) -> None:
    """A step is a primitive, the names of its operands, its attributes, and the names of its outputs."""
    for primitive, names, attrs, outputs in steps:
        operands, flags = zip(*[known.get(name, (name, False)) for name in names])
        made = apply_batched(batch, primitive, operands, flags, attrs)
        made = made if primitive.family is Family.OPAQUE else (made,)
        known.update((name, (value, True in flags)) for value, name in zip(made, outputs))


def batched_graph(graph: Graph, flags: Flags, size: int) -> tuple[Graph, list[bool]]:
    """`graph` for a batch of the flagged inputs, and which of its outputs are batched."""
    builder = GraphBuilder(graph.stage)
    known = {
        x: (builder.input(_batched_type(x.type, size) if flag else x.type), flag)
        for x, flag in zip(graph.inputs, flags)
    }
    for node in graph.nodes:
        builder.origin = node.origin
        _emit(Batch(builder, size), [node[:4]], known)
    outputs = [known.get(x, (x, False)) for x in graph.outputs]
    return builder.finish([x for x, _ in outputs]), [flag for _, flag in outputs]


def _with_batched_backward(batch: Batch, operands: Sequence[Any], flags: Flags, call: TracedBackward) -> Any:
    count, builder = call.results, GraphBuilder()
    operands = [*map(batch.spread, operands[:count], flags), *operands[count:]]
    given = [builder.input(Type(x.dtype, x.shape)) for x in [*operands[:count] * 2, *operands]]
    known = dict(enumerate(zip(given, [*[True] * (3 * count), *flags[count:]])))
    inner = Batch(builder, batch.size)
    for instruction in call.instructions:
        _emit(inner, [(*instruction, range(len(known), 2**62))], known)
    spread = [None if number is None else inner.spread(*known[number]) for number in call.gradients]
    gradients = [x if flag or x is None else builder(sum_, x, axes=(0,)) for x, flag in zip(spread, flags[count:])]
    backward, constants = cut_out(call.name, builder.nodes, given, count, gradients)
    return batch.ap(custom_gradient, *operands, *[x.array for x in constants if isinstance(x, Constant)], call=backward)


def _example(x: Var, index: int) -> Any:
    if x.dtype == TAPE.dtype:
        return x.data.item()[index]
    return reshaped(record, record(slice_, x, window=along(x.shape, 0, Span(index, 1))), x.shape[1:])


def _stacked(examples: Sequence[Var], type: Type) -> Var | None:
    if type == TAPE:
        return Var(boxed(list(examples)), None)
    return record(concatenate, *[reshaped(record, x, (1, *x.shape)) for x in examples], axis=0) if examples else None


def _looped(batch: Batch, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    """One opaque node, on whose private tape the first is applied to each example in turn."""
    size, types = operator.index(batch.size), (*attrs["call"].types, TAPE)

    def run(arrays: Sequence[np.ndarray], recorded: bool) -> PrivateTape:
        leaves = [private_start(x, recorded) for x in arrays]
        results = [
            record(opaque, *[_example(x, index) if flag else x for x, flag in zip(leaves, flags)], **attrs)
            for index in range(size)
        ]
        return PrivateTape(leaves, [_stacked([each[at] for each in results], x) for at, x in enumerate(types)])

    call = Callback(f"vmap({attrs['call']})", tuple(_batched_type(x, size) for x in types), run)
    return batch.ap(opaque, *operands, **{**attrs, "call": call})[:-1]
