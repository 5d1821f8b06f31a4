"""What code that inspects arrays needs from the namespace: the array class, the test for a scalar, and `special`."""

from typing import Any

import numpy as np
import scipy.special

from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor
from stagejit.numpy_api.on_data import as_tensors


class _EitherArray(type):
    """The class of `ndarray`. A user's subclass of `ndarray` is an ordinary subclass of NumPy's."""

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, np.ndarray | Tensor) if cls is ndarray else super().__instancecheck__(value)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, np.ndarray | Tensor) if cls is ndarray else super().__subclasscheck__(kind)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return as_tensors(np.ndarray(*args, **kwargs)) if cls is ndarray else super().__call__(*args, **kwargs)


class ndarray(np.ndarray, metaclass=_EitherArray):
    """For annotations and `isinstance`, by which both tensors and NumPy's arrays are instances of it."""

    __module__ = "stagejit.numpy"


def isscalar(element: Any) -> bool:
    """As in NumPy, but true of a 0-d tensor too, which is what `x[0]` and `x.sum()` give in place of a scalar."""
    return element.ndim == 0 if isinstance(element, Tensor) else np.isscalar(element)


class SpecialFunctions:
    """With `SCIPY_ARRAY_API=1`, `scipy.special` looks here for the version of each function that takes tensors."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(scipy.special, name)
        if not callable(function) or function not in IMPLEMENTATIONS:
            raise AttributeError(f"scipy.special.{name} doesn't take tensors")
        return IMPLEMENTATIONS[function]
