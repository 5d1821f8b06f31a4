"""Random draws in the body of a loop. They take the same numbers from the stream as the eager loop does.

If the number of iterations is known when the call starts, all of them are drawn beforehand, and the loop slices them.
Otherwise the graph carries the generator's state, and draws as it goes (`ops/draws.py`).
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from stagejit.devices import to_host
from stagejit.eager.draws import Draw
from stagejit.eager.dynamic import NeedsFixedError, current, formula_of
from stagejit.eager.handle import read
from stagejit.eager.interception import Rewindable, innermost, intercepting
from stagejit.eager.tape import Var, record
from stagejit.eager.tensor import converted
from stagejit.ir.graph import by_content
from stagejit.ir.layout import Span
from stagejit.ir.types import FLOAT64, Shape, Type
from stagejit.ops.bits import bitcast
from stagejit.ops.movement import slice_
from stagejit.ops.shaping import reshape

_WORD = np.dtype(np.uint64)
STATE_TYPE = Type(_WORD, (6,))
_Call = tuple[Callable[..., Any], tuple[Any, ...]]  # a draw's method and arguments


def trial_sample(draw: Draw) -> np.ndarray:
    """What the draw would give now. The generator stays as it is."""
    arguments, state = current(draw.arguments), draw.generator.get_state()
    with intercepting(None):
        try:
            return draw.generator._sample(draw.method, *arguments)
        finally:
            draw.generator.set_state(state)


# Draws that are made beforehand


def _as_words(sample: np.ndarray) -> np.ndarray:
    return sample.astype(FLOAT64).view(_WORD) if sample.dtype.kind == "f" else sample.astype(_WORD)


def _interleaved(
    stream: np.random.Generator,
    length: int,
    batch: Shape,
    calls: Sequence[_Call],
    is_mixed: bool,
    at_once: _Call | None,
) -> np.ndarray:
    """One row for each iteration, which has the samples of all its `calls` side by side. Batch axes come first."""
    if at_once:
        samples = [at_once[0](stream, *at_once[1])]
    else:
        rows = [[method(stream, *arguments) for method, arguments in calls] for _ in range(length)]
        samples = list(map(np.array, zip(*rows)))
    flat = [x.reshape(length, *batch, math.prod(x.shape[1 + len(batch) :])) for x in samples]
    joined = np.concatenate(list(map(_as_words, flat)), -1) if is_mixed else np.concatenate(flat, -1)
    return np.ascontiguousarray(np.moveaxis(joined, 0, -2))


def _repeated(draws: Sequence[Draw], length: Any, width: Any, is_mixed: bool, batch: Shape = ()) -> Draw:
    def batched(size: int) -> Draw:
        return _repeated([x.batched(size) for x in draws], length, width, is_mixed, (size, *batch))

    whole = draws[0].batched(length) if len(draws) == 1 and draws[0].is_flat else None
    calls, at_once = tuple((x.method, x.arguments) for x in draws), whole and (whole.method, whole.arguments)
    arguments = length, batch, calls, is_mixed, at_once
    return Draw(draws[0].generator, _interleaved, arguments, (*batch, length, width), batched)


def drawn_beforehand(draws: Sequence[Draw], dtypes: Sequence[np.dtype], length: Any, reverse: bool) -> list[Var]:
    """For each of one iteration's draws from a generator, the stack of its samples in all iterations."""
    sizes, is_mixed = [math.prod(x.shape) for x in draws], len(set(dtypes)) > 1
    packed = read(innermost().draw(_repeated(draws, length, sum(sizes), is_mixed)))
    rows, stacks = Span(length - 1, length, -1) if reverse else Span(0, length), []
    for draw, dtype, start, size in zip(draws, dtypes, accumulate(sizes, initial=0), sizes):
        part = record(slice_, packed, window=(rows, Span(start if size != 0 else 0, size)))
        part = record(bitcast, part) if is_mixed and dtype.kind == "f" else part
        stacks.append(record(reshape, converted(part, dtype), shape=(length, *draw.shape)))
    return stacks


# Draws that the graph makes


def has_portable_state(generator: Rewindable) -> bool:
    """Whether it is of NumPy's default kind, whose state is six words."""
    return generator.get_state()["bit_generator"] == "PCG64"


def _words_of(state: Any) -> np.ndarray:
    halves = (*divmod(state["state"]["state"], 2**64), *divmod(state["state"]["inc"], 2**64))
    return np.array([*halves, state["has_uint32"], state["uinteger"]], _WORD)


def _state_of(words: np.ndarray) -> Any:
    high, low, step_high, step_low, has_spare, spare = words.tolist()
    state = {"state": high << 64 | low, "inc": step_high << 64 | step_low}
    return {"bit_generator": "PCG64", "state": state, "has_uint32": has_spare, "uinteger": spare}


def read_state(generator: Rewindable) -> np.ndarray:
    return _words_of(generator.get_state())


def write_state(generator: Rewindable, words: Any) -> None:
    generator.set_state(_state_of(to_host(words)))


class _ScratchStream(threading.local):
    def __init__(self) -> None:
        self.stream = np.random.default_rng(0)


_SCRATCH = _ScratchStream()


def _comparable(value: Any) -> Any:
    return tuple(map(_comparable, value)) if isinstance(value, tuple) else by_content(value)


@dataclass(frozen=True)
class StateSampler:
    """The `Sampler` of a `draw` node."""

    type: Type
    method: Callable[..., Any]
    arguments: tuple[Any, ...] = field(compare=False)
    key: Any  # the arguments, in a form that can be compared

    @staticmethod
    def of(draw: Draw, dtype: np.dtype) -> "StateSampler":
        """The node's attributes are fixed, so the draw can't depend on a size or a number that varies."""
        varying = NeedsFixedError(formula_of((draw.shape, draw.arguments)))
        if varying.symbols or varying.arguments:
            raise varying
        arguments = current(draw.arguments)
        return StateSampler(Type(dtype, draw.shape), draw.method, arguments, _comparable(arguments))

    def __call__(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        stream = _SCRATCH.stream
        stream.bit_generator.state = _state_of(to_host(state))
        return np.asarray(self.method(stream, *self.arguments)), _words_of(stream.bit_generator.state)

    def __str__(self) -> str:
        return self.method.__name__.lstrip("_")
