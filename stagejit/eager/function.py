"""`sj.Function`: an operation whose forward and backward the user writes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from typing import Any, ClassVar, TypeVar

import numpy as np

from stagejit.eager.batched_function import seen_from_outside, var_of
from stagejit.eager.batcher import Batcher, Lane
from stagejit.eager.context import GRAD_ENABLED, TRACER, GradMode, running_trace
from stagejit.eager.conversions import listing_conversions, with_plain_refusals
from stagejit.eager.custom_gradient import GraphTracer, marked_incomplete, may_trace_through, with_backward
from stagejit.eager.engine import history
from stagejit.eager.handle import local, read, read_in_mode, write
from stagejit.eager.off_tape import WatchedForward, sources_of
from stagejit.eager.opaque import TRANSPOSING, trace_opaque
from stagejit.eager.tape import TapeNode, Terms, Var, freed_error, new_var, owned, record, stopped
from stagejit.eager.tensor import Tensor, converted, wrap
from stagejit.errors import GradientError, TracingError, UnsupportedError
from stagejit.ir.primitive import Apply
from stagejit.ir.types import Type, broadcast_shapes
from stagejit.ops.shaping import filled, sum_to
from stagejit.trees import flatten

_ARRAYS = (Tensor, np.ndarray, np.number, np.bool_)
_Class = TypeVar("_Class", bound="type[Function]")


class Context:
    """Carries values from `forward` to `backward`. Any other attribute may be set on it too."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        """Inputs and outputs that are saved keep their gradients, so `backward` can be differentiated."""
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declares the inputs that `forward` writes to. It must return them, and they become its outputs."""
        self._dirty = tensors


class _WatchedContext(Context):
    """Notes which attributes a backward reads. Its copies note them in the same set."""

    __slots__ = ("_names_read",)

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        super().__init__(needs_input_grad)
        self._names_read: set[str] = set()

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("__") and name != "_names_read":
            self._names_read.add(name)
        return super().__getattribute__(name)


def _ignores_cotangents(cotangents: Sequence[Var | None], gradients: Sequence[Var | None]) -> bool:
    """Whether some gradient can't be traced back to any of the cotangents."""
    sources = {x.edge[0] for x in cotangents if x and x.edge}
    oldest = min((node.order for node in sources), default=0)
    return any(not g.edge or sources.isdisjoint(history([g.edge], oldest)) for g in gradients if g is not None)


def _holds_only(context: Context, values: Sequence[Any]) -> bool:
    """Whether a context has no attributes of the user's, and has saved only tensors among `values`, as is usual."""
    has_own_attributes = vars(context).keys() != {"needs_input_grad", "saved_tensors"}
    return not has_own_attributes and all(isinstance(x, Tensor) and _among(x, values) for x in context.saved_tensors)


def _besides_results(context: Context, results: Sequence[Any]) -> dict[str, Any]:
    """The attributes of a context, without the results that the tape's node will connect to itself."""
    returned = set(map(id, results))
    attributes = {name: x for name, x in vars(context).items() if not (id(x) in returned and isinstance(x, Tensor))}
    attributes.pop("needs_input_grad")
    return attributes | {"saved_tensors": [x for x in context.saved_tensors if id(x) not in returned]}


class _FunctionNode(TapeNode):
    def __init__(
        self,
        function: type[Function],
        context: Context,
        args: Sequence[Any],
        results: Sequence[Any],
        dirty: Sequence[Tensor],
        unconnected: set[str],
    ) -> None:
        inputs = [read_in_mode(x) if isinstance(x, Tensor) else None for x in args]
        super().__init__([x and x.edge for x in inputs])
        self.function, self.context = function, context
        self.input_types = [x and Type(x.dtype, x.shape) for x in inputs]
        self.output_types = [Type(x.dtype, x.shape) if isinstance(x, _ARRAYS) else None for x in results]
        # An output is saved as its data and position, since its edge would make a reference cycle.
        positions = {id(x): index for index, x in enumerate(results) if _among(x, dirty) or not _among(x, args)}
        self.saved: list[Any] | None = [
            (var_of(x), positions.get(id(x))) if isinstance(x, _ARRAYS) else (x, None) for x in context.saved_tensors
        ]
        # An output tensor that is kept as an attribute is saved too, so that it has its gradient, as in PyTorch.
        self.kept = {
            name: (var_of(x).data, positions[id(x)])
            for name, x in vars(context).items()
            if id(x) in positions and isinstance(x, Tensor)
        }
        self.unconnected = unconnected  # the attributes that may depend on the inputs without the tape's knowing
        self.inputs = [x for x in inputs if x and x.edge] if self.unconnected else []
        context.saved_tensors = ()

    def output(self, data: Any, index: int) -> Var:
        return new_var((data, (self, index) if data.dtype.kind == "f" else None))

    def replace_outputs(self, datas: dict[int, Any]) -> None:
        self.saved = [(x if at is None else new_var((datas[at], None)), at) for x, at in self.saved or ()]
        self.kept = {name: (datas[at], at) for name, (_, at) in self.kept.items()}

    def backward(self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...]) -> Sequence[Any]:
        if self.saved is None:
            raise freed_error()
        given = [terms[at][0] if at in terms else x and filled(ap, 0, x) for at, x in enumerate(self.output_types)]
        seeds = [None if x is None else owned(x) if ap is record else new_var((x, None)) for x in given]
        if is_transposed := ap is record and TRANSPOSING.get():  # even zeros get an edge, to trace gradients back to
            seeds = [new_var((x.data, x.edge or (TapeNode(()), 0))) if x and x.dtype.kind == "f" else x for x in seeds]
        # A copy for each pass, so that the saved outputs' edges never become reachable from this node.
        context = _WatchedContext(needed) if ap is record and self.unconnected else Context(needed)
        vars(context).update(vars(self.context), **{name: wrap(self.output(*x)) for name, x in self.kept.items()})
        context.saved_tensors = saved = tuple(
            wrap(self.output(x.data, index)) if index is not None else wrap(x) if isinstance(x, Var) else x
            for x, index in self.saved
        )
        conversions: list[Var] = []
        with GradMode(ap is record), listing_conversions(conversions):
            returned = self._run_backward(context, saved, seeds)
        gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(gradients) < len(needed) or any(extra is not None for extra in gradients[len(needed) :]):
            name = self.function.__name__
            raise GradientError(f"{name}.backward returned {len(gradients)} gradients for {len(needed)} inputs")
        fitted = [
            self._fit(g, i) if needed[i] and g is not None else None for i, g in enumerate(gradients[: len(needed)])
        ]
        if is_transposed and _ignores_cotangents(seeds, fitted):
            raise GradientError(
                f"jvp needs {self.function.__name__}.backward to be written in tensor operations, "
                "but a gradient doesn't depend on the cotangents. For one that is zero, return None."
            )
        if ap is not record:
            return [g and g.data for g in fitted]
        if isinstance(context, _WatchedContext) and (names := sorted(context._names_read & self.unconnected)):
            what = "an intermediate value that its forward saved" if names[0] == "saved_tensors" else f"ctx.{names[0]}"
            fitted = self._marked(fitted, self.inputs, what)
        if conversions:
            kept = [read(x) for x in flatten(vars(context))[0] if isinstance(x, Tensor)]
            values = kept if is_transposed else [*kept, *seeds]  # a transposition's cotangents were checked above
            if sources := sources_of(conversions, [x for x in values if x and x.edge]):
                fitted = self._marked(fitted, sources, "a tensor as a number or an ndarray")
        return fitted

    def _marked(self, gradients: Sequence[Var | None], sources: Sequence[Var], what: str) -> list[Var | None]:
        cause = f"{self.function.__name__}.backward uses {what}"
        return [g and marked_incomplete(g, sources, cause) for g in gradients]

    def _run_backward(self, context: Context, saved: Sequence[Any], seeds: Sequence[Var | None]) -> Any:
        """Given a batch of cotangents, a backward that needs their values is run on each in turn."""
        batcher = TRACER.get()
        cotangents = [x and wrap(x) for x in seeds]
        if not isinstance(batcher, Batcher) or vars(self.function).get("_traceable"):
            return self.function.backward(context, *cotangents)
        with suppress(TracingError):  # which NumPy hides behind a ValueError, if the backward stores into an ndarray
            return with_plain_refusals(self.function.backward, [copy(context), *[x and wrap(x) for x in seeds]], {})

        def on_one(*values: Any) -> tuple[Any, ...]:
            own = copy(context)
            own.saved_tensors = values[: len(saved)]
            returned = self.function.backward(own, *values[len(saved) :])
            gradients = returned if isinstance(returned, tuple | list) else [returned]
            return tuple(g if g is None else wrap(var_of(g)) for g in gradients)

        return trace_opaque(batcher, f"{self.function.__name__}.backward", on_one, [*saved, *cotangents])

    def _fit(self, gradient: Any, index: int) -> Var:
        var, type = var_of(gradient), self.input_types[index]
        assert type is not None
        try:
            fits = broadcast_shapes(type.shape, var.shape) == var.shape
        except ValueError:
            fits = False
        if not fits:
            raise GradientError(
                f"{self.function.__name__}.backward returned shape {var.shape} for input {index} of shape {type.shape}"
            )
        return converted(sum_to(record, var, type.shape), type.dtype)

    def release(self, terms: Terms) -> None:
        if self.saved:
            self.saved = None


class Function:
    """Subclass it with static `forward(ctx, *args)` and `backward(ctx, *cotangents)`, and call `.apply(*args)`.

    `forward` runs under `no_grad`. `backward` returns a gradient or None for each argument; written in
    tensor operations, it can be differentiated again. In compiled code both run as Python, on every call,
    unless the class is marked `@sj.traceable`.
    """

    _traceable: ClassVar[bool] = False

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        raise NotImplementedError("a Function must define a static forward(ctx, ...)")

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise NotImplementedError("a Function must define a static backward(ctx, ...) to be differentiated")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        _check_methods(cls)
        tracer = TRACER.get()
        if tracer is None:
            return _apply(cls, args)
        if isinstance(tracer, Batcher) and not any(isinstance(x, Tensor) and tracer.owns(read(x)) for x in args):
            return _apply_outside(tracer, cls, args)
        if vars(cls).get("_traceable") and isinstance(running_trace(), GraphTracer | None) and may_trace_through():
            return _apply(cls, args)
        return trace_opaque(tracer, cls.__name__, cls.apply, args)


def traceable(function: _Class) -> _Class:
    """Marks a `Function` whose forward and backward use only tensor operations, so that both are compiled.

    Its own backward still defines the gradient. A subclass must be marked again.
    """
    if not (isinstance(function, type) and issubclass(function, Function)):
        raise TypeError(f"traceable decorates a subclass of sj.Function, not {function!r}")
    _check_methods(function)
    if function.backward is Function.backward:
        raise TypeError(f"{function.__name__} must define a static backward(ctx, ...) to be traceable")
    function._traceable = True
    return function


def _check_methods(function: type[Function]) -> None:
    for name in ("forward", "backward"):
        # This runs on every call, where `inspect.getattr_static` would be several times slower.
        for base in function.__mro__:
            if name in vars(base):
                break
        if not isinstance(vars(base)[name], staticmethod):
            raise TypeError(f"{function.__name__}.{name} must be a static method")


def _among(value: Any, values: Sequence[Any]) -> bool:
    return id(value) in map(id, values)


def _check_writes(name: str, before: list[tuple[Tensor, Var]], dirty: Sequence[Any], results: list[Any]) -> None:
    if dirty and not all(_among(x, [tensor for tensor, _ in before]) and _among(x, results) for x in dirty):
        raise GradientError(f"{name}.forward may mark as dirty only tensors that it was given and that it returns")
    storages = [sharing.storage for x in dirty if (sharing := local(x)._sharing)]
    for tensor, var in before:
        sharing = local(tensor)._sharing
        if read(tensor) is not var and not _among(tensor, dirty) and not (sharing and sharing.storage in storages):
            raise UnsupportedError(f"inplace {name} not supported: its forward wrote to an input without mark_dirty")


def _apply_outside(batcher: Batcher, function: type[Function], args: Sequence[Any]) -> Any:
    """A call that is the same for every example is made once."""
    given = {id(x): read(x) for x in args if isinstance(x, Tensor)}
    with batcher.outside():
        outer = {key: wrap(var) for key, var in given.items()}
        returned = function.apply(*[outer.get(id(x), x) for x in args])
        results = returned if isinstance(returned, tuple) else [returned]
        if any(_among(x, results) for x in outer.values()):
            raise UnsupportedError(f"inplace {function.__name__} not supported under vmap; work on a copy")
        found = [read(x) if isinstance(x, Tensor) else x for x in results]
    results = tuple(wrap(x) if type(x) is Var else x for x in found)
    return results if isinstance(returned, tuple) else results[0]


def _apply(function: type[Function], args: Sequence[Any]) -> Any:
    before = [(x, read(x)) for x in args if isinstance(x, Tensor)]
    context = Context(tuple([GRAD_ENABLED.get() and isinstance(x, Tensor) and x.requires_grad for x in args]))
    is_recorded = any(context.needs_input_grad)
    with WatchedForward(function.forward, tuple(args), is_recorded) as watched:
        returned = function.forward(context, *args)
    results = list(returned) if isinstance(returned, tuple) else [returned]
    results = [np.asarray(x) if isinstance(x, float) else x for x in results]
    dirty = vars(context).pop("_dirty", ())
    _check_writes(function.__name__, before, dirty, results)
    needs_judging = is_recorded and not _holds_only(context, (*args, *results))
    unconnected = watched.unconnected(_besides_results(context, results)) if needs_judging else set()
    node, datas = _linked(function, context, args, results, dirty, unconnected)
    for index, data in datas.items():
        var = node.output(data, index) if node else stopped(data)
        if not _among(results[index], dirty):
            results[index] = wrap(var)
        elif node:
            write(results[index], var)
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _linked(
    function: type[Function],
    context: Context,
    args: Sequence[Any],
    results: Sequence[Any],
    dirty: Sequence[Tensor],
    unconnected: set[str],
) -> tuple[_FunctionNode | None, dict[int, Any]]:
    """The tape's node for a call, and the data of the results, through which whatever lies outside sees it too."""
    datas = {index: var_of(x).data for index, x in enumerate(results) if isinstance(x, _ARRAYS)}
    tracer = TRACER.get() if datas and GRAD_ENABLED.get() else None
    outer = seen_from_outside(tracer, function, context, args, results, dirty) if isinstance(tracer, Batcher) else None
    node = (
        _FunctionNode(function, context, args, results, dirty, unconnected) if any(context.needs_input_grad) else None
    )
    if isinstance(tracer, Batcher) and outer:
        with tracer.outside():
            # The call on whole batches saves every tensor that is on the context.
            above, wholes = _linked(*outer, (), {"saved_tensors"} if unconnected else set())
            datas = {at: Lane(tracer, above.output(x, at) if above else stopped(x), True) for at, x in wholes.items()}
        if node:
            node.replace_outputs(datas)
    elif tracer and isinstance(tracer, GraphTracer):
        datas = _with_traced_backward(tracer, function.__name__, node, args, datas)
    return node, datas


def _with_traced_backward(
    tracer: GraphTracer, name: str, node: _FunctionNode | None, args: Sequence[Any], datas: dict[int, Any]
) -> dict[int, Any]:
    """The graph's node serves the later stages. A backward pass inside the trace uses the tape's `node`."""
    needed = tuple(edge is not None for edge in node.edges) if node else ()

    def backward(cotangents: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        if node is None:
            return []
        node.replace_outputs(dict(zip(datas, outputs)))
        # With edges, since a later stage may record its cotangents.
        terms = {index: [new_var((x, (TapeNode(()), 0)))] for index, x in zip(datas, cotangents)}
        return [g and g.data for g, flag in zip(node.backward(record, terms, needed, ()), needed) if flag]

    inputs = [read(x).data for x, flag in zip(args, needed) if flag]
    datas = dict(zip(datas, with_backward(tracer, name, list(datas.values()), inputs, backward)))
    if node:
        node.replace_outputs(datas)
    return datas
