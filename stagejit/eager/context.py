"""The grad mode, and the other modes that code runs in. Each is a context variable, so each thread has its own."""

from __future__ import annotations

from contextvars import ContextVar

from stagejit.eager.interception import intercepting
from stagejit.modes import Mode

GRAD_ENABLED: ContextVar[bool] = ContextVar("grad_enabled", default=True)
SCOPE: ContextVar[str] = ContextVar("scope", default="")
# A backward pass may mix devices, which forward code may not: its constants, and the gradients that are made from them
# alone, are on the host wherever the user's tensors are.
IN_BACKWARD: ContextVar[bool] = ContextVar("in_backward", default=False)
DIFFERENTIATING: ContextVar[bool] = ContextVar("differentiating", default=False)
SEARCHING: ContextVar[bool] = ContextVar("searching", default=False)  # whether a solver is looking for its answer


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


class differentiating(Mode, variables=(DIFFERENTIATING, GRAD_ENABLED)):
    """Marks a block as the function that a transform such as `sj.func.grad` differentiates, and enables grad in it."""


def is_differentiable() -> bool:
    """Whether a derivative that the user sees may go through what is computed now."""
    return GRAD_ENABLED.get() and not SEARCHING.get()


class _Scope(Mode, variables=(SCOPE,)):
    def _switch(self) -> None:
        SCOPE.set(f"{SCOPE.get()}/{self._value}" if SCOPE.get() else self._value)


def scope(name: str) -> Mode:
    """Labels the nodes that are traced inside it, and their derivatives, in listings. Scopes nest."""
    if not isinstance(name, str) or not name.isprintable() or not name:
        raise ValueError(f"a scope's name must be one line of text, not {name!r}")
    return _Scope(name)


tracing = intercepting  # pickles of `to_jax` functions from earlier releases hold this name
