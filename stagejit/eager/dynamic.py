"""`Dynamic`: what the user's code sees, in a trace, in place of a size or a number that changes from call to call.

It computes as the Python number would, and remembers the computation as a `Formula`, which a cache hit repeats. A
comparison becomes a guard. Anything that needs the plain number, such as `range(n)`, abandons the trace, and the
function is traced again with that number fixed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.interception import running_tracer
from stagejit.ir.sizes import Size, UndecidedError, symbols_in

_POLYNOMIAL = (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv, operator.mod)


class Argument(NamedTuple):
    """A number that the caller passes, by its position among the flattened arguments."""

    leaf: int


class Formula(NamedTuple):
    """A call that each replay makes. An operand is a formula, an `Argument`, a `Size` or a constant."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]


class NeedsFixedError(BaseException):
    """Abandons a trace, and names the symbols and the number arguments that must be fixed in the next one.

    It isn't an `Exception`, so that the user's `except Exception` doesn't swallow it.
    """

    def __init__(self, formula: Any) -> None:
        self.symbols: set[int] = set()
        self.arguments: set[int] = set()
        pending, seen = [formula], set()
        for part in pending:
            if isinstance(part, Formula) and id(part) not in seen:
                seen.add(id(part))
                pending += part.operands
            elif isinstance(part, Argument):
                self.arguments.add(part.leaf)
            elif isinstance(part, Size):
                self.symbols |= symbols_in(part)


def _packed(*items: Any) -> tuple[Any, ...]:
    return items


def formula_of(value: Any) -> Any:
    """How a replay computes a value, which may nest in tuples."""
    if type(value) is tuple and any(type(item) in (Dynamic, Size, tuple) for item in value):
        return Formula(_packed, tuple(map(formula_of, value)))
    return value.formula if type(value) is Dynamic else value


def current(value: Any) -> Any:
    """What a value, which may nest in tuples, is in the call being traced. This guards nothing."""
    if type(value) is tuple:
        return tuple(map(current, value))
    if type(value) is Size and (tracer := running_tracer()):
        return tracer.current(value)
    return value.value if type(value) is Dynamic else value


def as_size(value: Any) -> Any:
    """A size that the user gave, as the int or the `Size` that a shape holds."""
    if type(value) is Dynamic and type(value.formula) is Size and value.is_live:
        return value.formula
    return value if type(value) is Size else operator.index(value)


def for_user(size: Any) -> Any:
    """The reverse of `as_size`."""
    return Dynamic(current(size), size) if type(size) is Size else size


def _computed(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies an operator to numbers of which some are `Dynamic`, and tells the trace what a replay must repeat."""
    if not all(type(x) in (Dynamic, int, float, complex, bool) or isinstance(x, np.generic) for x in operands):
        return NotImplemented
    parts = tuple(x.formula if type(x) is Dynamic and x.is_live else current(x) for x in operands)
    tracer = running_tracer()
    if tracer is None or not any(isinstance(part, Formula | Argument | Size) for part in parts):
        return function(*map(current, operands))
    try:
        value = function(*map(current, operands))
    except ArithmeticError:  # the user may catch it, which would be a branch without a guard
        raise NeedsFixedError(Formula(function, parts)) from None
    if function in _POLYNOMIAL and all(type(part) in (Size, int) for part in parts):
        with suppress(UndecidedError, TypeError):
            return for_user(function(*parts))
    formula = Formula(function, parts)
    if isinstance(value, bool | np.bool_):
        tracer.assume(formula, bool(value))
        return value
    if not isinstance(value, int | float | complex | np.number):
        raise NeedsFixedError(formula)
    if function is operator.pow:
        formula = Formula(_same_type, (formula, type(value)))
    tracer.note_formula(formula)
    return Dynamic(value, formula)


def number_parts(number: Dynamic) -> tuple[Any, Any]:
    """The real and imaginary parts of a complex number that changes from call to call."""
    return _computed(np.real, number), _computed(np.imag, number)


def _same_type(value: Any, kind: type) -> Any:
    """Makes a replay miss if a power has another type than when traced, as `2**-1` is a float and `2**1` an int."""
    if type(value) is not kind:
        raise ArithmeticError
    return value


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: _computed(function, *operands)


def _both(function: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    """The plain and the reflected operator."""
    return _method(function), lambda self, other: _computed(function, other, self)


def _fixing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments: function(self.fixed(), *arguments)


class Dynamic:
    __slots__ = ("_tracer", "formula", "value")

    def __init__(self, value: Any, formula: Any) -> None:
        self.value, self.formula, self._tracer = value, formula, running_tracer()

    @property
    def is_live(self) -> bool:
        """Whether its trace is the running one. Afterwards it behaves as the plain number that it was."""
        return self._tracer is running_tracer()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `isinstance(lr, float)` holds
        return type(self.value)

    def fixed(self) -> Any:
        """The plain number. In its own trace, asking for that abandons the trace."""
        if self.is_live:
            raise NeedsFixedError(self.formula)
        return self.value

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.value, name) or name.startswith("__"):
            raise AttributeError(name)
        return self.value.dtype if name == "dtype" else getattr(self.fixed(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.fixed(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(hasattr(type(x), "__array_function__") and not isinstance(x, np.ndarray) for x in inputs):
            return NotImplemented  # NumPy then asks the tensor
        result = _computed(ufunc, *inputs) if method == "__call__" and not kwargs else NotImplemented
        if result is NotImplemented:
            return getattr(ufunc, method)(*[x.fixed() if type(x) is Dynamic else x for x in inputs], **kwargs)
        return result

    def __bool__(self) -> bool:
        return _computed(bool, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.value), (self.fixed(),)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    __add__, __radd__ = _both(operator.add)
    __sub__, __rsub__ = _both(operator.sub)
    __mul__, __rmul__ = _both(operator.mul)
    __truediv__, __rtruediv__ = _both(operator.truediv)
    __floordiv__, __rfloordiv__ = _both(operator.floordiv)
    __mod__, __rmod__ = _both(operator.mod)
    __pow__, __rpow__ = _both(operator.pow)
    __neg__, __pos__, __abs__ = _method(operator.neg), _method(operator.pos), _method(abs)
    __floor__, __ceil__, __round__ = _method(math.floor), _method(math.ceil), _method(round)
    __lt__, __le__ = _method(operator.lt), _method(operator.le)
    __gt__, __ge__ = _method(operator.gt), _method(operator.ge)
    __eq__, __ne__ = _method(operator.eq), _method(operator.ne)
    __index__, __int__, __float__ = _fixing(operator.index), _fixing(int), _fixing(float)
    __hash__, __format__, __complex__ = _fixing(hash), _fixing(format), _fixing(complex)
    __str__, __repr__ = _fixing(str), _fixing(repr)
