"""The tape's node for one call of an `sj.Function`, which runs the user's backward and checks what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stagejit.eager.context import GradMode
from stagejit.eager.conversions import listing_conversions
from stagejit.eager.engine import history
from stagejit.eager.handle import read
from stagejit.eager.interception import innermost
from stagejit.eager.off_tape import sources_of
from stagejit.eager.opaque import TRANSPOSING
from stagejit.eager.tape import Edge, TapeNode, Terms, Var, freed_error, new_type, new_var, next_order, owned, record
from stagejit.eager.tensor import Tensor, as_supported_array, converted, wrap
from stagejit.errors import GradientError
from stagejit.ir.graph import Value
from stagejit.ir.primitive import Apply
from stagejit.ir.types import Type, broadcast_shapes
from stagejit.ops.calls import OFF_THE_TAPE, backward_attributes, custom_gradient
from stagejit.ops.shaping import filled, sum_to
from stagejit.trees import flatten

if TYPE_CHECKING:
    from stagejit.eager.function_call import FunctionCall

ARRAYS = (Tensor, np.ndarray, np.number, np.bool_)


def var_of(value: Any) -> Var:
    """The value of a tensor, or a private copy of one of the user's arrays or numbers."""
    return read(value) if isinstance(value, Tensor) else owned(as_supported_array(value))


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


def _marked_incomplete(gradient: Var, sources: Sequence[Var], cause: str) -> Var:
    """`gradient`, which may depend on `sources` in a way that the tape lacks. To differentiate it by them warns."""
    given = [Value(Type(x.dtype, x.shape)) for x in [*[gradient] * 4, *sources]]
    attrs, _ = backward_attributes(cause + OFF_THE_TAPE, (), given, 1, given[:1])  # the cotangent passes unchanged
    return record(custom_gradient, gradient, gradient, *sources, **attrs)[0]


class FunctionNode(TapeNode):
    """Holds a saved output as its data and its position among the results, since its edge would point back here.

    saved: for each of `ctx.saved_tensors`, its value, and its position if it is an output. None once it is freed.
    kept_outputs: the data and position of each output that the forward kept as an attribute of `ctx`. As in PyTorch,
        the backward sees such an attribute with its gradient.
    unconnected: the names of the attributes of `ctx` that may depend on the inputs in a way that the tape lacks.
    """

    def __init__(self, call: FunctionCall, datas: dict[int, Any]) -> None:
        """`datas` has the data of the results that are arrays, by position."""
        context, unconnected = call.context, call.unconnected
        self.function, self.context, self.unconnected = call.function, context, unconnected
        edges: list[Edge | None] = []
        self.edges, self.order = edges, next_order()
        self.input_types: list[Type | None] = []
        self.inputs: list[Var] = []  # they are kept only if a gradient may have to be marked as incomplete
        for x in call.args:
            var = read(x) if isinstance(x, Tensor) else None
            edges.append(var and var[1])
            self.input_types.append(var and new_type((var[0].dtype, var[0].shape)))
            if unconnected and var and var.edge:
                self.inputs.append(var)
        self.output_types: list[Type | None] = [None] * len(call.results)
        positions = {}
        for index, data in datas.items():
            self.output_types[index] = new_type((data.dtype, data.shape))
            # An argument that is returned unchanged is saved as the argument, and not as an output.
            if (key := id(call.results[index])) not in map(id, call.args) or key in map(id, call.dirty):
                positions[key] = index
        self.saved: list[Any] | None = [
            (var_of(x), positions.get(id(x))) if isinstance(x, ARRAYS) else (x, None) for x in context.saved_tensors
        ]
        self.kept_outputs: dict[str, tuple[Any, int]] = {}
        for name, x in context.__dict__.items():
            if id(x) in positions and isinstance(x, Tensor):
                self.kept_outputs[name] = read(x).data, positions[id(x)]

    def output(self, data: Any, index: int) -> Var:
        return new_var((data, (self, index) if data.dtype.kind == "f" else None))

    def replace_outputs(self, datas: dict[int, Any]) -> None:
        """Gives the saved outputs other data, which an interceptor has connected to the backward on its own side."""
        self.saved = [(x if at is None else new_var((datas[at], None)), at) for x, at in self.saved or ()]
        self.kept_outputs = {name: (datas[at], at) for name, (_, at) in self.kept_outputs.items()}

    def backward(self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...]) -> Sequence[Any]:
        if self.saved is None:
            raise freed_error()
        given = [terms[at][0] if at in terms else x and filled(ap, 0, x) for at, x in enumerate(self.output_types)]
        if ap is record:
            return self._recorded_backward([None if x is None else owned(x) for x in given], needed)
        cotangents = [None if x is None else new_var((x, None)) for x in given]
        gradients = self._gradients(self._filled(Context(needed)), cotangents, needed, False, [])
        return [g and g[0] for g in gradients]

    def _recorded_backward(self, cotangents: list[Var | None], needed: tuple[bool, ...]) -> list[Var | None]:
        """The gradients of a pass that can be differentiated. Those whose derivative would lack terms are marked."""
        is_transposed = TRANSPOSING.get()
        if is_transposed:  # even a cotangent of zeros gets an edge, so that the gradients can be traced back to it
            cotangents = [
                new_var((x.data, x.edge or (TapeNode(()), 0))) if x and x.dtype.kind == "f" else x for x in cotangents
            ]
        context = self._filled(_WatchedContext(needed) if self.unconnected else Context(needed))
        conversions: list[Var] = []
        gradients = self._gradients(context, cotangents, needed, True, conversions)
        if is_transposed and _ignores_cotangents(cotangents, gradients):
            raise GradientError(
                f"jvp needs {self.function.__name__}.backward to be written in tensor operations, "
                "but a gradient doesn't depend on the cotangents. For one that is zero, return None."
            )
        if isinstance(context, _WatchedContext) and (names := sorted(context._names_read & self.unconnected)):
            what = "an intermediate value that its forward saved" if names[0] == "saved_tensors" else f"ctx.{names[0]}"
            gradients = self._marked(gradients, self.inputs, what)
        if conversions:
            kept = [read(x) for x in flatten(vars(context))[0] if isinstance(x, Tensor)]
            values = kept if is_transposed else [*kept, *cotangents]  # transposed cotangents were checked above
            if sources := sources_of(conversions, [x for x in values if x and x.edge]):
                gradients = self._marked(gradients, sources, "a tensor as a number or an ndarray")
        return gradients

    def _filled(self, context: Context) -> Context:
        """Each pass has a context of its own, so that the saved outputs' edges are never reachable from this node."""
        attributes = context.__dict__
        attributes.update(self.context.__dict__)
        for name, (data, index) in self.kept_outputs.items():
            attributes[name] = wrap(self.output(data, index))
        attributes["saved_tensors"] = tuple(
            [
                wrap(self.output(x.data, index)) if index is not None else wrap(x) if isinstance(x, Var) else x
                for x, index in self.saved or ()
            ]
        )
        return context

    def _gradients(
        self,
        context: Context,
        cotangents: Sequence[Var | None],
        needed: tuple[bool, ...],
        is_recorded: bool,
        conversions: list[Var],
    ) -> list[Var | None]:
        """Runs the user's backward. The values that it turns into numbers or ndarrays are added to `conversions`."""
        with GradMode(is_recorded), listing_conversions(conversions):
            returned = innermost().run_backward(self.function, context, [x and wrap(x) for x in cotangents])
        gradients = returned if isinstance(returned, (tuple, list)) else [returned]
        count = len(needed)
        if len(gradients) != count and (len(gradients) < count or any(x is not None for x in gradients[count:])):
            name = self.function.__name__
            raise GradientError(f"{name}.backward returned {len(gradients)} gradients for {count} inputs")
        return [
            self._fit(gradients[at], at) if flag and gradients[at] is not None else None
            for at, flag in enumerate(needed)
        ]

    def _marked(self, gradients: Sequence[Var | None], sources: Sequence[Var], what: str) -> list[Var | None]:
        cause = f"{self.function.__name__}.backward uses {what}"
        return [g and _marked_incomplete(g, sources, cause) for g in gradients]

    def _fit(self, gradient: Any, index: int) -> Var:
        """The gradient with the dtype and shape of its input. As in PyTorch, it may have been broadcast."""
        var, type = var_of(gradient), self.input_types[index]
        assert type is not None
        if var.shape != type.shape:
            try:
                fits = broadcast_shapes(type.shape, var.shape) == var.shape
            except ValueError:
                fits = False
            if not fits:
                name = self.function.__name__
                raise GradientError(
                    f"{name}.backward returned shape {var.shape} for input {index} of shape {type.shape}"
                )
            var = sum_to(record, var, type.shape)
        return converted(var, type.dtype)

    def release(self, terms: Terms) -> None:
        if self.saved:
            self.saved = None
