"""SciPy's sparse matrices, which are constants. One of them times a tensor, on either side, is a tensor."""

from collections.abc import Callable
from functools import wraps
from inspect import isfunction
from typing import Any

import scipy.sparse

from stagejit.numpy_api.on_data import call_on_data


def _taking_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a constructor such as `diags` take tensors that need no gradient, like those of `stagejit.numpy`."""

    @wraps(function)
    def construct(*args: Any, **kwargs: Any) -> Any:
        return call_on_data(function, args, kwargs)

    construct.__module__ = __name__
    return construct


_MEMBERS = {name: vars(scipy.sparse).get(name) for name in scipy.sparse.__all__}
_CLASSES = {name: x for name, x in _MEMBERS.items() if isinstance(x, type)}
_FUNCTIONS = {name: x for name, x in _MEMBERS.items() if isfunction(x)}
globals().update(_CLASSES)
globals().update({name: x if name.startswith("is") else _taking_tensors(x) for name, x in _FUNCTIONS.items()})
__all__ = sorted([*_CLASSES, *_FUNCTIONS])
