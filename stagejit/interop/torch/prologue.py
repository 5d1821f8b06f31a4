"""Trims what Dynamo runs before a graph on each call, which takes longer than a small stage does.

Each change affects only the frame that is being compiled, and none changes what that frame computes.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Does what `torch.compiler.disable` does, without a wrapper to run on each call. It is for our own code only."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def trim_prologue(module: torch.fx.GraphModule, function: Callable[..., Any]) -> None:
    """`function` is what the back end returns for `module`."""
    frame, afterwards = InstructionTranslator.current_tx().output, ExitStack()
    frame.add_cleanup_hook(afterwards.close)
    # Dynamo reads this setting as it writes the frame's bytecode, and would add two calls that label profiles.
    afterwards.enter_context(torch._dynamo.config.patch(record_runtime_overhead=False))
    # Segments check for hooks on saved tensors as they run, so a change of hooks needs no new graph.
    for guard in [x for x in frame.guards if x.create_fn is GuardBuilder.AUTOGRAD_SAVED_TENSORS_HOOKS]:
        frame.guards.inner.discard(guard)

    @afterwards.callback
    def unwrap() -> None:
        """Dynamo has wrapped `function` in `torch.compiler.disable`. This puts the bare function in its place."""
        with suppress(AttributeError):  # another release of PyTorch may lack these
            name = module.meta.get("backend_id")
            if getattr(frame.global_scope.get(name), "_torchdynamo_orig_callable", None) is function:
                hide_from_dynamo(function)
                frame.global_scope[name] = function
