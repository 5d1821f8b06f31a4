"""Turns a function's traces into the two parts of a file: a description that becomes JSON, and the arrays' bytes."""

import ntpath
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stagejit.closure.signature import ArrayKind
from stagejit.eager.dynamic import Argument, Formula
from stagejit.eager.tensor import Tensor
from stagejit.errors import UnsupportedError
from stagejit.ir.sizes import Size
from stagejit.saving.contents import FileContents, SavedTrace, SizeCheck, own_tensors
from stagejit.saving.graphs import write_graph, write_operation
from stagejit.saving.literals import write_literal, write_size
from stagejit.saving.nesting import write_tree
from stagejit.saving.vocabulary import FUNCTIONS, NumberFunction
from stagejit.tracing import effects
from stagejit.tracing.records import Computed, Input, Result, Traced
from stagejit.trees import argument_paths, paths

_FUNCTION_NAMES = {each.function: name for name, each in FUNCTIONS.items()}


class _Tables:
    """The arrays and the captured tensors, which all traces of a file share. Each is numbered at its first use."""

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
        """The table of tensors. A tensor's `.grad` is saved too if some trace reads it."""
        if effects.written_and_shared(list(self.tensors), [self.tensors[x] for x in self.written]):
            raise UnsupportedError("can't save a function that updates a captured tensor and captures a view of it")
        grads = {x: self.tensor(x._grad) for x in list(self.tensors) if x in self.with_grad and x._grad is not None}
        return [[self.array(x.numpy()), x.requires_grad, grads.get(x)] for x in self.tensors]


class _Formulas:
    """Lists each formula once, after its operands. A user's loop can make a chain of them too deep to recurse."""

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
    tensors = own_tensors(traced)
    tables.with_grad.update(tensors[x.operand] for x in traced.effects_of(effects.ReadGrad) if x.operand in tensors)
    tables.written.update(tensors[x.operand] for x in traced.effects_of(effects.Update) if x.operand in tensors)
    operands = range(traced.argument_count, len(traced.shapes))
    return [tables.tensor(tensors[operand]) if operand in tensors else None for operand in operands]


def _effects(traced: Traced, formulas: _Formulas, tables: _Tables) -> dict[str, Any]:
    """The fields that hold a trace's effects. An effect that has no encoding here is refused."""
    # A line loses its directory, whether Windows' or POSIX's, so that a file doesn't depend on where it was made.
    line = ntpath.basename
    encodings: dict[type[effects.Effect], tuple[str, Callable[[Any], Any]]] = {
        effects.Assumption: ("assumptions", lambda x: [formulas.term(x.formula), x.holds, line(x.line)]),
        effects.Computation: ("computed", lambda x: formulas.term(x.formula)),
        effects.CheckedValue: ("checks", lambda x: [x.output, tables.array(x.expected), line(x.line)]),
        effects.Update: ("updates", lambda x: [x.operand, x.output, x.recorded]),
        effects.SharedView: ("views", _view),
        effects.RequireGrad: ("started", lambda x: x.operand),
        effects.ContiguousOperand: ("reshaped", lambda x: x.operand),
        effects.NewLeaf: ("new_leaves", lambda x: _result(x.result)),
        effects.ReadGrad: ("grads_read", lambda x: [x.operand, x.grad]),
        effects.FilledGrad: ("grads_written", lambda x: [x.operand, x.grad and _result(x.grad)]),
        effects.InnerGradient: ("gradients", _gradient),
    }
    # A flag is dropped, because the object that holds it isn't in the file.
    if refused := traced.unaccepted_effect([*encodings, effects.SameTensors, effects.RunsBackward, effects.SetFlag]):
        raise UnsupportedError(f"can't save a function that {refused.description}")
    return {
        **{name: [encode(x) for x in traced.effects_of(kind)] for kind, (name, encode) in encodings.items()},
        "sameness": next((x.groups for x in traced.effects_of(effects.SameTensors)), None),
        "runs_backward": bool(traced.effects_of(effects.RunsBackward)),
    }


def _view(view: effects.SharedView) -> list[Any]:
    steps = [write_operation(step.primitive, step.attrs) for step in view.steps]
    return [_result(view.view), _result(view.source), steps, view.detached]


def _gradient(gradient: effects.InnerGradient) -> list[Any]:
    return [sorted(gradient.reached), None if gradient.targets is None else sorted(gradient.targets)]


def _is_size_check(effect: effects.Effect) -> bool:
    """Whether it came from a loaded function that was inlined. Loading the new file adds a check of the whole graph."""
    return type(effect) is effects.Computation and isinstance(effect.formula.function, SizeCheck)


def _trace(saved: SavedTrace, tables: _Tables) -> dict[str, Any]:
    traced = replace(saved.traced, effects=tuple(x for x in saved.traced.effects if not _is_size_check(x)))
    if traced.generators:
        raise UnsupportedError("can't save a function that makes random draws. Pass the draws in as an argument.")
    formulas = _Formulas(saved.bound)
    # Arrays and formulas are numbered as they are met, so the order of these fields decides the file's bytes.
    return {
        "arguments": _arguments(saved),
        "grad_enabled": saved.signature.grad_enabled,
        "captured": _captured(traced, tables),
        "graph": write_graph(traced.graph, tables.array),
        "sources": [_source(each, formulas) for each in traced.inputs],
        "results": _results(traced, formulas),
        **_effects(traced, formulas, tables),
        "formulas": formulas.rows,
    }


def write_contents(contents: FileContents) -> tuple[dict[str, Any], bytes]:
    tables, options = _Tables(), contents.options
    description = {
        "nderivs": options.nderivs,
        "optimize": options.optimize,
        "backend": options.backend,
        "traces": [_trace(saved, tables) for saved in contents.traces],
        "tensors": tables.captured(),
        "arrays": [[dtype, list(shape)] for dtype, shape, _ in tables.arrays],
    }
    if options.ndarrays:  # left out otherwise, so that a release without the option opens the file
        description["ndarrays"] = True
    return description, b"".join(data for _, _, data in tables.arrays)
