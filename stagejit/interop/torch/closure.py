"""The autograd closure on PyTorch's tape: one run of a stage as one `autograd.Function`.

Saved values are extra differentiable outputs, and the backward applies the closure of the next stage. The code
that runs on each call is generated. It keeps the array behind each saved tensor, since converting costs more
than a small kernel does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.autograd import forward_ad

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.closure.source import Source, listed
from stagejit.interop.torch.cotangents import pull_back_unusual
from stagejit.interop.torch.fallback import StageError
from stagejit.interop.torch.pruning import Pruner, exactly_needed

_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_is_transformed = torch._C._are_functorch_transforms_active
_is_grad_enabled = torch._C.is_grad_enabled

# From a closure's sizes and saved arrays, its saved tensors and its cotangents, to what its backward returns.
Step = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Any]


def _given(cotangents: Sequence[Any]) -> tuple[bool | None, ...]:
    """Whether the pass is recorded, and then for each cotangent None if it is absent, or whether it requires grad."""
    if _is_grad_enabled():
        return (True, *[x if x is None else x.requires_grad for x in cotangents])
    return (False, *[x if x is None else False for x in cotangents])


class HostedStage:
    """`apply((sizes, *arrays), *tensors)` runs the stage, and gives a tensor for each of `self.outputs`.

    Each input comes as a tensor, as an array, or as both.
    `watched` are the slots that needn't be saved, but that must not be written to before the backward pass.
    `private` are slots without a gradient that may be, and of which a copy is saved.
    """

    def __init__(
        self,
        compiled: CompiledStage,
        as_tensor: Sequence[bool],
        as_array: Sequence[bool],
        watched: Sequence[int] = (),
        private: Sequence[int] = (),
    ) -> None:
        self.compiled, stage, count = compiled, compiled.stage, len(as_tensor)
        self.inputs = [slot for slot in range(count) if as_tensor[slot]]
        later = range(count, len(stage.slots))
        self.outputs = [slot for slot in later if slot in stage.results or stage.requires_grad[slot]]
        tensors = {*self.inputs, *self.outputs}.difference(private)
        self._kept = [slot for slot in dict.fromkeys([*stage.saved, *watched]) if slot in tensors]
        self._steps: dict[Any, Step] = {}
        self._pruner = Pruner(stage)
        forward = self._forward(as_array, private)
        self.apply = self._function(forward) if stage.is_recorded else forward

    def _forward(self, as_array: Sequence[bool], private: Sequence[int]) -> Callable[..., Any]:
        stage, count = self.compiled.stage, len(as_array)
        context = ["ctx"] * stage.is_recorded
        source = Source("forward", ", ".join([*context, "given", *(f"t{slot}" for slot in self.inputs)]))
        source.line(f"{listed(['sizes', *(f'a{slot}' for slot in range(count) if as_array[slot])])} = given")
        # A Function turns grad mode off.
        reads = {slot: ".detach()" * (stage.requires_grad[slot] and not stage.is_recorded) for slot in self.inputs}
        arrays = [f"a{slot}" for slot in range(len(stage.slots))]
        work = [f"a{slot} = t{slot}{detach}.numpy()" for slot, detach in reads.items() if not as_array[slot]]
        run = f"{source.constant(self.compiled)}.run({', '.join([*arrays[:count], 'sizes=sizes'])})"
        source.line(f"try: {'; '.join([*work, listed(arrays[count:]) + ' = ' + (run if arrays[count:] else '()')])}")
        source.line(f"except Exception as error: raise {source.constant(StageError)} from error")
        for slot in self.outputs:
            if stage.options.backend not in (None, "cpu"):  # whose arrays may be strided or read-only
                source.line(f"a{slot} = a{slot}.copy()")
            source.line(f"t{slot} = {source.call(torch.from_numpy, f'a{slot}')}")
        if stage.is_recorded:
            source.line("ctx.materialize_grads = False")
            if self._kept:
                source.line(f"ctx.to_save = {listed([f't{slot}' for slot in self._kept])}")
            if inert := [f"t{slot}" for slot in self.outputs if not stage.requires_grad[slot]]:
                source.line(f"ctx.non_differentiable = {listed(inert)}")
            for slot in private:
                source.line(f"a{slot} = a{slot}.copy()")
            # A hook may move a saved tensor elsewhere, which its array must not undo.
            plain = listed(["sizes", *("None" if slot in self._kept else f"a{slot}" for slot in stage.saved)])
            whole = listed(["sizes", *(f"a{slot}" for slot in stage.saved)])
            source.line(f"if {source.call(_saving_hooks, 'True')}: ctx.arrays, ctx.hooked = {plain}, True")
            source.line(f"else: ctx.arrays = {whole}")
        source.line(f"return {listed([f't{slot}' for slot in self.outputs])}")
        return source.build()

    def _function(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        steps, needed_by, kept = self._steps, self._pruner.needed, self._kept

        def backward(ctx: Any, *cotangents: Any) -> Any:
            given = _given(cotangents)
            key, arrays, saved = (given, needed_by(given, ctx.next_functions)), ctx.arrays, ()
            if kept:
                try:
                    saved = ctx.saved_tensors
                except RuntimeError:
                    key, saved = self._despite_a_write(ctx, given)
                if ctx.hooked:
                    arrays = self._unpacked(arrays, saved)
                if not _keeps_graph():
                    ctx.arrays = None
            try:
                if forward_ad._current_level < 0 and not _is_transformed():
                    return (steps.get(key) or self._step(*key))(arrays, saved, cotangents)
            except StageError:
                pass  # a cotangent that NumPy can't read; any other error comes again below
            return pull_back_unusual(lambda plain: self._step(_given(plain), key[1])(arrays, saved, plain), cotangents)

        # A model may call `autograd.grad` in its forward, where Dynamo would trace this. It is what
        # `torch.compiler.disable` does, without a wrapper to run on each call.
        set_code_exec_strategy(backward.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"StagejitStage{self.compiled.stage.number}", (torch.autograd.Function,), methods)
        # These two skip Python layers that serve features which are not used here.
        function._backward_cls.apply, function._backward_cls.hooked = backward, False
        return super(torch.autograd.Function, function).apply

    def _unpacked(self, arrays: Sequence[Any], saved: Sequence[Any]) -> list[Any]:
        tensors = dict(zip(self._kept, saved))
        slots = [None, *self.compiled.stage.saved]
        return [x if tensors.get(slot) is None else tensors[slot].numpy(force=True) for slot, x in zip(slots, arrays)]

    def _despite_a_write(self, ctx: Any, given: tuple[Any, ...]) -> tuple[Any, Any]:
        """Like eager code, a partial pass fails only if it reads the tensor that was written to."""
        stage, needed = self.compiled.stage, exactly_needed(ctx.next_functions)
        if all(flag or not stage.requires_grad[slot] for slot, flag in zip(self.inputs, needed)):
            read: Any = self._kept
        else:
            variant = self._variant(given, needed)
            read = variant.take([*stage.saved, *[None] * len(given)]) if variant else ()
        packed = zip(self._kept, ctx._raw_saved_tensors)
        return (given, needed), [x.unpack() if slot in read else None for slot, x in packed]

    def _variant(self, given: tuple[Any, ...], needed: tuple[bool, ...]) -> Any:
        stage, (is_recorded, *flags) = self.compiled.stage, given
        count, wanted = len(stage.graph.inputs), dict(zip(self.inputs, needed))
        seeded = {slot - count: flag for slot, flag in zip(self.outputs, flags) if flag is not None}
        asked = tuple(wanted.get(slot, False) for slot in range(count))
        return self.compiled.variant((tuple(seeded), asked, (), tuple(seeded.values()) if is_recorded else None))

    def _step(self, given: tuple[Any, ...], needed: tuple[bool, ...]) -> Step:
        if (given, needed) not in self._steps:
            self._steps[given, needed] = self._new_step(given, needed)
        return self._steps[given, needed]

    def _new_step(self, given: tuple[Any, ...], needed: tuple[bool, ...]) -> Step:
        if (variant := self._variant(given, needed)) is None:
            return lambda *_: (None,) * (1 + len(self.inputs))
        saved = self.compiled.stage.saved
        arrays: list[Any] = [f"arrays[{position}]" for position in range(1, 1 + len(saved))]
        tensors = [f"saved[{self._kept.index(slot)}]" if given[0] and slot in self._kept else None for slot in saved]
        terms = [f"cotangents[{position}]" for position, flag in enumerate(given[1:]) if flag is not None]
        arrays, tensors = variant.take(arrays + [None] * len(terms)), variant.take(tensors + terms)
        following = HostedStage(variant.compiled, [x is not None for x in tensors], [x is not None for x in arrays])
        source = Source("step", "arrays, saved, cotangents")
        call = source.call(following.apply, listed(["arrays[0]", *filter(None, arrays)]), *filter(None, tensors))
        slots = [*tensors, *[None] * len(variant.compiled.stage.graph.outputs)]
        for slot, name in zip(following.outputs, source.unpack(call, len(following.outputs))):
            slots[slot] = name
        gradients = variant.give([*slots, None])
        source.line(f"return {listed(['None', *(str(gradients[slot]) for slot in self.inputs)])}")
        return source.build()
