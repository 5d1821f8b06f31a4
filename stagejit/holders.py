"""Answers "what does this object hold?" without running any code of the object's class.

A holder is anything that refers to other values: a container, an object with attributes, a function with a closure,
or a wrapper such as a `partial`. The guards, the check of a `Function`'s saved state, `verify` and the nesting of
dataclasses all look into holders through this module, so they agree on what is inside.
"""

import struct
from collections import OrderedDict, deque
from contextlib import suppress
from functools import cached_property, partial, partialmethod
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np

_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice)
SEQUENCES = (list, tuple, deque)
CONTAINERS = (OrderedDict, dict, *SEQUENCES, set, frozenset)
ABSENT = object()  # stands for an attribute, an item or a variable that has no value
HIDDEN = object()  # stands for what an object keeps in C, where Python can't see it

# For each kind of object that only passes calls on, the attributes that hold its parts. The function comes first.
WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    property: ("fget",),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_NATIVE_METHOD = type(object.__getattribute__)


def is_a(value: Any, kinds: Any) -> bool:
    """Like `isinstance`, which would run a proxy's `__class__` property and believe its answer."""
    return issubclass(type(value), kinds)


def is_plain(value: Any) -> bool:
    """Whether the value is immutable throughout, like a number, a string or a tuple of them."""
    return is_a(value, _PLAIN) or (type(value) in (tuple, frozenset) and all(map(is_plain, value)))


def builtin_base(container: Any) -> Any:
    """The built-in container class whose methods bypass any that a subclass overrides."""
    kind = type(container)
    return kind if kind in CONTAINERS else next(base for base in CONTAINERS if issubclass(kind, base))


def members_of(container: Any) -> list[Any]:
    """What iterating over the container gives. For a dict, that is its keys."""
    return list(builtin_base(container).__iter__(container))


def item_of(container: Any, key: Any) -> Any:
    if is_a(container, dict):
        return dict.get(container, key, ABSENT)
    return builtin_base(container).__getitem__(container, key)


def own_dict(holder: Any) -> Any:
    """The object's `__dict__`, or None if it has none."""
    kind: Any = type(holder)
    lookup = type.__getattribute__ if issubclass(kind, type) else kind.__getattribute__
    if type(lookup) is not _NATIVE_METHOD:  # skip to the nearest lookup that is written in C
        lookups = (vars(base).get("__getattribute__") for base in kind.__mro__)
        lookup = next(x for x in lookups if type(x) is _NATIVE_METHOD)
    try:
        return lookup(holder, "__dict__")
    except AttributeError:
        return None


def slot_values(holder: Any) -> dict[str, Any]:
    """The value in each slot, or `ABSENT` for an empty one. A closure cell counts as having one slot."""
    slots = {"cell_contents": CellType.cell_contents} if type(holder) is CellType else slots_of(type(holder))
    return {name: _value_in(slot, holder) for name, slot in slots.items()}


def _value_in(slot: Any, holder: Any) -> Any:
    try:
        return slot.__get__(holder)
    except (AttributeError, ValueError):  # an empty slot raises the first, and an empty cell the second
        return ABSENT


def attributes_of(holder: Any) -> dict[str, Any]:
    """The attributes that the object itself stores, in slots or in its `__dict__`."""
    namespace = own_dict(holder) or {}
    return {**_filled_slots(holder), **namespace} if hasattr(type(holder), "__slots__") else dict(namespace)


def _filled_slots(holder: Any) -> dict[str, Any]:
    return {name: x for name, x in slot_values(holder).items() if x is not ABSENT}


def closure_cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def closure_variables(function: FunctionType) -> dict[str, Any]:
    """The present values of the enclosing functions' variables that `function` uses. Unassigned ones are left out."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: x for name, cell in cells if (x := _value_in(CellType.cell_contents, cell)) is not ABSENT}


def outer_variables(function: FunctionType) -> dict[str, Any]:
    """The present values of the globals and the closure variables that the function's own code names."""
    namespace = function.__globals__
    found = {name: namespace[name] for name in function.__code__.co_names if name in namespace}
    return found | closure_variables(function) if function.__closure__ else found


def held_by(holder: Any) -> list[Any]:
    """The values that the holder refers to directly, with `HIDDEN` among them if it may keep others in C."""
    kind = type(holder)
    if issubclass(kind, dict):
        return list(dict.values(holder))
    if issubclass(kind, CONTAINERS):
        return members_of(holder)
    if kind is FunctionType:
        return [*closure_variables(holder).values(), holder.__defaults__, holder.__kwdefaults__]
    if kind is BuiltinFunctionType:
        return [holder.__self__]
    if parts := WRAPPERS.get(partial if issubclass(kind, partial) else kind):
        return [getattr(holder, name) for name in parts]
    namespace = own_dict(holder)
    held = [HIDDEN] if namespace is None else list(namespace.values())
    return held + list(_filled_slots(holder).values()) if hasattr(kind, "__slots__") else held


def slots_of(kind: type) -> dict[str, Any]:
    """The descriptor of each slot that the class declares or inherits."""
    return {name: slot for base in reversed(kind.__mro__[:-1]) for name, slot in _declared_slots(base).items()}


def _declared_slots(kind: type) -> dict[str, Any]:
    return {
        name: slot
        for name, slot in vars(kind).items()
        if type(slot) is MemberDescriptorType and not (name.startswith("__") and name.endswith("__"))
    }


def has_native_state(kind: type) -> bool:
    """Whether objects of this class keep state in C, which shows in their being larger than their slots explain."""
    slots = sum(len(_declared_slots(base)) for base in kind.__mro__[:-1])  # a redeclared slot takes room again
    pointers = slots + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + pointers * struct.calcsize("P")


def put_attribute(holder: Any, name: str, value: Any) -> None:
    """Sets an attribute without calling the class's `__setattr__`. The value `ABSENT` deletes it."""
    base: Any = type if is_a(holder, type) else object
    namespace = None if base is type or name in slots_of(type(holder)) else own_dict(holder)
    if namespace is not None and (name in namespace or not name.startswith("__")):
        namespace.pop(name, None) if value is ABSENT else namespace.update({name: value})
    elif value is not ABSENT:
        base.__setattr__(holder, name, value)
    else:
        with suppress(AttributeError):
            base.__delattr__(holder, name)
