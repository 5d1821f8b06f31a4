"""One call of an `sj.Function`: running its forward, and putting the results on the tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.function_node import ARRAYS, Context, FunctionNode, var_of
from stagejit.eager.handle import local, read, write
from stagejit.eager.interception import Interceptor, innermost
from stagejit.eager.off_tape import WatchedForward
from stagejit.eager.opaque import trace_opaque
from stagejit.eager.tape import Var, stopped
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import GradientError, UnsupportedError

_STANDARD_ATTRIBUTES = {"needs_input_grad", "saved_tensors"}


def is_among(value: Any, values: Sequence[Any]) -> bool:
    """By identity, since `==` on tensors compares their elements."""
    return id(value) in map(id, values)


def is_traceable(function: Any) -> bool:
    """The mark isn't inherited, since a subclass may override a method with one that can't be traced."""
    return bool(vars(function).get("_traceable"))


class FunctionCall:
    """The running interceptor chooses how it is made: by `run_inline` or by `run_opaque`."""

    # These are set once the forward has run inline.
    context: Context
    results: list[Any]
    dirty: Sequence[Tensor] = ()  # the arguments that the forward wrote to
    unconnected: frozenset[str] | set[str] = frozenset()  # as in `FunctionNode`

    def __init__(self, function: Any, args: Sequence[Any]) -> None:
        self.function, self.args = function, args

    def run_inline_if_traceable(self, interceptor: Interceptor) -> Any:
        if interceptor.inlines_functions and is_traceable(self.function):
            return self.run_inline()
        return self.run_opaque(interceptor)

    def run_opaque(self, interceptor: Interceptor) -> Any:
        """Gives the interceptor one operation, which calls the function eagerly whenever it is evaluated."""
        return trace_opaque(interceptor, self.function.__name__, self.function.apply, self.args)

    def run_inline(self) -> Any:
        """Runs the forward here, so that the interceptor sees its operations, and records one node for the backward."""
        forward, args, is_enabled = self.function.forward, self.args, GRAD_ENABLED.get()
        before, needs_input_grad = [], []
        for x in args:
            if is_tensor := isinstance(x, Tensor):
                before.append((x, read(x)))
            needs_input_grad.append(is_enabled and is_tensor and x.requires_grad)
        context = self.context = Context(tuple(needs_input_grad))
        is_recorded = True in needs_input_grad
        with WatchedForward(forward, tuple(args), is_recorded) as watched:
            returned = forward(context, *args)
        is_tuple = isinstance(returned, tuple)
        given = returned if is_tuple else (returned,)
        results: list[Any] = [np.asarray(x) if isinstance(x, float) else x for x in given]
        self.results = results
        dirty = self.dirty = context.__dict__.pop("_dirty", ())
        self._check_writes(before)
        if is_recorded and not self._saved_only_inputs_and_outputs():
            self.unconnected = watched.unconnected(self._attributes_besides_results())
        node, datas = self.link()
        for index, data in datas.items():
            var = node.output(data, index) if node else stopped(data)
            if not (dirty and is_among(results[index], dirty)):
                results[index] = wrap(var)
            elif node:
                write(results[index], var)
        return tuple(results) if is_tuple else results[0]

    def link(self) -> tuple[FunctionNode | None, dict[int, Any]]:
        """The tape's node, if any input requires grad, and the data of the results that are arrays, by position."""
        datas = {index: var_of(x)[0] for index, x in enumerate(self.results) if isinstance(x, ARRAYS)}
        node = FunctionNode(self, datas) if True in self.context.needs_input_grad else None
        if datas and GRAD_ENABLED.get():
            datas = innermost().link_function(self, node, datas)
        if node:
            self.context.saved_tensors = ()  # the node has them now, and can free them
        return node, datas

    def _check_writes(self, before: Sequence[tuple[Tensor, Var]]) -> None:
        """`before` has the tensor arguments, with the values that they had before the forward ran."""
        name, dirty = self.function.__name__, self.dirty
        for x in dirty:
            if not (is_among(x, [tensor for tensor, _ in before]) and is_among(x, self.results)):
                raise GradientError(
                    f"{name}.forward may mark as dirty only tensors that it was given and that it returns"
                )
        for tensor, var in before:
            if read(tensor) is not var and not any(_share_data(tensor, x) for x in dirty):
                raise UnsupportedError(
                    f"inplace {name} not supported: its forward wrote to an input without mark_dirty"
                )

    def _saved_only_inputs_and_outputs(self) -> bool:
        """This is the usual case, in which the tape knows how everything on the context depends on the inputs."""
        if self.context.__dict__.keys() != _STANDARD_ATTRIBUTES:
            return False
        known = (*self.args, *self.results)
        for x in self.context.saved_tensors:  # noqa: SIM110 - a generator takes twice as long
            if not (isinstance(x, Tensor) and id(x) in map(id, known)):
                return False
        return True

    def _attributes_besides_results(self) -> dict[str, Any]:
        """The attributes of the context, without the results, which the node connects to the tape itself."""
        returned, context = set(map(id, self.results)), self.context
        attributes = {name: x for name, x in vars(context).items() if not (id(x) in returned and isinstance(x, Tensor))}
        del attributes["needs_input_grad"]
        return attributes | {"saved_tensors": [x for x in context.saved_tensors if id(x) not in returned]}


def _share_data(first: Tensor, second: Tensor) -> bool:
    one, other = local(first)._sharing, local(second)._sharing
    return first is second or (one is not None and other is not None and one.storage is other.storage)
