"""Generates the Python function that replays a trace on a cache hit."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.closure.guards import GuardWriter, Miss
from stagejit.closure.node import Closure
from stagejit.eager.handle import read
from stagejit.eager.tape import new_var
from stagejit.eager.tensor import Tensor
from stagejit.source import listed
from stagejit.tracing.effects import Effect
from stagejit.tracing.records import Computed, Input, Result, Traced
from stagejit.trees import Tree, container


class Fallback(NamedTuple):
    """Returned in place of a result when no trace can serve the call. Nothing has been changed."""

    reason: str


class Match(NamedTuple):
    """Returned by a probe that passes the guards: what the stage would have run on."""

    inputs: tuple[np.ndarray, ...]
    captured: tuple[Tensor, ...]
    sizes: tuple[int, ...]


def _restore(setters: Sequence[Callable[[Any], None]], states: Sequence[Any], outcome: Any) -> Any:
    for set_state, state in zip(setters, states):
        set_state(state)
    return outcome


class ReplayWriter(GuardWriter):
    """Writes `replay(args, kwargs, probe)`. It is the `ReplayCode` that each effect adds its own lines to."""

    def __init__(self, traced: Traced, compiled: CompiledStage, parameters: str = "args, kwargs, probe") -> None:
        super().__init__(traced, parameters)
        self._compiled = compiled
        self._has_checks = any(type(effect).check is not Effect.check for effect in traced.effects)
        self._edges: str | None = None
        self._undoable: list[tuple[Callable[[], Any], Callable[[Any], None]]] = []
        self._must_undo = False
        self._reread: dict[int, tuple[str, str]] = {}  # the data and the edge of operands that began to require grad
        self._slots: list[str] = []  # the arrays of the stage's inputs, and then of its results
        self._outputs: list[str] = []
        self._results: dict[Result, str] = {}
        self._uninterrupted: list[str] = []

    def write_body(self) -> None:
        """Writes all that follows the guards on the arguments and the captured state."""
        traced = self._traced
        for effect in traced.effects:
            effect.guard(self)
        # A formula may overflow, which is a miss. So all but the random draws are computed before anything changes.
        for each in traced.inputs:
            if each.formula is not None and each.formula.function is np.array:
                self.formula(each.formula)
        for leaf in traced.leaves:
            if isinstance(leaf, Computed):
                self.formula(leaf.formula)
        self._write_preconditions()
        self._save_undoable_state()
        inputs = [self._input_array(slot, each) for slot, each in enumerate(traced.inputs)]
        self._run(inputs)
        for effect in traced.effects:
            effect.prepare(self)
        self._outputs = self._record(inputs)
        for _, effects in groupby(traced.effects, type):
            for effect in effects:
                effect.commit(self)
            self._write_uninterrupted()
        self.line(f"return {self._unflattened(traced.tree, iter([self._returned(leaf) for leaf in traced.leaves]))}")

    # What effects call, as documented in `ReplayCode`

    def miss_if(self, condition: str, reason: str) -> None:
        self._leave_if(condition, self.constant(Miss(reason)))

    def undo_on_miss(self, get_state: Callable[[], Any], set_state: Callable[[Any], None]) -> None:
        self._undoable.append((get_state, set_state))

    def uninterrupted(self, statement: str) -> None:
        self._uninterrupted.append(statement)

    def operand(self, position: int) -> str:
        return self._operands[position].handle

    def grad_differs(self, position: int, grad: int | None) -> str:
        return f"{self._grad(position)} is not {None if grad is None else self.operand(grad)}"

    def edges(self) -> str:
        self._edges = self._edges or self.assign(listed([x.edge for x in self._operands]))
        return self._edges

    def sizes(self) -> str:
        return listed(self._symbol_names())

    def formula(self, formula: Any) -> str:
        return self._formulas.name(formula)

    def read_again(self, position: int) -> None:
        data, edge = self.unpack(self.call(read, self.operand(position)), 2)
        self._reread[position] = data, edge

    def output_array(self, index: int) -> str:
        return self._slots[self._compiled.stage.results[index]]

    def output(self, index: int) -> str:
        return self._outputs[index]

    def result(self, result: Result | None) -> str:
        if result is None:
            return "None"
        if result not in self._results:
            if not result.is_operand:
                self._results[result] = self._new_tensor(self.output(result.position))
            elif (operand := self._operands[result.position]).kind.is_tensor:
                self._results[result] = operand.handle
            else:
                self._results[result] = self.assign(self.call(Tensor, operand.handle))
        return self._results[result]

    # The steps of the body

    def _leave_if(self, condition: str, outcome: str) -> None:
        if self._must_undo:
            outcome = self.call(_restore, self.constant([setter for _, setter in self._undoable]), "states", outcome)
        self.line(f"if {condition}: return {outcome}")

    def _write_preconditions(self) -> None:
        if self._traced.preconditions:
            operands, edges = self.assign(listed([x.handle for x in self._operands])), self.edges()
            for reason, is_broken in self._traced.preconditions:
                condition = f"not probe and {self.call(is_broken, operands, edges)}"
                self._leave_if(condition, self.constant(Fallback(reason)))

    def _save_undoable_state(self) -> None:
        if self._undoable:
            states = listed([self.call(getter) for getter, _ in self._undoable])
            # Without checks, only a probe can still give up, so a hit needn't pay for reading the state.
            self.line(f"states = {states}" if self._has_checks else f"states = {states} if probe else ()")
            self._must_undo = True

    def _input_array(self, slot: int, each: Input) -> str:
        if each.operand is None:
            return self.formula(each.formula)
        operand, stage = self._operands[each.operand], self._compiled.stage
        if not operand.kind.is_tensor and (slot in stage.saved or slot in stage.results):
            return self.assign(f"{operand.data}.copy()")  # the caller may write to its ndarray after the call
        return operand.data

    def _input_edge(self, each: Input) -> str:
        """An operand that begins to require grad has two inputs: one from before that moment, and one from after."""
        if each.operand is None:
            return "None"
        if each.requires_grad and each.operand in self._reread:
            return self._reread[each.operand][1]
        return self._operands[each.operand].edge

    def _run(self, inputs: list[str]) -> None:
        """Runs the stage. A probe returns before that, unless some effect has to check the outputs."""
        captured = listed([x.handle for x in self._operands[self._traced.argument_count :]])
        match = self.call(Match, listed(inputs), captured, self.sizes())
        sizes = [f"sizes={self.sizes()}"] if self._symbols else []
        run = f"{self.constant(self._compiled)}.run({', '.join([*inputs, *sizes])})"
        self._slots = [*inputs, *(f"outputs[{index}]" for index in range(self._compiled.stage.result_count))]
        if self._has_checks:
            self._run_and_check(run)
            self._leave_if("probe", match)
        else:
            self._leave_if("probe", match)
            self.line(f"outputs = {run}")

    def _run_and_check(self, run: str) -> None:
        # On data that takes another branch, the traced one may fail, for example by an index that is out of range.
        self.line(f"try: outputs = {run}")
        self.line("except (IndexError, ValueError): outputs = None")
        self.miss_if("outputs is None", "the traced path failed on these values")
        for effect in self._traced.effects:
            effect.check(self)

    def _record(self, inputs: list[str]) -> list[str]:
        """Puts the call on the tape as one `Closure`, and gives the `Var` of each of the graph's outputs."""
        stage, edges = self._compiled.stage, [self._input_edge(each) for each in self._traced.inputs]
        if stage.is_recorded:
            parts = listed(edges), listed([*inputs, "*outputs"]), self.sizes()
            self.line(f"node = {self.call(Closure, self.constant(self._compiled), *parts)}")
        edges += [f"(node, {i})" if stage.requires_grad[len(inputs) + i] else "None" for i in range(stage.result_count)]
        return [self.call(new_var, listed([self._slots[slot], edges[slot]])) for slot in stage.results]

    def _write_uninterrupted(self) -> None:
        if statements := "; ".join(self._uninterrupted):
            self.line(f"try: {statements}")
            self.line(f"except KeyboardInterrupt: {statements}; raise")
            self._uninterrupted = []

    def _new_tensor(self, var: str) -> str:
        # This is `wrap`, written out to save a call.
        tensor = self.assign(self.call(object.__new__, self.constant(Tensor)))
        self.line(f"{tensor}._var = {var}")
        self.line(f"{tensor}._grad = {tensor}._sharing = {tensor}._interceptor = None")
        return tensor

    def _returned(self, leaf: Any) -> str:
        if isinstance(leaf, Result):
            return self.result(leaf)
        return self.formula(leaf.formula) if isinstance(leaf, Computed) else self.constant(leaf)

    def _unflattened(self, tree: Tree | None, leaves: Iterator[str]) -> str:
        if tree is None:
            return next(leaves)
        items = [self._unflattened(child, leaves) for child in tree.children]
        if tree.kind is tuple:
            return listed(items)
        return self.call(container, self.constant(tree), f"[{', '.join(items)}]")
