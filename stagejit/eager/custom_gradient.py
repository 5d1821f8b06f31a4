"""The graph node of a traceable `Function`: the identity on its results, whose derivative is the user's backward.

Its operands are those results, then the `Function`'s inputs, then whatever else the backward reads.
Only lowering removes it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from stagejit.eager.handle import read
from stagejit.eager.tape import Var, record
from stagejit.errors import TracingError, user_line
from stagejit.ir.graph import GraphBuilder, Node, Value
from stagejit.ir.primitive import Apply, Attrs, Family, Primitive
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import copy, stop_gradient
from stagejit.ops.shaping import filled

# A backward may apply its own `Function`, whose backward would then be traced without end.
_DEEPEST_NESTING = 4
_NESTING: ContextVar[int] = ContextVar("nested_backwards", default=0)

# Ends the name of a node that marks a gradient as incomplete. In the name, it survives batching and saving.
_OFF_THE_TAPE = ", which is off the tape"


class Instruction(NamedTuple):
    primitive: Primitive
    operands: tuple[int, ...]
    attrs: Attrs


class TracedBackward(NamedTuple):
    """A graph as nested tuples, so that whatever substitutes sizes in an attribute reaches into it.

    Its values are numbered: the node's cotangents, its outputs, its operands, then what each instruction makes.
    """

    name: str
    results: int
    instructions: tuple[Instruction, ...] = ()
    gradients: tuple[int | None, ...] = ()  # by the `Function`'s inputs

    def __str__(self) -> str:
        return self.name

    def reads(self, operands: int) -> tuple[bool, tuple[bool, ...]]:
        """As `Derivative.reads`."""
        used = {*self.gradients, *(number for each in self.instructions for number in each.operands)}
        first = 2 * self.results
        return not used.isdisjoint(range(self.results, first)), tuple(first + at in used for at in range(operands))


class _Derivative:
    def reads(self, needed: tuple[bool, ...]) -> tuple[bool, tuple[bool, ...]]:
        return True, (True,) * len(needed)

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]:
        backward: TracedBackward = attrs["call"]
        if backward.name.endswith(_OFF_THE_TAPE):
            _, _, *sources = operands
            if not any(needed[2:]):  # as in `jvp`. The result lacks the same terms, so it is marked in turn.
                marked = ap(custom_gradient, cotangents[0], cotangents[0], *sources, call=backward)[0]
                return [None, marked if needed[1] else None, *[None] * len(sources)]
            warnings.warn(
                f"{user_line()}: {backward.name}. This higher derivative treats that as a constant, and is wrong "
                "unless it is one. Write the backward in tensor operations on the inputs and outputs, saved with "
                "ctx.save_for_backward. If it is a constant, pass it as an argument; if a mask, keep it as booleans.",
                RuntimeWarning,
                stacklevel=1,
            )
        values = [filled(ap, 0, Type(x.dtype, x.shape)) if g is None else g for g, x in zip(cotangents, operands)]
        values += [*outputs, *operands]
        for primitive, numbers, own in backward.instructions:
            made = ap(primitive, *(values[number] for number in numbers), **own)
            values += made if primitive.family is Family.OPAQUE else [made]
        found = dict(enumerate(backward.gradients, backward.results))
        return [values[n] if flag and (n := found.get(at)) is not None else None for at, flag in enumerate(needed)]


custom_gradient = Primitive(
    "custom_gradient",
    Family.OPAQUE,
    lambda *operands, call: tuple(x.type for x in operands[: call.results]),
    lambda *arrays, call: arrays[: call.results],
    _Derivative(),
    cost=0,
)


def marked_incomplete(gradient: Var, sources: Sequence[Var], cause: str) -> Var:
    """`gradient`, which may depend on `sources` in a way that the tape lacks. To differentiate it by them warns."""
    call = TracedBackward(cause + _OFF_THE_TAPE, results=1, gradients=(0,))
    return record(custom_gradient, gradient, gradient, *sources, call=call)[0]


@runtime_checkable
class GraphTracer(Apply, Protocol):
    """A tracer that builds a graph. `verify`'s builds none, and so runs every `Function` as Python."""

    builder: GraphBuilder
    operands: list[Any]
    observed: dict[Value, Any]
    generators: dict[Any, Any]

    def value(self, data: Value | np.ndarray) -> Value: ...


def may_trace_through() -> bool:
    return _NESTING.get() < _DEEPEST_NESTING


def _effects(tracer: GraphTracer) -> tuple[Any, ...]:
    written = [var for x in tracer.operands if (var := read(x.proxy)) is not x.initial]
    return [id(var.data) for var in written], [repr(generator.get_state()) for generator in tracer.generators]


def _depends(nodes: Sequence[Node], sources: Sequence[Value]) -> set[Value]:
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.update(node.outputs)
    return found


def cut_out(
    name: str, nodes: Sequence[Node], given: Sequence[Value], results: int, gradients: Sequence[Value | None]
) -> tuple[TracedBackward, list[Value]]:
    """The part of `nodes` that makes `gradients`, and the values besides those `given` that it reads."""
    wanted, kept = dict.fromkeys(x for x in gradients if x is not None), []
    for node in reversed(nodes):
        if any(x in wanted for x in node.outputs):
            kept.append(node)
            wanted.update(dict.fromkeys(node.operands))
    kept.reverse()
    made = [x for node in kept for x in node.outputs]
    known = {*given, *made}
    others = [x for x in wanted if x not in known]
    number = {x: at for at, x in enumerate([*given, *others, *made])}
    instructions = tuple(Instruction(x.primitive, tuple(number[y] for y in x.operands), x.attrs) for x in kept)
    numbers = tuple(None if x is None else number[x] for x in gradients)
    return TracedBackward(name, results, instructions, numbers), others


def with_backward(
    tracer: GraphTracer,
    name: str,
    results: Sequence[Any],
    inputs: Sequence[Any],
    backward: Callable[[Sequence[Value], Sequence[Value]], Sequence[Any]],
) -> Sequence[Value]:
    """`results`, with the gradients by `inputs` that `backward(cotangents, outputs)` gives.

    It is traced now, on stand-ins, while what it captures is still guarded. Its nodes are left as dead code.
    """
    operands = [*(tracer.value(tracer(stop_gradient, x)) for x in results), *map(tracer.value, inputs)]
    stand_ins = [tracer.builder(copy, x) for x in operands[: len(results)] * 2]
    start, effects = len(tracer.builder.nodes), _effects(tracer)
    depth = _NESTING.get()
    try:
        _NESTING.set(depth + 1)
        returned = backward(stand_ins[: len(results)], stand_ins[len(results) :])
    finally:
        _NESTING.set(depth)
    gradients = [None if x is None else tracer.value(x) for x in returned]
    nodes = tracer.builder.nodes[start:]
    if not _depends(nodes, stand_ins[: len(results)]).isdisjoint(tracer.observed):
        raise TracingError(f"{name}.backward reads a cotangent's value; use np.where, or remove @sj.traceable")
    if _effects(tracer) != effects:
        raise TracingError(f"{name}.backward updates a tensor or draws random numbers; remove @sj.traceable")
    call, others = cut_out(name, nodes, [*stand_ins, *operands], len(results), gradients)
    return tracer(custom_gradient, *operands, *others, call=call)
