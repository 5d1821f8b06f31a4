"""Finds the values that a `Function`'s backward takes as constants, though they may depend on its inputs.

A forward runs without gradients, so whatever it computes and leaves on `ctx` is off the tape. A backward that uses such
a value gives the right gradient, but differentiating that backward again would miss the terms that come through it.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import is_not
from types import FunctionType, ModuleType
from typing import Any, cast

import numpy as np

from stagejit.eager.constants import CONSTANTS, Constants
from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.conversions import CONVERTED
from stagejit.eager.handle import read
from stagejit.eager.interception import is_intercepted
from stagejit.eager.tape import Var
from stagejit.eager.tensor import Tensor
from stagejit.errors import TracingError
from stagejit.holders import CONTAINERS, HIDDEN, held_by, outer_variables
from stagejit.modes import Mode
from stagejit.trees import flatten

_NEVER_VARIES = int | str | bytes | slice | range | type | np.dtype | np.ufunc | ModuleType | type(...) | None
_COMMONLY_NAMED = {type(None), int, str, ModuleType, type}  # those of them that are worth a quick test by exact type
_DEEPEST_SEARCH = 6  # how far to look into nested holders, which may form a cycle
_WITHOUT_MEMBERS = Tensor | np.ndarray | float | np.generic | _NEVER_VARIES
_SAMPLES = 32  # the most elements or items of a constant that are compared, so that a call doesn't pay for its size


def _named_by(function: Any) -> list[Any]:
    """The function's literals and the values of the outer variables that it names, without some that never vary."""
    if not isinstance(function, FunctionType):
        return []
    named = [*function.__code__.co_consts, *outer_variables(function).values()]
    return [x for x in named if type(x) not in _COMMONLY_NAMED]


def _is_small_holder(value: Any) -> bool:
    """Whether a forward could store a result in this value, and its members are few enough to note on every call."""
    return len(value) <= _SAMPLES if isinstance(value, CONTAINERS) else not isinstance(value, _WITHOUT_MEMBERS)


def _sample(array: np.ndarray) -> bytes:
    return np.asarray(array).flat[:: array.size // _SAMPLES + 1].tobytes() if array.dtype.kind in "fc" else b""


def _var_or_none(tensor: Tensor) -> Var | None:
    """Gives None for a tensor that escaped from an earlier trace or `vmap`, say into a log. No backward can use it."""
    try:
        return read(tensor)
    except TracingError:
        return None


class WatchedForward(Mode, variables=(CONVERTED, CONSTANTS, GRAD_ENABLED)):
    """Watches one call of a forward, in a `with` block without gradients, and then judges what it left on `ctx`."""

    def __init__(self, forward: Callable[..., Any], args: tuple[Any, ...], is_recorded: bool) -> None:
        # Within another forward, a conversion counts for that one too.
        self._converted: list[Var] = [] if CONSTANTS.get() is None else cast("list[Var]", CONVERTED.get())
        self._constants = Constants() if is_recorded else None
        # What existed before the call can't have been computed by it, unless the call wrote to it.
        self._earlier_values: dict[int, Any] = {}
        self._earlier_contents: dict[int, Any] = {}  # a tensor's data, an ndarray's sample, or a holder's members
        if self._constants is not None:
            self._note_earlier(forward, args, self._constants)

    def _note_earlier(self, forward: Callable[..., Any], args: tuple[Any, ...], constants: Constants) -> None:
        """Records the values that exist before the forward runs, and enough of their contents to detect a write."""
        given = [leaf for x in args for leaf in ((x,) if type(x) is Tensor else flatten(x)[0])]
        named, contents = _named_by(forward), self._earlier_contents
        given_ids, members = set(map(id, given)), []
        for holder in filter(_is_small_holder, given + named):
            contents[id(holder)] = held = held_by(holder)
            if id(holder) in given_ids:
                named += [x for x in held if x is not HIDDEN]
            else:  # what a global holds may be the cached result of an earlier call, so it is no constant
                members += held
        # In a trace, reading a tensor that the forward may not use would capture it.
        readable, varying, found = given if is_intercepted() else given + named + members, set(), []
        for value in readable:
            if isinstance(value, Tensor) and (var := _var_or_none(value)):
                data, edge = var
                contents[id(value)] = data
                if edge:
                    varying.add(id(data))
                else:
                    found.append(data)
            elif isinstance(value, np.ndarray):
                contents[id(value)] = _sample(value)
        for data in found:
            if id(data) not in varying:  # a detached tensor has the same data
                constants.add(data)
        self._earlier_values = {id(x): x for x in given + named}

    def _switch(self) -> None:
        CONVERTED.set(self._converted)
        CONSTANTS.set(self._constants)
        GRAD_ENABLED.set(False)

    def unconnected(self, attributes: Mapping[str, Any]) -> set[str]:
        """The names of the `ctx` attributes that may hold a value which depends on the inputs but is off the tape."""
        return {name for name, value in attributes.items() if self._may_vary(value, _DEEPEST_SEARCH)}

    def _may_vary(self, value: Any, depth: int) -> bool:
        """Whether the value, or anything in it, may depend on the inputs without being on the tape.

        A number or an ndarray can do so only if the forward converted a tensor, as by `.item()`.
        """
        if isinstance(value, _NEVER_VARIES) or (id(value) in self._earlier_values and not self._was_written(value)):
            return False
        if isinstance(value, Tensor):
            if (var := _var_or_none(value)) is None or var.edge or var.dtype.kind != "f":
                return False
            return bool(self._converted) or var.data not in (self._constants or ())
        if isinstance(value, np.ndarray | np.generic):
            return bool(self._converted) and value.dtype.kind not in "biuSU"
        if value is HIDDEN or not depth:
            return bool(self._converted)
        return any(self._may_vary(x, depth - 1) for x in held_by(value))

    def _was_written(self, value: Any) -> bool:
        """Whether the forward is seen to have changed one of the earlier values, such as a buffer or a solver."""
        if (before := self._earlier_contents.get(id(value))) is None:
            return False
        if isinstance(value, Tensor):
            return read(value).data is not before
        if isinstance(value, np.ndarray):
            return _sample(value) != before
        now = held_by(value)
        if len(now) != len(before) or any(map(is_not, now, before)):
            return True
        return any(self._was_written(x) for x in now if isinstance(x, Tensor | np.ndarray))


def sources_of(converted: Sequence[Var], given: Sequence[Var]) -> list[Var]:
    """Those of the `given` values that the `converted` ones may depend on. Detaching one first makes no difference."""
    if any(x.edge and all(x.data is not each.data for each in given) for x in converted):
        return list(given)
    return [each for each in given if any(x.data is each.data for x in converted)]
