"""Lets NumPy or SciPy compute on tensors' data, for a function that has no implementation and so no derivative."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from stagejit.eager.complex_tensor import datas_of
from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.conversions import no_derivative, unsupported
from stagejit.eager.interception import innermost
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, implemented
from stagejit.errors import ARRAY_LIBRARIES, UnsupportedError
from stagejit.numpy_api.arguments import holds_tensor

_LIBRARIES = (*ARRAY_LIBRARIES, "matplotlib", "mpl_toolkits", "sklearn")


def tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    """The tensors among the values, and in their nested lists and tuples."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and not _only_numbers(value):
            yield from tensors_in(value)


def _only_numbers(values: Sequence[Any]) -> bool:
    """A test in compiled code, which spares a long list of data the search in Python."""
    return {float, int}.issuperset(map(type, values))


def is_gradient_at_stake(tensors: Sequence[Tensor]) -> bool:
    return GRAD_ENABLED.get() and any(x.requires_grad for x in tensors)


def are_constants(values: Sequence[Any]) -> bool:
    """Whether each tensor among the values could be converted to an ndarray, which `Tensor.__array__` decides."""
    tensors = list(tensors_in(values))
    datas = [data for x in tensors for data in datas_of(x)]
    is_known = all(isinstance(x, np.ndarray) or innermost().is_captured_constant(x) for x in datas)
    return is_known and not is_gradient_at_stake(tensors)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to the leaves of nested lists and tuples, named tuples among them."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, x) for x in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*[_mapped(function, x) for x in value])
    return function(value)


def as_tensors(result: Any, given: Sequence[Any] = ()) -> Any:
    """NumPy's result, with a tensor for each ndarray whose dtype tensors have.

    An ndarray among the `given` arguments, or a view of one, is kept, since a write to it must reach the original.
    """

    def convert(value: Any) -> Any:
        if type(value) is not np.ndarray or any(
            isinstance(x, np.ndarray) and np.may_share_memory(value, x) for x in given
        ):
            return value
        try:
            return Tensor(value)
        except UnsupportedError:
            return value

    return _mapped(convert, result)


def call_on_data(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], gives_tensors: bool = True
) -> Any:
    """Calls `function` with ndarrays in place of tensors, and raises if that would cut a gradient.

    The function gets copies, and what it writes to one, as `shuffle` does, is written to the tensor. In a trace, the
    tensors' values are guarded.
    """
    given = [*args, *kwargs.values()]
    tensors = list(tensors_in(given))
    if not tensors:
        return as_tensors(function(*args, **kwargs), given)
    if is_gradient_at_stake(tensors):
        raise no_derivative(function)
    originals = {x: x._observed() for x in tensors}
    copies = {x: data.copy() for x, data in originals.items()}
    for tensor in copies:
        tensor._note_conversion()

    def plain(value: Any) -> Any:
        return _mapped(lambda x: copies[x] if isinstance(x, Tensor) else x, value) if holds_tensor(value) else value

    result = function(*map(plain, args), **{name: plain(x) for name, x in kwargs.items()})
    for tensor, copy in copies.items():
        if copy.tobytes() != originals[tensor].tobytes():
            tensor[...] = copy
    if not gives_tensors:
        return result
    result = next((tensor for tensor, copy in copies.items() if copy is result), result)  # as with `out=`
    result = as_tensors(result, given)
    return _mapped(lambda x: x.to(tensors[0].device) if isinstance(x, Tensor) else x, result)


def _for_library(function: Any, args: Sequence[Any], kwargs: dict[str, Any], caller: str) -> Any:
    """A call of one of NumPy's functions that tensors lack, or any that Matplotlib makes. `caller` is a module's name.

    A library that was passed constants gets NumPy's own result, since its user can't change that call.
    """
    given, is_library = [*args, *kwargs.values()], caller.partition(".")[0] in _LIBRARIES
    if is_library and holds_tensor(given) and are_constants(given):
        return call_on_data(function, args, kwargs, gives_tensors=False)
    if function not in IMPLEMENTATIONS:
        raise unsupported(f"{function.__module__}.{function.__name__}")
    return implemented(function, *args, **kwargs)


IMPLEMENTATIONS["function"] = _for_library
