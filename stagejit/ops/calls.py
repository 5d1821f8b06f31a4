"""The primitives that hold a graph or a Python function as an attribute. `call` itself is in `stages/calls.py`.

`custom_gradient` is what a traceable `sj.Function` leaves in a graph, and `opaque` is what any other leaves.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

from stagejit.errors import user_line
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Node, Value
from stagejit.ir.interpreter import apply_graph
from stagejit.ir.primitive import Apply, Attrs, Family, Primitive
from stagejit.ir.types import TAPE, Type
from stagejit.ops.batching import Batch, Flags, inline_batched
from stagejit.ops.shaping import filled, sum_

# custom_gradient

# Ends the name of a node that marks a gradient as incomplete. As part of the name, the mark reaches saved files.
OFF_THE_TAPE = ", which is off the tape"


def backward_attributes(
    name: str, nodes: Sequence[Node], given: Sequence[Value], results: int, gradients: Sequence[Value | None]
) -> tuple[dict[str, Any], list[Value]]:
    """The attributes of a `custom_gradient` node whose backward is the part of `nodes` that computes `gradients`.

    `given` stand for the node's cotangents, its results and its operands. Whatever else the backward reads, constants
    included, is returned too, and must be passed to the node as further operands.
    """
    outputs = tuple(x for x in gradients if x is not None)
    wanted, kept = dict.fromkeys(outputs), []
    for node in reversed(nodes):
        if any(x in wanted for x in node.outputs):
            kept.append(node)
            wanted.update(dict.fromkeys(node.operands))
    defined = {*given, *(x for node in kept for x in node.outputs)}
    captured = [x for x in wanted if x not in defined]
    builder = GraphBuilder()
    inputs = [builder.input(x.type) for x in [*given, *captured]]
    backward = builder.finish(builder.inline(Graph((*given, *captured), tuple(reversed(kept)), outputs), inputs))
    has_gradient = tuple(x is not None for x in gradients)
    return {"name": name, "results": results, "has_gradient": has_gradient, "backward": backward}, captured


def _custom_gradient_types(
    *operands: Value, name: str, results: int, has_gradient: tuple[bool, ...], backward: Graph
) -> tuple[Type, ...]:
    types = tuple(x.type for x in operands)
    if results + len(has_gradient) > len(operands):
        raise ValueError("a backward gives too many gradients")
    if tuple(x.type for x in backward.inputs) != 2 * types[:results] + types:
        raise TypeError("a backward must take the cotangents, the results and the operands")
    if [x.type for x in backward.outputs] != [type for type, flag in zip(types[results:], has_gradient) if flag]:
        raise TypeError("a gradient differs in type from its input")
    return types[:results]


class _CustomDerivative:
    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
        if attrs["name"].endswith(OFF_THE_TAPE):  # its rule may pass the operands on to another such mark
            return False, (False, False, *[True] * (len(needed) - 2))
        backward, results = attrs["backward"], attrs["results"]
        used = {*backward.outputs, *(x for node in backward.nodes for x in node.operands)}
        is_read = [x in used for x in backward.inputs]
        return any(is_read[results : 2 * results]), tuple(is_read[2 * results :])

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]:
        if attrs["name"].endswith(OFF_THE_TAPE):
            _, _, *sources = operands
            if not any(needed[2:]):  # as in `jvp`. The result lacks the same terms, so it is marked in turn.
                (marked,) = ap(custom_gradient, cotangents[0], cotangents[0], *sources, **attrs)
                return [None, marked if needed[1] else None, *[None] * len(sources)]
            warnings.warn(
                f"{user_line()}: {attrs['name']}. This higher derivative treats that as a constant, and is wrong "
                "unless it is one. Write the backward in tensor operations on the inputs and outputs, saved with "
                "ctx.save_for_backward. If it is a constant, pass it as an argument; if a mask, keep it as booleans.",
                RuntimeWarning,
                stacklevel=1,
            )
        # As on PyTorch's tape, a user's backward gets zeros for an absent cotangent.
        given = [filled(ap, 0, Type(x.dtype, x.shape)) if g is None else g for g, x in zip(cotangents, operands)]
        positions = [at for at, flag in enumerate(attrs["has_gradient"], attrs["results"]) if flag]
        gradients = dict(zip(positions, apply_graph(ap, attrs["backward"], [*given, *outputs, *operands])))
        return [gradients.get(at) if flag else None for at, flag in enumerate(needed)]


def _batched_custom_gradient(batch: Batch, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    """The results and their cotangents are batched. An input that the examples share gets their gradients' sum."""
    results, builder = attrs["results"], GraphBuilder()
    operands = [*map(batch.spread, operands[:results], flags), *operands[results:]]
    given = [builder.input(Type(x.dtype, x.shape)) for x in [*operands[:results] * 2, *operands]]
    inner = Batch(builder, batch.size)
    made = iter(
        inline_batched(builder, batch.size, attrs["backward"], given, [*[True] * 3 * results, *flags[results:]])
    )
    spread = [inner.spread(*next(made)) if flag else None for flag in attrs["has_gradient"]]
    gradients = [x if flag or x is None else builder(sum_, x, axes=(0,)) for x, flag in zip(spread, flags[results:])]
    batched, constants = backward_attributes(attrs["name"], builder.nodes, given, results, gradients)
    return batch.ap(custom_gradient, *operands, *[x.array for x in constants if isinstance(x, Constant)], **batched)


# The identity on its first `results` operands, whose derivative is the graph `backward`. The next operands are the
# `Function`'s inputs, with one flag each in `has_gradient`, and the last are the other values that `backward` reads.
custom_gradient: Primitive = Primitive(
    "custom_gradient",
    Family.CALL,
    _custom_gradient_types,
    lambda *arrays, results, **_attrs: arrays[:results],
    _CustomDerivative(),
    cost=0,
    has_several_results=True,
    lowering=lambda ap, *operands, results, **_attrs: operands[:results],
    batching=_batched_custom_gradient,
)


# opaque


class Callback(Protocol):
    """A Python function of arrays, which knows how to differentiate and to batch itself."""

    @property
    def types(self) -> tuple[Type, ...]:
        """The types of its results."""

    def __call__(self, arrays: Sequence[Any], is_recorded: bool) -> tuple[Any, ...]:
        """The results, and then a handle of type `TAPE`. If `is_recorded`, a backward can start from that handle."""

    def backward(self, seeded: Sequence[int], needed: Sequence[int], types: tuple[Type, ...]) -> Callback:
        """From the handle, the operands and the `seeded` results' cotangents to the `needed` operands' gradients."""

    def batched(self, size: int, flags: Flags, is_recorded: bool) -> Callback:
        """A function that calls this one for each example of the flagged operands. Its last result has the handles."""

    def is_recorded_by(self, ap: Apply) -> bool:
        """Whether a call that is made through `ap` may be differentiated later."""


class _OpaqueDerivative:
    """The derivative is another opaque node, so one primitive serves every order."""

    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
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
        seeded = [index for index, cotangent in enumerate(cotangents) if cotangent is not None]
        wanted = [index for index, flag in enumerate(needed) if flag]
        types = tuple(Type(operands[index].dtype, operands[index].shape) for index in wanted)
        backward = attrs["callback"].backward(seeded, wanted, types)
        # The operands are passed only so that the next derivative can reach them.
        arguments = outputs[-1], *operands, *(cotangents[index] for index in seeded)
        gradients = dict(zip(wanted, ap(opaque, *arguments, callback=backward, recorded=backward.is_recorded_by(ap))))
        return [gradients.get(index) for index in range(len(needed))]


def _batched_opaque(batch: Batch, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    """The loop's own handle is dropped, which leaves the results of the node that it stands for."""
    loop = attrs["callback"].batched(operator.index(batch.size), flags, attrs["recorded"])
    return batch.ap(opaque, *operands, callback=loop, recorded=attrs["recorded"])[:-1]


# Calls back into Python. Its last result is the handle through which its derivative finds what the call saved.
opaque: Primitive = Primitive(
    "opaque",
    Family.CALL,
    lambda *operands, callback, recorded: (*callback.types, TAPE),
    lambda *arrays, callback, recorded: callback(arrays, recorded),
    _OpaqueDerivative(),
    has_several_results=True,
    runs_in_python=True,
    batching=_batched_opaque,
    pruned=lambda used, attrs: {**attrs, "recorded": used[-1]},
)
