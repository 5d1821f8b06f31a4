"""A parameter group. Its real numbers live in tensors, so that a compiled step reads them afresh on each call."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from stagejit.closure.captured.stateful import Stateful
from stagejit.eager.context import no_grad
from stagejit.eager.handle import read, write
from stagejit.eager.interception import is_intercepted
from stagejit.eager.tensor import Tensor


def assign(target: Tensor, value: Any) -> None:
    """`target[...] = value` for a value of the same shape, without the cost of indexing."""
    write(target, read(Tensor(value, target.dtype)))


class _Number(Stateful):
    """A real setting, such as the learning rate.

    It is kept in both precisions, so that a float32 step has no float64 in it, which JAX may refuse.
    """

    def __init__(self) -> None:
        self.wide, self.narrow = Tensor(0.0), Tensor(0.0, np.float32)
        self.is_zero = True  # a compiled step guards this flag, so it can leave out a term that would be zero

    def _guarded_attributes(self) -> tuple[str, ...]:
        return "wide", "narrow", "is_zero"


def _stored(key: str, value: Any, old: Any) -> Any:
    """The entry to store when a setting changes from `old` to `value`.

    A number is written into its old tensor, since a compiled function can replay a write, but not an assignment.
    """
    if isinstance(value, tuple | list) and (isinstance(old, tuple) or isinstance(value, tuple)):
        olds = old if isinstance(old, tuple) and len(old) == len(value) else [None] * len(value)
        items = tuple(_stored(key, *pair) for pair in zip(value, olds))
        return old if olds is old and all(x is y for x, y in zip(items, olds)) else items
    was_number = isinstance(old, _Number | Tensor)
    if isinstance(value, Tensor) and not (was_number and is_intercepted()):
        return value  # the tensor itself is kept, since the user may write to it later
    if value is None or not (was_number or isinstance(value, float | np.floating)):
        return value
    if not isinstance(value, int | float | np.number | np.ndarray | Tensor) or Tensor(value).size != 1:
        raise TypeError(f"{key} must be one number, not {value!r}")
    number = old if isinstance(old, _Number) else _Number()
    with no_grad():
        assign(number.wide, value.reshape(()) if isinstance(value, Tensor | np.ndarray) else value)
        assign(number.narrow, number.wide)
    number.is_zero = not isinstance(value, Tensor) and key != "lr" and bool(value == 0)
    return number


def _shown(entry: Any) -> Any:
    """An entry as the user reads it. In a trace a number stays a tensor, so that a new value needs no new trace."""
    if isinstance(entry, _Number):
        return entry.wide.copy() if is_intercepted() else entry.wide.item()
    return tuple(map(_shown, entry)) if type(entry) is tuple else entry


def _as_tensor(entry: Any, dtype: np.dtype) -> Any:
    if isinstance(entry, tuple):
        return tuple(_as_tensor(x, dtype) for x in entry)
    if isinstance(entry, _Number):
        return entry.narrow if dtype == np.float32 else entry.wide
    return Tensor(entry, dtype).reshape(())


class ParamGroup(Stateful, MutableMapping[str, Any]):
    """Reads and writes as a dict. Inside a compiled function, a float reads as a 0-d tensor."""

    def __init__(self, *layers: Mapping[str, Any]) -> None:
        self._entries: dict[str, Any] = {}
        for layer in layers:
            self.update(layer)

    def __getitem__(self, key: str) -> Any:
        return _shown(self._entries[key])

    def __setitem__(self, key: str, value: Any) -> None:
        self._entries[key] = _stored(key, value, self._entries.get(key))

    def __delitem__(self, key: str) -> None:
        del self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def _number(self, key: str, like: Tensor) -> Any:
        """A 0-d tensor of the dtype of `like`, or a tuple of them."""
        return _as_tensor(self._entries[key], like.dtype)

    def _is_zero(self, key: str) -> bool:
        entry = self._entries[key]
        return entry.is_zero if isinstance(entry, _Number) else not isinstance(entry, Tensor) and entry == 0

    def _guarded_attributes(self) -> tuple[str, ...]:
        return ("_entries",)
