"""One trace of a function, and the generated code that replays it on a hit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stagejit.backends import backend_for
from stagejit.closure.captured.state import CapturedState
from stagejit.closure.compiled_stage import CompiledStage
from stagejit.closure.guards import Guards, Miss, miss_if, sameness, written_and_shared
from stagejit.closure.node import Closure
from stagejit.closure.signature import ArrayKind, Signature
from stagejit.closure.slow_calls import CompileClock
from stagejit.closure.source import Source, listed
from stagejit.devices import common_device
from stagejit.eager.context import TRACER, GradMode, Rewindable
from stagejit.eager.handle import is_contiguous, read, share, steps_copy, write
from stagejit.eager.tape import Var, new_var, with_data
from stagejit.eager.tensor import Tensor, wrap
from stagejit.ir.sizes import substitute
from stagejit.stages.stage import Options, Stage
from stagejit.trace import GRADIENT_LEAVES_TRACE
from stagejit.tracing.records import Computed, Result, SharedView, Traced
from stagejit.trees import Tree, container, flatten


class Fallback(NamedTuple):
    """Returned in place of a result by a call that must run eagerly. Nothing has been changed yet."""

    reason: str


class Match(NamedTuple):
    """What a call that passes the guards would run on."""

    inputs: tuple[np.ndarray, ...]
    captured: tuple[Tensor, ...]
    sizes: tuple[int, ...]


SHARED_UPDATE = Fallback("an input that the function changes shares its data with another input")
STRIDED_RESHAPE = Fallback("it writes to a reshape of a strided input, which NumPy may copy")
_LEAF_UPDATE = Fallback("the function writes to a leaf that requires grad")
_SAMENESS_DIFFERS = "the inputs that are the same tensor changed, which an inner sj.grad can see"


def _commit(target: Any, new: Var, recorded: bool) -> None:
    # An optimiser makes dozens of these, which need no change of grad mode.
    if not recorded and isinstance(target, Tensor) and not (target._sharing or TRACER.get()):
        target._var = with_data(target._var, new.data)
        return
    with GradMode(recorded):
        if isinstance(target, Tensor):
            write(target, new)
        else:
            target[...] = wrap(new)


def _writes_to_leaf(target: Tensor) -> bool:
    base = target if target._sharing is None or target._sharing.base is None else target._sharing.base
    assert isinstance(base, Tensor)
    return base.requires_grad and base.is_leaf


def is_contiguous_operand(operand: Any) -> bool:
    return is_contiguous(operand) if isinstance(operand, Tensor) else operand.flags.c_contiguous


def _share(view: Tensor, source: Any, shared: SharedView, sizes: tuple[int, ...]) -> None:
    if isinstance(source, Tensor):
        read(source)
        steps = substitute(shared.steps, sizes) if sizes else shared.steps
        if not steps_copy(source, steps):
            share(view, source, steps, shared.detached)


def _rewind(generators: Sequence[Rewindable], states: Sequence[Any], outcome: Any) -> Any:
    for generator, state in zip(generators, states):
        generator.set_state(state)
    return outcome


class Replay:
    """`run(args, kwargs, probe)` gives the result, a `Miss` or a `Fallback`; with `probe`, a `Match` or a `Miss`.

    Only a call that gives a result changes anything. A captured tensor is fetched from where `state`
    found it; any other is the one that was traced.
    """

    def __init__(
        self,
        traced: Traced,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Options,
        state: CapturedState | None = None,
        clock: CompileClock | None = None,
    ) -> None:
        self.traced, self.signature = traced, Signature.of(args, kwargs)
        self.state = state
        self.sameness: list[int] | None = None
        self.source = source = Source("replay", "args, kwargs, probe")
        guards = Guards(source, traced)
        guards.arguments(self.signature)
        self.argument_count = len(guards.operands)
        guards.identities(flatten((args, kwargs))[0], state.keys if state else frozenset())
        guards.captured([ArrayKind.of(x) for x in traced.captured], state.guard(source) if state else {})
        guards.formulas_and_assumptions()
        self._operands, self._formulas, self._sizes = guards.operands, guards.formulas, guards.sizes()
        self.is_general = bool(self._sizes or traced.numbers)
        arrays = [x for x in flatten((args, kwargs))[0] if isinstance(x, Tensor | np.ndarray)]
        self._guard_relations([*arrays, *traced.captured])

        flags = [
            x.operand is not None
            and ((x.requires_grad and x.operand in traced.started) or self._operands[x.operand].kind.requires_grad)
            for x in traced.inputs
        ]
        device = common_device([read(x).data for x in [*arrays, *traced.captured] if isinstance(x, Tensor)])
        options = replace(options, backend=backend_for(device, options.backend))
        self.compiled = CompiledStage(Stage(traced.graph, flags, options), clock=clock)
        self._finish(self._record(self._run_stage()))
        self.run = source.build()

    def _guard_relations(self, handles: list[Any]) -> None:
        source, traced = self.source, self.traced

        def fall_back_if(condition: str, fallback: Fallback) -> None:
            source.line(f"if not probe and {condition}: return {source.constant(fallback)}")

        if traced.gradients:
            edges = source.assign(listed([x.edge for x in self._operands]))
            expected = self.sameness = sameness([read(x).edge if isinstance(x, Tensor) else None for x in handles])
            miss_if(source, f"{source.call(sameness, edges)} != {source.constant(expected)}", _SAMENESS_DIFFERS)
            for gradient in traced.gradients:
                fall_back_if(source.call(gradient.leaves_trace, edges), Fallback(GRADIENT_LEAVES_TRACE))
        if written := traced.written:
            everything = listed([x.handle for x in self._operands])
            fall_back_if(source.call(written_and_shared, everything, source.constant(written)), SHARED_UPDATE)
        for position in traced.reshaped:
            fall_back_if(f"not {source.call(is_contiguous_operand, self._operands[position].handle)}", STRIDED_RESHAPE)
        for update in traced.updates:
            if update.recorded and (target := self._operands[update.operand]).kind.requires_grad:
                fall_back_if(source.call(_writes_to_leaf, target.handle), _LEAF_UPDATE)

    def _run_stage(self) -> list[str]:
        """Gives an expression for the data in each of the stage's slots."""
        source, traced, stage = self.source, self.traced, self.compiled.stage
        generators = source.constant(traced.generators)
        if traced.generators:
            states = f"[generator.get_state() for generator in {generators}]"
            source.line(f"states = {states}" if traced.checks else f"states = {states} if probe else ()")

        def leave_if(condition: str, outcome: str) -> None:
            rewound = source.call(_rewind, generators, "states", outcome) if traced.generators else outcome
            source.line(f"if {condition}: return {rewound}")

        kept, datas = {*stage.saved, *stage.results}, []
        for slot, each in enumerate(traced.inputs):
            if each.operand is None:
                datas.append(self._formulas.name(each.formula))
            elif not (operand := self._operands[each.operand]).kind.is_tensor and slot in kept:
                datas.append(source.assign(f"{operand.data}.copy()"))
            else:
                datas.append(operand.data)
        captured = listed([x.handle for x in self._operands[self.argument_count :]])
        match = source.call(Match, listed(datas), captured, listed(self._sizes))
        sizes = [f"sizes={listed(self._sizes)}"] if self._sizes else []
        run = f"{source.constant(self.compiled)}.run({', '.join([*datas, *sizes])})"
        slots = [*datas, *(f"outputs[{index}]" for index in range(stage.result_count))]
        if not traced.checks:
            leave_if("probe", match)
            source.line(f"outputs = {run}")
            return slots
        # The path that was traced may fail, by an index out of range, on data that doesn't take it.
        source.line(f"try: outputs = {run}")
        source.line("except (IndexError, ValueError): outputs = None")
        leave_if("outputs is None", source.constant(Miss("the traced path failed on these values")))
        for output, expected, line in traced.checks:
            differs = f"{slots[stage.results[output]]}.tobytes() != {source.constant(expected.tobytes())}"
            leave_if(differs, source.constant(Miss(f"the value that Python asked for at {line} changed")))
        leave_if("probe", match)
        return slots

    def _record(self, slots: list[str]) -> list[str]:
        """Puts the closure on the tape, and gives an expression for the `Var` of each output of the graph."""
        source, traced, stage = self.source, self.traced, self.compiled.stage
        edges = []
        for each in traced.inputs:
            if each.operand is not None and each.requires_grad and each.operand in traced.started:
                edges.append(
                    source.assign(source.call(read, f"{self._operands[each.operand].handle}.requires_grad_()") + "[1]")
                )
            else:
                edges.append("None" if each.operand is None else self._operands[each.operand].edge)
        inputs = len(edges)
        if stage.is_recorded:
            parts = listed(edges), listed([*slots[:inputs], "*outputs"]), listed(self._sizes)
            source.line(f"node = {source.call(Closure, source.constant(self.compiled), *parts)}")
        edges += [f"(node, {i})" if stage.requires_grad[inputs + i] else "None" for i in range(stage.result_count)]
        return [source.call(new_var, listed([slots[slot], edges[slot]])) for slot in stage.results]

    def _finish(self, outputs: list[str]) -> None:
        source, traced = self.source, self.traced
        commits = "; ".join(
            source.call(_commit, self._operands[x.operand].handle, outputs[x.output], str(x.recorded))
            for x in traced.updates
        )
        if commits:
            # Ctrl-C must not leave a model half updated, and making an update twice does no harm.
            source.line(f"try: {commits}")
            source.line(f"except KeyboardInterrupt: {commits}; raise")
        names: dict[Result, str] = {}

        def name(result: Any) -> str:
            if not isinstance(result, Result):
                return self._formulas.name(result.formula) if isinstance(result, Computed) else source.constant(result)
            if result not in names:
                if not result.is_operand:
                    made = names[result] = source.assign(source.call(object.__new__, source.constant(Tensor)))
                    source.line(f"{made}._var = {outputs[result.position]}")  # `wrap`, without its call
                    source.line(f"{made}._grad = {made}._sharing = {made}._tracer = None")
                elif (operand := self._operands[result.position]).kind.is_tensor:
                    names[result] = operand.handle
                else:
                    names[result] = source.assign(source.call(Tensor, operand.handle))
            return names[result]

        for view in traced.views:
            source.line(
                source.call(_share, name(view.view), name(view.source), source.constant(view), listed(self._sizes))
            )
        for fact, value in self.state.flags if self.state else ():
            source.line(source.call(setattr, source.constant(fact.holder), source.constant(fact.key), repr(value)))
        for leaf in traced.new_leaves:
            source.line(f"{name(leaf)}.requires_grad_()")
        for position, grad in traced.grads_written:
            source.line(f"{self._operands[position].handle}._grad = {name(grad)}")
        source.line(f"return {self._packed(traced.tree, iter(list(map(name, traced.leaves))))}")

    def _packed(self, tree: Tree | None, leaves: Iterator[str]) -> str:
        if tree is None:
            return next(leaves)
        items = [self._packed(child, leaves) for child in tree.children]
        if tree.kind is tuple:
            return listed(items)
        return self.source.call(container, self.source.constant(tree), f"[{', '.join(items)}]")
