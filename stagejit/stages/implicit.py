"""`implicit`, the primitive that gives a root the derivatives of the implicit function theorem.

Its first operand is a root `x` that some solver has found, and its `body` computes the residual `r(x, *others)` from
all its operands. It is the identity on `x`. The gradient by the others is that of `-r`, for the cotangent `u` that
solves `(dr/dx)ᵀ u = g`. That rule reads the node's own result, so differentiating it applies the theorem again, to any
order.

The last axis of `x` holds the unknowns of one system. Its other axes are a batch of systems that don't depend on each
other.
"""

import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from stagejit.ir.graph import Graph, GraphBuilder, Value
from stagejit.ir.interpreter import apply_graph
from stagejit.ir.primitive import Apply, Attrs, Family, Primitive
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import div, neg
from stagejit.ops.batching import Batch, Flags, axis_moved, batched_type, inline_batched
from stagejit.ops.linalg import solve
from stagejit.ops.shaping import broadcast, filled, reshaped
from stagejit.stages.derive import derive
from stagejit.stages.passes import remove_dead_code


def _result_type(*operands: Value, body: Graph) -> Type:
    root = operands[0].type
    if [x.type for x in operands] != [x.type for x in body.inputs] or [x.type for x in body.outputs] != [root]:
        raise TypeError("the residual must take the operands, and have the type of the root")
    if not root.shape or root.dtype.kind != "f":
        raise TypeError("a root must be an array of floats")
    return root


def _gradients_of_residual(body: Graph, targets: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """A graph from the body's inputs and a cotangent to the gradients by those `targets` that have one."""
    builder, found, _ = derive(body, body.inputs, body.outputs, targets, body.outputs)
    return remove_dead_code(builder.finish(list(found.values()))), list(found)


def _solved(builder: GraphBuilder, body: Graph, inputs: Sequence[Value], cotangent: Value) -> Value:
    """The `u` above. One backward pass gives a row of every system's Jacobian."""
    (root, *_), (backward, found) = inputs, _gradients_of_residual(body, body.inputs[:1])
    size = operator.index(root.shape[-1])
    if not found or size == 1:
        slope = builder.inline(backward, [*inputs, filled(builder, 1, root)])[0] if found else 0
        return builder(div, cotangent, slope)
    one_hot = np.eye(size, dtype=root.dtype).reshape(size, *[1] * (len(root.shape) - 1), size)
    seeds = builder(broadcast, one_hot, shape=(size, *root.shape))
    (rows,) = inline_batched(builder, size, backward, [*inputs, seeds], [*[False] * len(inputs), True])
    transposed = axis_moved(builder, Batch(builder, size).spread(*rows), 0, len(root.shape))
    return reshaped(builder, builder(solve, transposed, reshaped(builder, cotangent, (*root.shape, 1))), root.shape)


def _backward(body: Graph, needed: tuple[bool, ...]) -> tuple[Graph, list[int]]:
    """A graph from the root, the other operands and the root's cotangent, and the positions of its gradients."""
    builder = GraphBuilder()
    *inputs, cotangent = map(builder.input, [x.type for x in (*body.inputs, body.inputs[0])])
    backward, found = _gradients_of_residual(body, list(compress(body.inputs[1:], needed)))
    gradients = builder.inline(backward, [*inputs, builder(neg, _solved(builder, body, inputs, cotangent))])
    return remove_dead_code(builder.finish(gradients)), [body.inputs.index(x) for x in found]


class _ImplicitDerivative:
    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
        return True, (False, *[True] * (len(needed) - 1))

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]:
        body, key = attrs["body"], (_backward, tuple(needed[1:]))
        if key not in body.memo:
            body.memo[key] = _backward(body, key[1])
        backward, positions = body.memo[key]
        gradients = dict(zip(positions, apply_graph(ap, backward, [*outputs, *operands[1:], *cotangents])))
        return list(map(gradients.get, range(len(needed))))


def _batched(batch: Batch, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    body, flags_inside = attrs["body"], [True, *flags[1:]]
    builder = GraphBuilder(body.stage)
    types = [batched_type(x.type, batch.size) if flag else x.type for x, flag in zip(body.inputs, flags_inside)]
    (residual,) = inline_batched(builder, batch.size, body, list(map(builder.input, types)), flags_inside)
    body = builder.finish([Batch(builder, batch.size).spread(*residual)])
    return batch.ap(implicit, batch.spread(operands[0], flags[0]), *operands[1:], body=body)


implicit: Primitive = Primitive(
    "implicit",
    Family.CONTROL,
    _result_type,
    lambda root, *_others, body: root,
    _ImplicitDerivative(),
    cost=0,
    lowering=lambda ap, root, *_others, body: root,
    batching=_batched,
)
