"""Runs a step once in PyTorch, and makes of that run either a trace or the reason why it can't be replayed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from stagejit.closure.guards import Miss
from stagejit.holders import is_a, is_plain
from stagejit.interop.torch.fallback import LeftToPyTorchError, reason_of
from stagejit.interop.torch.records import Ref
from stagejit.interop.torch.step import schedulers
from stagejit.interop.torch.step.events import Number, Operation, OptimiserStep, Recording, Spent, Tracking, checked_at
from stagejit.interop.torch.step.guards import (
    active_mode,
    has_attributes,
    overlaps,
    settings,
    shares_memory,
    tensor_guard,
)
from stagejit.interop.torch.step.guide import Guide
from stagejit.interop.torch.step.interception import Interception, nodes_behind
from stagejit.interop.torch.step.optimisers import parameters_of, recording_steps, require_settings_kept
from stagejit.interop.torch.step.recorder import Recorder, users_line
from stagejit.interop.torch.step.returned import without_counts
from stagejit.interop.torch.step.scripts import interpreting_scripts
from stagejit.interop.torch.step.state import StepState
from stagejit.trees import argument_paths, flatten, is_changed


class Trace(NamedTuple):
    recording: Recording
    check_state: Callable[[], Miss | None]
    find_externals: Callable[[Sequence[Any]], Any]
    flags: list[tuple[Any, str, bool]]  # the boolean attributes that the step sets
    guide: Guide


class Refusal(NamedTuple):
    reason: str
    check_state: Callable[[], Miss | None]  # gives None if the Python state would lead down this path again
    may_be_initialising: bool  # whether the next call may well do better


def _is_bare(tensor: torch.Tensor) -> bool:
    """Whether it has nothing but its values, which are all that a replay gives a new tensor."""
    has_grad = (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None
    return not (has_grad or has_attributes(tensor) or type(tensor) is torch.nn.Parameter)


def _has_lost_a_tensor(result: torch.Tensor) -> bool:
    """Whether a node behind the result saves a tensor. A pass frees only those, and leaves other nodes usable."""
    return any(name.startswith("_raw_saved_") for node in nodes_behind([result], {}) for name in dir(type(node)))


class Tracing:
    """One run of a step.

    `strangers` has the tensors that earlier runs used although no guard leads to them, by `id`, and gains this run's.
    One that comes up again is held by compiled code, as a constant of TorchScript is, and counts as captured. One that
    doesn't was made by code that we couldn't see.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, strangers: dict[int, torch.Tensor], recorder: Recorder
    ) -> None:
        self._fn, self._call, self._strangers = fn, (args, kwargs), strangers
        self._leaves, self._tree = flatten(self._call)
        self._code = getattr(getattr(fn, "__func__", fn), "__code__", None)
        self._recorder = recorder
        self._interception = Interception(self._recorder, self._code)
        self.state = StepState(fn, args, kwargs, recorder.is_rehearsal)
        self._settings = settings()
        self._has_new_strangers = False

    def run(self) -> tuple[Any, Trace | Refusal]:
        recorder, state = self._recorder, self.state
        recorder.attempt(self._add_arguments)
        args, kwargs = self._call
        scheduling = schedulers.diverting_steps(partial(schedulers.record_step, recorder))
        with interpreting_scripts(recorder), scheduling, recording_steps(recorder), recorder, self._interception:
            result = state.run(partial(self._fn, *args, **kwargs))
        check = state.checker()
        change = state.lasting_change(check)
        reason = recorder.refusal or state.hazard() or change or self._problem_of(result)
        if reason:
            is_early = bool(change) or self._has_new_strangers or state.may_be_initialising()
            return without_counts(result), Refusal(reason, state.unchanged_part(), is_early)
        recording = recorder.recording
        recorder.guide.passes_run_python = recording.needs_engine is not None or state.passes_ran_python
        recorder.guide.finish([x for x in recording.results if not isinstance(x, Ref | Number | Spent)])
        for external in recording.externals.values():
            external.tensor = external.tensor if external.is_captured else None
        flags = [(fact.holder, fact.key, value) for fact, value in state.flags]
        find_externals = tensor_guard(recording, dict(state.tensors))
        return without_counts(result), Trace(recording, check, find_externals, flags, recorder.guide)

    def _add_arguments(self) -> None:
        for position, (leaf, path) in enumerate(zip(self._leaves, argument_paths(self._tree))):
            if isinstance(leaf, torch.Tensor):
                external = self._recorder.recording.externals[self._recorder.ref(leaf)]
                external.positions.append(position)
                external.path = path
                self._recorder.guide.shapes[position] = leaf.shape

    def _problem_of(self, result: Any) -> str | None:
        """Completes the recording, and gives the reason if it can't be replayed."""
        try:
            self._add_results(result)
            self._recorder.flush_grads()
            self._complete_externals()
            self._check_events()
            self._check_arrays()
            if is_changed(self._call, self._leaves, self._tree):
                raise LeftToPyTorchError("it changes a list or a dict that it was passed")
            if settings() != self._settings or active_mode():
                raise LeftToPyTorchError("it leaves one of PyTorch's settings changed")
        except Exception as error:
            line = f"{self._code.co_filename}:{self._code.co_firstlineno}: " if self._code else f"{users_line()}: "
            return line + reason_of(error)
        return self._late_check()

    def _add_results(self, result: Any) -> None:
        recorder, recording = self._recorder, self._recorder.recording
        leaves, recording.tree = flatten(result)
        numbers = {id(number): ref for number, ref in self._interception.numbers}
        if not numbers.keys() <= set(map(id, leaves)):
            raise LeftToPyTorchError("it computes with a tensor's item(); return the tensor instead")
        tensors = {recorder.ref(x): x for x in leaves if isinstance(x, torch.Tensor)}
        differentiable = self._add_differentiable(tensors)
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor):
                ref = recorder.ref(leaf)
                if recorder.is_borrowed(ref):
                    raise LeftToPyTorchError("it returns a tensor that shares its memory with an ndarray; clone() it")
                if ref not in recording.externals and not _is_bare(leaf):
                    raise LeftToPyTorchError("it returns a new Parameter, or a new tensor with a .grad or attributes")
                if not leaf.requires_grad or ref in recording.externals:
                    recording.results.append(ref)
                else:
                    recording.results.append(differentiable.get(ref) or Spent(ref))
            elif is_plain(leaf) or isinstance(leaf, torch.SymInt):
                recording.results.append(Number(numbers[id(leaf)]) if id(leaf) in numbers else leaf)
            else:
                raise LeftToPyTorchError(f"it returns a {type(leaf).__name__}; return tensors in tuples or dicts")

    def _add_differentiable(self, results: dict[Ref, torch.Tensor]) -> dict[Ref, Ref]:
        """Adds a copy of each result that can still be differentiated, which a replay puts on PyTorch's tape."""
        recorder, recording, spent = self._recorder, self._recorder.recording, self._interception.spent_nodes
        own = {ref: x for ref, x in results.items() if x.requires_grad and ref not in recording.externals}
        live = {ref: x for ref, x in own.items() if x.grad_fn not in spent}
        if not all(_has_lost_a_tensor(x) for ref, x in own.items() if ref not in live):
            raise LeftToPyTorchError("it returns a tensor that can be differentiated a second time; detach() it")
        if not live:
            return {}
        self._interception.check_nodes(live.values())
        if recorder.wrote_unversioned:
            recorder.needs_engine("it writes to .data")
        edges = {edge for node in nodes_behind(live.values(), {}) for edge in node.next_functions}
        storages = Counter(ref.storage for ref in {*results, *recording.externals})
        problems = [
            recording.needs_engine,
            any(x.is_leaf for x in live.values()) and "it returns a leaf that it made",
            any((x.grad_fn, x.output_nr) in edges for x in live.values()) and "one result is computed from another",
            any(storages[ref.storage] > 1 for ref in live) and "a result shares its memory with another tensor",
            any(isinstance(x, OptimiserStep) for x in recording.events) and "it steps an optimiser",
        ]
        if problem := next(filter(None, problems), None):
            raise LeftToPyTorchError(f"it returns a tensor that requires grad, and {problem}; detach() the tensor")
        copies = {}
        for ref in live:
            copies[ref] = copy = replace(ref, view_of=None)
            tracking = {ref: Tracking.COMPUTED}
            recording.events.append(Operation(torch.ops.aten.clone.default, (ref,), {}, copy, True, tracking=tracking))
        recording.differentiable = set(copies.values())
        return copies

    def _complete_externals(self) -> None:
        recording, found, strangers = self._recorder.recording, self.state.tensors, {}
        for ref, external in recording.externals.items():
            tensor = external.tensor
            if id(tensor) in found:
                external.is_captured, external.path = True, found[id(tensor)][1]
            elif external.grad_of and not external.positions:
                external.path = f"{recording.externals[external.grad_of[0]].path}.grad"
            elif not external.positions:
                external.is_captured, strangers[id(tensor)] = True, tensor
            *_, is_leaf, has_hooks, had_attributes, required_grad = external.description
            if (had_attributes or has_attributes(tensor)) and not external.is_captured:
                raise LeftToPyTorchError(f"{external.path} has attributes of its own; pass them as arguments")
            if has_hooks:
                raise LeftToPyTorchError(f"{external.path} has a hook")
            if self._recorder.describe(tensor)[:-1] != external.description[:-1]:
                raise LeftToPyTorchError(f"it changes the shape, history, hooks or attributes of {external.path}")
            if recording.differentiable and required_grad and not tensor.requires_grad:
                raise LeftToPyTorchError(f"it stops {external.path} from requiring grad")
            if not is_leaf and (self._recorder.has_passes or ref in recording.written):
                raise LeftToPyTorchError(f"{external.path} has a history on PyTorch's tape; detach() it")
            if tensor.is_neg() or tensor.is_conj():
                raise LeftToPyTorchError(f"{external.path} is a negated or a conjugated view")
            external.version_rise = tensor._version - external.version
            external.requires_grad = None if tensor.requires_grad == required_grad else tensor.requires_grad
        self._has_new_strangers = not strangers.keys() <= self._strangers.keys()
        self._strangers.clear()
        self._strangers.update(strangers)
        if self._has_new_strangers:
            raise LeftToPyTorchError("it uses a tensor that is neither captured nor the result of an operator")
        tensors = {ref: external.tensor for ref, external in recording.externals.items()}
        if not self._recorder.is_rehearsal and shares_memory(
            [tensors[ref] for ref in recording.written], list(tensors.values())
        ):
            raise LeftToPyTorchError("it writes to a tensor that shares its memory with another from outside the step")

    def _check_events(self) -> None:
        steps = [x for x in self._recorder.recording.events if isinstance(x, OptimiserStep)]
        for optimiser in {x.optimiser for x in steps}:
            require_settings_kept(self._recorder, optimiser)
        for scheduler in {x.scheduler for x in steps if x.scheduler}:
            schedulers.require_unread(scheduler, self.state.facts)
        if not all(
            map(self.state.has_found, [*(x.scheduler or x.optimiser for x in steps), *self._recorder.generators])
        ):
            raise LeftToPyTorchError("it makes an optimiser, a scheduler or a generator; make it outside the step")

    def _check_arrays(self) -> None:
        """An array's guard runs before a replay, so it can't notice what the replay itself writes to that memory."""
        recording = self._recorder.recording
        optimisers = {x.optimiser for x in recording.events if isinstance(x, OptimiserStep)}
        written = [recording.externals[ref].tensor for ref in recording.written]
        written += [x for optimiser in optimisers for x in parameters_of(optimiser)]
        for fact in self.state.facts:
            if is_a(fact.holder, np.ndarray) and not self._recorder.is_rehearsal and overlaps(fact.holder, written):
                raise LeftToPyTorchError(f"it writes to a tensor that shares its memory with {fact.path}")

    def _late_check(self) -> str | None:
        """A replay whose check fails has to be undone, which an optimiser's step can't be."""
        has_stepped = False
        for event in self._recorder.recording.events:
            has_stepped |= isinstance(event, OptimiserStep)
            if has_stepped and (line := checked_at(event)):
                return f"{line}: it depends on a tensor's values after the optimiser's step; return the tensor instead"
        return None
