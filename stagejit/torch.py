"""Compiles a whole PyTorch training step. Importing this module imports PyTorch; see docs/torch.md."""

from collections.abc import Callable
from typing import Any

import torch

from stagejit.interop.torch.step.function import CompiledStep
from stagejit.interop.torch.step.module import CompiledModule

__all__ = ["compile"]


def compile(fn: Callable[..., Any]) -> Any:
    """Compiles a function that computes with PyTorch, with its backward passes and its optimiser's step.

    The first call runs `fn` in PyTorch and records it. A later call with the same sizes and the same state replays the
    record as native code. A call that can't be replayed runs in PyTorch, with a warning that gives the reason.

    Results that require grad can be differentiated on PyTorch's tape. A module gives another that shares its state.
    """
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"compile takes a function or a module, but got {fn!r}")
    return CompiledModule(fn) if isinstance(fn, torch.nn.Module) else CompiledStep(fn)
