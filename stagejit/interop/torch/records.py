"""The records that `capture.py` makes: of Dynamo's nodes, the ATen operators that each runs, and their tensors."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TRANSFORMS = ("functorch", "forward_ad", "dual_level")
CPU = torch.device("cpu")
_UNKNOWN_SIZE = 64  # the example value of a size that depends on data, for choices that are guarded anyway


@dataclass(eq=False)
class Ref:
    """A tensor of the captured program. Tensors that share memory have the same `storage`."""

    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    storage: int
    device: torch.device
    problem: str | None  # the reason, if no stage can take or return this tensor
    view_of: Call | None = None  # the operator that took this view, whose first argument is its base

    @property
    def is_differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


@dataclass(eq=False)
class Call:
    """One call of an ATen operator, with a `Ref` in the place of each tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    grad_enabled: bool

    @property
    def is_inplace(self) -> bool:
        return torch.Tag.inplace_view not in self.op.tags and self.op._schema.name.endswith("_")


@dataclass(eq=False)
class CapturedNode:
    """One node of Dynamo's graph.

    It is compiled if its `reason` is None. Otherwise PyTorch runs it, and the reason is logged unless it is empty, as
    it is for nodes that compute nothing, such as inputs and changes of mode.
    """

    node: Node
    grad_enabled: bool
    operands: dict[Ref, bool]  # the tensors that it reads, and whether each required grad before it ran
    value: Any = None
    results: dict[Ref, bool] = field(default_factory=dict)  # the tensors in `value`, and whether each requires grad
    calls: list[Call] = field(default_factory=list)
    saves: set[int] = field(default_factory=set)  # the storages that eager code keeps for the backward pass
    reason: str | None = None

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def device(self) -> torch.device | None:
        """Where it computes. A node that only names a tensor or a number has no device."""
        return next(iter(self.results)).device if self.calls and self.results else None

    @property
    def writes(self) -> set[int]:
        """The storages that it writes to in place."""
        return {ref.storage for call in self.calls if call.is_inplace for ref in refs_in(call.args[0])}


def name_of(node: Node) -> str:
    if getattr(node.target, "__name__", "") == "trampoline_autograd_apply":  # a user's Function
        return f"{inspect.getclosurevars(node.target).nonlocals['fn_cls'].__name__}.apply"
    return str(getattr(node.target, "__name__", node.target))


def uses_transforms(nodes: Iterable[Node]) -> bool:
    """Whether these nodes enter `torch.func` or forward mode."""
    names = [f"{getattr(node.target, '__module__', '')}.{name_of(node)}" for node in nodes]
    return any(word in name for name in names for word in _TRANSFORMS)


def refs_in(value: Any) -> list[Ref]:
    return [x for x in tree_leaves(value) if isinstance(x, Ref)]


def symbols_of(value: Any) -> set[Any]:
    """Dynamo's symbols in numbers and in the sizes of tensors."""
    numbers = [n for x in tree_leaves(_as_tuple(value)) for n in (x.shape if isinstance(x, Ref) else [x])]
    return {symbol for x in numbers if isinstance(x, SYMBOLIC) for symbol in x.node.expr.free_symbols}


def example_size(expression: Any, shape_env: Any) -> int:
    """The value of a symbolic size in the call that Dynamo is tracing. Asking adds no guard."""
    known = shape_env.backed_var_to_val
    return int(expression.xreplace({x: known.get(x, _UNKNOWN_SIZE) for x in expression.free_symbols}))


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, torch.Size) else value
