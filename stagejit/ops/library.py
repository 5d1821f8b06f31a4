"""The library family: routines on the trailing axes of their operands, whose leading axes are one batch."""

import math
from collections.abc import Callable
from typing import Any

from stagejit.ir.graph import Rewriter, Value
from stagejit.ir.primitive import Derivative, Example, Family, Primitive
from stagejit.ops.shaping import reshaped, unbroadcast

CORE_AXES: dict[str, int] = {}  # by routine, how many trailing axes of each operand it works on


def routine(
    name: str,
    core_axes: int,
    infer: Callable[..., Any],
    evaluate: Callable[..., Any],
    derivative: Derivative | None,
    *examples: Example,
    **fields: Any,
) -> Primitive:
    """Declares a primitive whose operands share a dtype and a batch. `fields` are further ones of its record."""

    def checked(first: Any, *others: Any, **attrs: Any) -> Any:
        for x in (first, *others):
            if len(x.shape) < core_axes or x.shape[:-core_axes] != first.shape[:-core_axes]:
                raise ValueError(f"{name}: the operands need {core_axes} axes after a common batch, not {x.shape}")
            if x.dtype != first.dtype:
                raise TypeError(f"{name}: the operands differ in dtype")
        return infer(first, *others, **attrs)

    CORE_AXES[name] = core_axes
    return Primitive(name, Family.LIBRARY, checked, evaluate, derivative, name, examples=examples, **fields)


def shared_item(rw: Rewriter, x: Value, core_axes: int) -> Value | None:
    """The one item that a whole batch repeats, as `vmap` makes of an operand that it doesn't map."""
    if len(x.shape) == core_axes:
        return None
    source, core = unbroadcast(rw, x), x.shape[-core_axes:]
    is_shared = math.prod(source.shape[:-core_axes]) == 1 and source.shape[-core_axes:] == core
    return reshaped(rw, source, core) if is_shared else None
