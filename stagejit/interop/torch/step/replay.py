"""Generates the function that runs a plan on a call's tensors, and leaves its effects as the step would.

A check of a tensor's values may fail halfway, and an operator may raise. So until the last of those, each effect is
entered in an `Undo`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from stagejit.backends.cpu.executable import CpuExecutable
from stagejit.closure.formulas import Formulas
from stagejit.closure.guards import Miss, miss_if
from stagejit.holders import put_attribute
from stagejit.interop.torch.first_stage import FirstStage
from stagejit.interop.torch.layouts import as_operand, as_result, has_strides, memory_order
from stagejit.interop.torch.records import SYMBOLIC, Ref
from stagejit.interop.torch.step import optimisers
from stagejit.interop.torch.step.events import (
    Number,
    OptimiserStep,
    Recording,
    SetGrads,
    Spent,
    ValueCheck,
    leaves_of,
    root_of,
)
from stagejit.interop.torch.step.planning import Allocation, InPyTorch, Part, Plan, Step
from stagejit.interop.torch.step.recorder import content_of
from stagejit.ops.movement import inverse
from stagejit.source import Source, listed
from stagejit.trees import unflatten

SIZE_FROM_DATA_CHANGED = "a size that depends on data changed"


class Undo:
    """What a replay has changed so far. Once `is_possible` is false, it has changed something that isn't listed."""

    def __init__(self) -> None:
        self.is_possible = True
        self._restorers: list[tuple[Callable[[Any], Any], Any]] = []

    def save_tensor(self, tensor: torch.Tensor) -> None:
        self._restorers.append((tensor.copy_, tensor.clone()))

    def save_generator(self, generator: torch.Generator) -> None:
        self._restorers.append((generator.set_state, generator.get_state()))

    def start_gradient(self, tensor: torch.Tensor) -> None:
        self._restorers.append((tensor.requires_grad_, False))
        tensor.requires_grad_()

    def restore(self) -> None:
        for restore, saved in self._restorers:
            restore(saved)


class _Freed(torch.autograd.Function):
    """Returns a tensor that requires grad, and that can't be differentiated since its graph has been freed."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        raise RuntimeError("Trying to backward through the graph a second time: the compiled step has freed it")


_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def _laid_out(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The tensor with the recorded strides, on which the views that follow rely."""
    return tensor if has_strides(tensor, strides) else _allocated(tensor.shape, strides, tensor.dtype).copy_(tensor)


def _allocated(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype)


def _tensors_in(result: Any) -> list[torch.Tensor]:
    return list(leaves_of(result, torch.Tensor))


def _permuted(source: Source, tensor: str, ref: Ref) -> str:
    """A stage returns contiguous arrays, so a root with other strides is computed transposed, and permuted back."""
    order, tensor = memory_order(ref.shape, ref.strides), as_result(source, tensor, ref)
    return tensor if order == sorted(order) else f"{tensor}.permute({inverse(order)})"


def _finds_sizes(step: Step) -> bool:
    return isinstance(step, InPyTorch) and bool(step.operation.late_sizes)


class ReplayWriter:
    """Writes `replay(externals, sizes, undo)`, which gives the step's result or a `Miss`."""

    def __init__(self, recording: Recording, plan: Plan, flags: Sequence[tuple[Any, str, bool]]) -> None:
        self._recording, self._plan, self._flags = recording, plan, flags
        self._source = Source("replay", "tensors, sizes, undo")
        self._given = dict(zip(recording.externals, self._source.unpack("tensors", len(recording.externals))))
        self._names: dict[Ref, str] = {}  # the variable of each tensor so far, none of which requires grad
        self._arrays: dict[Ref, str] = {}
        self._saved: set[Any] = set()
        self._computed: dict[Part, list[str]] = {}  # each part's sizes, and then its inputs that are formulas
        self._may_fail = False

    def function(self) -> Callable[..., Any]:
        source, steps = self._source, self._plan.steps
        self._write_known_sizes(steps)
        undoable = list(takewhile(lambda step: not isinstance(step, SetGrads | OptimiserStep), steps))
        last = max((at for at, x in enumerate(undoable) if isinstance(x, Part | InPyTorch | ValueCheck)), default=-1)
        for at, step in enumerate(steps):
            self._may_fail = at < last or (at == last and not isinstance(step, Part))  # a part writes after it has run
            self._write(step)
            if _finds_sizes(step):
                self._write_known_sizes(steps[at + 1 :])
        source.line("undo.is_possible = False")
        externals = self._recording.externals
        if risen := [self._given[ref] for ref, x in externals.items() for _ in range(x.version_rise)]:
            source.line(source.call(torch.autograd.graph.increment_version, listed(risen)))
        for ref, external in externals.items():
            if external.requires_grad is not None:
                source.line(f"{self._given[ref]}.requires_grad_({external.requires_grad})")
        for holder, name, value in self._flags:
            source.line(source.call(put_attribute, source.constant(holder), repr(name), repr(value)))
        results = {id(x): source.assign(self._result(x)) for x in self._recording.results}
        leaves = listed([results[id(x)] for x in self._recording.results])
        source.line(f"return {source.call(unflatten, source.constant(self._recording.tree), f'iter({leaves})')}")
        return source.build()

    def _result(self, result: Any) -> str:
        if isinstance(result, Number):
            return f"{self._tensor(result.ref)}.item()"
        if isinstance(result, Spent):
            return self._source.call(_Freed.apply, self._tensor(result.ref), self._source.constant(_ANCHOR))
        if isinstance(result, torch.SymInt):
            return self._expression(result)
        return self._visible(result) if isinstance(result, Ref) else self._source.constant(result)

    def _write(self, step: Step) -> None:
        source = self._source
        if isinstance(step, Part):
            self._write_part(step)
        elif isinstance(step, InPyTorch):
            self._write_operation(step)
        elif isinstance(step, Allocation):
            self._names[step.ref] = source.assign(source.call(_allocated, *self._layout(step.ref)))
        elif isinstance(step, ValueCheck):
            self._write_check(step, source.call(content_of, self._tensor(step.ref)))
        elif isinstance(step, SetGrads):
            source.line("undo.is_possible = False")
            for owner, grad in step.grads.items():
                source.line(f"{self._given[owner]}.grad = {grad and self._visible(grad)}")
        else:
            assert isinstance(step, OptimiserStep)
            source.line("undo.is_possible = False")
            if step.scheduler:
                source.line(f"{source.constant(step.scheduler)}.step()")
            else:
                source.line(source.call(optimisers.step, source.constant(step.optimiser)))

    # Values

    def _visible(self, ref: Ref) -> str:
        """The tensor as the user gets it, which for an external is the very object."""
        if ref in self._given:
            return self._given[ref]
        if ref.view_of is None or root_of(ref, self._plan.gradients) not in self._recording.written:
            return self._tensor(ref)
        # The view is taken again, since one of `.data` wouldn't share the external's version counter.
        view, base = ref.view_of, ref.view_of.args[0]
        taken = self._call(view, f"{self._visible(base)}.detach()")
        return taken if view.result is ref else f"{taken}[{list(view.result).index(ref)}]"

    def _tensor(self, ref: Ref) -> str:
        source = self._source
        if ref in self._names:
            pass
        elif ref in self._given:  # a write through `.data` raises no version counter; they are all raised at the end
            self._names[ref] = source.assign(
                self._given[ref] + (".data" if ref in self._recording.written else ".detach()")
            )
        elif ref in self._arrays:
            self._names[ref] = source.assign(
                _permuted(source, source.call(torch.from_numpy, self._arrays.pop(ref)), ref)
            )
        else:
            assert ref.view_of is not None and ref not in self._plan.gradients
            self._bind(ref.view_of.result, source.assign(self._call(ref.view_of)))
        return self._names[ref]

    def _array(self, root: Ref) -> str:
        order = memory_order(root.shape, root.strides)
        if root in self._arrays and order == sorted(order):
            return self._arrays[root]
        return f"{as_operand(self._source, self._tensor(root), root)}.numpy()"

    def _bind(self, value: Any, expression: str) -> None:
        if isinstance(value, Ref):
            self._names.setdefault(value, expression)
        elif isinstance(value, tuple | list):
            for position, item in enumerate(value):
                self._bind(item, f"{expression}[{position}]")

    def _expression(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._expression, value))}]"
        if isinstance(value, SYMBOLIC):
            return self._evaluated(value.node.expr, value.node.pytype)
        return self._tensor(value) if isinstance(value, Ref) else self._source.constant(value)

    def _evaluated(self, expression: Any, kind: type) -> str:
        return self._source.call(kind, self._source.call(self._recording.sizes.evaluator(expression), "*sizes"))

    def _layout(self, ref: Ref) -> list[str]:
        return [*map(self._expression, (ref.shape, ref.strides, ref.dtype))]

    def _call(self, call: Any, first: str | None = None) -> str:
        """`first` replaces the first argument."""
        given = [first, *map(self._expression, call.args[1:])] if first else map(self._expression, call.args)
        named = [f"{key}={self._expression(x)}" for key, x in call.kwargs.items()]
        return self._source.call(call.op, *given, *named)

    # Steps

    def _before_writing(self, refs: Sequence[Ref]) -> None:
        for root in [root_of(ref, self._plan.gradients) for ref in refs]:
            if root in self._given and root not in self._saved:
                self._saved.add(root)
                save = f"undo.save_tensor({self._tensor(root)})"
                self._source.line(save if self._may_fail else "undo.is_possible = False")

    def _write_known_sizes(self, steps: Sequence[Step]) -> None:
        """A miss must come while the call can be undone, so each part's sizes are checked as soon as they are known."""
        for step in takewhile(lambda step: not _finds_sizes(step), steps):
            if isinstance(step, Part):
                self._write_sizes(step)

    def _write_sizes(self, part: Part) -> None:
        """Computes and checks all that a part needs of the sizes."""
        source, reason = self._source, "a size is outside the compiled range"
        formulas = Formulas(source, Miss(reason))
        names = [f"n{number}" for number in range(len(part.sizes.symbols))]
        for name, symbol in zip(names, part.sizes.symbols):
            source.line(f"{name} = {self._evaluated(symbol, int)}")
            miss_if(source, f"{name} < 2", reason)
        formulas.numbers = {at: source.assign(self._expression(x)) for at, x in enumerate(part.sizes.numbers)}
        for assumption in part.sizes.assumptions:
            miss_if(source, f"{'not ' * assumption.holds}{formulas.name(assumption.formula)}", reason)
        arrays = [formulas.name(x) for x in part.inputs if not isinstance(x, Ref)]
        self._computed[part] = [source.assign(listed(names if part.sizes.examples else [])), *arrays]

    def _write_check(self, check: ValueCheck, content: str) -> None:
        differs = f"{content} != {self._source.constant(check.expected)}"
        miss_if(self._source, differs, f"{check.line}: a value that Python reads from a tensor changed")

    def _write_part(self, part: Part) -> None:
        source, stage = self._source, part.compiled.stage
        if part.on_tape:
            return self._write_part_on_tape(part, part.on_tape)
        if isinstance(executable := part.compiled.built(), CpuExecutable):
            executable.plan()  # so that a failure to compile comes before any effect
        sizes, *arrays = self._computed[part]
        inputs = [source.assign(self._array(x)) if isinstance(x, Ref) else arrays.pop(0) for x in part.inputs]
        slots = [
            *inputs,
            *source.unpack(source.call(executable.run, *inputs, f"sizes={sizes}"), len(stage.graph.outputs)),
        ]
        # Each result needs memory of its own, even if the stage found it equal to an input or to another result.
        results = [
            source.assign(source.call(np.array, slots[slot], "order='C'"))
            if slot < len(inputs) or slot in stage.results[:at]
            else slots[slot]
            for at, slot in enumerate(stage.results)
        ]
        for check in part.checks:
            self._write_check(check, f"{results.pop(0)}.tobytes()")
        self._arrays.update(zip(part.made, results))
        self._before_writing(part.written)
        for ref, array in zip(part.written, results[len(part.made) :]):
            source.line(f"{self._array(ref)}[...] = {array}")

    def _write_part_on_tape(self, part: Part, first: FirstStage) -> None:
        source, convention = self._source, first.usual.convention
        refs = [(x, given.requires_grad) for x, given in zip(part.inputs, first.inputs) if isinstance(x, Ref)]
        for ref in [ref for ref, flag in refs if flag and self._recording.externals[ref].requires_grad]:
            source.line(f"undo.start_gradient({self._given[ref]})")
        tensors = [as_operand(source, self._given[ref] if flag else self._tensor(ref), ref) for ref, flag in refs]
        name = source.assign(source.call(first.usual.apply, listed(self._computed[part]), *tensors))
        named = dict(zip(convention.tensor_inputs, tensors))
        named |= {slot: f"{name}[{at}]" for at, slot in enumerate(convention.tensor_outputs)}
        results = [
            source.assign(f"{named[slot]}.clone(memory_format={source.constant(torch.contiguous_format)})")
            if slot in convention.tensor_inputs or slot in first.results[:at]
            else named[slot]
            for at, slot in enumerate(first.results)
        ]
        for check in part.checks:
            self._write_check(check, source.call(content_of, results.pop(0)))
        self._names |= {ref: source.assign(_permuted(source, result, ref)) for ref, result in zip(part.made, results)}
        self._before_writing(part.written)
        for ref, result in zip(part.written, results[len(part.made) :]):
            source.line(f"{self._tensor(ref)}.copy_({as_result(source, result, ref)})")

    def _write_operation(self, step: InPyTorch) -> None:
        source, operation = self._source, step.operation
        if operation.generator is not None and operation.generator._cdata not in self._saved:
            self._saved.add(operation.generator._cdata)
            source.line(f"undo.save_generator({source.constant(operation.generator)})")
        self._before_writing(operation.written)
        name = source.assign(self._call(operation))
        for number, position, axis in operation.late_sizes:
            size = f"{source.call(_tensors_in, name)}[{position}].shape[{axis}]"
            is_served = source.call(self._recording.sizes.bind, "sizes", str(number), size)
            miss_if(source, f"not {is_served}", f"{operation.line}: {SIZE_FROM_DATA_CHANGED}")
        self._take_results(operation.result, name, operation.line)

    def _take_results(self, recorded: Any, name: str, line: str) -> None:
        """Binds an operator's results. Native code trusts their sizes, so those are checked for every operator."""
        source = self._source
        if isinstance(recorded, tuple | list):
            for position, item in enumerate(recorded):
                self._take_results(item, f"{name}[{position}]", line)
        elif isinstance(recorded, Ref):
            differs = f"{name}.shape != tuple({self._expression(recorded.shape)})"
            miss_if(source, differs, f"{line}: {SIZE_FROM_DATA_CHANGED}")
            if recorded not in self._names:
                self._names[recorded] = source.assign(source.call(_laid_out, name, self._expression(recorded.strides)))
        elif recorded is not None:
            miss_if(source, f"{name} != {source.constant(recorded)}", f"{line}: a value that depends on data changed")
