"""The record that declares an operation, and the forms its derivative can take."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from stagejit.ir.expressions import Expression, as_rule

Attrs = Mapping[str, Any]

_NUMBER = (int, float)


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
    CALL = enum.auto()  # holds a graph or a Python function as an attribute
    CONTROL = enum.auto()  # holds a graph, its `body`, which it or its derivative may run many times or not at all


class Apply(Protocol):
    """Applies a primitive, and gives its result, or a tuple if it has several.

    Rules are written against this interface, so one rule runs on arrays, on the tape and on a graph builder. All that
    a rule may ask of a value is its `.shape` and `.dtype`. A Python number may stand for an operand of an elementwise
    primitive, and takes the dtype of the last operand that has one.
    """

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any: ...


class Derivative(Protocol):
    """Maps the cotangents of a node's results to those of its operands. None is an absent cotangent.

    `needed` has one flag for each operand, which says whether its gradient is wanted.
    """

    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
        """Whether `pull_back` reads the results, and which operands it reads. It gets the others as their `Type`."""

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]: ...


class _Reads(dict[tuple[bool, ...], tuple[bool, tuple[bool, ...]]]):
    """For each choice of needed gradients, whether their rules read the result, and which operands they read."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def __missing__(self, needed: tuple[bool, ...]) -> tuple[bool, tuple[bool, ...]]:
        names = [rule.__code__.co_varnames[2:] for rule, wanted in zip(self._rules.rules, needed) if rule and wanted]
        kept = [any(not each[i].startswith("_") for each in names) for i in range(1 + len(needed))]
        return self.setdefault(needed, (kept[0], tuple(kept[1:])))


class Rules:
    """A derivative that is given as one rule for each operand, or None for an operand that has no gradient.

    A rule takes the cotangent `g`, the result `out` and the operands, and gives one operand's gradient. For a
    primitive with several results, `g` and `out` are tuples, and an absent cotangent is None. It has two forms:

    - `rule(g, out, *operands)` is a formula, written with operators and calls of primitives: `g / (2 * out)`.
    - `rule(ap, g, out, *operands, **attrs)` applies primitives through `ap`, and may depend on shapes and attributes.

    A parameter whose name starts with an underscore is not saved for the backward pass, so the rule may use only its
    shape and dtype. `fit(ap, gradient, shape)` sums a gradient down to the shape of an operand that was broadcast.
    """

    def __init__(self, *rules: Callable[..., Any] | None, fit: Callable[..., Any] | None = None) -> None:
        self._declared, self.fit = rules, fit
        self.reads_by_need = _Reads(self)  # what `reads` gives, for callers that can't spare a call

    @cached_property
    def rules(self) -> tuple[Callable[..., Any] | None, ...]:
        """All in the second form. A formula is translated on first use, since it may name later primitives."""
        return tuple(rule and as_rule(rule, PRIMITIVES) for rule in self._declared)

    @cached_property
    def _numbered(self) -> list[tuple[int, Callable[..., Any]]]:
        return [(position, rule) for position, rule in enumerate(self.rules) if rule]

    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
        return self.reads_by_need[needed]

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]:
        g, out = (cotangents[0], outputs[0]) if len(cotangents) == 1 else (tuple(cotangents), tuple(outputs))
        fit = self.fit
        if len(needed) == 2 and not attrs:  # the loop below, written out for most of an eager backward pass
            (x, y), (x_rule, y_rule) = operands, self.rules
            by_x = x_rule(ap, g, out, x, y) if needed[0] and x_rule else None
            if fit and by_x is not None and by_x.shape != x.shape:
                by_x = fit(ap, by_x, x.shape)
            by_y = y_rule(ap, g, out, x, y) if needed[1] and y_rule else None
            if fit and by_y is not None and by_y.shape != y.shape:
                by_y = fit(ap, by_y, y.shape)
            return [by_x, by_y]
        gradients = [None] * len(needed)
        for position, rule in self._numbered:
            if needed[position]:
                gradient = rule(ap, g, out, *operands, **attrs)
                if fit and gradient is not None and gradient.shape != operands[position].shape:
                    gradient = fit(ap, gradient, operands[position].shape)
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
    """Everything that is known about one operation. Passes ask for these properties, and never for its name.

    infer: `(*operands, **attrs)` gives the result's `Type`, and raises where the operands don't fit.
    evaluate: computes the result with NumPy; with `takes_out`, into the array `out` if one is given.
    derivative: None where no gradient flows.
    body: what a back end needs, which depends on the family. Elementwise: the scalar code
        `(builder, *scalars, **attrs)`. Reduction and scatter: the instruction that combines two elements. View:
        `(layout, **attrs) -> layout`. Assembly: `(*operands, **attrs) -> windows`. Library: the routine's name.
    cost: instructions for each element.
    rewrite: `(rewriter, *operands, **attrs)` gives an equal and simpler value, or None.
    examples: the calls from which its tests are generated.
    has_several_results: `infer`, `evaluate` and `lowering` give a tuple, with one item for each result.
    runs_in_python: no back end compiles it. A stage returns to Python, and calls `evaluate`.
    is_addition: it adds its two operands, so a matrix product may accumulate straight into its result.
    is_identity: its result is its one operand, with the same derivatives.
    stops_gradient: its result is its one operand, with no derivatives.
    has_poles: its slope is infinite at some finite operands, as that of a square root is at 0.
    is_unbounded: its result grows without bound when its operand does, unlike that of `tanh` or a comparison.
    selects: each element of its result is one of its operands' elements, so the others get no gradient.
    differs_forward: at some points its higher derivatives differ between forward and reverse mode.
    is_linear: it is linear in all its floating-point operands together, as a sum or a movement is.
    linear_in: the positions of the operands in each of which it is linear while the others are fixed, as a product is.
    inverts: for a quotient, `(ap, divisor, result)` gives the dividend, which is the operand that it is linear in.
    tangent: `(ap, tangents, out, *operands, **attrs)` gives the result's tangent, or None. It is declared only where
        `stages/tangent.py` can't derive the forward rule, and may read only the values that `derivative` reads.
    lowering: `(ap, *operands, **attrs)` gives the same values through other primitives, or picks an operand. It
        replaces the node after derivatives have been taken, so such a primitive needs no `body`.
    inlined: `(**attrs)` gives a graph with the same values and derivatives, which replaces the node before staging.
    batching: `(batch, operands, flags, attrs)` applies it to a whole batch, in place of its family's rule.
    pruned: `(used, attrs)` gives attributes under which it skips the work for results that aren't `used`.
    saving: `(needed, attrs)` gives attributes under which it has further results for its derivative to read, and how
        many. They come last. The derivative is right without them, but has to compute them again.
    active_results: `(needed, attrs)` says which results a gradient can flow back from, if not all floating-point ones.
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
    has_several_results: bool = False
    runs_in_python: bool = False
    is_addition: bool = False
    is_identity: bool = False
    stops_gradient: bool = False
    has_poles: bool = False
    is_unbounded: bool = False
    selects: bool = False
    differs_forward: bool = False
    is_linear: bool = False
    linear_in: tuple[int, ...] = ()
    inverts: Callable[..., Any] | None = None
    tangent: Callable[..., Any] | None = None
    lowering: Callable[..., Any] | None = None
    inlined: Callable[..., Any] | None = None
    batching: Callable[..., Any] | None = None
    pruned: Callable[[Sequence[bool], Attrs], Attrs] | None = None
    saving: Callable[[tuple[bool, ...], Attrs], tuple[dict[str, Any], int]] | None = None
    active_results: Callable[[tuple[bool, ...], Attrs], Sequence[bool]] | None = None

    def __post_init__(self) -> None:
        PRIMITIVES.setdefault(self.name, self)

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        """Applies the primitive within a rule that is written as a formula."""
        return Expression(self, operands, attrs)

    def results(self, returned: Any) -> Sequence[Any]:
        """What an `Apply` returned for this primitive, as a sequence with one item for each result."""
        return returned if self.has_several_results else (returned,)


PRIMITIVES: dict[str, Primitive] = {}


def with_typed_numbers(operands: Sequence[Any]) -> list[Any]:
    """`operands`, with each Python number made a 0-d array as `Apply` describes."""
    typed = list(operands)
    for last in reversed(typed):
        if not isinstance(last, _NUMBER):
            break
    for position, x in enumerate(operands):
        if isinstance(x, _NUMBER):
            typed[position] = np.array(x, last.dtype)
    return typed
