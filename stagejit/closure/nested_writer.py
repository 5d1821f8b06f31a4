"""Generates the replay of a trace for a *nested* call: one under `vmap`, in another trace, or in `verify`'s sandbox.

The guards and the commits are those of a plain replay, but they act on the tensors as the running interpreter sees
them. In a trace, a symbolic size or a run-time number reaches them as a `Dynamic`, so whatever they ask of it becomes
a guard of the enclosing trace, and whatever they write becomes one of its effects.

Under `vmap` alone, a batched copy of the compiled stage runs. In a trace or a sandbox the graph is *inlined*: each of
its nodes is applied on the tape, as if the function's Python had run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.closure.guards import guard_static
from stagejit.closure.node import run_on_tape
from stagejit.closure.replay_writer import Fallback, ReplayWriter
from stagejit.closure.signature import ArrayKind, Static, kind_of
from stagejit.devices import HOST, device_of, to_host
from stagejit.eager.batcher import first_example
from stagejit.eager.dynamic import Dynamic, Formula, NeedsFixedError, as_size, current, for_user, formula_of
from stagejit.eager.graph_calls import call_on_tape
from stagejit.eager.handle import local, read
from stagejit.eager.interception import in_compiled_function, innermost, intercepting, running_tracer, under_vmap
from stagejit.eager.tape import Var, new_var, owned
from stagejit.eager.tensor import Tensor, number_as, wrap
from stagejit.ir.evaluation import evaluate_graph
from stagejit.ir.graph import Graph, nested_nodes, with_sizes
from stagejit.ir.primitive import Family
from stagejit.ir.sizes import substitute
from stagejit.ir.types import Shape, Type
from stagejit.ops.draws import draw
from stagejit.source import listed
from stagejit.stages.calls import call
from stagejit.tracing import effects
from stagejit.tracing.records import Input, Traced

# Any other effect would have to happen once for each example, or would write to a tensor from outside the `vmap`.
_ACCEPTED_UNDER_VMAP = (
    *effects.SIZE_GUARDS,
    *(effects.RunsBackward, effects.SameTensors, effects.InnerGradient, effects.SharedView),
)
_ACCEPTED_IN_A_TRACE = (
    *_ACCEPTED_UNDER_VMAP,
    *(effects.CheckedValue, effects.Draws, effects.RequireGrad, effects.Update, effects.ContiguousOperand),
    *(effects.NewLeaf, effects.ReadGrad, effects.FilledGrad),
)
# With these, the same graph is right whichever operands require grad.
_ACCEPTED_WHEN_ADAPTING = (
    *effects.SIZE_GUARDS,
    *(effects.CheckedValue, effects.Draws, effects.SharedView, effects.NewLeaf, effects.FilledGrad),
)


def _applies_function(graph: Graph) -> bool:
    """Whether it holds the node of an `sj.Function`, whose backward is recorded only for what required grad."""
    calls = (node for node in nested_nodes(graph.nodes) if node.family is Family.CALL and node.primitive is not draw)
    return any(node.primitive is not call or _applies_function(node.attrs["body"]) for node in calls)


def holds_for_any_gradients(traced: Traced) -> bool:
    """Whether the graph stays right if other operands require grad than when it was traced."""
    return not _applies_function(traced.graph) and traced.unaccepted_effect(_ACCEPTED_WHEN_ADAPTING) is None


class Nesting(NamedTuple):
    """Where a nested call is made."""

    is_mapped: bool  # under a `vmap`
    is_inlined: bool  # in a trace or a sandbox

    @staticmethod
    def now() -> "Nesting":
        return Nesting(under_vmap(), in_compiled_function())


def kind_in_this_call(leaf: Any) -> ArrayKind | Static:
    """`kind_of`, for one example and at the current sizes. An inlined graph runs anywhere, so it gets no device."""
    if not isinstance(leaf, Tensor):
        return kind_of(current(leaf))
    data, edge = var = read(leaf)
    device = HOST if in_compiled_function() else innermost().device_of(var)
    return ArrayKind(True, Type(data.dtype, current(data.shape)), edge is not None, device)


def is_dtype(actual: np.dtype, traced: np.dtype) -> bool:
    """Whether `actual` stands for `traced`. In some of its runs, `verify` holds float32 values as float64."""
    return actual == traced or actual == innermost().computes_in(traced)


class NestedWriter(ReplayWriter):
    """Writes `replay(args, kwargs)` for one `Nesting`."""

    def __init__(self, traced: Traced, compiled: CompiledStage, nesting: Nesting) -> None:
        super().__init__(traced, compiled, "args, kwargs, probe=False")
        self._nesting = nesting
        if nesting.is_inlined:
            self._formulas.through = _compute

    def write_body(self) -> None:
        accepted = _ACCEPTED_UNDER_VMAP if self._nesting.is_mapped else _ACCEPTED_IN_A_TRACE
        if (refused := self._traced.unaccepted_effect(accepted)) is None:
            return super().write_body()
        for effect in self._traced.effects:
            if type(effect) in accepted:  # a call that this trace isn't meant for must miss, and find another
                effect.guard(self)
        where = "under vmap" if self._nesting.is_mapped else "inside a compiled function"
        self.line(f"return {self.constant(Fallback(f'{where}, it {refused.description}'))}")

    # Guards

    def _number(self, name: str) -> str:
        return self.call(current, name)

    def _grad(self, position: int) -> str:
        return self.call(_local_grad, self.operand(position))

    def _guard_static(self, name: str, expected: Static) -> None:
        guard_static(self, self.assign(self._number(name)), expected)
        # This trace serves one value only, so the enclosing trace can't take that number at run time.
        self.line(f"if type({name}) is {self.constant(Dynamic)}: {name}.fixed()")

    def _read_tensor(self, name: str, data: str, edge: str) -> str:
        handle = self.assign(self.call(local, name))
        self.line(f"{data}, {edge} = {self.call(read, handle)}")
        return handle

    def _device_differs(self, data: str, device: str) -> str:
        if self._nesting.is_inlined:
            return "False"
        return f"{self.call(device_of, self.call(first_example, data))} != {device!r}"

    def _dtype_differs(self, data: str, dtype: np.dtype) -> str:
        return f"not {self.call(is_dtype, f'{data}.dtype', self.constant(dtype))}"

    def _length(self, size: str) -> str:
        return self.call(for_user, size)

    def _shape_differs(self, data: str, shape: str) -> str:
        if self._nesting.is_inlined:
            return self.call(_shape_differs, f"{data}.shape", shape)
        return super()._shape_differs(data, shape)

    # The body

    def sizes(self) -> str:
        return listed([self.call(as_size, name) for name in self._symbol_names()])

    def output_array(self, index: int) -> str:
        return f"outputs[{index}]"

    def _input_array(self, slot: int, each: Input) -> str:
        if each.operand is not None:
            operand = self._operands[each.operand]
            return operand.data if operand.kind.is_tensor else self.assign(f"{self.call(owned, operand.data)}.data")
        assert each.formula is not None
        if each.formula.function is np.array:
            return self.formula(each.formula)
        arguments = listed([self.formula(x) for x in each.formula.operands])
        constants = map(self.constant, (self._traced, each.formula.function, self._traced.graph.inputs[slot].shape))
        return self.assign(self.call(_draw, *constants, arguments, self.sizes()))

    def _run(self, inputs: list[str]) -> None:
        """The graph is applied only when it is recorded, so a trace of another branch leaves no nodes behind."""
        if self._has_checks:
            self._run_and_check(self.call(_evaluate, self.constant(self._traced.graph), listed(inputs), self.sizes()))

    def _record(self, inputs: list[str]) -> list[str]:
        traced = self._traced
        datas = [
            self._reread[each.operand][0] if each.requires_grad and each.operand in self._reread else data
            for each, data in zip(traced.inputs, inputs)
        ]
        parts = listed(datas), listed([self._input_edge(each) for each in traced.inputs]), self.sizes()
        if self._nesting.is_inlined:
            operands = listed([self.call(new_var, listed([x.data, x.edge])) for x in self._operands])
            outputs = self.assign(self.call(_inline, self.constant(traced), *parts, operands))
        else:
            outputs = self.assign(self.call(run_on_tape, self.constant(self._compiled), *parts))
        return [f"{outputs}[{index}]" for index in range(len(traced.graph.outputs))]

    def _new_tensor(self, var: str) -> str:
        return self.assign(self.call(wrap, var))


# What the generated code calls


def _local_grad(tensor: Tensor) -> Tensor | None:
    grad = tensor.grad
    return None if grad is None else local(grad)


def _shape_differs(shape: Shape, expected: Sequence[Any]) -> bool:
    """Sizes that are equal in this call, but not for every value of the enclosing trace's symbols, must be fixed."""
    expected = tuple(map(as_size, expected))
    if current(shape) != current(expected):
        return True
    if unequal := [size for pair in zip(shape, expected) if pair[0] != pair[1] for size in pair]:
        raise NeedsFixedError(Formula(tuple, tuple(unequal)))
    return False


def _compute(function: Callable[..., Any], *operands: Any) -> Any:
    """One step of a formula. If an operand changes from call to call, the enclosing trace must repeat the step."""
    if function is np.array:
        return number_as(*operands).data
    value = function(*current(operands))
    parts = [x if type(x) is Dynamic and x.is_live else current(x) for x in operands]
    if (tracer := running_tracer()) is None or not any(type(x) is Dynamic for x in parts):
        return value
    tracer.note_formula(formula := Formula(function, tuple(map(formula_of, parts))))
    return Dynamic(value, formula)


def _draw(traced: Traced, sample: Any, shape: Shape, arguments: tuple[Any, ...], sizes: Sequence[Any]) -> Any:
    """Hands a draw to the enclosing trace. `sample` is a method of the generator that it draws from."""
    (generator,) = [x for x in traced.generators if x is sample.__self__]
    return innermost().host_input(sample, arguments, substitute(shape, sizes), generator)


def _evaluate(graph: Graph, datas: Sequence[Any], sizes: tuple[Any, ...]) -> list[Any]:
    """The graph's outputs in this call. NumPy computes them, since `verify` must not depend on the compiler."""
    arrays = [np.asarray(to_host(innermost().concrete(data)), x.dtype) for data, x in zip(datas, graph.inputs)]
    sizes = current(sizes)
    with intercepting(None):
        return evaluate_graph(graph, arrays, sizes)


def _inline(
    traced: Traced, datas: Sequence[Any], edges: effects.Edges, sizes: Sequence[Any], operands: Sequence[Var]
) -> list[Var]:
    graph = with_sizes(traced.graph, sizes) if sizes else traced.graph
    outputs = call_on_tape(graph, [new_var(pair) for pair in zip(datas, edges)])
    for effect in traced.effects:
        effect.pass_on(innermost(), operands, outputs)
    if not holds_for_any_gradients(traced):
        innermost().note_requires_grad_read()  # the enclosing trace now depends on what requires grad, too
    return outputs
