"""The names of `numpy.random`. A seed gives NumPy's own numbers, as tensors that have no gradient."""

import sys as _sys
from collections.abc import Callable as _Callable
from functools import wraps as _wraps
from typing import Any as _Any

import numpy as _numpy

from stagejit.errors import ARRAY_LIBRARIES as _ARRAY_LIBRARIES
from stagejit.numpy._functions import members_of as _members_of
from stagejit.numpy._functions import takes_arrays as _takes_arrays
from stagejit.numpy_api.on_data import call_on_data as _call_on_data

globals().update(_members_of(_numpy.random, __name__))
__all__ = [*_numpy.random.__all__]

# A generator that is handed to one of these must give ndarrays. NumPy's methods call each other from compiled code,
# which has no frame, so those calls appear to come from stagejit.
_EXPECT_NDARRAYS = (*_ARRAY_LIBRARIES, "sklearn", "stagejit")


def _drawing_tensors(method: _Callable[..., _Any]) -> _Callable[..., _Any]:
    @_wraps(method)
    def draw(*args: _Any, **kwargs: _Any) -> _Any:
        if _sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] in _EXPECT_NDARRAYS:
            return method(*args, **kwargs)
        return _call_on_data(method, args, kwargs)

    return draw


class Generator(_numpy.random.Generator):
    """NumPy's generator, whose methods take and give tensors."""

    def __reduce__(self) -> tuple[_Any, ...]:
        return Generator, (self.bit_generator,)


class RandomState(_numpy.random.RandomState):
    """NumPy's legacy generator, whose methods take and give tensors."""

    def __reduce__(self) -> tuple[_Any, ...]:
        _, bit_generator, state = super().__reduce__()
        return RandomState, bit_generator, state


for _kind in (Generator, RandomState):
    for _name, _method in vars(_kind.__mro__[1]).items():
        if not _name.startswith("_") and _takes_arrays(_name, _method):
            setattr(_kind, _name, _drawing_tensors(_method))


def default_rng(seed: _Any = None) -> Generator:
    """A `Generator` with the stream of `numpy.random.default_rng(seed)`."""
    if isinstance(seed, Generator):
        return seed
    return Generator(_call_on_data(_numpy.random.default_rng, (seed,), {}).bit_generator)
