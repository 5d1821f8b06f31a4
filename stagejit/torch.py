"""Compiles a whole PyTorch training step. Importing this module imports PyTorch; see docs/torch.md."""

from collections.abc import Callable
from typing import Any

from stagejit.interop.torch.step.function import CompiledStep

__all__ = ["compile"]


def compile(fn: Callable[..., Any]) -> CompiledStep:
    """Compiles a function that computes with PyTorch, with its backward passes and its optimiser's step.

    The first call runs `fn` in PyTorch and records it. A later call with the same sizes and the same state replays the
    record as native code. A call that can't be replayed runs in PyTorch, with a warning that gives the reason.
    """
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"compile takes a function or a module, but got {fn!r}")
    return CompiledStep(fn)
