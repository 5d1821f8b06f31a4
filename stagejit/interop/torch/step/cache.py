"""The cache of a compiled step: its keys, its entries, and what it knows of the calls that share a key.

A call's *signature* describes its arguments and PyTorch's settings. A `Family` holds the traces for one signature, and
a `Kin` those for all the signatures that differ only in sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from stagejit.closure.signature import dict_keys, static_key
from stagejit.interop.torch.fallback import reason_of
from stagejit.interop.torch.step.events import Operation, has_free_size
from stagejit.interop.torch.step.guards import Description, describe, settings
from stagejit.interop.torch.step.planning import Plan, plan
from stagejit.interop.torch.step.replay import ReplayWriter
from stagejit.interop.torch.step.tracing import Refusal, Trace
from stagejit.interop.torch.threads import share_threads


class Entry:
    """A trace in the cache. It is compiled when a call first passes its guards, which many traces never see."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.failure: str | None = None  # why it couldn't be compiled

    @cached_property
    def plan(self) -> Plan:
        return plan(self.trace.recording)

    @cached_property
    def replay(self) -> Callable[..., Any] | None:
        try:
            share_threads()
            return ReplayWriter(self.trace.recording, self.plan, self.trace.flags).function()
        except Exception as error:
            self.failure = f"it couldn't be compiled: {reason_of(error)}"
            return None

    @cached_property
    def has_sizes_from_data(self) -> bool:
        return any(isinstance(x, Operation) and has_free_size(x.op, x.args) for x in self.trace.recording.events)

    def externals(self, leaves: Sequence[Any]) -> Any:
        """The tensors that the replay runs on, or a `Miss`."""
        return self.trace.check_state() or self.trace.find_externals(leaves)


@dataclass
class Family:
    """What is known of the calls that have one signature."""

    kin: Kin
    entries: list[Entry] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    traces: int = 0


@dataclass
class Kin:
    """What is known of the calls whose signatures differ only in sizes."""

    guides: list[Trace] = field(default_factory=list)  # the traces that no rehearsal has repeated, newest first
    varying: set[tuple[int, int]] = field(default_factory=set)  # each position and axis that has had two sizes
    entries: list[Entry] = field(default_factory=list)  # those with symbolic sizes
    failures: int = 0  # how many rehearsals have failed
    refusals: list[Refusal] = field(default_factory=list)
    early_refusals: int = 0

    def varying_axes(self, shapes: dict[int, torch.Size], leaves: Sequence[Any]) -> dict[int, list[bool]]:
        """Flags each axis that has varied, or that differs between these shapes and these arguments."""
        flags = {
            at: [(at, axis) in self.varying or size != leaves[at].shape[axis] for axis, size in enumerate(shape)]
            for at, shape in shapes.items()
        }
        return {at: axes for at, axes in flags.items() if any(axes)}


def without_sizes(signature: tuple[Any, ...]) -> Any:
    structure, modes, *described = signature
    return structure, modes, *(Description(*x).without_sizes() if x and len(x) > 1 else x for x in described)


def signature_of(leaves: Sequence[Any], tree: Any) -> Any:
    described = [describe(x) if isinstance(x, torch.Tensor) else (static_key(x),) for x in leaves]
    return (tree, dict_keys(tree)), settings(), *described
