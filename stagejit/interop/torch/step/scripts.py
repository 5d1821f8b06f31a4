"""Runs TorchScript in Python while a step is recorded.

TorchScript's own interpreter turns each size into a plain number, so one trace couldn't serve two sizes. It also
rewrites a graph after its first runs, into nodes of the tape that our derivative rules can't stand in for.
A graph that uses anything unknown here is left to TorchScript, and is recorded at the dispatcher like any other code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from stagejit.interop.torch.step.recorder import Recorder
from stagejit.interop.torch.step.script_operators import NUMBERS, function_of

_STRUCTURE = ("Constant", "GetAttr", "If", "Loop", "ListUnpack", "TupleUnpack", "RaiseException")


def _is_plain(kind: Any, may_hold_lists: bool = True) -> bool:
    """Whether Python holds a value of this type as TorchScript does, which it doesn't a dict or a named tuple."""
    if kind.kind() in ("OptionalType", "TupleType") or (kind.kind() == "ListType" and may_hold_lists):
        is_named = kind.kind() == "TupleType" and not kind.annotation_str.startswith("Tuple[")
        return not is_named and all(_is_plain(x, may_hold_lists) for x in kind.containedTypes())
    return kind.kind() in (*NUMBERS, "TensorType", "NoneType", "StringType", "NumberType", "DeviceObjType")


def _module_classes(module: Any) -> set[str]:
    """The names of the classes of a scripted module and of those inside it."""
    children = [child for _, child in torch._C.ModuleDict(module).items()]
    return {module._type().annotation_str}.union(*map(_module_classes, children))


def _can_run(block: Any, modules: set[str]) -> bool:
    for node in block.nodes():
        # Python would get a copy of a list or of an object that is an attribute, and the script may write to that.
        may_hold_lists = node.kind() != "prim::GetAttr"
        for kind in [x.type() for x in node.outputs()]:
            if not (_is_plain(kind, may_hold_lists) or kind.kind() == "FunctionType" or kind.annotation_str in modules):
                return False
        if node.kind().removeprefix("prim::") not in _STRUCTURE and function_of(node) is None:
            return False
        if not all(_can_run(inner, modules) for inner in node.blocks()):
            return False
    return True


def _run(block: Any, given: Sequence[Any], values: dict[int, Any]) -> list[Any]:
    """The outputs of a graph or of a block in it. `values` has those computed so far, by their numbers."""
    values.update(zip([x.unique() for x in block.inputs()], given, strict=True))
    for node in block.nodes():
        outputs = _outputs(node, [values[x.unique()] for x in node.inputs()], values)
        values.update(zip([x.unique() for x in node.outputs()], outputs, strict=True))
    return [values[x.unique()] for x in block.outputs()]


def _outputs(node: Any, inputs: list[Any], values: dict[int, Any]) -> Sequence[Any]:
    match node.kind():
        case "prim::Constant":
            return [None if node.output().type().kind() == "FunctionType" else node.output().toIValue()]
        case "prim::GetAttr":
            return [inputs[0].getattr(node.s("name"))]
        case "prim::ListUnpack" | "prim::TupleUnpack":
            return inputs[0]
        case "aten::Int" if node.input().node().kind() == "prim::NumToTensor":  # a traced module's way to use a size
            number = node.input().node().input()
            if number.type().kind() == "IntType" and all(x.user.kind() == "aten::Int" for x in node.input().uses()):
                return [values[number.unique()]]
        case "prim::RaiseException":
            raise torch.jit.Error(inputs[0])
        case "prim::If":
            return _run(list(node.blocks())[0 if inputs[0] else 1], [], values)
        case "prim::Loop":
            most, goes_on, *carried = inputs
            count = 0
            while goes_on and count < most:
                goes_on, *carried = _run(next(node.blocks()), [count, *carried], values)
                count += 1
            return carried
    function = function_of(node)
    assert function is not None
    result = function(*inputs)
    return [result] if node.outputsSize() == 1 else result or []


def _fits(value: Any, kind: Any) -> bool:
    """Whether TorchScript would take the argument as it is, with no conversion and no copy."""
    if kind.kind() == "OptionalType":
        return value is None or _fits(value, kind.getElementType())
    if kind.kind() == "TensorType":
        return isinstance(value, torch.Tensor)
    classes = {"IntType": (int, torch.SymInt), "FloatType": (float,), "BoolType": (bool,), "StringType": (str,)}
    return type(value) in classes.get(kind.kind(), ())


def _bound(arguments: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
    """A value for each of a schema's arguments, or None if the call doesn't fit them."""
    named = {x.name: x.default_value for x in arguments if x.has_default_value()}
    positional = dict(zip([x.name for x in arguments], args))
    named |= positional | kwargs
    if len(args) > len(arguments) or positional.keys() & kwargs.keys() or named.keys() != {x.name for x in arguments}:
        return None
    return [named[x.name] for x in arguments] if all(_fits(named[x.name], x.type) for x in arguments) else None


def _call(recorder: Recorder, original: Callable[..., Any], script: Any, args: Any, kwargs: Any) -> Any:
    if recorder.is_recording and recorder.is_on_this_thread:
        owner = [script.owner] if isinstance(script, torch.ScriptMethod) else []
        given, graph = _bound(script.schema.arguments[len(owner) :], args, kwargs), script.inlined_graph
        modules = _module_classes(script.owner) if owner else set()
        if given is not None and all(_is_plain(x.type()) for x in graph.outputs()) and _can_run(graph, modules):
            try:
                return _run(graph, [*owner, *given], {})[0]
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise RuntimeError(f"{error}, in TorchScript") from error  # the class that TorchScript raises
    return original(script, *args, **kwargs)


@contextmanager
def interpreting_scripts(recorder: Recorder) -> Iterator[None]:
    """No mode of PyTorch's sees a call of a script, so the two classes' `__call__` is replaced in this block."""

    def replacement(original: Callable[..., Any]) -> Callable[..., Any]:
        call = partial(_call, recorder, original)
        return lambda script, /, *args, **kwargs: call(script, args, kwargs)

    with ExitStack() as stack:
        for kind in (torch.ScriptMethod, torch.jit.ScriptFunction):
            stack.enter_context(patch.object(kind, "__call__", replacement(kind.__call__)))
        # TorchScript's optimiser may fuse operators into kernels that bypass the dispatcher.
        stack.enter_context(torch.jit.optimized_execution(False))
        yield
