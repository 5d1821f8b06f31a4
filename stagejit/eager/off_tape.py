"""Finds the values that a `Function`'s backward takes as constants, though they may depend on its inputs.

Such a backward is right, but its own derivative lacks their terms.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import numpy as np

from stagejit.eager.constants import CONSTANTS, Constants
from stagejit.eager.context import TRACER
from stagejit.eager.conversions import CONVERTED
from stagejit.eager.handle import read
from stagejit.eager.tape import Var
from stagejit.eager.tensor import Tensor
from stagejit.modes import Mode
from stagejit.trees import flatten

_NEVER_VARIES = int | str | bytes | slice | range | type | np.dtype | np.ufunc | ModuleType | type(...) | None
_DEEPEST_SEARCH = 6  # of containers and objects within each other, which may form a cycle


def _closed_over(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


def _named_by(function: Any) -> list[Any]:
    """Its literals, and the present values of the outer variables that it names."""
    if not isinstance(function, FunctionType):
        return []
    code = function.__code__
    return [*code.co_consts, *map(function.__globals__.get, code.co_names), *_closed_over(function)]


def _held_by(value: Any) -> list[Any] | None:
    """What an object holds, or None if Python can't see inside it."""
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, FunctionType):
        return [*_closed_over(value), value.__defaults__, value.__kwdefaults__]
    if isinstance(value, MethodType | BuiltinFunctionType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    return list(vars(value).values()) if hasattr(value, "__dict__") else None


class WatchedForward(Mode, variables=(CONVERTED, CONSTANTS)):
    """Watches one call of a forward, in a `with` block, and then judges what the call left on its context."""

    def __init__(self, forward: Callable[..., Any], args: tuple[Any, ...], is_recorded: bool) -> None:
        # Within another forward, a conversion counts for that one too.
        self._converted: list[Var] = [] if CONSTANTS.get() is None else cast("list[Var]", CONVERTED.get())
        self._constants = Constants() if is_recorded else None
        self._earlier_values: dict[int, Any] = {}  # what existed before the call can't have been computed by it
        if self._constants is None:
            return
        given, named = flatten(args)[0], _named_by(forward)
        named += [x for each in given if not isinstance(each, Tensor) for x in _held_by(each) or ()]
        self._earlier_values = {id(x): x for x in given + named}
        # In a trace, reading a tensor that the forward may not use would capture it.
        found = [read(x) for x in (given if TRACER.get() else given + named) if isinstance(x, Tensor)]
        varying = {id(data) for data, edge in found if edge}
        for data, _ in found:
            if id(data) not in varying:  # a detached tensor has the same data
                self._constants.add(data)

    def _switch(self) -> None:
        CONVERTED.set(self._converted)
        CONSTANTS.set(self._constants)

    def unconnected(self, attributes: Mapping[str, Any]) -> set[str]:
        """The names of those that may hold what the forward computed from its inputs, without a gradient."""
        return {name for name, value in attributes.items() if self._may_vary(value, _DEEPEST_SEARCH)}

    def _may_vary(self, value: Any, depth: int) -> bool:
        """A number or an ndarray can depend on the inputs only if the forward converted a tensor, as by `.item()`."""
        if id(value) in self._earlier_values or isinstance(value, _NEVER_VARIES):
            return False
        if isinstance(value, Tensor):
            data, edge = read(value)
            is_constant = not self._converted and data in (self._constants or ())
            return data.dtype.kind == "f" and edge is None and not is_constant
        if isinstance(value, np.ndarray | np.generic):
            return bool(self._converted) and value.dtype.kind not in "biuSU"
        held = _held_by(value) if depth else None
        return bool(self._converted) if held is None else any(self._may_vary(x, depth - 1) for x in held)


def sources_of(converted: Sequence[Var], given: Sequence[Var]) -> list[Var]:
    """Those of the `given` values that the `converted` ones may depend on. Detaching one first makes no difference."""
    if any(x.edge and all(x.data is not each.data for each in given) for x in converted):
        return list(given)
    return [each for each in given if any(x.data is each.data for x in converted)]
