"""`sj.Function`: an operation whose forward and backward the user writes."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from stagejit.eager.context import GRAD_ENABLED, TRACER, GradMode, no_grad
from stagejit.eager.handle import read, read_in_mode
from stagejit.eager.opaque import trace_opaque
from stagejit.eager.tape import TapeNode, Terms, Var, freed_error, new_var, owned, record
from stagejit.eager.tensor import Tensor, as_supported_array, converted, wrap
from stagejit.errors import GradientError, UnsupportedError
from stagejit.ir.primitive import Apply
from stagejit.ir.types import Type, broadcast_shapes
from stagejit.ops.shaping import filled, sum_to

_ARRAYS = (Tensor, np.ndarray, np.number, np.bool_)


class Context:
    """Carries values from `forward` to `backward`. Any other attribute may be set on it too."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        """Inputs and outputs that are saved keep their gradients, so `backward` can be differentiated."""
        self.saved_tensors = tensors


def _var(value: Any) -> Var:
    return read(value) if isinstance(value, Tensor) else owned(as_supported_array(value))


class _FunctionNode(TapeNode):
    def __init__(self, function: type[Function], context: Context, args: Sequence[Any], results: Sequence[Any]):
        inputs = [read_in_mode(x) if isinstance(x, Tensor) else None for x in args]
        super().__init__([x and x.edge for x in inputs])
        self.function, self.context = function, context
        self.input_types = [x and Type(x.dtype, x.shape) for x in inputs]
        self.output_types = [Type(x.dtype, x.shape) if isinstance(x, _ARRAYS) else None for x in results]
        # An output is saved as its data and position, since its edge would make a reference cycle.
        positions = {id(x): index for index, x in enumerate(results) if not any(x is arg for arg in args)}
        self.saved: list[Any] | None = [
            (_var(x), positions.get(id(x))) if isinstance(x, _ARRAYS) else (x, None) for x in context.saved_tensors
        ]
        context.saved_tensors = ()

    def output(self, data: np.ndarray, index: int) -> Tensor:
        return wrap(new_var((data, (self, index) if data.dtype.kind == "f" else None)))

    def backward(self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...]) -> Sequence[Any]:
        if self.saved is None:
            raise freed_error()
        cotangents = []
        for index, type in enumerate(self.output_types):
            given = terms[index][0] if index in terms else type and filled(record, 0, type)
            cotangents.append(None if given is None else wrap(given))
        # A copy for each pass, so that the saved outputs' edges never become reachable from this node.
        context = Context(needed)
        vars(context).update(vars(self.context))
        context.saved_tensors = tuple(
            self.output(x.data, index) if index is not None else wrap(x) if isinstance(x, Var) else x
            for x, index in self.saved
        )
        with GradMode(ap is record):
            returned = self.function.backward(context, *cotangents)
        gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(gradients) < len(needed) or any(extra is not None for extra in gradients[len(needed) :]):
            name = self.function.__name__
            raise GradientError(f"{name}.backward returned {len(gradients)} gradients for {len(needed)} inputs")
        fitted = [
            self._fit(g, i) if needed[i] and g is not None else None for i, g in enumerate(gradients[: len(needed)])
        ]
        return fitted if ap is record else [g and g.data for g in fitted]

    def _fit(self, gradient: Any, index: int) -> Var:
        var, type = _var(gradient), self.input_types[index]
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
    tensor operations, it can be differentiated again. In compiled code both run as Python, on every call.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        raise NotImplementedError("a Function must define a static forward(ctx, ...)")

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise NotImplementedError("a Function must define a static backward(ctx, ...) to be differentiated")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        for name in ("forward", "backward"):
            if not isinstance(inspect.getattr_static(cls, name), staticmethod):
                raise TypeError(f"{cls.__name__}.{name} must be a static method")
        if tracer := TRACER.get():
            return trace_opaque(tracer, cls.__name__, cls.apply, args)
        before = [(x, read(x)) for x in args if isinstance(x, Tensor)]
        context = Context(tuple(GRAD_ENABLED.get() and isinstance(x, Tensor) and x.requires_grad for x in args))
        with no_grad():
            returned = cls.forward(context, *args)
        if any(read(x) is not var for x, var in before):
            raise UnsupportedError(f"inplace {cls.__name__} not supported: its forward wrote to an input")
        results = list(returned) if isinstance(returned, tuple) else [returned]
        results = [np.asarray(x) if isinstance(x, float) else x for x in results]
        node = _FunctionNode(cls, context, args, results) if any(context.needs_input_grad) else None
        for index, result in enumerate(results):
            if isinstance(result, _ARRAYS):
                data = _var(result).data
                results[index] = node.output(data, index) if node else wrap(new_var((data, None)))
        return tuple(results) if isinstance(returned, tuple) else results[0]
