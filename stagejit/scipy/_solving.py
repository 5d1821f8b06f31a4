"""What the solvers of `integrate` and `optimize` share: their callbacks, their errors and their results."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize

from stagejit.eager.handle import read_in_mode
from stagejit.eager.jumps import Integration, integrating
from stagejit.eager.tape import next_order, record
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import UnsupportedError
from stagejit.func.conventions import delivered
from stagejit.numpy_api.arguments import as_array
from stagejit.ops.checks import checked


def as_real_tensor(value: Any, dtype: Any = None) -> Tensor:
    """A number, an array, or a nested list of them. Without a `dtype`, integers become float64."""
    array = as_array(value)
    if array.dtype.kind == "c":
        raise UnsupportedError("this solver takes real numbers only; solve for the real and imaginary parts together")
    array = array if isinstance(array, Tensor) else Tensor(array)
    dtype = dtype or (array.dtype if array.dtype.kind == "f" else np.float64)
    return array if array.dtype == dtype else array.astype(dtype)


def with_arguments(function: Callable[..., Any], args: Any) -> Callable[..., Any]:
    """As in SciPy, `args` come last, and a single one needn't be in a tuple."""
    args = args if isinstance(args, tuple) else (args,)
    return lambda *first: function(*first, *args)


def watched_for_jumps(function: Callable[..., Any], remedy: str) -> Callable[..., Any]:
    def watched(*arguments: Any) -> Any:
        with integrating(Integration(next_order(), remedy)):
            return function(*arguments)

    return watched


def refuse_given(name: str, **unsupported: Any) -> None:
    """Raises for the first of the arguments that isn't None, False or 0."""
    for argument, value in unsupported.items():
        if not (value is None or (isinstance(value, int | float) and value == 0)):
            raise UnsupportedError(f"{name} doesn't support the argument {argument}")


def or_raise(x: Tensor, holds: Any, failure: str) -> Tensor:
    """`x`, if `holds` is true. Otherwise this raises the error of that name in `ops/checks.py`."""
    return wrap(record(checked, read_in_mode(x), read_in_mode(holds), failure=failure))


def nan_unless(holds: Tensor, x: Tensor) -> Tensor:
    """A factor, unlike a selection, makes the derivatives NaN too."""
    return x * np.where(holds, np.ones((), x.dtype), np.nan)


def delivered_like_scipy(result: Any, *given: Any) -> Any:
    """As in `sj.func`, results are tensors only if need be. Otherwise a scalar is a number."""
    found = delivered(result, given)
    return [x[()] if isinstance(x, np.ndarray) else x for x in found]


class Report(scipy.optimize.OptimizeResult):
    """SciPy's kind of result. Its `message` depends on data, so that is looked up only when it is asked for."""

    def __init__(self, messages: dict[int, str], **fields: Any) -> None:
        super().__init__(fields)
        object.__setattr__(self, "_messages", messages)
        if isinstance(fields["status"], np.generic):
            self["message"] = self["message"]

    def __missing__(self, name: str) -> str:
        if name != "message":
            raise KeyError(name)
        return self._messages[int(self["status"])]

    def __reduce__(self) -> tuple[Any, ...]:
        return scipy.optimize.OptimizeResult, ({**self, "message": self["message"]},)
