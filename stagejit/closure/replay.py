"""One trace of a function, and the generated code that replays it on a hit."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stagejit.closure.captured.state import CapturedState
from stagejit.closure.compiled_stage import CompiledStage
from stagejit.closure.guards import Operand, guard_arguments, guard_array, miss_if, sameness, written_and_shared
from stagejit.closure.node import Closure
from stagejit.closure.signature import ArrayKind, Signature
from stagejit.closure.source import Source, listed
from stagejit.eager.context import GradMode
from stagejit.eager.handle import read, share, write
from stagejit.eager.tape import Var, new_var
from stagejit.eager.tensor import Tensor, wrap
from stagejit.stages.stage import Options, Stage
from stagejit.trace import Result, SharedView, Traced
from stagejit.trees import Tree, container, flatten


class Fallback(NamedTuple):
    """Returned in place of a result by a call that must run eagerly. Nothing has been changed yet."""

    reason: str


GRADIENT_LEAVES_TRACE = Fallback("an inner sj.grad is taken by an input that another input was computed from")
_SHARED_UPDATE = Fallback("an input that the function changes shares its data with another input")
_SAMENESS_DIFFERS = "the inputs that are the same tensor changed, which an inner sj.grad can see"


def _commit(target: Any, new: Var, recorded: bool) -> None:
    with GradMode(recorded):
        if isinstance(target, Tensor):
            write(target, new)
        else:
            target[...] = wrap(new)


def _share(view: Tensor, source: Any, shared: SharedView) -> None:
    if isinstance(source, Tensor):
        read(source)
        share(view, source, shared.steps, shared.detached)


class Match(NamedTuple):
    """What a call that passes the guards would run on."""

    inputs: tuple[np.ndarray, ...]
    captured: tuple[Tensor, ...]


class Replay:
    """`run(args, kwargs, probe)` gives the result, a `Miss` or a `Fallback`; with `probe`, a `Match` or a `Miss`.

    A captured tensor is fetched from where `state` found it. Any other is the one that was traced.
    """

    def __init__(
        self,
        traced: Traced,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Options,
        state: CapturedState | None = None,
    ) -> None:
        self.traced, self.signature = traced, Signature.of(args, kwargs)
        self.source = source = Source("replay", "args, kwargs, probe")
        operands = guard_arguments(source, self.signature)
        self.argument_count = len(operands)
        found = state.guard(source) if state else {}
        for tensor in traced.captured:
            name, path = found.get(tensor) or (source.constant(tensor), "a captured tensor")
            kind = ArrayKind.of(tensor)
            operands.append(guard_array(source, name, kind, f"{path} is no longer {kind}"))
        self._operands = operands
        arrays = [x for x in flatten((args, kwargs))[0] if isinstance(x, Tensor | np.ndarray)]
        self._guard_relations([*arrays, *traced.captured])

        starts = [x.requires_grad and x.operand in traced.started for x in traced.inputs]
        flags = [start or operands[x.operand].kind.requires_grad for x, start in zip(traced.inputs, starts)]
        self.compiled = CompiledStage(Stage(traced.graph, flags, options))
        self._finish(self._run_stage(starts))
        self.run = source.build()

    def _guard_relations(self, handles: list[Any]) -> None:
        source, traced = self.source, self.traced
        if traced.gradients:
            edges = source.assign(listed([x.edge for x in self._operands]))
            expected = sameness([read(x).edge if isinstance(x, Tensor) else None for x in handles])
            miss_if(source, f"{source.call(sameness, edges)} != {source.constant(expected)}", _SAMENESS_DIFFERS)
        inputs = listed([self._operands[x.operand].data for x in traced.inputs])
        captured = listed([x.handle for x in self._operands[self.argument_count :]])
        source.line(f"if probe: return {source.call(Match, inputs, captured)}")
        for gradient in traced.gradients:
            source.line(
                f"if {source.call(gradient.leaves_trace, edges)}: return {source.constant(GRADIENT_LEAVES_TRACE)}"
            )
        if written := [*traced.started, *(update.operand for update in traced.updates)]:
            shared = source.call(
                written_and_shared, listed([x.handle for x in self._operands]), source.constant(written)
            )
            source.line(f"if {shared}: return {source.constant(_SHARED_UPDATE)}")

    def _run_stage(self, starts: list[bool]) -> list[str]:
        """Gives an expression for the `Var` of each output of the traced graph."""
        source, stage = self.source, self.compiled.stage
        kept = {*stage.saved, *stage.results}
        datas, edges = [], []
        for slot, (each, start) in enumerate(zip(self.traced.inputs, starts)):
            operand: Operand = self._operands[each.operand]
            is_borrowed = not operand.kind.is_tensor and slot in kept
            datas.append(source.assign(f"{operand.data}.copy()") if is_borrowed else operand.data)
            edges.append(
                source.assign(f"{source.call(read, f'{operand.handle}.requires_grad_()')}[1]")
                if start
                else operand.edge
            )
        compiled = source.constant(self.compiled)
        source.line(f"outputs = {compiled}.run{listed(datas)}")
        if stage.is_recorded:
            source.line(f"node = {source.call(Closure, compiled, listed(edges), listed([*datas, '*outputs']))}")
        for index in range(stage.result_count):
            edges.append(f"(node, {index})" if stage.requires_grad[len(datas)] else "None")
            datas.append(f"outputs[{index}]")
        return [source.call(new_var, listed([datas[slot], edges[slot]])) for slot in stage.results]

    def _finish(self, outputs: list[str]) -> None:
        source, traced = self.source, self.traced
        for update in traced.updates:
            target = self._operands[update.operand].handle
            source.line(source.call(_commit, target, outputs[update.output], str(update.recorded)))
        names: dict[Result, str] = {}

        def name(result: Result) -> str:
            if result not in names:
                if not result.is_operand:
                    names[result] = source.assign(source.call(wrap, outputs[result.position]))
                elif (operand := self._operands[result.position]).kind.is_tensor:
                    names[result] = operand.handle
                else:
                    names[result] = source.assign(source.call(Tensor, operand.handle))
            return names[result]

        for view in traced.views:
            source.line(source.call(_share, name(view.view), name(view.source), source.constant(view)))
        leaves = [name(x) if isinstance(x, Result) else source.constant(x) for x in traced.leaves]
        source.line(f"return {self._packed(traced.tree, iter(leaves))}")

    def _packed(self, tree: Tree | None, leaves: Iterator[str]) -> str:
        if tree is None:
            return next(leaves)
        items = [self._packed(child, leaves) for child in tree.children]
        if tree.kind is tuple:
            return listed(items)
        return self.source.call(container, self.source.constant(tree), f"[{', '.join(items)}]")
