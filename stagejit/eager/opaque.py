"""The graph node that calls back into Python, on a private eager tape.

Its last output is that tape's handle. Its derivative is another opaque node, which takes the handle and
runs a backward pass on the same tape, so one primitive serves every order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.context import GradMode, Tracing, tracing
from stagejit.eager.dynamic import Dynamic
from stagejit.eager.engine import backpropagate
from stagejit.eager.handle import read, read_in_mode
from stagejit.eager.tape import TapeNode, Var, new_var, plain_apply, record
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import TracingError, UnsupportedError
from stagejit.ir.primitive import Apply, Attrs, Family, Primitive
from stagejit.ir.types import TAPE, Type
from stagejit.modes import Mode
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


@dataclass(frozen=True, eq=False)
class Callback:
    """`run(arrays, recorded)` does the work."""

    name: str
    types: tuple[Type, ...]
    run: Callable[[Sequence[np.ndarray], bool], PrivateTape]

    def __str__(self) -> str:
        return self.name


def _leaf(array: np.ndarray, requires_grad: bool) -> Tensor:
    return Tensor(array, requires_grad=requires_grad)  # a copy, since the array may be the user's


def private_start(array: np.ndarray, recorded: bool) -> Var:
    """A copy on a private tape. It isn't a leaf, so a backward may write to it, as to any cotangent."""
    return new_var((array.copy(), (TapeNode(()), 0) if recorded and array.dtype.kind == "f" else None))


def boxed(content: Any) -> np.ndarray:
    handle = np.empty((), object)
    handle[()] = content
    return handle


def check_supported(call: Callback, inplace: bool) -> None:
    if inplace:
        raise UnsupportedError(
            f"inplace {call} not supported in compiled code or under vmap; work on a copy, or use @sj.traceable"
        )


def _evaluate(*arrays: np.ndarray, call: Callback, recorded: bool, inplace: bool) -> tuple[np.ndarray, ...]:
    check_supported(call, inplace)
    with tracing(None):
        tape = call.run(arrays, recorded)
    results = [np.zeros(t.shape, t.dtype) if x is None else x.data for x, t in zip(tape.results, call.types)]
    if len(tape.results) != len(call.types) or [(x.dtype, x.shape) for x in results] != list(call.types):
        expected = ", ".join(map(str, call.types))
        raise TracingError(f"{call.name} must return what it did when it was traced: {expected}")
    return (*results, boxed(tape))


class _Derivative:
    def reads(self, needed: tuple[bool, ...]) -> tuple[bool, tuple[bool, ...]]:
        return True, (True,) * len(needed)

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]:
        given = [index for index, cotangent in enumerate(cotangents) if cotangent is not None]
        wanted = [index for index, flag in enumerate(needed) if flag]

        was_transposing = TRANSPOSING.get()  # a compiled `jvp` has long returned when this runs

        def run(arrays: Sequence[np.ndarray], recorded: bool) -> PrivateTape:
            tape = arrays[0].item()
            seeds = [private_start(array, recorded) for array in arrays[len(arrays) - len(given) :]]
            ends = [tape.results[index] for index in given]
            targets = [tape.operands[index].edge for index in wanted]
            roots = [(end.edge, seed) for end, seed in zip(ends, seeds) if end and end.edge]
            with transposable_backwards(was_transposing or TRANSPOSING.get()):
                found = backpropagate(roots, set(filter(None, targets)), recorded, retain_graph=True)
            return PrivateTape([None, *tape.operands, *seeds], [found.get(edge) for edge in targets])

        types = tuple(Type(operands[index].dtype, operands[index].shape) for index in wanted)
        call = Callback(f"{attrs['call']}.backward", types, run)
        # The operands are passed only so that the next derivative can reach them.
        arguments = outputs[-1], *operands, *(cotangents[i] for i in given)
        made = ap(opaque, *arguments, call=call, recorded=ap is not plain_apply(), inplace=False)
        gradients = dict(zip(wanted, made))
        return [gradients.get(index) for index in range(len(needed))]


opaque: Primitive = Primitive(
    "opaque", Family.OPAQUE, lambda *operands, call, recorded, inplace: (*call.types, TAPE), _evaluate, _Derivative()
)


def trace_opaque(tracer: Tracing, name: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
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

    arrays = [tracer.concrete(x.data) for x in operands]
    with tracing(None):
        leaves, sample = call(arrays, False)
        types = tuple(Type(x.dtype, x.shape) for x in tensors(sample))
    # `apply` returns an argument itself only if it was marked dirty.
    inplace = any(x is leaf for x in (sample if isinstance(sample, tuple) else [sample]) for leaf in leaves)
    anchor = [] if operands else [new_var((np.zeros(()), None))]  # `record` needs something to apply to
    made = iter(record(opaque, *operands, *anchor, call=Callback(name, types, run), recorded=True, inplace=inplace))
    if isinstance(sample, tuple):
        return tuple(wrap(next(made)) if isinstance(x, Tensor) else x for x in sample)
    return wrap(next(made)) if isinstance(sample, Tensor) else sample
