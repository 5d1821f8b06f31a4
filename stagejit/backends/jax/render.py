"""Renders a lowered graph as JAX operations, one family at a time. It must be traced with 64-bit types on."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stagejit.backends.jax.instructions import broadcast, elementwise
from stagejit.backends.jax.routines import ROUTINES
from stagejit.ir.graph import Graph, Node
from stagejit.ir.interpreter import Interpreter
from stagejit.ir.layout import Layout, Span, Window
from stagejit.ir.primitive import Family
from stagejit.ir.types import Shape

Require = Callable[[Any], None]  # fails the call unless every element is true

_REDUCTIONS = {"add": jnp.sum, "mul": jnp.prod, "maximum": jnp.max, "minimum": jnp.min}
_BOOLEAN_REDUCTIONS = {"add": jnp.any, "mul": jnp.all, "maximum": jnp.any, "minimum": jnp.all}


def _reduction(node: Node, operands: Sequence[Any], _require: Require) -> Any:
    (x,), combine, axes = operands, node.primitive.body, node.attrs["axes"]
    if x.dtype.kind == "b":
        return _BOOLEAN_REDUCTIONS[combine](x, axes)
    if combine in ("add", "mul"):
        return _REDUCTIONS[combine](x, axes, x.dtype, promote_integers=False)
    result = _REDUCTIONS[combine](x, axes)
    # On the CPU, XLA's maximum or minimum over a long axis ignores a NaN.
    return jnp.where(jnp.isnan(x).any(axes), np.nan, result) if x.dtype.kind == "f" else result


def _ascending(window: Window) -> tuple[list[Span], list[int]]:
    """The same positions with positive steps, and the axes that this reverses."""
    spans = [Span(min(x.start, x.start + (x.length - 1) * x.step), x.length, abs(x.step)) for x in window]
    return spans, [axis for axis, span in enumerate(window) if span.step < 0]


def _end(span: Span) -> int:
    return span.start + (span.length - 1) * span.step + 1


def _reversed(x: Any, axes: Sequence[int]) -> Any:
    return lax.rev(x, axes) if axes else x


def _sliced(x: Any, window: Window) -> Any:
    spans, flipped = _ascending(window)
    return _reversed(lax.slice(x, [s.start for s in spans], list(map(_end, spans)), [s.step for s in spans]), flipped)


# The JAX operation for each kind of view, keyed by the view's `body`. XLA's partitioner can propagate a sharding
# through these operations, which it could not do through strides.
_VIEWS: dict[Any, Callable[..., Any]] = {
    Layout.transposed: lambda x, axes: lax.transpose(x, axes),
    Layout.reshaped: lambda x, shape: lax.reshape(x, shape),
    Layout.broadcast: broadcast,
    Layout.sliced: _sliced,
}


def _view(node: Node, operands: Sequence[Any], _require: Require) -> Any:
    (x,), body = operands, node.primitive.body
    if body in _VIEWS:
        return _VIEWS[body](x, **node.attrs)
    shape, strides, offset = body(Layout.dense(x.shape), **node.attrs)
    steps = [stride * lax.broadcasted_iota(np.int64, shape, axis) for axis, stride in enumerate(strides)]
    return jnp.ravel(x)[sum(steps, offset)]


def _padded(x: Any, window: Window, shape: Shape) -> Any:
    spans, flipped = _ascending(window)
    gaps = [(span.start, size - _end(span), span.step - 1) for span, size in zip(spans, shape)]
    return lax.pad(_reversed(x, flipped), np.zeros((), x.dtype), gaps)


def _assembly(node: Node, operands: Sequence[Any], _require: Require) -> Any:
    """Renders a pad, which has one part, or a concatenation, whose parts lie end to end along one axis."""
    dtype, shape = node.output.type
    parts = [pair for pair in zip(operands, node.primitive.body(*node.operands, **node.attrs)) if pair[0].size]
    if len(parts) <= 1:
        return _padded(*parts[0], shape) if parts else jnp.zeros(shape, dtype)
    (axis,) = [axis for axis, size in enumerate(parts[0][0].shape) if size != shape[axis]]
    return lax.concatenate([part for part, _ in parts], axis)


def _contraction(_node: Node, operands: Sequence[Any], _require: Require) -> Any:
    x, y = operands
    batch = tuple(range(x.ndim - 2))
    return lax.dot_general(x, y, (((x.ndim - 1,), (x.ndim - 2,)), (batch, batch)), lax.Precision.HIGHEST)


def _checked(index: Any, rows: int, require: Require) -> Any:
    require((-rows <= index) & (index < rows))
    return index


def _gather(_node: Node, operands: Sequence[Any], require: Require) -> Any:
    table, index = operands
    return jnp.asarray(table).at[_checked(index, len(table), require)].get(mode="clip")


def _scatter(node: Node, operands: Sequence[Any], require: Require) -> Any:
    (updates, index), (dtype, shape) = operands, node.output.type
    places = jnp.zeros(shape, dtype).at[_checked(index, shape[0], require)]
    return places.add(updates) if node.primitive.body == "add" and dtype.kind != "b" else places.max(updates)


def _library(node: Node, operands: Sequence[Any], require: Require) -> Any:
    return ROUTINES[node.primitive.body](require, *map(jnp.asarray, operands), **node.attrs)


_FAMILIES: dict[Family, Callable[[Node, Sequence[Any], Require], Any]] = {
    Family.ELEMENTWISE: elementwise,
    Family.REDUCTION: _reduction,
    Family.VIEW: _view,
    Family.ASSEMBLY: _assembly,
    Family.CONTRACTION: _contraction,
    Family.GATHER: _gather,
    Family.SCATTER: _scatter,
    Family.LIBRARY: _library,
}


def render(graph: Graph, arrays: Sequence[Any]) -> tuple[list[Any], Any]:
    """Gives the outputs, and a flag that is false if NumPy might have raised. The flag is None if nothing can fail."""
    conditions = []

    def require(holds: Any) -> None:
        if not (isinstance(holds, np.ndarray | np.bool_) and holds.all()):
            conditions.append(jnp.all(holds))

    def step(node: Node, operands: list[Any]) -> Sequence[Any]:
        if any(x.type.size for x in node.outputs):
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # whatever the user's are
                return node.primitive.results(_FAMILIES[node.family](node, operands, require))
        if node.family in (Family.GATHER, Family.SCATTER):
            _checked(operands[1], (node.operands[0] if node.family is Family.GATHER else node.output).shape[0], require)
        return [jnp.zeros(x.shape, x.dtype) for x in node.outputs]

    outputs = list(map(jnp.asarray, Interpreter(step).run(graph, arrays)))
    return outputs, reduce(lax.bitwise_and, conditions) if conditions else None
