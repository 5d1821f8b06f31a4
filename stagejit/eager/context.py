"""The grad mode and the running trace. Both are context variables, so each thread has its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from stagejit.ir.graph import Value
from stagejit.ir.primitive import Apply


class Tracing(Apply, Protocol):
    """What the tape asks of a trace. Calling it applies a primitive to traced values or arrays."""

    def proxy(self, tensor: Any) -> Any:
        """The tensor that stands, inside the trace, for one from outside."""

    def is_proxy(self, tensor: Any) -> bool: ...

    def start_gradient(self, proxy: Any) -> None:
        """Makes a proxy require grad, and notes that each call must do so to the tensor itself."""

    def concrete(self, data: Value | np.ndarray) -> np.ndarray:
        """What a traced value holds in the call that is being traced."""

    def note_gradient(self, reached: Collection[Any], targets: Collection[Any] | None) -> None:
        """A backward pass is about to visit the `reached` nodes, for these edges or for every leaf."""


GRAD_ENABLED: ContextVar[bool] = ContextVar("grad_enabled", default=True)
TRACER: ContextVar[Tracing | None] = ContextVar("tracer", default=None)

_Function = TypeVar("_Function", bound=Callable[..., Any])
_EARLIER_MODES: ContextVar[tuple[bool, ...]] = ContextVar("earlier_modes", default=())


class GradMode:
    """Sets the grad mode in a `with` block, or in a function that it decorates."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def __enter__(self) -> Self:
        _EARLIER_MODES.set((*_EARLIER_MODES.get(), GRAD_ENABLED.get()))
        GRAD_ENABLED.set(self._enabled)
        return self

    def __exit__(self, *_error: object) -> None:
        *earlier, mode = _EARLIER_MODES.get()
        _EARLIER_MODES.set(tuple(earlier))
        GRAD_ENABLED.set(mode)

    def __call__(self, fn: _Function) -> _Function:
        @wraps(fn)
        def in_mode(*args: Any, **kwargs: Any) -> Any:
            with self:
                return fn(*args, **kwargs)

        return in_mode  # type: ignore[return-value]


def no_grad() -> GradMode:
    """Inside it, results don't require grad and nothing is recorded."""
    return GradMode(False)


def enable_grad() -> GradMode:
    """Undoes an enclosing `no_grad`."""
    return GradMode(True)


@contextmanager
def tracing(tracer: Tracing | None) -> Iterator[None]:
    token = TRACER.set(tracer)
    try:
        yield
    finally:
        TRACER.reset(token)
