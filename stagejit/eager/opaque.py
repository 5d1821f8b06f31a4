"""The Python functions that `opaque` nodes call. Each call runs on a private eager tape.

A node's last result is a handle on that tape. Its derivative is another such node, which takes the handle and runs a
backward pass on the same tape.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.context import GradMode
from stagejit.eager.dynamic import Dynamic
from stagejit.eager.engine import backpropagate
from stagejit.eager.handle import read, read_in_mode
from stagejit.eager.interception import Interceptor, intercepting
from stagejit.eager.tape import TapeNode, Var, new_var, plain_apply, record
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import TracingError, UnsupportedError
from stagejit.ir.layout import Span, along
from stagejit.ir.primitive import Apply
from stagejit.ir.types import TAPE, Type
from stagejit.modes import Mode
from stagejit.ops.batching import Flags, batched_type
from stagejit.ops.calls import opaque
from stagejit.ops.movement import concatenate, slice_
from stagejit.ops.shaping import reshaped
from stagejit.trees import flatten

TRANSPOSING: ContextVar[bool] = ContextVar("transposing", default=False)


class transposable_backwards(Mode, variables=(TRANSPOSING,)):
    """Inside it, a `Function`'s backward that leaves the tape raises. Its transpose would silently be zero."""

    def __init__(self, required: bool = True) -> None:
        super().__init__(required)


class PrivateTape(NamedTuple):
    """The `Var` of each operand and of each result of one call."""

    operands: Sequence[Var | None]
    results: Sequence[Var | None]


def _leaf(array: np.ndarray, requires_grad: bool) -> Tensor:
    return Tensor(array, requires_grad=requires_grad)  # a copy, since the array may be the user's


def _private_start(array: np.ndarray, is_recorded: bool) -> Var:
    """A copy on a private tape. It isn't a leaf, so a backward may write to it, as to any cotangent."""
    return new_var((array.copy(), (TapeNode(()), 0) if is_recorded and array.dtype.kind == "f" else None))


def _boxed(content: Any) -> np.ndarray:
    handle = np.empty((), object)
    handle[()] = content
    return handle


def _example(x: Var, index: int) -> Any:
    if x.dtype == TAPE.dtype:
        return x.data.item()[index]
    return reshaped(record, record(slice_, x, window=along(x.shape, 0, Span(index, 1))), x.shape[1:])


def _stacked(examples: Sequence[Var], type: Type) -> Var | None:
    if type == TAPE:
        return Var(_boxed(list(examples)), None)
    return record(concatenate, *[reshaped(record, x, (1, *x.shape)) for x in examples], axis=0) if examples else None


@dataclass(frozen=True, eq=False)
class TapedCallback:
    """The `Callback` of an opaque node. `run(arrays, is_recorded)` does the work, on a private tape."""

    name: str
    types: tuple[Type, ...]
    run: Callable[[Sequence[np.ndarray], bool], PrivateTape]

    def __str__(self) -> str:
        return self.name

    def __call__(self, arrays: Sequence[Any], is_recorded: bool) -> tuple[Any, ...]:
        with intercepting(None):
            tape = self.run(arrays, is_recorded)
        results = [np.zeros(t.shape, t.dtype) if x is None else x.data for x, t in zip(tape.results, self.types)]
        if len(tape.results) != len(self.types) or [(x.dtype, x.shape) for x in results] != list(self.types):
            expected = ", ".join(map(str, self.types))
            raise TracingError(f"{self.name} must return what it did when it was traced: {expected}")
        return (*results, _boxed(tape))

    def is_recorded_by(self, ap: Apply) -> bool:
        return ap is not plain_apply()

    def backward(self, seeded: Sequence[int], needed: Sequence[int], types: tuple[Type, ...]) -> TapedCallback:
        was_transposing = TRANSPOSING.get()  # a compiled `jvp` has long returned when this runs

        def run(arrays: Sequence[np.ndarray], is_recorded: bool) -> PrivateTape:
            tape = arrays[0].item()
            seeds = [_private_start(array, is_recorded) for array in arrays[len(arrays) - len(seeded) :]]
            ends = [tape.results[index] for index in seeded]
            targets = [tape.operands[index].edge for index in needed]
            roots = [(end.edge, seed) for end, seed in zip(ends, seeds) if end and end.edge]
            with transposable_backwards(was_transposing or TRANSPOSING.get()):
                found = backpropagate(roots, set(filter(None, targets)), is_recorded, retain_graph=True)
            return PrivateTape([None, *tape.operands, *seeds], [found.get(edge) for edge in targets])

        return TapedCallback(f"{self.name}.backward", types, run)

    def batched(self, size: int, flags: Flags, is_recorded: bool) -> TapedCallback:
        types = (*self.types, TAPE)

        def run(arrays: Sequence[np.ndarray], is_loop_recorded: bool) -> PrivateTape:
            starts = [_private_start(x, is_loop_recorded) for x in arrays]
            calls = ([_example(x, index) if flag else x for x, flag in zip(starts, flags)] for index in range(size))
            results = [record(opaque, *operands, callback=self, recorded=is_recorded) for operands in calls]
            return PrivateTape(starts, [_stacked([each[at] for each in results], x) for at, x in enumerate(types)])

        return TapedCallback(f"vmap({self.name})", tuple(batched_type(x, size) for x in types), run)


def trace_opaque(interceptor: Interceptor, name: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Adds `function(*args)` to the trace. It runs once now, since nothing else can tell its results' types."""
    if any(isinstance(leaf, Tensor) for arg in args if not isinstance(arg, Tensor) for leaf in flatten(arg)[0]):
        raise TracingError(f"pass each tensor to {name} as an argument of its own, not inside a container")
    places = [index for index, arg in enumerate(args) if isinstance(arg, Tensor)]
    operands = [read_in_mode(args[index]) for index in places]
    for leaf in flatten(list(args))[0]:  # a callback's types and arguments are fixed
        for number in leaf.shape if isinstance(leaf, Tensor) else [leaf]:
            if type(number) is Dynamic:
                number.fixed()
    requires_grad = [x.edge is not None for x in operands]
    others = [None if isinstance(arg, Tensor) else arg for arg in args]

    def call(arrays: Sequence[np.ndarray], recorded: bool) -> tuple[list[Tensor], Any]:
        leaves = list(map(_leaf, arrays, requires_grad))
        arguments = dict(enumerate(others)) | dict(zip(places, leaves))
        with GradMode(recorded):
            return leaves, function(*arguments.values())

    def tensors(returned: Any) -> list[Var]:
        return [read(x) for x in (returned if isinstance(returned, tuple) else [returned]) if isinstance(x, Tensor)]

    def run(arrays: Sequence[np.ndarray], recorded: bool) -> PrivateTape:
        leaves, returned = call(arrays, recorded)
        return PrivateTape(list(map(read, leaves)), tensors(returned))

    arrays = [interceptor.concrete(x.data) for x in operands]
    with intercepting(None):
        leaves, sample = call(arrays, False)
        types = tuple(Type(x.dtype, x.shape) for x in tensors(sample))
    # `apply` returns an argument itself only if it was marked dirty.
    if any(x is leaf for x in (sample if isinstance(sample, tuple) else [sample]) for leaf in leaves):
        raise UnsupportedError(
            f"inplace {name} not supported in compiled code or under vmap; work on a copy, or use @sj.traceable"
        )
    anchor = [] if operands else [new_var((np.zeros(()), None))]  # `record` needs something to apply to
    made = iter(record(opaque, *operands, *anchor, callback=TapedCallback(name, types, run), recorded=True))
    if isinstance(sample, tuple):
        return tuple(wrap(next(made)) if isinstance(x, Tensor) else x for x in sample)
    return wrap(next(made)) if isinstance(sample, Tensor) else sample
