"""Makes the namespace's version of each of NumPy's functions.

With a tensor among its arguments, even in a nested list, a function runs the implementation in `numpy_api`. If there
is none, or no tensor, NumPy computes the result, and its arrays become tensors.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from stagejit.eager.dynamic import Dynamic
from stagejit.eager.interception import is_tracing
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, implemented
from stagejit.errors import UnsupportedError
from stagejit.numpy_api.arguments import any_tensor, holds_tensor, real_or_complex
from stagejit.numpy_api.on_data import call_on_data, is_gradient_at_stake, tensors_in

# A list that is passed to one of these is a sequence of arrays. Any other function takes a list for one array.
_TAKE_SEQUENCES = {np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.linalg.multi_dot}
_TAKE_SEQUENCES |= {np.choose, np.select, np.piecewise, np.lexsort, np.ravel_multi_index}
# These may write to their first argument, so a tensor with a copy of it must not take its place.
_WRITE = {np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal, np.nan_to_num}
# These ask about the object or its memory, of which a copy of the data would tell nothing.
_INSPECT = {"iterable", "info", "isfortran", "may_share_memory", "shares_memory", "nested_iters", "test"}
# NumPy's own code for these computes with a tensor.
_GENERIC = {np.fft.fftfreq, np.fft.rfftfreq}
_UFUNC_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")
_UFUNC_ATTRIBUTES = ("identity", "nargs", "nin", "nout", "ntypes", "resolve_dtypes", "signature", "types")
_SIMPLE = frozenset({Tensor, float, int, bool, str, type(None)})


def holds_dynamic(value: Any) -> bool:
    """Whether a symbolic size or a run-time number is in the value, which may nest in lists and tuples."""
    return type(value) is Dynamic or (isinstance(value, list | tuple) and any(map(holds_dynamic, value)))


def _joined(value: Any) -> Any:
    return real_or_complex(value) if isinstance(value, list | tuple) and holds_tensor(value) else value


def _with_items_joined(value: Any) -> Any:
    return type(value)(map(_joined, value)) if type(value) in (list, tuple) else value


def _run(function: Any, key: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
    """Calls `function` with arguments in which NumPy is sure to find a tensor, so that it hands the call over."""
    if key is np.block:
        return implemented(key, *args, **kwargs)
    prepare = _with_items_joined if key in _TAKE_SEQUENCES else _joined
    is_at = type(key) is tuple and key[1] == "at"  # whose second argument is an index, which may be a tuple
    args = [x if is_at and place == 1 else prepare(x) for place, x in enumerate(args)]
    kwargs = {name: x if name == "out" else prepare(x) for name, x in kwargs.items()}
    # NumPy looks only at some arguments of a function, such as the array of `take`, but at every operand of a ufunc.
    keeps_first = isinstance(key, np.ufunc | tuple) or key in _WRITE or key in _TAKE_SEQUENCES
    if args and not keeps_first and type(args[0]) in (np.ndarray, list):
        args[0] = any_tensor(args[0], tensors[0]) if tensors else Tensor(args[0])
    return function(*args, **kwargs)


def implemented_or_on_data(run: Callable[[], Any], function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What `run` gives. If it meets an option or a dtype that tensors lack, and no gradient is at stake, NumPy's."""
    try:
        return run()
    except UnsupportedError:
        if is_gradient_at_stake(list(tensors_in([*args, *kwargs.values()]))):
            raise
    return call_on_data(function, args, kwargs)


def _offered(function: Any, key: Any) -> Callable[..., Any]:
    """`key` is the function's key in the table of implementations, if it has an entry."""
    is_ufunc = isinstance(key, np.ufunc | tuple)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_ufunc and key not in IMPLEMENTATIONS and key not in _GENERIC:
            return call_on_data(function, args, kwargs)
        if args and type(args[0]) is Tensor and not kwargs and _SIMPLE.issuperset(map(type, args)):  # the usual call
            return implemented_or_on_data(partial(function, *args), function, args, kwargs)
        given = [*args, *kwargs.values()]
        tensors = list(tensors_in(given))
        if tensors or (is_tracing() and args and type(args[0]) is np.ndarray and holds_dynamic(given)):
            return implemented_or_on_data(partial(_run, function, key, args, kwargs, tensors), function, args, kwargs)
        return call_on_data(function, args, kwargs)

    return call


def named_like(original: Any, function: Any, module: str, name: str) -> Any:
    """Gives `function` the docstring and signature of `original`, and a name under which pickle finds it."""
    function.__module__, function.__name__, function.__qualname__ = module, name.rpartition(".")[2], name
    function.__doc__, function.__wrapped__ = original.__doc__, original
    return function


def _offered_ufunc(ufunc: np.ufunc, module: str, name: str) -> Any:
    function = named_like(ufunc, _offered(ufunc, ufunc), module, name)
    for method in _UFUNC_METHODS:
        original = getattr(ufunc, method)
        setattr(function, method, named_like(original, _offered(original, (ufunc, method)), module, f"{name}.{method}"))
    vars(function).update({attribute: getattr(ufunc, attribute) for attribute in _UFUNC_ATTRIBUTES})
    return function


def takes_arrays(name: str, value: Any) -> bool:
    """Whether this is a function that may take or give arrays.

    One that reads a setting, such as `geterr`, is left as it is, so that the guards recognise it.
    """
    return callable(value) and not isinstance(value, type) and name not in _INSPECT and not name.startswith("get")


def members_of(original: ModuleType, module: str) -> dict[str, Any]:
    """The public names of one of NumPy's modules, for our module of the name `module`."""
    members = {name: vars(original)[name] for name in original.__all__ if name in vars(original)}
    offered: dict[int, Any] = {}  # by `id`, so that an alias such as `abs` stays the same object as `absolute`
    for name, value in members.items():
        if takes_arrays(name, value) and id(value) not in offered:
            is_ufunc = isinstance(value, np.ufunc)
            offered[id(value)] = (
                _offered_ufunc(value, module, name)
                if is_ufunc
                else named_like(value, _offered(value, value), module, name)
            )
    return {name: offered.get(id(value), value) for name, value in members.items()}
