"""`with` blocks that set context variables, and put them back wherever Ctrl-C strikes.

Python may raise `KeyboardInterrupt` on entering any function that is written in Python, and after any call. So
neither an ordinary `__exit__`, nor `@contextmanager`, nor `token = variable.set(...)` before a `try` is sure to
undo its work. Use a `Mode`, or else `contextvars.copy_context().run`.
"""

from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from functools import lru_cache, partial, wraps
from itertools import starmap
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Values = list[tuple[ContextVar[Any], Any]]

_assignments = partial(starmap, ContextVar.set)


def _exit_method(earlier: ContextVar[_Values]) -> Callable[..., str]:
    """An `__exit__` that assigns the `earlier` values. It is made of built-ins, so that no signal is handled within it.

    Each item taken from `restorations` makes the assignments, and reading `restored` takes one. That read is left to
    `str.format`, the one built-in that ignores surplus arguments. Its empty result lets an exception through.
    """
    restorations = map(all, map(_assignments, iter(earlier.get, None)))
    trigger = type("Trigger", (), {"restored": property(partial(next, restorations))})()
    return partial("{0.restored!s:.0}".format, trigger)


class Mode:
    """Gives the `variables` of its subclass a value, in a `with` block or in a function that it decorates.

    An object keeps no state of a block, so blocks of it may nest, and run in several threads.
    """

    _variables: ClassVar[tuple[ContextVar[Any], ...]]
    _earlier: ClassVar[ContextVar[_Values]]  # its own earlier value is among them, which makes a stack
    __exit__: ClassVar[Callable[..., None]]

    def __init_subclass__(cls, variables: tuple[ContextVar[Any], ...]) -> None:
        cls._variables, cls._earlier = variables, ContextVar(f"before_{cls.__name__}", default=[])  # noqa: B039
        cls.__exit__ = staticmethod(_exit_method(cls._earlier))  # type: ignore[assignment]

    def __init__(self, value: Any) -> None:
        self._value = value

    def _switch(self) -> None:
        for variable in self._variables:
            variable.set(self._value)

    def __enter__(self) -> Self:
        earlier: _Values = [(self._earlier, self._earlier.get())]
        for variable in self._variables:
            earlier.append((variable, variable.get()))
        try:
            self._earlier.set(earlier)
            self._switch()
        except BaseException:
            all(_assignments(earlier))
            raise
        return self

    def __call__(self, fn: _Function) -> _Function:
        @wraps(fn)
        def in_mode(*args: Any, **kwargs: Any) -> Any:
            with self:
                return fn(*args, **kwargs)

        return in_mode  # type: ignore[return-value]


def _error_state_after(settings: dict[str, Any]) -> Context:
    context = copy_context()
    context.run(np.seterr, **settings)
    return context


# NumPy keeps its handling of floating-point errors in a context variable, which it doesn't name publicly.
(_ERROR_STATE,) = Context().run(_error_state_after, {"all": "ignore"})


@lru_cache(maxsize=64)
def _changed_error_state(_current: object, **settings: str) -> object:
    return _error_state_after(settings)[_ERROR_STATE]


class errstate(Mode, variables=(_ERROR_STATE,)):
    """Like `np.errstate`, which an interrupt can leave in force."""

    def __init__(self, **settings: str) -> None:
        self._value = _changed_error_state(_ERROR_STATE.get(), **settings)
