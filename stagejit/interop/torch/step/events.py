"""What one run of a step did, as a list of events on `Ref`s.

A *root* is a tensor that is no view of another. An *external* is a root that existed before the call.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from stagejit.interop.torch.records import Call, Ref
from stagejit.trees import Tree


class Tracking(Enum):
    """A tensor's place on PyTorch's tape."""

    NONE = auto()
    LEAF = auto()
    COMPUTED = auto()


def tracking_of(tensor: Any) -> Tracking:
    return Tracking.NONE if not tensor.requires_grad else Tracking.LEAF if tensor.is_leaf else Tracking.COMPUTED


@dataclass(eq=False)
class Operation(Call):
    """A call of an ATen operator."""

    line: str = ""
    written: list[Ref] = field(default_factory=list)
    tracking: dict[Ref, Tracking] = field(default_factory=dict)  # of the operands, if autograd saw the call
    generator: torch.Generator | None = None  # the one that it drew from
    is_view: bool = False
    is_in_backward: bool = False  # whether the autograd engine ran it
    late_sizes: list[tuple[int, int, int]] = field(default_factory=list)  # each symbol's number, result and axis

    @property
    def operands(self) -> list[Ref]:
        return list(leaves_of((self.args, self.kwargs), Ref))


class ValueCheck(NamedTuple):
    """Python read this tensor's data, so a replay is right only if it computes the same."""

    ref: Ref
    expected: bytes
    line: str


class Gradient(NamedTuple):
    """One result of a backward pass. If `is_added`, the pass added to `result`, which is an existing `.grad`."""

    target: Ref
    result: Ref
    is_added: bool


class Backward(NamedTuple):
    """A call of `autograd.grad` or `backward`. It follows the operations that the engine ran for it."""

    outputs: list[Ref]
    cotangents: list[Ref | None]
    gradients: list[Gradient]
    create_graph: bool
    tracking: dict[Ref, Tracking]
    line: str


class SetGrads(NamedTuple):
    """The `.grad` that each of these externals has from here on."""

    grads: dict[Ref, Ref | None]


class OptimiserStep(NamedTuple):
    optimiser: torch.optim.Optimizer
    settings: Any  # a summary of its learning rate and the like, as the step leaves them
    scheduler: Any = None  # if there is one, it is the optimiser's scheduler that steps


Event = Operation | ValueCheck | Backward | SetGrads | OptimiserStep


class Number(NamedTuple):
    """A result that is the `.item()` of a tensor."""

    ref: Ref


class Spent(NamedTuple):
    """A result that requires grad, but whose graph the step's own backward pass has freed."""

    ref: Ref


@dataclass(eq=False)
class External:
    """A tensor from outside the step, and the places where a later call finds the one that takes its role."""

    tensor: Any  # after the recording, this is kept only if the step captures it
    description: Any
    version: int  # before the call, plus what an optimiser's step has added since
    positions: list[int] = field(default_factory=list)  # among the flattened arguments
    grad_of: list[Ref] = field(default_factory=list)
    is_captured: bool = False
    path: str = "a tensor"
    offset: int | None = None  # its offset in its storage, if the step depends on that
    has_no_grad: bool = False  # whether the step found its `.grad` to be None
    version_rise: int = 0
    requires_grad: bool | None = None  # what the step sets the flag to, if it changes it


@dataclass
class Recording:
    events: list[Event] = field(default_factory=list)
    externals: dict[Ref, External] = field(default_factory=dict)
    written: set[Ref] = field(default_factory=set)  # the externals that the operations write to
    results: list[Any] = field(default_factory=list)  # each a `Ref`, a `Number`, a `Spent`, a size or a constant
    differentiable: set[Ref] = field(default_factory=set)  # the results that PyTorch's tape can differentiate
    sizes: Any = None  # the `Sizes`, if some are symbolic
    tree: Tree | None = None
    needs_engine: str | None = None  # why the backward passes can't be taken by our own rules

    @property
    def highest_order(self) -> int:
        """No derivative that the step takes has a higher order than this."""
        return 1 + sum(x.create_graph for x in self.events if isinstance(x, Backward))


def has_free_size(op: Any, args: Any) -> bool:
    """Whether the size of the operator's result may depend on data. `args` holds tensors or `Ref`s."""
    if op is torch.ops.aten.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    return op.namespace not in ("aten", "prim") or torch.Tag.dynamic_output_shape in op.tags


def checked_at(event: Event) -> str | None:
    """The event's line, if a replay must check that its outcome is the recorded one, since that depends on data."""
    if not isinstance(event, Operation):
        return event.line if isinstance(event, ValueCheck) else None
    gives_number = any(True for _ in leaves_of(event.result, int | float | complex))
    return event.line if gives_number or has_free_size(event.op, event.args) else None


def root_of(ref: Ref, roots: Collection[Ref] = ()) -> Ref:
    """The tensor that `ref` is a view of, or the first on the way there that is among `roots`."""
    while ref.view_of is not None and ref not in roots:
        ref = ref.view_of.args[0]
    return ref


def leaves_of(value: Any, kind: Any) -> Iterator[Any]:
    """The leaves of this class. Unlike PyTorch's own helpers, this runs no code that a recording would watch."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves_of(item, kind)


def mapped(function: Callable[[Any], Any], value: Any, kind: Any) -> Any:
    """An operator's arguments or results, with `function` applied to each leaf of this class."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, item, kind) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(mapped(function, item, kind) for item in value)
    return value
