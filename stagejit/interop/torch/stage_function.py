"""The autograd closure on PyTorch's tape: each run of a stage is one application of an `autograd.Function`.

The Function's forward is generated here and its backward in `backward.py`, so that a call runs straight-line code.
`convention.py` defines the terms that both use. In the generated code, `t3` is slot 3 as a tensor and `a3` is the same
slot as an array; `order0` and `pending0` are the ordering tensor and the pending cotangents of producer 0.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.interop.torch.backward import Backward
from stagejit.interop.torch.convention import CallingConvention, HiddenOutput, SlotForm
from stagejit.interop.torch.device_code import DeviceCode
from stagejit.interop.torch.fallback import StageError, require_internal
from stagejit.source import Source, listed


class StageFunction:
    """`apply((sizes, *arrays, *pending), *tensors, *ordering_tensors)` runs the stage and records it.

    It returns the convention's `tensor_outputs`, and then an ordering tensor if there are hidden outputs.

    results: the slots that must come out as tensors.
    may_hide: whether the other outputs may be hidden from PyTorch.
    version_checked: the slots that PyTorch must find unmodified in the backward pass, even if the stage doesn't read
        them there.
    saved_as_copies: the saved slots that the user may write to, so that a copy is saved. None of them may be an input
        that requires grad, since the copy would have no place on the tape.
    """

    def __init__(
        self,
        compiled: CompiledStage,
        device_code: DeviceCode,
        inputs: Sequence[SlotForm],
        results: Collection[int],
        may_hide: bool,
        version_checked: Sequence[int] = (),
        saved_as_copies: Sequence[int] = (),
    ) -> None:
        stage, forms = compiled.stage, list(inputs)
        producer_count = len({form.hidden.producer for form in inputs if form.hidden})
        for slot in range(len(inputs), len(stage.slots)):
            requires_grad = stage.requires_grad[slot]
            is_tensor = slot in results or (requires_grad and not may_hide)
            is_hidden = requires_grad and (not is_tensor or slot in saved_as_copies)
            hidden = HiddenOutput(producer_count, slot - len(inputs)) if is_hidden else None
            forms.append(SlotForm(is_tensor, True, hidden))
        kept = dict.fromkeys([*stage.saved, *version_checked])
        saved_as_tensors = [slot for slot in kept if forms[slot].is_tensor and slot not in saved_as_copies]
        self.convention = CallingConvention(compiled, device_code, forms, producer_count, saved_as_tensors, may_hide)
        self.apply = self._forward(saved_as_copies)
        if stage.is_recorded:
            backward = Backward(self.convention, StageFunction).function()
            methods = {"forward": staticmethod(self.apply), "backward": staticmethod(backward)}
            function: Any = type(f"StagejitStage{stage.number}", (torch.autograd.Function,), methods)
            # These two lines bypass PyTorch's Python wrappers, which serve features that this class doesn't use.
            function._backward_cls.apply = backward
            self.apply = vars(torch._C._FunctionBase)["apply"].__get__(None, function)

    def _forward(self, saved_as_copies: Sequence[int]) -> Callable[..., Any]:
        convention = self.convention
        stage, device_code = convention.compiled.stage, convention.device_code
        count, producers = len(stage.graph.inputs), range(convention.producer_count)
        tensors = [*(f"t{slot}" for slot in convention.tensor_inputs), *(f"order{at}" for at in producers)]
        source = Source("forward", ", ".join([*["ctx"] * stage.is_recorded, "given", *tensors]))
        arrays = [f"a{slot}" for slot in range(count) if convention.forms[slot].is_array]
        source.line(f"{listed(['sizes', *arrays, *(f'pending{at}' for at in producers)])} = given")
        source.line("try:")
        for slot in convention.tensor_inputs:
            if not convention.forms[slot].is_array:
                # A stage that isn't recorded runs outside any Function, where grad mode may be on.
                is_tracked = stage.requires_grad[slot] and not stage.is_recorded
                array = device_code.array_of(source, f"t{slot}", stage.slots[slot].type, is_tracked)
                source.line(f"    a{slot} = {array}")
        names = [f"a{slot}" for slot in range(len(stage.slots))]
        device_code.call_stage(source, convention.compiled, names[:count], names[count:], "    ")
        source.line(f"except Exception as error: raise {source.constant(StageError)} from error")
        outputs = [f"t{slot}" for slot in convention.tensor_outputs]
        for slot in convention.tensor_outputs:
            source.line(f"t{slot} = {device_code.tensor_of(source, f'a{slot}')}")
        if convention.has_hidden_outputs:
            outputs.append(f"order{convention.producer_count}")
            source.line(f"{outputs[-1]} = {device_code.empty_tensor(source)}")
        if stage.is_recorded:
            self._write_saving(source, saved_as_copies)
        source.line(f"return {listed(outputs)}")
        return source.build()

    def _write_saving(self, source: Source, saved_as_copies: Sequence[int]) -> None:
        """Sets the fields of `ctx` directly, which is what `save_for_backward` and the methods like it do."""
        convention, stage = self.convention, self.convention.compiled.stage
        require_internal(torch._C._FunctionBase, "materialize_grads", "to_save", "non_differentiable")
        source.line("ctx.materialize_grads = False")
        tensors = [f"t{slot}" for slot in convention.saved_as_tensors]
        tensors += [f"order{producer}" for producer in convention.saved_producers]
        if tensors:
            source.line(f"ctx.to_save = {listed(tensors)}")
        if constants := [f"t{slot}" for slot in convention.tensor_outputs if not stage.requires_grad[slot]]:
            source.line(f"ctx.non_differentiable = {listed(constants)}")
        arrays = [
            convention.device_code.copy_of(f"a{slot}") if slot in saved_as_copies else f"a{slot}"
            for slot in convention.saved_as_arrays
        ]
        pending = [f"pending{at}" for at in range(convention.producer_count)] + ["{}"] * convention.has_hidden_outputs
        source.line(f"ctx.state = {listed(['sizes', *arrays, *pending])}")
