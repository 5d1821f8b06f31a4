"""Generates the checks that a call matches a trace, which also fetch its operands."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stagejit.closure.formulas import Formulas
from stagejit.closure.signature import ArrayKind, Signature, Static, static_key
from stagejit.closure.source import Source
from stagejit.devices import HOST, device_of
from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.handle import read
from stagejit.eager.tape import Edge
from stagejit.eager.tensor import Tensor, as_supported_array
from stagejit.ir.sizes import Size, symbol
from stagejit.ir.types import Shape
from stagejit.tracing.records import Traced
from stagejit.trees import Tree

_ARGUMENTS_DIFFER = ""  # comparing signatures explains it better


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


def guard_static(source: Source, name: str, expected: Static, reason: str = _ARGUMENTS_DIFFER) -> None:
    differs = f"{source.call(static_key, name)} != {source.constant(expected.key)}"
    if isinstance(expected.value, set | np.void):  # these are compared by content, and can change
        miss_if(source, differs, reason)
    else:
        miss_if(source, f"{name} is not {source.constant(expected.value)} and {differs}", reason)


def _unpack(source: Source, name: str, tree: Tree | None, is_kind_known: bool = False) -> Iterator[str]:
    if tree is None:
        yield name
        return
    other_kind = "" if is_kind_known else f"type({name}) is not {source.constant(tree.kind)} or "
    miss_if(source, other_kind + (f"len({name}) != {len(tree.children)}" if tree.children else name), _ARGUMENTS_DIFFER)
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


class Guards:
    """Guards the variables `args` and `kwargs`, and then all else that a trace took for granted."""

    def __init__(self, source: Source, traced: Traced) -> None:
        self._source, self._traced = source, traced
        self._symbols: set[str] = set()
        self.operands: list[Operand] = []
        self.formulas = Formulas(source, Miss("a computation on a size or a number raised"))

    def arguments(self, signature: Signature) -> None:
        source = self._source
        assert signature.tree is not None
        miss_if(source, f"{source.call(GRAD_ENABLED.get)} is not {signature.grad_enabled}", _ARGUMENTS_DIFFER)
        positional, named = signature.tree.children
        names = [*_unpack(source, "args", positional, True), *_unpack(source, "kwargs", named, True)]
        for position, (name, leaf) in enumerate(zip(names, signature.leaves)):
            if isinstance(leaf, ArrayKind):
                self._array(name, leaf, _ARGUMENTS_DIFFER)
            elif position in self._traced.numbers:
                miss_if(source, f"type({name}) is not {source.constant(type(leaf.value))}", _ARGUMENTS_DIFFER)
                self.formulas.numbers[position] = name
            else:
                guard_static(source, name, leaf)

    def captured(self, kinds: Sequence[ArrayKind], found: dict[Tensor, tuple[str, str]]) -> None:
        """`found` has the variable and the path of each tensor whose source is known."""
        source, traced = self._source, self._traced
        owners = {grad: owner for owner, grad in reversed(traced.grads_read)}
        for tensor, kind in zip(traced.captured, kinds):
            if tensor in found:
                name, path = found[tensor]
            elif len(self.operands) in owners:
                name, path = source.assign(f"{self.operands[owners[len(self.operands)]].handle}._grad"), "a .grad"
            else:
                name, path = source.constant(tensor), "a captured tensor"
            self._array(name, kind, f"{path} is no longer {kind}")
        for owner, grad in traced.grads_read:
            expected = "None" if grad is None else self.operands[grad].handle
            miss_if(source, f"{self.operands[owner].handle}._grad is not {expected}", "a .grad was set or cleared")

    def identities(self, leaves: Sequence[Any], keys: frozenset[Tensor]) -> None:
        """Which of the `keys` of captured dicts and sets each argument is."""
        source, reason = self._source, "an argument is another of the tensors that a dict or a set holds"
        for operand, array in zip(self.operands, (x for x in leaves if isinstance(x, Tensor | np.ndarray))):
            if keys and isinstance(array, Tensor):
                test = f"is not {source.constant(array)}" if array in keys else f"in {source.constant(keys)}"
                miss_if(source, f"{operand.handle} {test}", reason)

    def formulas_and_assumptions(self) -> None:
        """All that is computed from sizes and numbers, so that whatever of it fails does so before any effect."""
        for formula, holds, line in self._traced.assumptions:
            reason = f"the comparison of a size or a number at {line} came out the other way"
            miss_if(self._source, f"{'not ' * holds}{self.formulas.name(formula)}", reason)
        for formula in self._traced.computed:
            self.formulas.name(formula)
        for each in self._traced.inputs:
            if each.formula is not None and each.formula.function is np.array:  # rather than a draw
                self.formulas.name(each.formula)

    def sizes(self) -> list[str]:
        return [repr(symbol(number)) for number in range(len(self._symbols))]

    def _array(self, handle: str, kind: ArrayKind, reason: str) -> None:
        source = self._source
        data, edge = source.variable("data"), source.variable("edge")
        if kind.is_tensor:
            miss_if(source, f"type({handle}) is not {source.constant(Tensor)}", reason)
            source.line(f"sharing = {handle}._sharing")
            current = f"{handle}._tracer is None and (sharing is None or sharing.version == sharing.storage.version)"
            source.line(f"{data}, {edge} = {handle}._var if {current} else {source.call(read, handle)}")
            miss_if(source, f"{edge} is {'' if kind.requires_grad else 'not '}None", reason)
            is_elsewhere = f"{source.call(device_of, data)} != {kind.device!r}"
            on_host = f"type({data}) is not {source.constant(np.ndarray)} and " * (kind.device == HOST)
            miss_if(source, on_host + is_elsewhere, reason)
        else:
            miss_if(source, f"not isinstance({handle}, {source.constant(np.ndarray)})", reason)
            source.line(f"{data}, {edge} = {source.call(as_supported_array, handle)}, None")
        dtype = source.constant(kind.type.dtype)
        miss_if(source, f"{data}.dtype is not {dtype} and {data}.dtype != {dtype}", reason)
        self._shape(data, self._traced.shapes[len(self.operands)], reason)
        self.operands.append(Operand(kind, handle, data, edge))

    def _shape(self, data: str, shape: Shape, reason: str) -> None:
        """A symbol takes its value from the first axis that has it."""
        source = self._source
        for axis, size in enumerate(shape):
            if isinstance(size, Size) and repr(size) not in self._symbols:
                self._symbols.add(repr(size))
                miss_if(source, f"{data}.ndim != {len(shape)} or ({size!r} := {data}.shape[{axis}]) < 2", reason)
        miss_if(source, f"{data}.shape != {tuple(shape)!r}", reason)


def sameness(edges: Sequence[Edge | int | None]) -> list[int]:
    """For each operand, the first one that is the same tensor to the tape."""
    first: dict[Edge | int | None, int] = {}
    return [first.setdefault(edge, position) for position, edge in enumerate(edges)]


def written_and_shared(operands: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether a write to one of the `written` operands would be seen through another operand."""
    owners = [id(x._sharing.storage if isinstance(x, Tensor) and x._sharing else x) for x in operands]
    if len(set(owners)) < len(owners) and any(owners.count(owners[i]) > 1 for i in written):
        return True
    arrays = [j for j, x in enumerate(operands) if isinstance(x, np.ndarray)]
    targets = set(arrays).intersection(written) if len(arrays) > 1 else ()
    return any(np.may_share_memory(operands[i], operands[j]) for i in targets for j in arrays if j != i)
