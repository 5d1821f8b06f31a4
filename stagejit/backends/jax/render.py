"""Renders a lowered graph as JAX operations, one family at a time. It must be traced with 64-bit types on."""

from collections.abc import Callable, Sequence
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
from stagejit.stages.loops.form import COUNT, FLAG, Scan

# Fails the call unless every element is true, and gives whether the call has succeeded so far.
Require = Callable[[Any], Any]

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


def _scan(node: Node, operands: Sequence[Any], require: Require) -> Any:
    """Every kind of scan is one `lax.while_loop`. It stops after an iteration that fails."""
    scan = Scan(**node.attrs)
    firsts, sliced, fixed = scan.split_operands(list(map(jnp.asarray, operands)))
    count = operands[-1] if scan.bound == COUNT else scan.length
    _, sums, stacks = scan.split_results([jnp.zeros(x.shape, x.dtype) for x in node.outputs])
    may_fail: list[bool] = []

    def goes_on(state: Any) -> Any:
        done, succeeded, carries, _, _ = state
        return succeeded & (carries[0] if scan.bound == FLAG else done < count)

    def iterate(state: Any) -> Any:
        done, _, carries, sums, stacks = state
        index = count - 1 - done if scan.reverse else done
        rows = [lax.dynamic_index_in_dim(x, index, keepdims=False) for x in sliced]
        outputs, succeeded = render(scan.body, [*carries, *rows, *fixed])
        may_fail.append(succeeded is not None)
        carries, terms, made = scan.split_results(outputs)
        sums = [total | term if term.dtype.kind == "b" else total + term for total, term in zip(sums, terms)]
        stacks = [lax.dynamic_update_index_in_dim(stack, row, index, 0) for stack, row in zip(stacks, made)]
        return done + 1, np.True_ if succeeded is None else succeeded, carries, sums, stacks

    start = np.int64(0), require(np.True_), firsts, sums, stacks
    _, succeeded, *results = lax.while_loop(goes_on, iterate, start)
    if True in may_fail:
        require(succeeded)
    return [x for each in results for x in each]


_FAMILIES: dict[Family, Callable[[Node, Sequence[Any], Require], Any]] = {
    Family.ELEMENTWISE: elementwise,
    Family.REDUCTION: _reduction,
    Family.VIEW: _view,
    Family.ASSEMBLY: _assembly,
    Family.CONTRACTION: _contraction,
    Family.GATHER: _gather,
    Family.SCATTER: _scatter,
    Family.LIBRARY: _library,
    Family.CONTROL: _scan,
}


def render(graph: Graph, arrays: Sequence[Any]) -> tuple[list[Any], Any]:
    """Gives the outputs, and a flag that is false if NumPy might have raised. The flag is None if nothing can fail."""
    succeeded = None

    def require(holds: Any) -> Any:
        nonlocal succeeded
        if not (isinstance(holds, np.ndarray | np.bool_) and holds.all()):
            succeeded = jnp.all(holds) if succeeded is None else succeeded & jnp.all(holds)
        return np.True_ if succeeded is None else succeeded

    def step(node: Node, operands: list[Any]) -> Sequence[Any]:
        if any(x.type.size for x in node.outputs):
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # whatever the user's are
                return node.primitive.results(_FAMILIES[node.family](node, operands, require))
        if node.family in (Family.GATHER, Family.SCATTER):
            _checked(operands[1], (node.operands[0] if node.family is Family.GATHER else node.output).shape[0], require)
        return [jnp.zeros(x.shape, x.dtype) for x in node.outputs]

    outputs = list(map(jnp.asarray, Interpreter(step).run(graph, arrays)))
    return outputs, succeeded
