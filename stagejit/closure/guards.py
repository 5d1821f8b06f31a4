"""Generates the guards on a call's arguments and captured tensors. They also fetch the operands of the trace."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stagejit.closure.formulas import Formulas
from stagejit.closure.signature import ArrayKind, Signature, Static, static_key
from stagejit.devices import HOST, device_of
from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.handle import read
from stagejit.eager.tensor import Tensor, as_supported_array
from stagejit.ir.sizes import Size, symbol
from stagejit.source import Source
from stagejit.tracing.records import Traced
from stagejit.trees import Pair, Tree

_ARGUMENTS_DIFFER = ""  # no reason is given, because comparing the two signatures gives a better one


class Miss(NamedTuple):
    """Returned in place of a result when a guard fails: a cache miss. Nothing has been changed."""

    reason: str


class Operand(NamedTuple):
    """The names of the variables that hold an operand and its parts."""

    kind: ArrayKind
    given: str  # the object that the caller passed, or that the function captured
    handle: str  # the same, except under `vmap` or in a trace, where a tensor from outside has a proxy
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
    """Guards the nesting of the variable `name`, and gives a variable for each of its leaves."""
    if tree is None:
        yield name
        return
    if issubclass(tree.kind, Pair):
        miss_if(source, f"type({name}) is not {source.constant(tree.kind)}", _ARGUMENTS_DIFFER)
        yield from source.unpack(f"{name}._parts", 2)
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


class GuardWriter(Source):
    """Writes the start of a replay, which checks `args`, `kwargs` and the captured tensors, and names each operand."""

    def __init__(self, traced: Traced, parameters: str) -> None:
        super().__init__("replay", parameters)
        self._traced = traced
        self._symbols: set[str] = set()
        self._operands: list[Operand] = []
        self._formulas = Formulas(self, Miss("a computation on a size or a number raised"))

    def guard_arguments(self, signature: Signature) -> None:
        assert signature.tree is not None
        miss_if(self, f"{self.call(GRAD_ENABLED.get)} is not {signature.grad_enabled}", _ARGUMENTS_DIFFER)
        positional, named = signature.tree.children
        names = [*_unpack(self, "args", positional, True), *_unpack(self, "kwargs", named, True)]
        for position, (name, leaf) in enumerate(zip(names, signature.leaves)):
            if isinstance(leaf, ArrayKind):
                self._guard_array(name, leaf, _ARGUMENTS_DIFFER)
            elif position in self._traced.numbers:
                differs = f"type({self._number(name)}) is not {self.constant(type(leaf.value))}"
                miss_if(self, differs, _ARGUMENTS_DIFFER)
                self._formulas.numbers[position] = name
            else:
                self._guard_static(name, leaf)

    def guard_keys(self, keys: frozenset[Tensor], keyed: Mapping[int, Tensor]) -> None:
        """`keys` are in captured dicts and sets. The `keyed` arguments must be the same ones, and no other may be."""
        reason = "an argument is another of the tensors that a dict or a set holds"
        for position, operand in enumerate(self._operands):
            if keys and operand.kind.is_tensor:
                test = f"is not {self.constant(keyed[position])}" if position in keyed else f"in {self.constant(keys)}"
                miss_if(self, f"{operand.given} {test}", reason)

    def guard_captured(self, kinds: Sequence[ArrayKind], found: Mapping[Tensor, tuple[str, str]]) -> None:
        """`found` has the variable and the path of each tensor that the guards on captured state have fetched."""
        for tensor, kind in zip(self._traced.captured, kinds):
            owner = self._traced.grad_owners.get(len(self._operands))
            if tensor in found:
                name, path = found[tensor]
            elif owner is not None:
                name, path = self.assign(self._grad(owner)), "a .grad"
            else:
                name, path = self.constant(tensor), "a captured tensor"
            self._guard_array(name, kind, f"{path} is no longer {kind}")

    def _symbol_names(self) -> list[str]:
        return [repr(symbol(number)) for number in range(len(self._symbols))]

    # A replay under `vmap` or in a trace reads its arguments differently, and overrides the methods below.

    def _number(self, name: str) -> str:
        return name

    def _grad(self, position: int) -> str:
        return f"{self._operands[position].handle}._grad"

    def _guard_static(self, name: str, expected: Static) -> None:
        guard_static(self, name, expected)

    def _guard_array(self, name: str, kind: ArrayKind, reason: str) -> None:
        handle, data, edge = name, self.variable("data"), self.variable("edge")
        if kind.is_tensor:
            miss_if(self, f"type({name}) is not {self.constant(Tensor)}", reason)
            handle = self._read_tensor(name, data, edge)
            miss_if(self, f"{edge} is {'' if kind.requires_grad else 'not '}None", reason)
            miss_if(self, self._device_differs(data, kind.device), reason)
        else:
            miss_if(self, f"not isinstance({name}, {self.constant(np.ndarray)})", reason)
            self.line(f"{data}, {edge} = {self.call(as_supported_array, name)}, None")
        miss_if(self, self._dtype_differs(data, kind.type.dtype), reason)
        shape = tuple(self._traced.shapes[len(self._operands)])
        for axis, size in enumerate(shape):
            # A symbol takes its value from the first axis that has it. Sizes 0 and 1 always get traces of their own.
            if isinstance(size, Size) and repr(size) not in self._symbols:
                self._symbols.add(repr(size))
                length = self._length(f"{data}.shape[{axis}]")
                miss_if(self, f"len({data}.shape) != {len(shape)} or ({size!r} := {length}) < 2", reason)
        miss_if(self, self._shape_differs(data, repr(shape)), reason)
        self._operands.append(Operand(kind, name, handle, data, edge))

    def _read_tensor(self, name: str, data: str, edge: str) -> str:
        """Assigns the tensor's data and edge to those variables, and gives the tensor that effects must act on."""
        # This is `read`, with its common case written out to save a call.
        self.line(f"sharing = {name}._sharing")
        is_current = f"{name}._interceptor is None and (sharing is None or sharing.version == sharing.storage.version)"
        self.line(f"{data}, {edge} = {name}._var if {is_current} else {self.call(read, name)}")
        return name

    def _device_differs(self, data: str, device: str) -> str:
        shortcut = f"type({data}) is not {self.constant(np.ndarray)} and " if device == HOST else ""
        return f"{shortcut}{self.call(device_of, data)} != {device!r}"

    def _dtype_differs(self, data: str, dtype: np.dtype) -> str:
        return f"{data}.dtype is not {self.constant(dtype)} and {data}.dtype != {self.constant(dtype)}"

    def _length(self, size: str) -> str:
        return size

    def _shape_differs(self, data: str, shape: str) -> str:
        return f"{data}.shape != {shape}"
