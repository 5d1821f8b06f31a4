"""Generates the checks that a call matches a trace, which also fetch its operands."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stagejit.closure.signature import ArrayKind, Signature, Static, static_key
from stagejit.closure.source import Source
from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.handle import read
from stagejit.eager.tape import Edge
from stagejit.eager.tensor import Tensor, as_supported_array
from stagejit.trees import Tree

_ARGUMENTS_DIFFER = "the arguments changed"


class Miss(NamedTuple):
    """Returned in place of a result by a call that a guard turned away."""

    reason: str


class Operand(NamedTuple):
    """The names of the variables that hold an operand and its parts."""

    kind: ArrayKind
    handle: str
    data: str
    edge: str


def miss_if(source: Source, condition: str, reason: str) -> None:
    source.line(f"if {condition}: return {source.constant(Miss(reason))}")


def guard_array(source: Source, handle: str, kind: ArrayKind, reason: str = _ARGUMENTS_DIFFER) -> Operand:
    data, edge = source.variable("data"), source.variable("edge")
    if kind.is_tensor:
        miss_if(source, f"type({handle}) is not {source.constant(Tensor)}", reason)
        source.line(f"sharing = {handle}._sharing")
        current = f"{handle}._tracer is None and (sharing is None or sharing.version == sharing.storage.version)"
        source.line(f"{data}, {edge} = {handle}._var if {current} else {source.call(read, handle)}")
        miss_if(source, f"{edge} is {'' if kind.requires_grad else 'not '}None", reason)
    else:
        miss_if(source, f"not isinstance({handle}, {source.constant(np.ndarray)})", reason)
        source.line(f"{data}, {edge} = {source.call(as_supported_array, handle)}, None")
    dtype, shape = map(source.constant, kind.type)
    miss_if(source, f"{data}.shape != {shape} or ({data}.dtype is not {dtype} and {data}.dtype != {dtype})", reason)
    return Operand(kind, handle, data, edge)


def guard_static(source: Source, name: str, expected: Static, reason: str = _ARGUMENTS_DIFFER) -> None:
    differs = f"{source.call(static_key, name)} != {source.constant(expected.key)}"
    if isinstance(expected.value, set):  # the one value that is compared by content, and can change
        miss_if(source, differs, reason)
    else:
        miss_if(source, f"{name} is not {source.constant(expected.value)} and {differs}", reason)


def _unpack(source: Source, name: str, tree: Tree | None) -> Iterator[str]:
    if tree is None:
        yield name
        return
    miss_if(
        source,
        f"type({name}) is not {source.constant(tree.kind)} or len({name}) != {len(tree.children)}",
        _ARGUMENTS_DIFFER,
    )
    if not tree.children:
        return
    if tree.keys is not None:
        if all(type(key) is str for key in tree.keys):
            miss_if(source, f"tuple({name}) != {source.constant(tree.keys)}", _ARGUMENTS_DIFFER)
        else:
            guard_static(source, source.assign(f"tuple({name})"), Static(static_key(tree.keys), tree.keys))
        name = f"{name}.values()"
    for item, child in zip(source.unpack(name, len(tree.children)), tree.children):
        yield from _unpack(source, item, child)


def guard_arguments(source: Source, signature: Signature) -> list[Operand]:
    """Guards the variables `args` and `kwargs`."""
    assert signature.tree is not None
    miss_if(source, f"{source.call(GRAD_ENABLED.get)} is not {signature.grad_enabled}", _ARGUMENTS_DIFFER)
    positional, named = signature.tree.children
    operands = []
    for name, leaf in zip([*_unpack(source, "args", positional), *_unpack(source, "kwargs", named)], signature.leaves):
        if isinstance(leaf, ArrayKind):
            operands.append(guard_array(source, name, leaf))
        else:
            guard_static(source, name, leaf)
    return operands


def sameness(edges: Sequence[Edge | None]) -> list[int]:
    """For each operand, the first one that is the same tensor to the tape."""
    first: dict[Edge | None, int] = {}
    return [first.setdefault(edge, position) for position, edge in enumerate(edges)]


def written_and_shared(operands: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether a write to one of the `written` operands would be seen through another operand."""
    tensors = [x._sharing.storage if x._sharing else x for x in operands if isinstance(x, Tensor)]
    if len(set(map(id, tensors))) == len(operands):
        return False

    def overlap(x: Any, y: Any) -> bool:
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            return x is y or bool(x._sharing and y._sharing and x._sharing.storage is y._sharing.storage)
        return isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and np.may_share_memory(x, y)

    return any(overlap(operands[i], other) for i in written for j, other in enumerate(operands) if j != i)
