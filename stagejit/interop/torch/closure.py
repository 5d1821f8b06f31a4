"""The autograd closure on PyTorch's tape: one run of a stage as one `autograd.Function`.

Saved values are extra differentiable outputs. Making a tensor of each would cost more than a small kernel does, so
those that nobody else can see travel as one *bundle*: an empty tensor, whose edge orders the engine's work, and an
inbox, in which later stages leave their cotangents (`inbox.py`). Under hooks on saved tensors each is a tensor.

The code that runs on each call is generated, here and in `backward.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.closure.source import Source, listed
from stagejit.interop.torch.backward import Backward
from stagejit.interop.torch.calling import Crossing
from stagejit.interop.torch.fallback import StageError, require_internal
from stagejit.interop.torch.ports import Home, Layout, Port


class HostedStage:
    """`apply((sizes, *arrays, *inboxes), *tensors, *tokens)` runs the stage, and gives the `layout.outputs`.

    watched: the slots that needn't be saved, but that must not be written to before the backward pass.
    private: the saved slots that may be written to, of which a copy is kept. None is an input that requires grad.
    """

    def __init__(
        self,
        compiled: CompiledStage,
        crossing: Crossing,
        inputs: Sequence[Port],
        results: Collection[int],
        is_bundled: bool,
        watched: Sequence[int] = (),
        private: Sequence[int] = (),
    ) -> None:
        stage, given = compiled.stage, len({port.home.bundle for port in inputs if port.home})
        ports = list(inputs)
        for slot in range(len(inputs), len(stage.slots)):
            is_tracked = stage.requires_grad[slot]
            is_tensor = slot in results or (is_tracked and not is_bundled)
            has_home = is_tracked and (not is_tensor or slot in private)
            ports.append(Port(is_tensor, True, Home(given, slot - len(inputs)) if has_home else None))
        kept = [slot for slot in dict.fromkeys([*stage.saved, *watched]) if ports[slot].is_tensor]
        kept = [slot for slot in kept if slot not in private]
        self.layout = Layout(compiled, crossing, ports, given, kept, is_bundled)
        self.apply = self._forward(private)
        if stage.is_recorded:
            backward = Backward(self.layout, HostedStage).function()
            methods = {"forward": staticmethod(self.apply), "backward": staticmethod(backward)}
            function: Any = type(f"StagejitStage{stage.number}", (torch.autograd.Function,), methods)
            # Both skip Python layers that serve features which are not used here.
            function._backward_cls.apply = backward
            self.apply = vars(torch._C._FunctionBase)["apply"].__get__(None, function)

    def _forward(self, private: Sequence[int]) -> Callable[..., Any]:
        layout, stage, crossing = self.layout, self.layout.compiled.stage, self.layout.crossing
        count, bundles = len(stage.graph.inputs), range(layout.given_bundles)
        tensors = [*(f"t{slot}" for slot in layout.inputs), *(f"token{bundle}" for bundle in bundles)]
        source = Source("forward", ", ".join([*["ctx"] * stage.is_recorded, "given", *tensors]))
        arrays = [f"a{slot}" for slot in range(count) if layout.ports[slot].is_array]
        source.line(f"{listed(['sizes', *arrays, *(f'inbox{bundle}' for bundle in bundles)])} = given")
        source.line("try:")
        for slot in layout.inputs:
            if not layout.ports[slot].is_array:  # inside a Function grad mode is off
                is_tracked = stage.requires_grad[slot] and not stage.is_recorded
                source.line(
                    f"    a{slot} = {crossing.array_of(source, f't{slot}', stage.slots[slot].type, is_tracked)}"
                )
        names = [f"a{slot}" for slot in range(len(stage.slots))]
        crossing.call_stage(source, layout.compiled, names[:count], names[count:], "    ")
        source.line(f"except Exception as error: raise {source.constant(StageError)} from error")
        outputs = [f"t{slot}" for slot in layout.outputs]
        for slot in layout.outputs:
            source.line(f"t{slot} = {crossing.tensor_of(source, f'a{slot}')}")
        if layout.has_bundle:
            outputs.append(f"token{layout.given_bundles}")
            source.line(f"{outputs[-1]} = {crossing.empty_tensor(source)}")
        if stage.is_recorded:
            self._save(source, private)
        source.line(f"return {listed(outputs)}")
        return source.build()

    def _save(self, source: Source, private: Sequence[int]) -> None:
        layout, stage = self.layout, self.layout.compiled.stage
        require_internal(torch._C._FunctionBase, "materialize_grads", "to_save", "non_differentiable")
        source.line("ctx.materialize_grads = False")
        if kept := [*(f"t{slot}" for slot in layout.kept), *(f"token{bundle}" for bundle in layout.kept_bundles)]:
            source.line(f"ctx.to_save = {listed(kept)}")
        if inert := [f"t{slot}" for slot in layout.outputs if not stage.requires_grad[slot]]:
            source.line(f"ctx.non_differentiable = {listed(inert)}")
        arrays = [layout.crossing.copy_of(f"a{slot}") if slot in private else f"a{slot}" for slot in layout.held]
        inboxes = [*(f"inbox{bundle}" for bundle in range(layout.given_bundles)), *["{}"] * layout.has_bundle]
        source.line(f"ctx.state = {listed(['sizes', *arrays, *inboxes])}")
