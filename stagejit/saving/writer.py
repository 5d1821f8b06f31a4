"""From a program to the description and the data of a file."""

import ntpath
from typing import Any

import numpy as np

from stagejit.closure.effects import unaccepted_effect
from stagejit.closure.guards import written_and_shared
from stagejit.closure.signature import ArrayKind
from stagejit.eager.custom_gradient import custom_gradient
from stagejit.eager.dynamic import Argument, Formula
from stagejit.eager.tensor import Tensor
from stagejit.errors import UnsupportedError
from stagejit.ir.graph import Constant, Graph, Value
from stagejit.ir.primitive import Attrs, Family, Primitive
from stagejit.ir.sizes import Size
from stagejit.saving.literals import write_attribute, write_literal, write_size
from stagejit.saving.nesting import write_tree
from stagejit.saving.program import Program, SavedTrace, captured_operands
from stagejit.saving.vocabulary import FUNCTIONS, USAGES, NumberFunction
from stagejit.tracing.records import Computed, Input, Result, Traced
from stagejit.trees import argument_paths, paths

_FUNCTION_NAMES = {each.function: name for name, each in FUNCTIONS.items()}


class _Tables:
    """What the traces share, numbered in order of first use."""

    def __init__(self) -> None:
        self.arrays: dict[tuple[str, tuple[int, ...], bytes], int] = {}
        self.tensors: dict[Tensor, int] = {}
        self.with_grad: set[Tensor] = set()
        self.written: set[Tensor] = set()

    def array(self, array: np.ndarray) -> int:
        portable = np.asarray(array != 0 if array.dtype.kind == "b" else array, array.dtype.newbyteorder("<"))
        return self.arrays.setdefault((array.dtype.name, array.shape, portable.tobytes()), len(self.arrays))

    def tensor(self, tensor: Tensor) -> int:
        return self.tensors.setdefault(tensor, len(self.tensors))

    def captured(self) -> list[Any]:
        if written_and_shared(list(self.tensors), [self.tensors[x] for x in self.written]):
            raise UnsupportedError("can't save a function that updates a captured tensor and captures a view of it")
        grads = {x: self.tensor(x._grad) for x in list(self.tensors) if x in self.with_grad and x._grad is not None}
        return [[self.array(x.numpy()), x.requires_grad, grads.get(x)] for x in self.tensors]


class _Formulas:
    """Lists each formula once, after its operands. It doesn't recurse, since a loop can make a long chain."""

    def __init__(self, skipped_leaves: int) -> None:
        self.rows: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._skipped = skipped_leaves

    def term(self, formula: Any) -> Any:
        pending = [formula] if isinstance(formula, Formula) else []
        while pending:
            top = pending[-1]
            if missing := [x for x in top.operands if isinstance(x, Formula) and id(x) not in self._numbers]:
                pending += missing
            elif id(pending.pop()) not in self._numbers:
                self._numbers[id(top)] = len(self.rows)
                self.rows.append([_function_name(top.function), [self._known(x) for x in top.operands]])
        return self._known(formula)

    def _known(self, part: Any) -> Any:
        if isinstance(part, Formula):
            return ["formula", self._numbers[id(part)]]
        if isinstance(part, Argument):
            return ["argument", part.leaf - self._skipped]
        return ["size", write_size(part)] if isinstance(part, Size) else write_literal(part, "a formula's operand")


def _function_name(function: Any) -> str:
    if isinstance(function, NumberFunction):
        return function.name
    if function not in _FUNCTION_NAMES:
        name = getattr(function, "__name__", function)
        raise UnsupportedError(f"can't save a call of {name} on a size or a number that changes from call to call")
    return _FUNCTION_NAMES[function]


def _operation(primitive: Primitive, attrs: Attrs) -> list[Any]:
    if primitive is custom_gradient:
        call = attrs["call"]
        nodes = [[*_operation(x.primitive, x.attrs), list(x.operands)] for x in call.instructions]
        return [
            primitive.name,
            {"name": call.name, "results": call.results, "nodes": nodes, "gradients": call.gradients},
        ]
    if primitive.family is Family.OPAQUE:
        raise UnsupportedError(
            f"can't save the opaque Function {attrs['call'].name}, which calls back into Python. "
            "A Function can be saved if it is marked @sj.traceable and its backward doesn't apply it again."
        )
    if primitive.name not in USAGES:
        raise UnsupportedError(f"can't save the primitive {primitive.name}, which the format has no name for")
    return [primitive.name, {name: write_attribute(value) for name, value in attrs.items()}]


def _graph(graph: Graph, tables: _Tables) -> dict[str, Any]:
    numbers = {
        x: number for number, x in enumerate([*graph.inputs, *(x for node in graph.nodes for x in node.outputs)])
    }

    def value(x: Value) -> Any:
        return ["constant", tables.array(x.array)] if isinstance(x, Constant) else numbers[x]

    return {
        "inputs": [[x.dtype.name, write_attribute(x.shape)] for x in graph.inputs],
        "nodes": [[*_operation(x.primitive, x.attrs), [*map(value, x.operands)], x.origin.scope] for x in graph.nodes],
        "outputs": [value(x) for x in graph.outputs],
    }


def _arguments(saved: SavedTrace) -> Any:
    signature, leaves = saved.signature, []
    for position, (leaf, path) in list(enumerate(zip(signature.leaves, argument_paths(signature.tree))))[saved.bound :]:
        if isinstance(leaf, ArrayKind):
            leaves.append(["array", "tensor" if leaf.is_tensor else "ndarray"])
        elif position in saved.traced.numbers:
            leaves.append(["number", write_literal(type(leaf.value), path)[1]])
        else:
            leaves.append(write_literal(leaf.value, f"the argument {path}"))
    assert signature.tree and signature.tree.children[0]
    positional, named = signature.tree.children[0], signature.tree.children[1]
    positional = positional._replace(children=positional.children[saved.bound :])
    return write_tree(signature.tree._replace(children=(positional, named)), iter(leaves))


def _result(result: Result) -> Any:
    return ["operand" if result.is_operand else "output", result.position]


def _results(traced: Traced, formulas: _Formulas) -> Any:
    def leaf(x: Any, path: str) -> Any:
        if isinstance(x, Computed):
            return ["computed", formulas.term(x.formula)]
        return _result(x) if isinstance(x, Result) else write_literal(x, f"the result{path}")

    return write_tree(traced.tree, map(leaf, traced.leaves, paths(traced.tree)))


def _source(each: Input, formulas: _Formulas) -> Any:
    if each.formula is None:
        return ["operand", [each.operand, each.requires_grad]]
    if each.formula.function is not np.array:
        name = getattr(each.formula.function, "__name__", each.formula.function)
        raise UnsupportedError(f"can't save an array that {name} makes on each call")
    return ["number", formulas.term(each.formula.operands[0])]


def _captured(traced: Traced, tables: _Tables) -> list[int | None]:
    operands = captured_operands(traced)
    tensors = {at: x for at, x, is_grad in operands if not is_grad}
    tables.with_grad.update(tensors[at] for at, _ in traced.grads_read if at in tensors)
    tables.written.update(tensors[x.operand] for x in traced.updates if x.operand in tensors)
    return [None if is_grad else tables.tensor(x) for _, x, is_grad in operands]


def _trace(saved: SavedTrace, tables: _Tables) -> dict[str, Any]:
    traced, formulas = saved.traced, _Formulas(saved.bound)
    if traced.generators:
        raise UnsupportedError("can't save a function that makes random draws. Pass the draws in as an argument.")
    # Lines lose their directory, in either style, so that a file doesn't depend on where it was made.
    written = {
        "arguments": _arguments(saved),
        "grad_enabled": saved.signature.grad_enabled,
        "captured": _captured(traced, tables),
        "graph": _graph(traced.graph, tables),
        "sources": [_source(each, formulas) for each in traced.inputs],
        "results": _results(traced, formulas),
        "assumptions": [[formulas.term(x.formula), x.holds, ntpath.basename(x.line)] for x in traced.assumptions],
        "computed": [formulas.term(x) for x in traced.computed],
        "formulas": formulas.rows,
        "checks": [[x.output, tables.array(x.expected), ntpath.basename(x.line)] for x in traced.checks],
        "updates": [list(x) for x in traced.updates],
        "views": [
            [_result(x.view), _result(x.source), [_operation(s.primitive, s.attrs) for s in x.steps], x.detached]
            for x in traced.views
        ],
        "started": list(traced.started),
        "reshaped": list(traced.reshaped),
        "new_leaves": [_result(x) for x in traced.new_leaves],
        "grads_read": [list(pair) for pair in traced.grads_read],
        "grads_written": [[at, grad and _result(grad)] for at, grad in traced.grads_written],
        "gradients": [[sorted(x.reached), None if x.targets is None else sorted(x.targets)] for x in traced.gradients],
        "sameness": saved.sameness,
        "runs_backward": traced.runs_backward,
    }
    if effect := unaccepted_effect(traced, [*written, "numbers"]):  # those are marked among the arguments
        raise UnsupportedError(f"can't save a function that {effect}")
    return written


def write_program(program: Program) -> tuple[dict[str, Any], bytes]:
    tables, options = _Tables(), program.options
    description = {
        "nderivs": options.nderivs,
        "optimize": options.optimize,
        "backend": options.backend,
        "traces": [_trace(saved, tables) for saved in program.traces],
        "tensors": tables.captured(),
        "arrays": [[dtype, list(shape)] for dtype, shape, _ in tables.arrays],
    }
    if options.ndarrays:  # left out otherwise, so that a release without the option opens the file
        description["ndarrays"] = True
    return description, b"".join(data for _, _, data in tables.arrays)
