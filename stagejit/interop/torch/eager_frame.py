"""Runs a frame as it was written, where the graph that Dynamo traced from it would give wrong derivatives.

The usual way for a back end to decline a frame is to raise `SkipFrame`. Dynamo records that on the frame's code object,
so no other back end could compile that code afterwards. Worse, the code may be a wrapper that every `nn.Sequential`
shares. Instead, Dynamo's entry for this frame gets the frame's own bytecode. That entry is guarded like any other, so
it serves only this back end, and only calls like the one that was traced.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule


def run_frame_eagerly(module: GraphModule) -> Callable[..., Any]:
    """Discards the bytecode that would call `module`. The result is what the back end must return in its place."""
    dynamo = torch._dynamo
    try:
        frame = dynamo.symbolic_convert.InstructionTranslator.current_tx()
        output, original = frame.output, dynamo.bytecode_transformation.cleaned_instructions(frame.f_code)
        written = output.output_instructions

        def restore_bytecode() -> None:
            written[:] = original

        output.add_cleanup_hook(restore_bytecode)  # Dynamo calls this after it has written its last instruction
    except AttributeError:  # this release of PyTorch lacks one of those private parts
        raise dynamo.exc.SkipFrame("stagejit keeps autograd.Functions differentiable") from None

    def discarded_graph(*inputs: Any) -> Any:
        # Dynamo may run it on fake tensors while compiling, as it does for `DistributedDataParallel`.
        if torch._guards.CompileContext.try_get() is not None:
            return module.forward(*inputs)
        raise RuntimeError(
            "stagejit can't keep an autograd.Function differentiable under this version of PyTorch; "
            "call the Function from a function that is decorated with torch.compiler.disable"
        )

    return discarded_graph
