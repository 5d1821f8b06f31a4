"""The Python state that a step reads, found by the same search as for `sj.compile` (`closure/captured/`).

Three things differ. A tensor is an input, so only its identity is guarded here. The step really runs while it is
watched, so only a rehearsal is ever stopped. And a replay must leave all state as the step would, so logs and counters
are guarded like anything else: a step that changes one fails its own guards, and isn't replayed.
"""

from __future__ import annotations

import dis
import io
import sys
from collections.abc import Callable, Iterable
from contextlib import _GeneratorContextManager
from dataclasses import Field
from enum import Enum
from functools import partial
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch

from stagejit.closure.captured.bytecode import Chain, Use, call_in_progress, steps_of
from stagejit.closure.captured.facts import Fact, Link
from stagejit.closure.captured.findings import Findings
from stagejit.closure.captured.frames import author_of_frame, is_side_task
from stagejit.closure.captured.hazards import USE_OUR_GENERATOR, UnguardableError
from stagejit.closure.captured.libraries import Author, author_of_module
from stagejit.closure.captured.observer import Observer
from stagejit.closure.captured.search import Policy
from stagejit.closure.captured.state import CapturedState
from stagejit.closure.captured.watching import CannotWatchError, run_watched
from stagejit.closure.guards import Miss
from stagejit.holders import ABSENT, closure_cells, is_a
from stagejit.interop.torch.records import SYMBOLIC
from stagejit.interop.torch.step import optimisers, schedulers
from stagejit.interop.torch.step.events import leaves_of
from stagejit.interop.torch.step.recorder import users_line
from stagejit.source import Source
from stagejit.trees import argument_paths, flatten

# PyTorch's functions that read what isn't guarded, since `_TorchPolicy` has adopted the object that holds it.
_READING_ADOPTED = {
    **dict.fromkeys(
        ["Optimizer.state_dict", "Optimizer.load_state_dict", "Optimizer.__getstate__"],
        "it copies an optimiser's state; do that outside the step",
    ),
    **dict.fromkeys(
        ["LRScheduler.get_last_lr", "LRScheduler.state_dict", "LRScheduler.load_state_dict"],
        "it reads or sets a scheduler's state; do that outside the step",
    ),
    "Interpreter.run": "it interprets an FX graph; call its GraphModule instead",
}
# TorchScript runs these without calling an operator.
_UNSEEN_IN_SCRIPTS = ("prim::tolist", "prim::Print", "prim::SetAttr", "aten::manual_seed", "prim::grad", "prim::fork")
# These only describe code that has been generated from them. That code is watched when it runs.
_DEFINITIONS = (torch.fx.Graph, Field, torch.dtype, type(vars(Chain)["name"]))
# A rehearsal's symbolic size is no `int` and prints as a name, and its fake tensors have a class of their own.
_SEES_A_STAND_IN = "it asks for the hash, the identity, the class or the text of a size, or for a tensor's exact class"
_SYMBOLS_AS_TEXT = ("SymInt.__repr__", "SymFloat.__repr__", "SymBool.__repr__")
_NUMBER_CLASSES = {"int", "float", "bool", "Integral", "Real", "Number"}
# A replay calls an operator again, so nothing that the operator holds needs a guard.
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.library.CustomOpDef)
_TREE_EXTENSIONS = ("optree", "optree._C", "tree._tree")  # these only take containers apart and put them together
_SCRIPTS = (torch.jit.ScriptModule, torch.jit.ScriptFunction, torch.ScriptMethod)


def _script_attributes(module: Any) -> list[Any]:
    return [value for _, value in torch._C._jit_debug_module_iterators(module)["named_attributes_r"]]


def _script_summary(module: Any) -> Any:
    """A scripted module keeps its attributes, and those of its children, in C++."""
    return list(map(_attribute_summary, _script_attributes(module)))


def _attribute_summary(value: Any) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, torch.Tensor):
        return id(value)
    if isinstance(value, torch.ScriptObject):  # each read gives another Python object, whose hash is the C++ address
        return hash(value)
    if isinstance(value, list | tuple | dict):
        return list(map(_attribute_summary, value.items() if isinstance(value, dict) else value))
    if hasattr(value, "__dict__") and not isinstance(value, Enum):  # a new copy of an instance of a scripted class
        return _attribute_summary(vars(value))
    return repr(value)


class _TorchPolicy(Policy):
    guards_writes = True

    def __init__(self) -> None:
        self.tensors: dict[int, tuple[torch.Tensor, str]] = {}  # by `id`, each with its path
        self.objects: list[Any] = []  # the optimisers, the schedulers and the generators

    def adopts(self, value: Any, path: str, findings: Findings) -> bool:
        if is_a(value, torch.Tensor):
            self.tensors[id(value)] = value, path
            findings.guard_attribute_names(value, path)  # the step may ask for one that is added later
        elif is_a(value, torch.Generator):
            self.objects.append(value)
        elif optimisers.is_stock(value):
            self.objects.append(value)
            findings.guard_content(value, optimisers.summary_of, path)
            self._add_tensors(optimisers.parameters_of(value), f"a parameter of {path}")
        elif schedulers.is_stock(value):
            self.objects.append(value)
            self._adopt_scheduler(value, path, findings)
        elif is_a(value, _SCRIPTS):
            self._adopt_script(value, path, findings)
        elif is_a(value, _GeneratorContextManager) and "func" in vars(value):
            # As a decorator it makes a new generator for each call, and never takes from the one that it holds.
            for name in ("func", "args", "kwds"):
                findings.guard_value(value, Link.ATTRIBUTE, name, path)
        else:
            return is_a(value, _DEFINITIONS + _OPERATORS)
        return True

    def hides_private_attributes(self, value: Any) -> bool:
        """Libraries tag parameters and optimisers with private attributes of their own."""
        return not (is_a(value, torch.Tensor) or optimisers.is_stock(value) or schedulers.is_stock(value))

    def _add_tensors(self, values: Any, path: str) -> None:
        for tensor in leaves_of(values, torch.Tensor):
            self.tensors.setdefault(id(tensor), (tensor, path))

    def _adopt_scheduler(self, scheduler: Any, path: str, findings: Findings) -> None:
        """Notes how its step finds the state that it changes, since code that runs after it may read that state."""
        findings.guard_value(scheduler, Link.ATTRIBUTE, "optimizer", f"{path}.optimizer")
        for group in scheduler.optimizer.param_groups:
            findings.originals.items(group)
        for part in getattr(scheduler, "_schedulers", ()):
            findings.guard_inside(part, f"a part of {path}")

    def _adopt_script(self, script: Any, path: str, findings: Findings) -> None:
        methods = [script]
        if is_a(script, torch.jit.ScriptModule):
            methods = [script._c._get_method(name) for name in script._c._method_names()]
            for name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
                findings.guard_value(script, Link.ATTRIBUTE, name, f"{path}.{name}")
        if not is_a(script, torch.jit.ScriptFunction):
            module = script.owner if is_a(script, torch.ScriptMethod) else script._c
            findings.guard_content(module, _script_summary, path)
            self._add_tensors(_script_attributes(module), f"an attribute of {path}")
        for graph in [method.inlined_graph for method in methods]:
            if kind := next((kind for kind in _UNSEEN_IN_SCRIPTS if graph.findNode(kind)), None):
                raise UnguardableError(f"it can reach {path}, whose TorchScript uses {kind}")


def _names_stored(code: CodeType, *kinds: str) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname in kinds]


def _writes_a_file(builtin: BuiltinFunctionType) -> bool:
    is_file = is_a(builtin.__self__, io.IOBase) and not is_a(builtin.__self__, io.StringIO | io.BytesIO)
    return is_file and builtin.__name__ in ("write", "writelines")


def _may_test_a_size(frame: FrameType) -> bool:
    """Whether the `isinstance` that the user's frame is calling may ask if a symbolic size is a number."""
    if author_of_frame(frame) is not Author.USER:
        return False
    names = {step.value for step in call_in_progress(frame.f_code, frame.f_lasti) if type(step.value) is str}
    if names.isdisjoint(_NUMBER_CLASSES):
        return False
    variables = [frame.f_locals.get(name) for name in names]
    return bool(names & {"shape", "size", "numel"} or list(leaves_of(variables, SYMBOLIC)))


def _line_of_exact_test(code: CodeType) -> int | None:
    """A line such as `type(x) is Tensor`. Python doesn't report a call of `type`, so it is found in the bytecode."""
    steps = steps_of(code)
    lines = {step.line for step in steps if (step.name, step.value) == ("LOAD_GLOBAL", "type")}
    return next((step.line for step in steps if step.line in lines and step.value in ("Tensor", "int")), None)


def _line_of_identity_test(code: CodeType) -> int | None:
    """A line such as `len(x) is len(y)`. One that compares with None or a boolean gets the right answer."""
    steps = steps_of(code)
    lines = {step.line for step in steps if step.value in ("shape", "size", "numel", "len")}
    tests = [(before, step) for before, step in pairwise(steps) if step.name == "IS_OP" and step.line in lines]
    return next((step.line for before, step in tests if before.name != "LOAD_CONST" or type(before.value) is int), None)


class _StepObserver(Observer):
    def __init__(self, policy: Policy, is_rehearsal: bool) -> None:
        super().__init__(policy)
        self._is_rehearsal = is_rehearsal
        self.passes_ran_python = False

    def _entered_users(self, frame: FrameType) -> None:
        self.passes_ran_python |= torch._C._current_graph_task_id() != -1
        super()._entered_users(frame)

    def add_roots(self, roots: Iterable[tuple[Any, str]]) -> None:
        try:
            for value, path in roots:
                self.findings.guard_inside(value, path)
            self.findings.settle()
        except UnguardableError as error:
            self.refusal = self.refusal or self.located(str(error))

    def _stop(self, reason: str, frame: FrameType) -> None:
        self.refusal = reason
        if self._is_rehearsal:
            super()._stop(reason, frame)

    def _calls(self, frame: FrameType, builtin: BuiltinFunctionType) -> None:
        if builtin is torch.is_grad_enabled:  # it is guarded as it was at the start of the call
            return
        if builtin is isinstance and self._is_rehearsal:
            if _may_test_a_size(frame):
                self._note_problem(_SEES_A_STAND_IN, frame)
            return  # the base class would find it harmless, and report no more of its calls
        if problem := self._problem_of(builtin, frame):
            self._note_problem(problem, frame)
        super()._calls(frame, builtin)

    def _note_problem(self, problem: str, frame: FrameType) -> None:
        if not any(map(is_side_task, self._callers(frame))):
            self.hazard = self.hazard or f"{users_line()}: {problem}"
            if self._is_rehearsal:
                self._stop(self.hazard, frame)

    def _problem_of(self, builtin: BuiltinFunctionType, frame: FrameType) -> str | None:
        if builtin is print:
            return "it prints, which a replay would not"
        if _writes_a_file(builtin) and author_of_frame(frame) is Author.USER:
            return "it writes to a file, which a replay would not"
        if is_a(builtin.__self__, torch.Generator):
            if any(x.f_globals.get("__name__") == "torch.utils.checkpoint" for x in self._callers(frame)):
                return "its checkpoint saves the generator's state; pass preserve_rng_state=False if it draws nothing"
            return "it seeds a random generator, or reads or sets its state; do that outside the step"
        module = builtin.__module__
        is_users = isinstance(module, str) and module in sys.modules and author_of_module(module) is Author.USER
        if is_users and module not in _TREE_EXTENSIONS:
            return f"it calls {module}.{builtin.__name__}, compiled code that may use a tensor's memory directly"
        return None

    def _entered_library(self, frame: FrameType) -> None:
        problem = _READING_ADOPTED.get(frame.f_code.co_qualname)
        if problem and (frame.f_back or frame).f_globals is not vars(torch.optim.lr_scheduler):
            self.hazard = self.hazard or f"{users_line()}: {problem}"
        name, caller = frame.f_code.co_qualname, frame.f_back or frame
        is_hashed = name == "SymInt.__hash__" and author_of_frame(caller) is Author.USER  # it raises a `TypeError`
        if is_hashed or (name in _SYMBOLS_AS_TEXT and self._user_behind(caller, False)):
            self._note_problem(_SEES_A_STAND_IN, frame)
        super()._entered_library(frame)

    def _read_code(self, code: CodeType, namespace: dict[str, Any], builtins: dict[str, Any]) -> None:
        super()._read_code(code, namespace, builtins)
        if self._is_rehearsal and (line := _line_of_exact_test(code) or _line_of_identity_test(code)):
            self.hazard = self.hazard or f"{code.co_filename}:{line}: {_SEES_A_STAND_IN}"
        for name in _names_stored(code, "STORE_ATTR", "DELETE_ATTR"):
            self._attributes.mention(name)
        for name in _names_stored(code, "STORE_GLOBAL", "DELETE_GLOBAL"):
            self._chains.follow_global(namespace, builtins, Chain(name, True, (), Use.READ))

    def _read_function(self, function: FunctionType) -> None:
        super()._read_function(function)
        cells = closure_cells(function)
        for name in cells.keys() & _names_stored(function.__code__, "STORE_DEREF", "DELETE_DEREF"):
            self._chains.follow_cell(cells[name], Chain(name, False, (), Use.READ))


class StepState(CapturedState):
    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_rehearsal: bool
    ) -> None:
        self._policy = _TorchPolicy()
        leaves, tree = flatten((args, kwargs))
        hidden = [None if isinstance(x, torch.Tensor) else x for x in leaves]
        observer = self._step_observer = _StepObserver(self._policy, is_rehearsal)
        super().__init__(fn, tuple(hidden), {}, observer)
        self._draws = [fact for fact in self._draws if fact.holder is not torch.default_generator]
        observer.add_roots(x for x in zip(leaves, argument_paths(tree)) if isinstance(x[0], np.ndarray))

    @property
    def tensors(self) -> dict[int, tuple[torch.Tensor, str]]:
        """The tensors that the search has found, by `id`, each with its path."""
        return self._policy.tensors

    @property
    def passes_ran_python(self) -> bool:
        """Whether a backward pass called the user's code. A hook that calls nothing of PyTorch's shows only here."""
        return self._step_observer.passes_ran_python

    def has_found(self, value: Any) -> bool:
        """Whether the guards ensure that a later call reaches this optimiser, scheduler or generator."""
        if isinstance(value, torch.Generator):  # an operator is given another Python object for the same generator
            known = [x for x in (torch.default_generator, *self._policy.objects) if isinstance(x, torch.Generator)]
            return any(x._cdata == value._cdata for x in known)
        return any(x is value for x in self._policy.objects)

    def run(self, call: Callable[[], Any]) -> Any:
        """Makes the call exactly once, and watches it if Python allows that."""
        observer, results = self._observer, list[Any]()
        observer.base = sys._getframe()
        try:
            run_watched(observer, partial(_append_result, results, call))
        except CannotWatchError as error:
            observer.refusal = str(error)
        finally:
            observer.base, self.facts = None, observer.findings.facts
        try:
            self._guard_caches()
            observer.finish()
        except UnguardableError as error:
            observer.refusal = observer.refusal or observer.located(str(error))
        self.facts = observer.findings.facts
        return results[0] if results else call()

    def undo(self) -> None:
        """Takes back all that a rehearsal changed, so that none of its fake tensors stays in the user's state."""
        findings = self._observer.findings
        for fact in list(findings.stores(self._observer.stored_attributes)):
            fact.restore()
        self.restore(logs_too=True)
        for cached, _, misses in findings.caches:
            if cached.cache_info().misses != misses:
                cached.cache_clear()

    def hazard(self) -> str | None:
        hazard = super().hazard()
        return hazard and hazard.replace(USE_OUR_GENERATOR, "draw with PyTorch's functions instead")

    def checker(self) -> Callable[[], Miss | None]:
        source = Source("state", "")
        if found := self.guard(source):
            path = next(iter(found.values()))[1]
            self._observer.refusal = self._observer.located(f"it can reach {path}, which is one of stagejit's tensors")
        source.line("return None")
        check_all, check_quickly = source.build(), self.tabled_guard()
        return lambda: None if check_quickly() else check_all()

    def lasting_change(self, check: Callable[[], Miss | None]) -> str | None:
        """Describes a change that the step made to its state and that a replay wouldn't make, if there is one.

        A replay does set booleans, as `model.train()` does. Those are put in `flags`.
        """
        changed = self.changed()
        flags = [
            (x, x.fetch()) for x in changed if x.link is Link.ATTRIBUTE and type(x.value) is type(x.fetch()) is bool
        ]
        for fact, _ in flags:
            fact.restore()
        miss = check()
        for fact, value in flags:
            Fact(None, fact.holder, fact.link, fact.key, value, fact.path).restore()
        self.flags = flags
        # The guards take an equal container for the same one. A cache that has been filled has no guard yet.
        filled = [f"{x.path} changed" for x in changed if x in self._filled_caches]
        added = [x for x in self._observer.findings.stores(self._observer.stored_attributes) if x.value is ABSENT]
        filled += [f"{x.path} changed" for x in added]
        if reason := miss.reason if miss else next(iter(filled), None):
            path = reason.removesuffix(" changed")
            return self._observer.located(f"it changes Python state, such as {path}, which a replay would not")
        return None


def _append_result(results: list[Any], call: Callable[[], Any]) -> None:
    results.append(call())
