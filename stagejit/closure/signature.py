"""What tells two calls apart, and why a call missed the cache."""

from __future__ import annotations

import dataclasses
import struct
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from stagejit.devices import HOST, device_of, moved
from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.handle import read
from stagejit.eager.tape import new_var
from stagejit.eager.tensor import Tensor, as_supported_array, wrap
from stagejit.ir.sizes import least
from stagejit.ir.types import Type
from stagejit.tracing.records import Place
from stagejit.trees import Tree, argument_paths, flatten

_NUMBERS = (int, float, complex, np.float32, np.float64, np.complex128, np.int64)


class ArrayKind(NamedTuple):
    """All that a trace depends on about an array, which is everything but its values."""

    is_tensor: bool
    type: Type
    requires_grad: bool
    device: str = HOST

    @staticmethod
    def of(array: Tensor | np.ndarray) -> ArrayKind:
        data, edge = read(array) if isinstance(array, Tensor) else (as_supported_array(array), None)
        return ArrayKind(isinstance(array, Tensor), Type(data.dtype, data.shape), edge is not None, device_of(data))

    def stand_in(self) -> Tensor | np.ndarray:
        """An array of zeros of this kind. On the host it takes no memory."""
        data = np.broadcast_to(np.zeros((), self.type.dtype), tuple(map(least, self.type.shape)))
        if not self.is_tensor:
            return data
        return wrap(new_var((moved(data, self.device), None))).requires_grad_(self.requires_grad)

    def __str__(self) -> str:
        where = "" if self.device == HOST else f" on {self.device}"
        return f"{'' if self.is_tensor else 'ndarray '}{self.type}{where}{' requiring grad' * self.requires_grad}"


class _Identity:
    """Compares an object by identity, and keeps it alive so that no other takes its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def static_key(value: Any) -> Any:
    """A key that is equal only for values that a function can't tell apart. It differs for 1 and 1.0, 0.0 and -0.0."""
    kind = type(value)
    if isinstance(value, np.generic):
        return kind, value.dtype, value.tobytes()
    if isinstance(value, float | complex):
        return kind, struct.pack("dd", value.real, value.imag)
    if kind is tuple or kind is list:
        return kind, tuple(map(static_key, value))
    if kind is set or kind is frozenset:
        return kind, frozenset(map(static_key, value))
    if kind is slice:
        return kind, static_key((value.start, value.stop, value.step))
    if dataclasses.is_dataclass(kind) and value.__dataclass_params__.frozen:
        return kind, tuple(static_key(getattr(value, field.name)) for field in dataclasses.fields(value))
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    # A user's own `__eq__` may overlook a field that the function reads.
    package = kind.__module__.partition(".")[0]
    by_value = package == "numpy" or package in sys.stdlib_module_names
    return (kind, value) if by_value else _Identity(value)


@dataclasses.dataclass(frozen=True)
class Static:
    """An argument that isn't an array, and so is a constant of the trace."""

    key: Hashable
    value: Any = dataclasses.field(compare=False)

    def __str__(self) -> str:
        plain = isinstance(self.value, int | float | complex | str | np.generic | None)
        return repr(self.value) if plain else f"a {type(self.value).__name__}"


def kind_of(leaf: Any) -> ArrayKind | Static:
    return ArrayKind.of(leaf) if isinstance(leaf, Tensor | np.ndarray) else Static(static_key(leaf), leaf)


class Signature(NamedTuple):
    """The nesting and the kinds of a call's arguments, and the grad mode."""

    tree: Tree | None  # of (args, kwargs)
    keys: Hashable  # the keys of its dicts again, because `tree` takes 1, 1.0 and True to be one key
    leaves: tuple[ArrayKind | Static, ...]
    grad_enabled: bool

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any], describe: Callable[[Any], Any] = kind_of) -> Signature:
        leaves, tree = flatten((args, kwargs))
        return Signature(tree, dict_keys(tree), tuple(map(describe, leaves)), GRAD_ENABLED.get())

    @property
    def arrays(self) -> list[ArrayKind]:
        return [leaf for leaf in self.leaves if isinstance(leaf, ArrayKind)]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.leaves))}){'' if self.grad_enabled else ' under no_grad'}"

    def places(self) -> Iterator[tuple[Place, Any]]:
        """Each size and each number with its value. A trace makes those that keep changing symbolic."""
        for position, leaf in enumerate(self.leaves):
            if isinstance(leaf, ArrayKind):
                yield from ((Place(position, axis), size) for axis, size in enumerate(leaf.type.shape))
            elif type(leaf.value) in _NUMBERS:
                yield Place(position, None), leaf.key

    def family(self) -> Any:
        """The signature without the values of its sizes and numbers. It is the key of the cache."""
        leaves = [
            (x.is_tensor, x.type.dtype, len(x.type.shape), x.requires_grad, x.device)
            if isinstance(x, ArrayKind)
            else type(x.value)
            if type(x.value) in _NUMBERS
            else x
            for x in self.leaves
        ]
        return self.tree, self.keys, tuple(leaves), self.grad_enabled

    def difference_from(self, earlier: Signature) -> str | None:
        """The first difference, in words."""
        if (self.tree, self.keys) != (earlier.tree, earlier.keys):
            return "the number or nesting of the arguments changed"
        for path, before, now in zip(argument_paths(self.tree), earlier.leaves, self.leaves):
            if before != now:
                return f"{path} changed{_aspects(before, now)}: {before} became {now}"
        return None if self.grad_enabled == earlier.grad_enabled else "the grad mode changed"


def dict_keys(tree: Tree | None) -> Hashable:
    if tree is None:
        return None
    return tree.keys and static_key(tree.keys), tuple([dict_keys(child) for child in tree.children if child])


def _aspects(before: ArrayKind | Static, now: ArrayKind | Static) -> str:
    if not (isinstance(before, ArrayKind) and isinstance(now, ArrayKind)):
        return ""
    differs = {
        "class": before.is_tensor != now.is_tensor,
        "dtype": before.type.dtype != now.type.dtype,
        "shape": before.type.shape != now.type.shape,
        "device": before.device != now.device,
        "requires_grad": before.requires_grad != now.requires_grad,
    }
    return " in " + " and ".join(aspect for aspect, changed in differs.items() if changed)
