"""The Python function that stands for each operator in a TorchScript graph, for the interpreter in `scripts.py`.

Most are the operator itself. Those that compute with sizes are Python's own, which keep a size symbolic, but only where
Python gives what TorchScript does.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from stagejit.interop.torch.records import SYMBOLIC

aten = torch.ops.aten

NUMBERS = {"IntType": torch.int64, "FloatType": torch.float64, "BoolType": torch.bool}
_SMALL = 2**31  # TorchScript's integers wrap around at 64 bits, which no product of two smaller ones reaches


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _format(template: str, *values: Any) -> str:
    first, *rest = template.split("{}")
    return first + "".join(f"{value}{text}" for value, text in zip(values, rest))


_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "aten::size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "aten::numel": lambda x: x.numel(),
    "aten::len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::warn": lambda message, _level: warnings.warn(message, stacklevel=1),
    "prim::unchecked_cast": lambda x: x,
    "prim::Uninitialized": lambda: None,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::TupleIndex": operator.getitem,
}
_ON_LISTS: dict[str, Callable[..., Any]] = {
    "aten::add": operator.add,
    "aten::mul": operator.mul,
    "aten::__getitem__": operator.getitem,
    "aten::slice": lambda items, *bounds: items[slice(*bounds)],
    "aten::append": _append,
    "aten::list": list,
}
_ON_SHAPES: dict[str, Callable[..., Any]] = {"aten::eq": operator.eq, "aten::ne": operator.ne}
_AS_IN_PYTHON = ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": getattr(operator, name) for name in _AS_IN_PYTHON},
    "aten::div": operator.truediv,
    "aten::Float": torch.sym_float,
}
# TorchScript rounds the quotient of two floats before it takes the floor, so its `2.0 // 0.1` is 20 and Python's is 19.
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **_ON_NUMBERS,
    "aten::floordiv": operator.floordiv,
    "aten::remainder": operator.mod,
    "prim::max": torch.sym_max,
    "prim::min": torch.sym_min,
}


def _arithmetic(in_python: Callable[..., Any], in_script: Callable[..., Any], *numbers: Any) -> Any:
    """TorchScript computes all that it can, since Python's integers don't wrap, and its `1.0 / 0.0` raises."""
    examples = [x.node.hint if isinstance(x, SYMBOLIC) else x for x in numbers]
    keeps_a_symbol = any(isinstance(x, SYMBOLIC) for x in numbers) and all(abs(x) < _SMALL for x in examples)
    with torch._C.DisableTorchFunction():  # otherwise a rehearsal would seem to skip a call that its guide made
        return in_python(*numbers) if keeps_a_symbol else in_script(*numbers)


def _tensor(held_as: torch.dtype, data: Any, dtype: int | None, device: Any, requires_grad: bool = False) -> Any:
    """TorchScript makes such a tensor without the dispatcher, so a recording couldn't tell where it came from."""
    default = torch.get_default_dtype() if held_as.is_floating_point else held_as
    make = torch.tensor if isinstance(data, list) else partial(torch.full, ())
    tensor = aten.to.dtype(make(data, dtype=held_as, device=device), default if dtype is None else dtype)
    return tensor.requires_grad_() if requires_grad else tensor


def _innermost(kind: Any) -> str:
    return _innermost(kind.getElementType()) if kind.kind() == "ListType" else kind.kind()


def _is_generic(kind: Any) -> bool:
    return kind.kind() == "VarType" or any(map(_is_generic, kind.containedTypes()))


@cache
def _operator(schema_text: str) -> Callable[..., Any] | None:
    """Calls the operator with a node's inputs. None if Python can't, or if PyTorch would write to a copy of a list."""
    schema = torch._C.parse_schema(schema_text)
    arguments = schema.arguments
    if any(x.alias_info and x.alias_info.is_write and x.type.kind() != "TensorType" for x in arguments):
        return None
    namespace, _, name = schema.name.partition("::")
    op = getattr(getattr(getattr(torch.ops, namespace), name, None), schema.overload_name or "default", None)
    if op is None or "..." in schema_text or any(_is_generic(x.type) for x in arguments):
        return None
    count, names = sum(not x.kwarg_only for x in arguments), [x.name for x in arguments if x.kwarg_only]
    return lambda *inputs: op(*inputs[:count], **dict(zip(names, inputs[count:])))


def function_of(node: Any) -> Callable[..., Any] | None:
    """The function from the node's inputs to its result, or None if the graph must be left to TorchScript."""
    kind, types = node.kind(), [x.type() for x in node.inputs()]
    kinds = [x.kind() for x in types]
    if kind in _ON_ANYTHING:
        return _ON_ANYTHING[kind]
    if kind in _ON_LISTS and kinds[0] == "ListType":
        return _ON_LISTS[kind]
    if kind in _ON_SHAPES and all(x.annotation_str == "List[int]" for x in types):
        return _ON_SHAPES[kind]
    if kind == "aten::format":  # TorchScript spells some values otherwise, which matters only outside a message
        users = {x.user.kind() for x in node.output().uses()}
        return _format if users <= {"prim::RaiseException", "aten::warn"} else None
    if kind in ("aten::tensor", "aten::as_tensor", "prim::NumToTensor") and _innermost(types[0]) in NUMBERS:
        held_as = NUMBERS[_innermost(types[0])]
        return partial(torch.full, (), dtype=held_as) if kind == "prim::NumToTensor" else partial(_tensor, held_as)
    in_script = _operator(node.schema()) if node.schema().startswith(kind) else None
    table = _ON_INTEGERS if set(kinds) == {"IntType"} else _ON_NUMBERS if set(kinds) <= {"IntType", "FloatType"} else {}
    return partial(_arithmetic, table[kind], in_script) if in_script and kind in table else in_script
