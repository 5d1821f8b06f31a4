"""Runs TorchScript in Python while a step is recorded.

TorchScript's own interpreter turns each size into a plain number, so one trace couldn't serve two sizes. It also
rewrites a graph after its first runs, into nodes of the tape that our derivative rules can't stand in for.
A graph that uses anything unknown here is left to TorchScript, and is recorded at the dispatcher like any other code.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch

from stagejit.interop.torch.step.recorder import Recorder


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


# What these do to a tensor's sizes, to numbers and to lists. Python's operators keep a size symbolic.
_QUERIES: dict[str, Callable[..., Any]] = {
    "aten::size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "aten::numel": lambda x: x.numel(),
    "aten::len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "prim::unchecked_cast": lambda x: x,
    "prim::Uninitialized": lambda: None,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::TupleIndex": operator.getitem,
}
_AS_IN_PYTHON = ("add", "sub", "mul", "neg", "floordiv", "eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": getattr(operator, name) for name in _AS_IN_PYTHON},
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::__not__": operator.not_,
    "aten::__getitem__": operator.getitem,
    "aten::slice": lambda items, *bounds: items[slice(*bounds)],
    "aten::append": _append,
    "aten::list": list,
}
_STRUCTURE = ("Constant", "GetAttr", "If", "Loop", "ListUnpack", "TupleUnpack", "RaiseException")
_NUMBERS = ("IntType", "FloatType", "BoolType")


def _is_plain(kind: Any) -> bool:
    """Whether Python holds a value of this type as TorchScript does, which it doesn't a dict or a named tuple."""
    if kind.kind() in ("ListType", "OptionalType", "TupleType"):
        is_named = kind.kind() == "TupleType" and not kind.annotation_str.startswith("Tuple[")
        return not is_named and all(map(_is_plain, kind.containedTypes()))
    return kind.kind() in (*_NUMBERS, "TensorType", "NoneType", "StringType", "NumberType", "DeviceObjType")


@cache
def _operator(schema_text: str) -> Callable[..., Any] | None:
    """Calls the operator with a node's inputs. None if it may change a list, which PyTorch would first copy."""
    schema = torch._C.parse_schema(schema_text)
    arguments = schema.arguments
    if any(x.alias_info and x.alias_info.is_write and x.type.kind() != "TensorType" for x in arguments):
        return None
    namespace, _, name = schema.name.partition("::")
    op = getattr(getattr(getattr(torch.ops, namespace), name, None), schema.overload_name or "default", None)
    if op is None or "..." in schema_text or any(x.type.kind() == "VarType" for x in arguments):
        return None
    count, names = sum(not x.kwarg_only for x in arguments), [x.name for x in arguments if x.kwarg_only]
    return lambda *inputs: op(*inputs[:count], **dict(zip(names, inputs[count:])))


def _function_of(node: Any) -> Callable[..., Any] | None:
    kind = node.kind()
    if kind in _QUERIES:
        return _QUERIES[kind]
    types = [x.type() for x in node.inputs()]
    on_numbers = all(x.kind() in _NUMBERS for x in types)
    on_a_list = bool(types) and types[0].kind() == "ListType" and kind not in ("aten::eq", "aten::ne")
    if kind in _ARITHMETIC and (on_numbers or on_a_list):
        return _ARITHMETIC[kind]
    return _operator(node.schema()) if node.schema().startswith(kind) else None


def _can_run(block: Any) -> bool:
    for node in block.nodes():
        if not all(_is_plain(x.type()) or x.type().kind() in ("ClassType", "FunctionType") for x in node.outputs()):
            return False
        if node.kind().removeprefix("prim::") not in _STRUCTURE and _function_of(node) is None:
            return False
        if node.kind() == "prim::GetAttr" and node.output().type().kind() == "ListType":
            return False  # Python would get a copy, which the script may write to
        if not all(map(_can_run, node.blocks())):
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
    function = _function_of(node)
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
        if given is not None and all(_is_plain(x.type()) for x in graph.outputs()) and _can_run(graph):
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
