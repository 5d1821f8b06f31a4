"""The grad mode and the running trace. Both are context variables, so each thread has its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, cast

import numpy as np

from stagejit.ir.graph import Value
from stagejit.ir.primitive import Apply, Attrs, Primitive
from stagejit.ir.sizes import JUDGE, Judge
from stagejit.ir.types import Shape
from stagejit.modes import Mode


class Rewindable(Protocol):
    """A random generator. A call that bails out puts its state back."""

    def __hash__(self) -> int: ...

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...


class Tracing(Apply, Judge, Protocol):
    """What the tape asks of a trace. Calling it applies a primitive to traced values or arrays."""

    def proxy(self, tensor: Any) -> Any:
        """The tensor that stands, inside the trace, for one from outside."""

    def is_proxy(self, tensor: Any) -> bool: ...

    def start_gradient(self, proxy: Any) -> None:
        """Makes a proxy require grad, and notes that each call must do so to the tensor itself."""

    def concrete(self, data: Value | np.ndarray) -> np.ndarray:
        """What a traced value holds in the call that is being traced."""

    def observe(self, value: Value) -> np.ndarray:
        """Like `concrete`, but each replay checks that the value is the same."""

    def current(self, value: Any) -> Any:
        """`value` with each symbolic size replaced by what it is in the call that is being traced."""

    def assume(self, formula: Any, holds: bool) -> None:
        """Guards the truth of a formula of sizes and numbers."""

    def note_formula(self, formula: Any) -> None:
        """Each replay computes it, and misses if that raises."""

    def host_input(
        self,
        function: Callable[..., np.ndarray],
        arguments: tuple[Any, ...],
        shape: Shape,
        generator: Rewindable | None = None,
    ) -> Value:
        """An input that `function(*arguments)` gives on each call, as a fresh array. It may draw from `generator`."""

    def read_grad(self, proxy: Any) -> Any:
        """The `.grad` that a proxy starts with, which from now on is guarded."""

    def note_gradient(self, reached: Collection[Any], targets: Collection[Any] | None) -> None:
        """A backward pass is about to visit the `reached` nodes, for these edges or for every leaf."""


class Batching:
    """A running `vmap`. It takes a tracer's place, but may enclose or lie within others."""

    def recorded(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
        """The result's data. It sees the operands as `record` does, since it records on the tape outside."""
        raise NotImplementedError

    def outside(self) -> Mode:
        raise NotImplementedError

    def opened(self, operand: Any) -> tuple[Any, bool]:
        """The operand on the tape outside, and whether it is batched there."""
        raise NotImplementedError

    def moved(self, var: Any, device: str) -> Any:
        """The data of `var` on another device."""
        raise NotImplementedError


GRAD_ENABLED: ContextVar[bool] = ContextVar("grad_enabled", default=True)
TRACER: ContextVar[Tracing | None] = ContextVar("tracer", default=None)
SCOPE: ContextVar[str] = ContextVar("scope", default="")
# There, constants and the gradients made of them are on the host, whatever device the user's tensors are on.
IN_BACKWARD: ContextVar[bool] = ContextVar("in_backward", default=False)
DIFFERENTIATING: ContextVar[bool] = ContextVar("differentiating", default=False)  # in the function of a transform


class GradMode(Mode, variables=(GRAD_ENABLED,)):
    """Sets the grad mode in a `with` block, or in a function that it decorates."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled  # pickles of decorated functions hold this name

    def _switch(self) -> None:
        GRAD_ENABLED.set(self._enabled)


def no_grad() -> GradMode:
    """Inside it, results don't require grad and nothing is recorded."""
    return GradMode(False)


def enable_grad() -> GradMode:
    """Undoes an enclosing `no_grad`."""
    return GradMode(True)


class tracing(Mode, variables=(TRACER, JUDGE)):
    """Runs a block under a tracer, or under none."""


class intercepting(Mode, variables=(TRACER,)):
    """Hands a block's operations to a `vmap`, or back. Unlike `tracing`, it leaves the trace to judge sizes."""


class differentiating(Mode, variables=(DIFFERENTIATING,)):
    """Marks the function of a transform."""


def running_trace() -> Tracing | None:
    """The trace, whatever `vmap`s lie within it."""
    return cast("Tracing | None", JUDGE.get())


class _Scope(Mode, variables=(SCOPE,)):
    def _switch(self) -> None:
        SCOPE.set(f"{SCOPE.get()}/{self._value}" if SCOPE.get() else self._value)


def scope(name: str) -> Mode:
    """Labels the nodes that are traced inside it, and their derivatives, in listings. Scopes nest."""
    if not isinstance(name, str) or not name.isprintable() or not name:
        raise ValueError(f"a scope's name must be one line of text, not {name!r}")
    return _Scope(name)
