"""The record that declares an operation, and the forms its derivative can take."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Attrs = Mapping[str, Any]


class Family(enum.Enum):
    """How a primitive touches memory, which decides how it fuses."""

    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    VIEW = enum.auto()  # a movement that is a change of strides
    ASSEMBLY = enum.auto()  # a movement that places its operands in a larger array
    CONTRACTION = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    LIBRARY = enum.auto()  # a routine on the trailing axes of its operands; the leading axes are a batch
    OPAQUE = enum.auto()  # runs in Python, and has several outputs


class Apply(Protocol):
    """All that a rule sees. Its values are arrays, taped arrays or graph values, with `.shape` and `.dtype`.

    A Python number may stand for an elementwise operand, and takes the dtype of the last that has one.
    """

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any: ...


class Derivative(Protocol):
    """Maps the cotangents of the outputs to those of the operands; None is an absent cotangent."""

    def reads(self, needed: tuple[bool, ...]) -> tuple[bool, tuple[bool, ...]]:
        """Whether the outputs, and which operands, must be kept. The others are passed as their `Type`."""

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]: ...


class Rules:
    """A derivative given as one `rule(ap, g, out, *operands, **attrs)` for each operand.

    A parameter whose name starts with an underscore is not kept for the backward pass: the rule may
    use only its shape and dtype. `fit(ap, gradient, shape)` gives a gradient its operand's shape.
    """

    def __init__(self, *rules: Callable[..., Any] | None, fit: Callable[..., Any] | None = None) -> None:
        self.rules, self.fit = rules, fit
        self._numbered = [(position, rule) for position, rule in enumerate(rules) if rule]
        self._reads: dict[tuple[bool, ...], tuple[bool, tuple[bool, ...]]] = {}

    def reads(self, needed: tuple[bool, ...]) -> tuple[bool, tuple[bool, ...]]:
        if needed not in self._reads:
            names = [rule.__code__.co_varnames[2:] for rule, wanted in zip(self.rules, needed) if rule and wanted]
            kept = [any(not each[i].startswith("_") for each in names) for i in range(1 + len(needed))]
            self._reads[needed] = kept[0], tuple(kept[1:])
        return self._reads[needed]

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]:
        gradients = [None] * len(needed)
        for position, rule in self._numbered:
            if needed[position]:
                gradient = rule(ap, cotangents[0], outputs[0], *operands, **attrs)
                if self.fit and gradient.shape != operands[position].shape:
                    gradient = self.fit(ap, gradient, operands[position].shape)
                gradients[position] = gradient
        return gradients


@dataclass(frozen=True)
class Example:
    """A call inside a primitive's domain, from which its tests are generated.

    An operand is an array, or the shape of a float array whose elements lie between `low` and `high`.
    """

    operands: tuple[Any, ...]
    attrs: Attrs
    low: float = -2.0
    high: float = 2.0


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """Everything that is known about one operation.

    infer: the result's `Type` from the operands and attributes; raises where they don't fit.
    evaluate: the result, by NumPy; with `takes_out`, into the array `out` if one is given.
    derivative: None where no gradient flows.
    body: by family, the scalar body `(builder, *scalars, **attrs)`, the instruction that combines
        two elements, a view's `(layout, **attrs) -> layout`, an assembly's `(*operands, **attrs) -> windows`,
        or a library call's routine by name.
    cost: instructions for each element.
    rewrite: `(rewriter, *operands, **attrs)` gives an equal and simpler value, or None.
    """

    name: str
    family: Family
    infer: Callable[..., Any]
    evaluate: Callable[..., Any]
    derivative: Derivative | None
    body: Any = None
    cost: int = 1
    rewrite: Callable[..., Any] | None = None
    commutative: bool = False
    takes_out: bool = False
    examples: tuple[Example, ...] = ()

    def __post_init__(self) -> None:
        PRIMITIVES.setdefault(self.name, self)

    def __repr__(self) -> str:
        return self.name


PRIMITIVES: dict[str, Primitive] = {}


def with_typed_numbers(operands: Sequence[Any]) -> list[Any]:
    """`operands`, with each Python number made a 0-d array as `Apply` describes."""
    dtype = next(x.dtype for x in reversed(operands) if not isinstance(x, int | float))
    return [np.array(x, dtype) if isinstance(x, int | float) else x for x in operands]
