"""The library family: routines on the trailing axes of their operands, whose leading axes are one batch."""

from collections.abc import Callable
from typing import Any

from stagejit.ir.primitive import Derivative, Example, Family, Primitive
from stagejit.ir.types import Type

CORE_AXES: dict[str, int] = {}  # by routine, how many trailing axes of each operand it works on


def routine(
    name: str,
    core_axes: int,
    infer: Callable[..., Type],
    evaluate: Callable[..., Any],
    derivative: Derivative | None,
    *examples: Example,
) -> Primitive:
    """Declares a primitive whose operands share a dtype and a batch."""

    def checked(first: Any, *others: Any, **attrs: Any) -> Type:
        for x in (first, *others):
            if len(x.shape) < core_axes or x.shape[:-core_axes] != first.shape[:-core_axes]:
                raise ValueError(f"{name}: the operands need {core_axes} axes after a common batch, not {x.shape}")
            if x.dtype != first.dtype:
                raise TypeError(f"{name}: the operands differ in dtype")
        return infer(first, *others, **attrs)

    CORE_AXES[name] = core_axes
    return Primitive(name, Family.LIBRARY, checked, evaluate, derivative, body=name, cost=16, examples=examples)
