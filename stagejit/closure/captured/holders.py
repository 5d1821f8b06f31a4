"""Looks into objects and containers without running their classes' code, and remembers how they were at first."""

import struct
from collections import OrderedDict, deque
from contextlib import suppress
from types import CellType, MemberDescriptorType
from typing import Any

import numpy as np

_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice)
SEQUENCES = (list, tuple, deque)
CONTAINERS = (OrderedDict, dict, *SEQUENCES, set, frozenset)
ABSENT = object()


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` would believe a proxy's `__class__`, and run its code."""
    return issubclass(type(value), kinds)


def is_plain(value: Any) -> bool:
    return is_a(value, _PLAIN) or (type(value) in (tuple, frozenset) and all(map(is_plain, value)))


def builtin_base(container: Any) -> Any:
    kind = type(container)
    return kind if kind in CONTAINERS else next(base for base in CONTAINERS if issubclass(kind, base))


def members_of(container: Any) -> list[Any]:
    """A dict's are its keys."""
    return list(builtin_base(container).__iter__(container))


def item_of(container: Any, key: Any) -> Any:
    if is_a(container, dict):
        return dict.get(container, key, ABSENT)
    return builtin_base(container).__getitem__(container, key)


def own_dict(holder: Any) -> Any:
    """The object's own attributes, or None where it can have none."""
    with suppress(AttributeError):
        return (type if is_a(holder, type) else _lookup_base(holder)).__getattribute__(holder, "__dict__")
    return None


def _lookup_base(holder: Any) -> Any:
    """The nearest class whose attribute lookup is written in C."""
    native = type(object.__getattribute__)
    return next(base for base in type(holder).__mro__ if type(vars(base).get("__getattribute__")) is native)


def slots_of(kind: type) -> dict[str, Any]:
    return {name: slot for base in reversed(kind.__mro__) for name, slot in _declared_slots(base).items()}


def _declared_slots(kind: type) -> dict[str, Any]:
    return {
        name: slot
        for name, slot in vars(kind).items()
        if type(slot) is MemberDescriptorType and not (name.startswith("__") and name.endswith("__"))
    }


def has_native_state(kind: type) -> bool:
    """Whether its objects are larger than their attributes explain."""
    slots = sum(len(_declared_slots(base)) for base in kind.__mro__)  # one that is declared again takes room again
    pointers = slots + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + pointers * struct.calcsize("P")


def put_attribute(holder: Any, name: str, value: Any) -> None:
    """`ABSENT` deletes it."""
    base: Any = type if is_a(holder, type) else object
    namespace = None if base is type or name in slots_of(type(holder)) else own_dict(holder)
    if namespace is not None and (name in namespace or not name.startswith("__")):
        namespace.pop(name, None) if value is ABSENT else namespace.update({name: value})
    elif value is not ABSENT:
        base.__setattr__(holder, name, value)
    else:
        with suppress(AttributeError):
            base.__delattr__(holder, name)


class Originals:
    """A shallow copy of each holder, made when it is first seen.

    A function is searched only when it starts, and by then its callers may have changed what it reads. They can
    have done so only through holders that their own search saw, so these copies are the state before the trace.
    """

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._slots: dict[int, tuple[Any, dict[str, Any]]] = {}

    def items(self, container: Any) -> Any:
        """A dict for a dict, and a list for any other container."""
        if id(container) not in self._copies:
            if type(container) is dict:
                copy: Any = container.copy()
            elif is_a(container, dict):
                copy = {key: item_of(container, key) for key in members_of(container)}
            else:
                copy = members_of(container)
            self._copies[id(container)] = container, copy
        return self._copies[id(container)][1]

    def attributes(self, holder: Any) -> dict[str, Any]:
        if is_a(holder, type):
            if id(holder) not in self._copies:
                self._copies[id(holder)] = holder, dict(own_dict(holder))
            return self._copies[id(holder)][1]
        namespace = own_dict(holder)
        return self.items(namespace) if is_a(namespace, dict) else {}

    def slots(self, holder: Any) -> dict[str, Any]:
        """An empty one holds `ABSENT`. A cell's content counts as one."""
        if id(holder) not in self._slots:
            slots = {"cell_contents": CellType.cell_contents} if type(holder) is CellType else slots_of(type(holder))
            values = dict.fromkeys(slots, ABSENT)
            for name, slot in slots.items():
                with suppress(AttributeError, ValueError):
                    values[name] = slot.__get__(holder)
            self._slots[id(holder)] = holder, values
        return self._slots[id(holder)][1]

    def remember(self, holder: Any) -> None:
        if is_a(holder, CONTAINERS):
            self.items(holder)
        self.attributes(holder)
        self.slots(holder)
