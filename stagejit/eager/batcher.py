"""The running `vmap`, which the tape calls in place of NumPy.

There are two tapes. The one inside sees a single example, whose data is a `Lane`. The `Lane` holds the whole
batch as a value on the tape outside, where each batching rule is recorded. What depends on no lane is the same
value on both tapes, so a backward pass that starts inside can go on through nodes that were made outside.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import numpy as np

from stagejit.eager.batched_graphs import apply_batched
from stagejit.eager.context import TRACER, Batching, intercepting, running_trace
from stagejit.eager.handle import read
from stagejit.eager.placement import on_device
from stagejit.eager.tape import Leaf, TapeNode, Terms, Var, new_var, plain_apply, record
from stagejit.eager.tensor import UNREAD, Tensor, wrap
from stagejit.errors import GradientError, TracingError
from stagejit.ir.graph import Value
from stagejit.ir.primitive import Apply, Attrs, Primitive, with_typed_numbers
from stagejit.ir.types import Type
from stagejit.ops.batching import Batch


class Lane:
    """One example of `var`. If that isn't batched, it is all of it, but with another place on the inner tape."""

    __slots__ = ("__weakref__", "batcher", "dtype", "is_batched", "shape", "var")

    def __init__(self, batcher: Batcher, var: Var, is_batched: bool) -> None:
        self.batcher, self.var, self.is_batched = batcher, var, is_batched
        self.dtype, self.shape = var[0].dtype, var[0].shape[is_batched:]

    def __repr__(self) -> str:
        return f"<{'batched ' * self.is_batched}{Type(self.dtype, self.shape)}>"


class _Argument(TapeNode):
    """Where the inner tape starts. Its edge shows what the argument depends on, but can't be followed."""

    __slots__ = ()

    def backward(self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...]) -> NoReturn:
        raise GradientError(
            "a backward pass inside vmap can't go on through the history of a mapped argument; "
            "differentiate by the argument itself, or outside of vmap"
        )


def _data(operand: Any) -> Any:
    return operand[0] if type(operand) is Var else operand


def first_example(data: Any) -> Any:
    """Something that one example could be, for code that has to be run once to be understood."""
    if type(data) is not Lane:
        return trace.concrete(data) if (trace := running_trace()) else data
    whole = first_example(data.var.data)
    if not data.is_batched:
        return whole
    return whole[0, ...] if whole.shape[0] else np.zeros(whole.shape[1:], whole.dtype)


class Batcher(Batching):
    """The mapped function runs in a block of `with intercepting(batcher), batcher`.

    `draws` has the random values of an earlier chunk of the same batch, if they are to be the same.
    """

    def __init__(self, size: int, randomness: str = "error", draws: Sequence[Var] = ()) -> None:
        self.size, self.parent, self._trace = size, TRACER.get(), running_trace()
        self.draws: list[Var] = []
        self._randomness, self._earlier_draws = randomness, iter(draws)
        self._proxies: dict[Tensor, Tensor] = {}
        self._outer: dict[Tensor, Tensor] = {}
        self._initial: dict[Tensor, Any] = {}  # the data of each tensor that stands for one outside

    # The two sides

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_details: object) -> None:
        try:
            if error is None:
                self._check_unchanged()
        finally:
            self._proxies, self._outer, self._initial = {}, {}, {}  # each is in a reference cycle with the batcher

    def _check_unchanged(self) -> None:
        if any(read(x).data is not data for x, data in self._initial.items()):
            raise TracingError(
                "a function under vmap wrote to an argument or to a tensor from outside; work on a copy, "
                "and put a module that keeps running statistics in eval mode"
            )
        if any(x._grad is not UNREAD and x._grad is not self.read_grad(x) for x in self._outer):
            raise TracingError("a function under vmap can't set the .grad of a tensor from outside")

    def outside(self) -> intercepting:
        return intercepting(self.parent)

    def argument(self, var: Var, is_batched: bool = True) -> Tensor:
        """The tensor inside for a value from outside."""
        if is_batched:
            var = new_var((Lane(self, var, True), var.edge and (_Argument([var.edge]), 0)))
        tensor = wrap(var)
        self._initial[tensor] = var.data
        return tensor

    def owns(self, operand: Any) -> bool:
        data = _data(operand)
        return type(data) is Lane and data.batcher is self

    def opened(self, operand: Any) -> tuple[Any, bool]:
        data = operand[0] if type(operand) is Var else operand
        return (data.var, data.is_batched) if type(data) is Lane and data.batcher is self else (operand, False)

    def whole(self, var: Var) -> Var:
        """The batch of `var`, on the tape outside."""
        with self.outside():
            return Batch(record, self.size).spread(*self.opened(var))

    def moved(self, var: Var, device: str) -> Any:
        outer, is_batched = self.opened(var)
        with self.outside():
            outer = on_device(outer, device)
        return Lane(self, outer, is_batched) if self.owns(var) else outer.data

    # Operations

    def recorded(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
        inside = TRACER.get()
        try:
            TRACER.set(self.parent)
            if any(map(self.owns, operands)):
                outer, flags = zip(*map(self.opened, operands))
                made = self._by_rule(record, primitive, outer, flags, attrs)
                if type(made) is tuple:
                    return tuple(Lane(self, x, True in flags) for x in made)
                return Lane(self, made, True in flags)
            if isinstance(self.parent, Batching):
                return self.parent.recorded(primitive, operands, attrs)
            return plain_apply()(primitive, *with_typed_numbers(list(map(_data, operands))), **attrs)
        finally:
            TRACER.set(inside)

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
        outer, flags = zip(*map(self.opened, operands))
        inside = TRACER.get()
        try:
            TRACER.set(self.parent)
            made = self._by_rule(plain_apply(), primitive, list(map(_data, outer)), flags, attrs)
        finally:
            TRACER.set(inside)
        if True not in flags:
            return made
        if type(made) is tuple:
            return tuple(Lane(self, new_var((x, None)), True) for x in made)
        return Lane(self, new_var((made, None)), True)

    def _by_rule(self, ap: Apply, primitive: Primitive, outer: Sequence[Any], flags: Any, attrs: Attrs) -> Any:
        try:
            return apply_batched(Batch(ap, self.size), primitive, outer, flags, attrs)
        except ValueError as error:
            examples = [Value(Type(x.dtype, x.shape[flag:])) for x, flag in zip(with_typed_numbers(outer), flags)]
            try:
                primitive.infer(*examples, **attrs)
            except ValueError as in_the_users_shapes:
                raise in_the_users_shapes from None
            raise error

    def draw(self, many: Callable[[int], Tensor], one: Callable[[], Tensor]) -> Tensor:
        """`many(count)` stacks that many draws."""
        if self._randomness == "error":
            raise TracingError("a random draw under vmap needs randomness='different' or randomness='same'")
        with self.outside():
            if self._randomness == "different":
                var = new_var((Lane(self, read(many(self.size)), True), None))
            else:
                self.draws.append(var := next(self._earlier_draws, None) or read(one()))
        return wrap(var)

    # Tensors from outside

    def proxy(self, tensor: Tensor) -> Tensor:
        if tensor not in self._proxies:
            with self.outside():
                var = read(tensor)
            proxy = self._proxies[tensor] = self.argument(var, is_batched=False)
            proxy._grad, self._outer[proxy] = UNREAD, tensor
        return self._proxies[tensor]

    def is_proxy(self, tensor: Tensor) -> bool:
        return tensor in self._outer

    def start_gradient(self, proxy: Tensor) -> None:
        if read(proxy).data is self._initial[proxy]:  # or else it has been written to, which is reported at the end
            with self.outside():
                proxy._var = read(self._outer[proxy].requires_grad_())
            self._initial[proxy] = proxy._var.data

    def read_grad(self, proxy: Tensor) -> Tensor | None:
        with self.outside():
            return self._outer[proxy].grad

    def note_gradient(self, reached: Collection[TapeNode], targets: Collection[Any] | None) -> None:
        leaves = [node.tensor() for node in reached if isinstance(node, Leaf)] if targets is None else []
        if any(leaf is not None and leaf._tracer is not self for leaf in leaves):
            raise TracingError("backward() under vmap can't fill the .grad of a tensor from outside; use sj.func.grad")
        if self._trace and targets is not None:
            self._trace.note_gradient(reached, targets)
        elif self._trace:
            self._trace.note_gradient((), ())

    # Values that Python asks for

    def concrete(self, data: Any) -> np.ndarray:
        return first_example(data)

    def observe(self, value: Any) -> np.ndarray:
        while type(value) is Lane:
            if value.is_batched:
                raise TracingError(
                    "under vmap, a tensor has another value for each example, so Python can't branch on it, "
                    "convert it to a number or use it as a boolean mask; use np.where"
                )
            value = value.var.data
        return self._trace.observe(value) if self._trace and type(value) is not np.ndarray else value

    def current(self, value: Any) -> Any:
        return self._trace.current(value) if self._trace else value

    def __getattr__(self, name: str) -> Any:
        """All that concerns sizes, changing numbers and the one device is left to the enclosing trace."""
        return getattr(self._trace, name)
