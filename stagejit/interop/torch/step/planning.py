"""Divides a recording into compiled parts, and the operators that PyTorch runs between them.

Events join the open part for as long as they can be translated. An operator that can't runs before that part if it
doesn't depend on it, as a random draw usually doesn't, and otherwise ends it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.eager.dynamic import Formula
from stagejit.interop.torch.fallback import LeftToPyTorchError, reason_of
from stagejit.interop.torch.first_stage import FirstStage, first_stage
from stagejit.interop.torch.layouts import memory_order
from stagejit.interop.torch.operators import LOWERINGS
from stagejit.interop.torch.records import CPU, Ref
from stagejit.interop.torch.step.events import (
    Backward,
    Event,
    Operation,
    OptimiserStep,
    Recording,
    SetGrads,
    Tracking,
    ValueCheck,
    leaves_of,
    root_of,
)
from stagejit.interop.torch.step.translation import PartTranslation, TapesDifferError
from stagejit.ir.graph import Value, is_symbolic
from stagejit.stages.modes.nodes import CannotDeferError
from stagejit.stages.passes import remove_dead_code
from stagejit.stages.stage import Options, Stage
from stagejit.tracing.effects import Assumption
from stagejit.tracing.records import Input

aten = torch.ops.aten

_ALLOCATING = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
# From these orders on, PyTorch's formulas miss a term or treat a kink otherwise than ours (see docs/torch.md).
_ORDER_OF_DIFFERENCE = {
    **dict.fromkeys(["native_layer_norm.default", "native_batch_norm.default"], 3),
    **dict.fromkeys(["_weight_norm_interface.default", "_prelu_kernel.default", "pow.Tensor_Tensor"], 2),
    **dict.fromkeys(["std.correction", "std_mean.correction"], 2),
}
_PUTS = ("index_put.default", "index_copy.default", "scatter.src")  # in PyTorch, each value at a repeated index counts
_READING_ONLY_A_LAYOUT = (aten.rand_like.default, aten.randn_like.default, aten.randint_like.default)


class PartSizes(NamedTuple):
    """What a part needs of the sizes that vary, each as an expression in PyTorch's symbols."""

    symbols: list[Any]  # for each of our own symbols
    examples: tuple[int, ...]  # their values in the recorded call, or nothing if the stage doesn't take them
    numbers: list[Any]
    assumptions: list[Assumption]


@dataclass(eq=False)
class Part:
    """One native call. Its results are the checked values, then the `made` roots, then the `written` ones."""

    compiled: CompiledStage
    inputs: list[Ref | Formula]
    checks: list[ValueCheck]
    made: list[Ref]  # each comes with its axes in the order of its strides
    written: list[Ref]  # the roots from before the part that it writes to
    modes: tuple[str, ...]
    sizes: PartSizes
    on_tape: FirstStage | None = None  # how to run it as a node of PyTorch's tape, if its results are differentiable


class Allocation(NamedTuple):
    ref: Ref


class InPyTorch(NamedTuple):
    operation: Operation
    reason: str


Step = Part | Allocation | InPyTorch | ValueCheck | SetGrads | OptimiserStep


class Plan(NamedTuple):
    steps: list[Step]
    gradients: set[Ref]  # these count as roots
    compiled_count: int  # how many of the recorded operators the parts stand for
    needs_engine: str | None  # why the backward passes are PyTorch's, if there are any


def plan(recording: Recording) -> Plan:
    """Takes the backward passes by our own rules if it can, and otherwise as PyTorch's engine ran them."""
    reason = recording.needs_engine or _other_formula(recording)
    for may_defer in (True, False) if reason is None else ():
        try:
            return _Planner(recording, None, may_defer).plan()
        except CannotDeferError:
            continue
        except Exception as error:
            reason = str(error) if isinstance(error, TapesDifferError) else reason_of(error)
            break
    if recording.differentiable:
        raise LeftToPyTorchError(f"it returns a tensor that requires grad, and {reason}")
    return _Planner(recording, reason or "a derivative couldn't be deferred", False).plan()


def _other_formula(recording: Recording) -> str | None:
    """Names an operator for which our derivative may have another value than PyTorch's, at an order that is taken."""
    order = recording.highest_order
    for each in recording.events:
        if isinstance(each, Operation) and not each.is_in_backward and set(each.tracking.values()) - {Tracking.NONE}:
            name = str(each.op).removeprefix("aten.").replace("_.", ".")
            if name in _PUTS and (name != "index_put.default" or not any(each.args[3:])):
                values = [*leaves_of(each.args[1:], Ref)][-1]
                differs = each.tracking[values] is not Tracking.NONE
            elif name == "pow.Tensor_Tensor" and each.tracking[each.args[1]] is Tracking.NONE:
                differs = False  # only the mixed derivative does
            else:
                differs = order >= _ORDER_OF_DIFFERENCE.get(name, math.inf)
            if differs:
                return f"our derivative of {each.op} at {each.line} may differ from PyTorch's"
    return None


def _refs_of(event: Event) -> list[Ref]:
    if isinstance(event, Operation):
        return [] if event.is_view else event.operands
    return [*leaves_of(event, Ref), *(event.tracking if isinstance(event, Backward) else ())]


class _Planner:
    def __init__(self, recording: Recording, needs_engine: str | None, may_defer: bool) -> None:
        self._recording, self._needs_engine, self._may_defer = recording, needs_engine, may_defer
        self._events, self._gradients, self._count = list(recording.events), set[Ref](), 0
        if needs_engine:
            self._events = [x for x in self._events if not isinstance(x, Backward)]
        else:
            self._drop_engine_operations()
        self._last_pass = max((at for at, x in enumerate(self._events) if isinstance(x, Backward)), default=-1)
        self._last_pass = len(self._events) if recording.differentiable else self._last_pass
        uses = [*map(_refs_of, self._events), list(leaves_of(recording.results, Ref))]
        self._last_use = {root_of(ref, self._gradients): at for at, refs in enumerate(uses) for ref in refs}
        for grad in [x for each in self._events if isinstance(each, SetGrads) for x in each.grads.values() if x]:
            self._last_use[root_of(grad, self._gradients)] = len(uses)  # the user can see it from then on
        self._steps: list[Step] = []
        self._blanks: set[Ref] = set()
        self._targets = {x.target for each in self._events if isinstance(each, Backward) for x in each.gradients}
        self._part = self._new_part()

    def _new_part(self) -> PartTranslation:
        sources = self._recording.externals if self._recording.differentiable else ()
        return PartTranslation(self._gradients, self._targets, self._blanks, sources, self._may_defer)

    def _drop_engine_operations(self) -> None:
        dropped = [x for x in self._events if isinstance(x, Operation) and x.is_in_backward]
        made = {ref for x in dropped for ref in leaves_of(x.result, Ref) if ref not in x.written}
        passes = [x for x in self._events if isinstance(x, Backward)]
        self._gradients = {x.result for each in passes for x in each.gradients if not x.is_added} & made
        self._events = [x for x in self._events if not (isinstance(x, Operation) and x.is_in_backward)]
        self._count = sum(not x.is_view for x in dropped)

    def plan(self) -> Plan:
        for at, event in enumerate(self._events):
            if isinstance(event, Operation):
                self._add_operation(event, at)
            elif isinstance(event, Backward):
                with self._part.running():
                    self._part.add_backward(event, self._gradients)
            elif isinstance(event, ValueCheck) and self._part.root(event.ref) in self._changed_by_part():
                self._add_check(event, at)
            elif isinstance(event, ValueCheck):
                self._allocate([event.ref])
                self._steps.append(event)
            else:
                self._close(at)
                self._allocate(_refs_of(event))
                self._steps.append(event)
        self._close(len(self._events))
        self._allocate(list(leaves_of(self._recording.results, Ref)))
        return Plan(self._steps, self._gradients, self._count, self._needs_engine)

    def _changed_by_part(self) -> set[Ref]:
        return {*self._part.made, *self._part.written}

    def _add_check(self, check: ValueCheck, at: int) -> None:
        if self._part.can_reach(check.ref):
            with self._part.running():
                self._part.add_check(check)
        else:
            self._close(at)
            self._steps.append(check)

    def _add_operation(self, operation: Operation, at: int) -> None:
        part, is_tracked = self._part, at < self._last_pass
        if operation.is_view:  # otherwise a view is taken where it is first used
            refs = [*operation.operands, *leaves_of(operation.result, Ref)]
            if is_tracked and all(map(part.can_reach, refs)) and part.root(refs[0]) not in self._blanks:
                with part.running():
                    part.apply(operation, True)
            if "as_strided" in operation.op.__name__ and part.root(refs[0]) in self._gradients:
                raise TapesDifferError("it depends on how a gradient is laid out")
        elif operation.op.__name__.partition(".")[0] in _ALLOCATING and operation.op.namespace == "aten":
            self._blanks.add(operation.result)
        elif reason := self._translate(operation, is_tracked):
            self._leave_to_pytorch(operation, reason, at)

    def _translate(self, operation: Operation, is_tracked: bool) -> str | None:
        """Adds the operator to the open part, or gives the reason why it can't."""
        if operation.generator is not None:
            return "it draws from PyTorch's generator"
        if operation.op not in LOWERINGS:
            return "it is not supported"
        if not all(map(self._part.can_reach, [*operation.operands, *leaves_of(operation.result, Ref)])):
            return "it uses a view or a dtype that is not supported"
        try:
            with self._part.running():
                self._part.apply(operation, is_tracked)
        except LeftToPyTorchError as error:
            return str(error)
        return None

    def _leave_to_pytorch(self, operation: Operation, reason: str, at: int) -> None:
        part = self._part
        if operation.op in _READING_ONLY_A_LAYOUT:
            self._blanks.add(layout := replace(operation.args[0], view_of=None))
            operation = replace(operation, args=(layout, *operation.args[1:]), tracking={})
        is_differentiable = any(x.is_differentiable for x in [*leaves_of(operation.result, Ref), *operation.written])
        if at < self._last_pass and is_differentiable and set(operation.tracking.values()) - {Tracking.NONE}:
            raise TapesDifferError(
                f"a gradient passes through {operation.op} at {operation.line}, which runs in PyTorch"
            )
        reads, writes = (set(map(part.root, refs)) for refs in (operation.operands, operation.written))
        if reads & self._changed_by_part() or not writes.isdisjoint(part.refs):
            self._close(at)
        self._allocate(operation.operands)
        self._steps.append(InPyTorch(operation, reason))

    def _allocate(self, refs: list[Ref]) -> None:
        for root in map(self._part.root, refs):
            if root in self._blanks:
                self._blanks.remove(root)
                self._steps.append(Allocation(root))

    def _close(self, at: int) -> None:
        """Ends the open part before the event at this position."""
        part, self._part = self._part, self._new_part()
        self._count += part.operator_count

        def is_needed(ref: Ref) -> bool:
            return ref in self._recording.externals or self._last_use.get(ref, -1) >= at

        made = list(filter(is_needed, part.made))
        written = [ref for ref in part.written if ref not in part.made and is_needed(ref)]
        differentiable = self._recording.differentiable
        with part.running():
            tensors = {x: part.tensors[x].transpose(memory_order(x.shape, x.strides)) for x in made}
            tensors |= {ref: part.tensors[ref] for ref in written}
            outputs = {replace(check.ref): value for check, value in part.checks}
            outputs |= {ref: part.value_of(x if ref in differentiable else x.detach()) for ref, x in tensors.items()}
        if not outputs:
            return
        on_tape = None
        if differentiable.isdisjoint(made):
            compiled, inputs = _plain_stage(part, list(outputs.values()))
        else:
            # Eager code saves most parameters for its backward pass. Any other tensor may be written to before that.
            parameters = {ref.storage for ref, x in self._recording.externals.items() if x.description.is_parameter}
            exposed = {ref.storage for ref in (*part.refs, *outputs)}
            on_tape = first_stage(part, outputs, parameters, exposed, Options(backend="cpu"), CPU)
            compiled, inputs = on_tape.usual.convention.compiled, on_tape.inputs
        sources: list[Any] = [x.formula if x.operand is None else part.refs[x.operand] for x in inputs]
        examples = tuple(part.sizes) if is_symbolic(compiled.stage.graph) else ()
        sizes = PartSizes(part.symbols, examples, part.numbers, part.assumptions)
        checks = [check for check, _ in part.checks]
        self._steps.append(Part(compiled, sources, checks, made, written, part.modes, sizes, on_tape))


def _plain_stage(part: PartTranslation, outputs: list[Value]) -> tuple[CompiledStage, list[Input]]:
    """A stage from which no other is derived, and the inputs that it reads."""
    graph = remove_dead_code(part.graph(outputs))
    used = {*graph.outputs, *(operand for node in graph.nodes for operand in node.operands)}
    inputs = {value: given for value, given in zip(graph.inputs, part.inputs, strict=True) if value in used}
    stage = Stage(replace(graph, inputs=tuple(inputs)), [False] * len(inputs), Options(nderivs=0, backend="cpu"))
    return CompiledStage(stage), list(inputs.values())
