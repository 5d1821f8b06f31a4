"""The interceptor behind `vmap`, which turns each operation on one example into operations on the whole batch.

There are two tapes. The inner one sees a single example, whose data is a `Lane`. The `Lane` holds the whole batch as
a value on the outer tape, where each batching rule is recorded. A value that depends on no lane is the same on both
tapes, so a backward pass that starts inside can go on through nodes that were made outside.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import numpy as np

from stagejit.eager.batched_function import apply_once_outside, backward_on_batch_or_each, call_on_whole_batches
from stagejit.eager.draws import Draw
from stagejit.eager.enclosure import Enclosure
from stagejit.eager.function_call import FunctionCall, is_traceable
from stagejit.eager.function_node import Context, FunctionNode
from stagejit.eager.handle import read
from stagejit.eager.interception import INTERCEPTOR, Rewindable
from stagejit.eager.placement import on_device
from stagejit.eager.tape import Edge, Leaf, TapeNode, Terms, Var, new_var, plain_apply, record, stopped
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import GradientError, TracingError
from stagejit.ir.graph import Value
from stagejit.ir.primitive import Apply, Attrs, Primitive, with_typed_numbers
from stagejit.ir.types import Shape, Type
from stagejit.ops.batching import Batch, apply_batched
from stagejit.stages.modes.nodes import BackwardPass


class Lane:
    """The data of a value under `vmap`: one example of `var`, whose first axis is the batch.

    If `is_batched` is false, every example is all of `var`, and the lane only gives it its own place on the inner tape.
    """

    __slots__ = ("__weakref__", "batcher", "dtype", "is_batched", "shape", "var")

    def __init__(self, batcher: Batcher, var: Var, is_batched: bool) -> None:
        self.batcher, self.var, self.is_batched = batcher, var, is_batched
        self.dtype, self.shape = var[0].dtype, var[0].shape[is_batched:]

    def __repr__(self) -> str:
        return f"<{'batched ' * self.is_batched}{Type(self.dtype, self.shape)}>"


class _Argument(TapeNode):
    """The inner tape's node for a mapped argument. Its edge leads to the outer tape, so no pass may follow it."""

    __slots__ = ()

    def backward(self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...]) -> NoReturn:
        raise GradientError(
            "a backward pass inside vmap can't go on through the history of a mapped argument; "
            "differentiate by the argument itself, or outside of vmap"
        )


def _data(operand: Any) -> Any:
    return operand[0] if type(operand) is Var else operand


def first_example(data: Any) -> Any:
    """An array that one example could be, for code that has to be run once to learn the types of its results."""
    if type(data) is not Lane:
        return data
    whole = data.batcher.parent.concrete(data.var.data)
    if not data.is_batched:
        return whole
    return whole[0, ...] if whole.shape[0] else np.zeros(whole.shape[1:], whole.dtype)


class Batcher(Enclosure):
    """One running `vmap`. The mapped function runs in a block of `with intercepting(batcher), batcher`.

    With `randomness="same"`, `draws` has the random values of an earlier chunk of the same batch, to be used again.
    """

    def __init__(self, size: int, randomness: str = "error", draws: Sequence[Var] = ()) -> None:
        super().__init__()
        self.size, self.is_mapped = size, True
        self.draws: list[Var] = []
        self._parent_in_slot = INTERCEPTOR.get()  # each operation sets the slot itself, since `outside` is slower
        self._randomness, self._earlier_draws = randomness, iter(draws)

    def refuse_write(self) -> NoReturn:
        raise TracingError(
            "a function under vmap wrote to an argument or to a tensor from outside; work on a copy, "
            "and put a module that keeps running statistics in eval mode"
        )

    def refuse_grad(self) -> NoReturn:
        raise TracingError("a function under vmap can't set the .grad of a tensor from outside")

    # Between the two tapes

    def argument(self, var: Var, is_batched: bool = True) -> Tensor:
        """The tensor that the mapped function sees for a value on the outer tape."""
        if is_batched:
            var = new_var((Lane(self, var, True), var.edge and (_Argument([var.edge]), 0)))
        return self.read_only(var)

    def owns(self, operand: Any) -> bool:
        """Whether the operand's data is a lane of this `vmap`."""
        data = _data(operand)
        return type(data) is Lane and data.batcher is self

    def outer_value(self, operand: Any) -> tuple[Any, bool]:
        """The operand's value on the outer tape, and whether that has an axis for the batch."""
        data = operand[0] if type(operand) is Var else operand
        return (data.var, data.is_batched) if type(data) is Lane and data.batcher is self else (operand, False)

    def outer_batch(self, var: Var) -> Var:
        """The batch of `var` on the outer tape. A value that all examples share is broadcast."""
        with self.outside():
            return Batch(record, self.size).spread(*self.outer_value(var))

    def batcher_of(self, values: Sequence[Any]) -> Batcher | None:
        return self if any(map(self.owns, values)) else self.parent.batcher_of(values)

    # Operations

    def apply_recorded(self, primitive: Primitive, operands: Sequence[Any], datas: Sequence[Any], attrs: Attrs) -> Any:
        inside = INTERCEPTOR.get()
        try:
            INTERCEPTOR.set(self._parent_in_slot)
            if not any(map(self.owns, datas)):
                return self.parent.apply_recorded(primitive, operands, datas, attrs)
            outer, flags = zip(*map(self.outer_value, operands))
            made = self._by_rule(record, primitive, outer, flags, attrs)
            if type(made) is tuple:
                return tuple(Lane(self, x, True in flags) for x in made)
            return Lane(self, made, True in flags)
        finally:
            INTERCEPTOR.set(inside)

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
        outer, flags = zip(*map(self.outer_value, operands))
        inside = INTERCEPTOR.get()
        try:
            INTERCEPTOR.set(self._parent_in_slot)
            made = self._by_rule(plain_apply(), primitive, list(map(_data, outer)), flags, attrs)
        finally:
            INTERCEPTOR.set(inside)
        if True not in flags:
            return made
        if type(made) is tuple:
            return tuple(Lane(self, new_var((x, None)), True) for x in made)
        return Lane(self, new_var((made, None)), True)

    def _by_rule(self, ap: Apply, primitive: Primitive, outer: Sequence[Any], flags: Any, attrs: Attrs) -> Any:
        """Applies the batching rule. An error about shapes shows one example's, as the user's code has them."""
        try:
            return apply_batched(Batch(ap, self.size), primitive, outer, flags, attrs)
        except ValueError as error:
            examples = [Value(Type(x.dtype, x.shape[flag:])) for x, flag in zip(with_typed_numbers(outer), flags)]
            try:
                primitive.infer(*examples, **attrs)
            except ValueError as in_the_users_shapes:
                raise in_the_users_shapes from None
            raise error

    def device_of(self, var: Var) -> str:
        return self.parent.device_of(self.outer_value(var)[0])

    def moved(self, var: Var, device: str) -> Any:
        outer, is_batched = self.outer_value(var)
        with self.outside():
            outer = on_device(outer, device)
        return Lane(self, outer, is_batched) if self.owns(var) else outer.data

    def escape_error(self) -> TracingError:
        return TracingError("this tensor was made under vmap, and has escaped. Return it from the mapped function.")

    # Gradients

    def note_backward(self, reached: Collection[TapeNode], targets: Collection[Edge] | None) -> None:
        if targets is not None:
            return self.parent.note_backward(reached, targets)
        leaves = [node.tensor() for node in reached if isinstance(node, Leaf)]
        if any(leaf is not None and leaf._interceptor is not self for leaf in leaves):
            raise TracingError("backward() under vmap can't fill the .grad of a tensor from outside; use sj.func.grad")
        self.parent.note_requires_grad_read()

    def note_requires_grad_read(self) -> None:
        self.parent.note_requires_grad_read()

    def mark_gradients(self, gradients: Sequence[Var], backward: BackwardPass) -> list[Any]:
        """The examples' passes are one pass outside, if they have their own targets or differ only in cotangents."""
        found, targets, outputs, cotangents = (list(map(self.outer_value, x)) for x in (gradients, *backward[:3]))
        is_mapped, is_batched = (any(flag for _, flag in each) for each in (targets, outputs + cotangents))
        datas = [x.data for x in gradients]
        if is_batched and not is_mapped and (backward.axis is not None or any(flag for _, flag in outputs)):
            return datas
        axis = backward.axis
        if is_mapped:
            axis = None if axis is None else axis + 1
        elif is_batched:
            axis = 0
        places = [at for at in range(len(datas)) if (targets[at][1], found[at][1]) == (is_mapped, is_batched)]
        with self.outside():
            batch = Batch(plain_apply(), self.size)

            def outer(pairs: Sequence[tuple[Var, bool]], spreads: bool) -> list[Var]:
                return [new_var((batch.spread(x.data, flag), None)) if spreads else x for x, flag in pairs]

            whole = [targets[at][0] for at in places], outer(outputs, is_mapped), outer(cotangents, is_batched)
            marked = self.parent.mark_gradients([found[at][0] for at in places], BackwardPass(*whole, axis))
        for at, data in zip(places, marked):
            var, flag = found[at]
            datas[at] = Lane(self, new_var((data, var.edge)), flag) if self.owns(datas[at]) else data
        return datas

    def distinct(self, data: Any) -> Any:
        if self.owns(data):
            new = Lane(self, new_var((self.parent.distinct(data.var.data), data.var.edge)), data.is_batched)
        else:
            new = self.parent.distinct(data)
        self._replaced.append((data, new))
        return new

    def data_for_new_leaf(self, var: Var) -> Any:
        """A lane keeps the outer tape from recording operations that nothing there can differentiate."""
        return var.data if self.owns(var) else Lane(self, var, False)

    # Values that pass to or from Python

    def concrete(self, data: Any) -> np.ndarray:
        return first_example(data) if type(data) is Lane else self.parent.concrete(data)

    def observe(self, data: Any) -> np.ndarray:
        outer, is_batched = self.outer_value(data)
        if is_batched:
            raise TracingError(
                "under vmap, a tensor has another value for each example, so Python can't branch on it, "
                "convert it to a number or use it as a boolean mask; use np.where"
            )
        data = _data(outer)
        return data if type(data) is np.ndarray else self.parent.observe(data)

    def host_input(
        self,
        function: Callable[..., np.ndarray],
        arguments: tuple[Any, ...],
        shape: Shape,
        generator: Rewindable | None = None,
    ) -> Any:
        return self.parent.host_input(function, arguments, shape, generator)

    def draw(self, draw: Draw) -> Tensor:
        if self._randomness == "error":
            raise TracingError("a random draw under vmap needs randomness='different' or randomness='same'")
        with self.outside():
            if self._randomness == "different":
                var = new_var((Lane(self, read(self.parent.draw(draw.batched(self.size))), True), None))
            else:
                self.draws.append(var := next(self._earlier_draws, None) or read(self.parent.draw(draw)))
        return wrap(var)

    # Calls of an `sj.Function`

    def apply_function(self, call: FunctionCall) -> Any:
        if any(isinstance(x, Tensor) and self.owns(read(x)) for x in call.args):
            return call.run_inline_if_traceable(self)
        return apply_once_outside(self, call)

    def link_function(self, call: FunctionCall, node: FunctionNode | None, datas: dict[int, Any]) -> dict[int, Any]:
        whole = call_on_whole_batches(self, call)
        with self.outside():
            outer, batches = whole.link()
            datas = {at: Lane(self, outer.output(x, at) if outer else stopped(x), True) for at, x in batches.items()}
        if node:
            node.replace_outputs(datas)
        return datas

    def run_backward(self, function: Any, context: Context, cotangents: Sequence[Tensor | None]) -> Any:
        if is_traceable(function):
            return function.backward(context, *cotangents)
        return backward_on_batch_or_each(self, function, context, cotangents)
