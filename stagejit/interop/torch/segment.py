"""Generates the function that runs one *segment*: a run of Dynamo's nodes that are compiled together.

The function checks what Dynamo's own guards don't cover, applies the segment's stages, and takes the views among its
results. If a check fails, it runs the original nodes in PyTorch for that call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.printers import PythonPrinter

from stagejit.backends.cpu.threads import POOL
from stagejit.closure.formulas import Formulas
from stagejit.interop.torch.fallback import LeftToPyTorchError, StageError, reason_of, report
from stagejit.interop.torch.first_stage import first_stage
from stagejit.interop.torch.layouts import as_operand, as_result, has_strides, memory_order
from stagejit.interop.torch.operators import VIEWS
from stagejit.interop.torch.partition import device_of, independent_groups
from stagejit.interop.torch.records import CPU, SYMBOLIC, CapturedNode, Ref, refs_in
from stagejit.interop.torch.threads import follow_thread_count
from stagejit.interop.torch.translation import Translation, translate
from stagejit.interop.torch.unusual_cotangents import in_forward_mode
from stagejit.ir.graph import Value
from stagejit.ops.movement import inverse
from stagejit.source import Source, listed
from stagejit.stages.stage import Options


@dataclass(frozen=True)
class GraphContext:
    """What the segments of one graph share."""

    module: GraphModule
    captured: dict[Node, CapturedNode]
    binders: dict[Any, Node]  # for each of Dynamo's symbols, a node whose value it is
    exposed: set[int]  # the storages that code outside the segments can reach, to write to them or to add a hook
    options: Options


def _root(ref: Ref, known: Any) -> Ref:
    """The tensor that `ref` is a view of, through any number of views, or the first on the way that is `known`."""
    while ref.view_of is not None and ref not in known:
        ref = ref.view_of.args[0]
    return ref


def _is_reshape(ref: Ref, root: Ref) -> bool:
    """Whether the view `ref` is contiguous, and covers all of `root`."""
    return statically_known_true(math.prod(ref.shape) == math.prod(root.shape)) and _is_contiguous(ref)


def _is_contiguous(ref: Ref) -> bool:
    return all(
        statically_known_true(size == 1) or statically_known_true(stride == math.prod(ref.shape[axis + 1 :]))
        for axis, (size, stride) in enumerate(zip(ref.shape, ref.strides))
    )


class Segment:
    """Its function maps the values of the nodes `inputs` to those of `outputs`."""

    def __init__(self, nodes: Sequence[CapturedNode], context: GraphContext) -> None:
        self._nodes, self._context = nodes, context
        own = {each.node for each in nodes}
        self.inputs = list(dict.fromkeys(x for each in nodes for x in each.node.all_input_nodes if x not in own))
        self.outputs = [each.node for each in nodes if not own.issuperset(each.node.users)]
        self._source = Source("segment", "*inputs")
        self._names: dict[Ref, str] = {}  # the expression for each tensor that the generated code has so far
        self._reported = False

    def function(self) -> Callable[..., Any]:
        source, captured = self._source, self._context.captured
        for position, node in enumerate(self.inputs):
            self._name_tensors(captured[node].value, f"inputs[{position}]")
        self._guard_layouts()
        values = [captured[node].value for node in self.outputs]
        self._compute(self._to_compute(refs_in(values)))
        source.line(f"return {listed([self._expression(value) for value in values])}")
        function = source.build()
        function.__module__ = __name__  # FX reads this when it generates the call
        return function

    def _guard_layouts(self) -> None:
        """Checks the strides of what PyTorch's operators returned. Dynamo guards only those of the graph's inputs."""
        source, made = self._source, [x for x in self.inputs if x.op not in ("placeholder", "get_attr")]
        tests = [
            f"{self._names[ref]}.is_contiguous()"
            if _is_contiguous(ref)
            else source.call(has_strides, self._names[ref], self._expression(ref.strides))
            for ref in refs_in([self._context.captured[node].value for node in made])
            if ref.shape and not ref.problem
        ]
        if tests and any(each.calls for each in self._nodes):
            self._fall_back(f"if not ({' and '.join(tests)})", "'an input has other strides than Dynamo predicted'")

    def _name_tensors(self, value: Any, expression: str) -> None:
        if isinstance(value, Ref):
            self._names.setdefault(value, expression)
        elif isinstance(value, tuple | list):
            for position, item in enumerate(value):
                self._name_tensors(item, f"{expression}[{position}]")

    def _to_compute(self, results: list[Ref]) -> list[Ref]:
        """The tensors that the stages must compute, so that `results` are those or views of them.

        PyTorch takes the views, so they share memory as they would eagerly. The exception is a reshape whose base has
        no other use: nobody could tell it from a new tensor, so the stage returns it directly.
        """
        families: dict[Ref, dict[Ref, None]] = {}
        for ref in results:
            families.setdefault(_root(ref, self._names), {})[ref] = None
        return [
            first if not others and _is_reshape(first, root) else root
            for root, (first, *others) in families.items()
            if root not in self._names
        ]

    def _compute(self, refs: list[Ref]) -> None:
        source, translation = self._source, translate(self._nodes)
        # Stages return contiguous arrays, so a result with other strides is computed transposed, and permuted back.
        orders = {ref: order for ref in refs if (order := memory_order(ref.shape, ref.strides)) != sorted(order)}
        with translation.running():
            updated = translation.updated()
            tensors = {ref: translation.tensors[ref] for ref in [*refs, *updated]}
            tensors |= {ref: tensors[ref].transpose(order) for ref, order in orders.items()}
            values = {ref: translation.value_of(tensor) for ref, tensor in tensors.items()}
        if not values:
            self._draw(translation)
            return
        is_transformed = source.call(torch._C._are_functorch_transforms_active)
        is_dual = in_forward_mode(source)
        self._fall_back(f"if {is_transformed} or {is_dual}", "'it is called in torch.func or forward mode'")
        source.line(f"if {source.call(torch.get_num_threads)} != {source.constant(POOL)}.size:")
        source.line(f"    {source.call(follow_thread_count)}")
        results = self._call_stages(translation, values)
        for ref in updated:  # like PyTorch's batch norm, this doesn't raise the tensor's version counter
            source.line(f"{self._names[ref]}.data.copy_({results.pop(ref)})")
        detach = ".detach()" * (not self._nodes[0].grad_enabled)  # a view taken under `no_grad` can't be written to
        for ref, result in results.items():
            if ref in orders:
                results[ref] = source.assign(f"{result}.permute({inverse(orders[ref])}){detach}")
            elif ref.dtype.is_complex:
                results[ref] = source.assign(result + detach)
        self._names |= results

    def _call_stages(self, translation: Translation, values: dict[Ref, Value]) -> dict[Ref, str]:
        source, context, formulas = self._source, self._context, self._guard(translation)
        sizes = listed([f"n{number}" for number in range(len(translation.symbols))] if translation.has_sizes else [])
        source.line(f"hooks = {source.call(torch._C._autograd._top_saved_tensors_default_hooks, 'True')}")
        if translation.draws:
            source.line(f"generator_state = {source.call(torch.get_rng_state)}")
        self._draw(translation)
        calls, results, device = [], {}, device_of(self._nodes)
        options = context.options if device == CPU else replace(context.options, backend="cupy")
        for members, saves in independent_groups(self._nodes, list(values)):
            outputs = {ref: values[ref] for ref in members}
            *functions, inputs, slots = first_stage(translation, outputs, saves, context.exposed, options, device)
            arrays = [formulas.name(x.formula) for x in inputs if x.operand is None]
            operands = [translation.refs[x.operand] for x in inputs if x.operand is not None]
            tensors = [as_operand(source, self._names[ref], ref) for ref in operands]
            name, convention = source.variable(), functions[0].convention
            usual, hooked = (source.constant(x.apply) for x in functions)
            calls.append(f"{name} = ({hooked} if hooks else {usual})({listed([sizes, *arrays])}, {', '.join(tensors)})")
            named = dict(zip(convention.tensor_inputs, tensors))
            named |= {slot: f"{name}[{at}]" for at, slot in enumerate(convention.tensor_outputs)}
            for position, (ref, slot) in enumerate(zip(members, slots)):
                # Each result needs memory of its own, even if the stage found it equal to an input or another result.
                is_taken = slot in convention.tensor_inputs or slot in slots[:position]
                results[ref] = source.variable()
                copy = f".contiguous().to({source.constant(device)}, copy=True)"
                calls.append(f"{results[ref]} = {as_result(source, named[slot] + copy * is_taken, ref)}")
        # Nothing has been changed yet, so after a failure PyTorch can start over, and report a bad index itself.
        source.line(f"try: {'; '.join(calls)}")
        source.line(f"except {source.constant(StageError)} as error:")
        if translation.draws:
            source.line(f"    {source.call(torch.set_rng_state, 'generator_state')}")
        source.line(
            f"    return {source.call(self._run_in_pytorch, 'inputs', source.call(reason_of, 'error.__cause__'))}"
        )
        return results

    def _draw(self, translation: Translation) -> None:
        """Writes the random draws. Even one that nothing reads is made, since it advances the generator."""
        source = self._source
        for ref, call in translation.draws.items():
            arguments = [self._blank(x) if isinstance(x, Ref) else self._expression(x) for x in call.args]
            arguments += [f"{key}={self._expression(x)}" for key, x in call.kwargs.items()]
            self._names[ref] = source.assign(source.call(call.op, *arguments))

    def _blank(self, like: Ref) -> str:
        """An expression for an uninitialised tensor. The order in which a draw fills it depends on its strides."""
        layout = map(self._expression, (like.shape, like.strides))
        return self._source.call(
            torch.empty_strided, *layout, f"dtype={self._source.constant(like.dtype)}", "device='cpu'"
        )

    def _fall_back(self, clause: str, reason: str = "'a size is outside the compiled range'") -> None:
        """Writes an `if` clause that runs the segment in PyTorch. `reason` is an expression."""
        self._source.line(f"{clause}: return {self._source.call(self._run_in_pytorch, 'inputs', reason)}")

    def _guard(self, translation: Translation) -> Formulas:
        """Writes the checks of what the translation assumed, and binds its symbolic sizes to `n0`, `n1` and so on."""
        source = self._source
        formulas = Formulas(source, None)
        constants = [
            translation.refs[x.operand] for x in translation.inputs if x.operand is not None and not x.requires_grad
        ]
        constants = [ref for ref in constants if ref.is_differentiable and ref not in translation.draws]
        flags = [f"{self._names[ref]}.requires_grad" for ref in constants]
        if flags and self._nodes[0].grad_enabled:  # a write to an input that shares its memory can cause this
            self._fall_back(f"if {' or '.join(flags)}", "'an input has come to require grad'")
        for number, symbol in enumerate(translation.symbols):
            source.line(f"n{number} = {self._evaluated(symbol, int)}")
            self._fall_back(f"if n{number} < 2")
        formulas.numbers = {at: source.assign(self._expression(x)) for at, x in enumerate(translation.numbers)}
        for assumption in translation.assumptions:
            self._fall_back(f"if {'not ' * assumption.holds}{formulas.name(assumption.formula)}")
        return formulas

    def _symbol(self, symbol: Any) -> str:
        if (node := self._context.binders.get(symbol)) is None:
            raise LeftToPyTorchError("it depends on a size that the graph doesn't name")
        if node not in self.inputs:
            self.inputs.append(node)
        return f"inputs[{self.inputs.index(node)}]"

    def _expression(self, value: Any) -> str:
        """The expression for a captured value. For a view that has no name yet, it writes the code that takes it."""
        source = self._source
        if isinstance(value, Ref):
            if value not in self._names:
                call = value.view_of
                assert call is not None
                arguments = [*map(self._expression, call.args)]
                arguments += [f"{key}={self._expression(x)}" for key, x in call.kwargs.items()]
                self._name_tensors(call.result, source.assign(source.call(VIEWS.get(call.op, call.op), *arguments)))
            return self._names[value]
        if isinstance(value, tuple | list):
            kind = list if isinstance(value, list) else type(value)
            return source.call(getattr(kind, "_make", kind), listed([self._expression(item) for item in value]))
        if not isinstance(value, SYMBOLIC):
            return source.constant(value)
        return self._evaluated(value.node.expr, value.node.pytype)

    def _evaluated(self, expression: Any, kind: type) -> str:
        source = self._source
        if expression.is_Symbol:
            return self._symbol(expression)
        symbols = list(expression.free_symbols)
        text = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expression)}"
        computed = source.call(eval(text, {"math": math, "torch": torch}), *map(self._symbol, symbols))
        return source.call(kind, computed)

    @cached_property
    def _original(self) -> Callable[..., Any]:
        """The segment's nodes as Dynamo gave them."""
        graph = Graph()
        renamed = {node: graph.placeholder(f"input_{position}") for position, node in enumerate(self.inputs)}
        for each in self._nodes:
            renamed[each.node] = graph.node_copy(each.node, renamed.__getitem__)
        graph.output(tuple(renamed[node] for node in self.outputs))
        return GraphModule(self._context.module, graph).forward

    def _run_in_pytorch(self, inputs: Sequence[Any], reason: str) -> Any:
        results = self._original(*inputs)
        if not self._reported:
            self._reported = True
            report("a compiled part", reason)
        return results
