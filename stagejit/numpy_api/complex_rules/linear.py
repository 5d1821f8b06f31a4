"""Functions that are linear over the reals, and so act on the two parts separately: movements, sums and writes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stagejit.eager.complex_tensor import ComplexTensor, is_complex, part_dtype
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor
from stagejit.numpy_api.arguments import check_cast, stored
from stagejit.numpy_api.assignment import plain
from stagejit.numpy_api.complex_rules.table import (
    RULES,
    as_complex,
    as_operand,
    as_they_are,
    beside,
    bound,
    common_part_dtype,
    complex_tensors,
    refused,
    rule,
)

# The parameters that hold data, besides a function's first. Those in the second set hold a list of arrays.
_MORE_DATA = {"initial", "values", "prepend", "append", "to_end", "to_begin", "constant_values", "left", "right"}
_LISTS = {"arrays", "tup", "branches", "choices", "choicelist"}


def _mapped(function: Callable[[Any], Any], value: Any, name: str) -> Any:
    if name in _LISTS and isinstance(value, list | tuple):
        return [function(x) for x in value]
    return function(value)


def _part(at: int, x: Any) -> Tensor:
    return x._parts[at]


def _paired(real: Any, imag: Any) -> Any:
    return type(real)(map(_paired, real, imag)) if isinstance(real, list | tuple) else ComplexTensor.of(real, imag)


def _by_parts(key: Any, data: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function on the real parts of its `data` arguments, and then on their imaginary parts."""
    call = bound(key, args, kwargs)
    given, operands = call.arguments, list[Any]()
    out, asked = given.pop("out", None), given.get("dtype")
    names = [x for x in dict.fromkeys([*(data or list(given)[:1]), *_MORE_DATA]) if given.get(x) is not None]
    for name in names:
        _mapped(lambda x: operands.append(as_operand(x)), given[name], name)
    is_narrowed = key in (np.insert, np.ediff1d) and not is_complex(operands[0])  # these keep their first dtype
    if is_narrowed or any(is_complex(x) for name, x in given.items() if name not in names):
        raise refused(f"this use of {key.__name__}")
    dtype, like = common_part_dtype(operands) if asked is None else part_dtype(asked), beside(operands, args)
    if asked is not None:
        given["dtype"] = dtype
    wholes = {name: _mapped(lambda x: as_complex(x, dtype, like), given[name], name) for name in names}
    results = []
    for at in (0, 1):
        given.update({name: _mapped(partial(_part, at), x, name) for name, x in wholes.items()})
        results.append(IMPLEMENTATIONS[key](*call.args, **call.kwargs))
    return stored(_paired(*results), out)


def _linear(*keys: Any, data: tuple[str, ...] = ()) -> None:
    """`data` names the parameters in which the functions are linear, if that isn't the first."""
    for key in keys:
        RULES[key] = partial(_by_parts, key, data)


_linear(np.reshape, np.ravel, np.expand_dims, np.squeeze, np.transpose, np.swapaxes, np.moveaxis, np.rollaxis)
_linear(np.matrix_transpose, np.linalg.matrix_transpose, np.broadcast_to, np.flip, np.flipud, np.fliplr, np.rot90)
_linear(np.roll, np.tile, np.repeat, np.resize, np.lib.stride_tricks.sliding_window_view, np.copy)
_linear(np.diagonal, np.diag, np.diagflat, np.tril, np.triu, np.trace, np.linalg.diagonal, np.linalg.trace)
_linear(np.take, np.take_along_axis, np.delete, np.append, np.insert)
_linear(np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.unstack)
_linear(np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit, np.fft.fftshift, np.fft.ifftshift)
_linear(np.sum, np.mean, np.cumsum, np.cumulative_sum, np.diff, np.ediff1d, np.gradient, np.trapezoid)
_linear((np.add, "reduce"), (np.add, "accumulate"), np.polyder)
_linear(np.compress, data=("a",))
_linear(np.extract, data=("arr",))
_linear(np.choose, data=("choices",))
_linear(np.interp, data=("fp",))
_linear(np.linspace, data=("start", "stop"))
as_they_are(np.meshgrid, np.polyadd, np.polysub, np.tril_indices_from, np.triu_indices_from, np.diag_indices_from)
as_they_are(np.apply_along_axis, np.shape, np.ndim, np.size, np.result_type, np.can_cast)
as_they_are(np.save, np.savez, np.savez_compressed, np.savetxt, np.array2string)


def _each(function: Any) -> Callable[..., Any]:
    def call(*arys: Any) -> Any:
        return tuple(map(function, arys)) if len(arys) > 1 else ComplexTensor.of(*map(function, arys[0]._parts))

    return call


_function: Any
for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    rule(_function)(_each(_function))


@rule(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    arrays = list(map(as_operand, args))
    shapes = np.broadcast_arrays(*[x.real if is_complex(x) else x for x in arrays])
    return tuple(np.broadcast_to(x, like.shape) for x, like in zip(arrays, shapes))


@rule(np.where)
def _where(condition: Any, /, *branches: Any) -> Any:
    condition = condition != 0 if is_complex(condition) else condition
    if not any(is_complex(as_operand(x)) for x in branches):
        return np.where(condition, *branches)
    return _by_parts(np.where, ("branches",), condition, *branches)


@rule(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    return _by_parts(np.select, ("choicelist", "default"), condlist, choicelist, default)


@rule(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Tensor:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or not is_complex(array):
        raise refused(f"pad of {array.dtype} with the mode {mode!r}")
    values = np.asarray(options.pop("constant_values"), complex) if "constant_values" in options else None
    extras: Any = [{}, {}] if values is None else [{"constant_values": values.real}, {"constant_values": values.imag}]
    return _paired(*[np.pad(x, pad_width, mode, **options, **more) for x, more in zip(array._parts, extras)])


@rule(np.block)
def _block(arrays: Any) -> Tensor:
    def leaves(x: Any) -> list[Any]:
        return [leaf for item in x for leaf in leaves(item)] if isinstance(x, list) else [x]

    def rebuilt(x: Any, parts: Any) -> Any:
        return [rebuilt(item, parts) for item in x] if isinstance(x, list) else next(parts)

    wholes = complex_tensors(*leaves(arrays))
    return _paired(*[np.block(rebuilt(arrays, (x._parts[at] for x in wholes))) for at in (0, 1)])


# Conversion and creation


@rule(np.astype)
def _astype(x: Any, dtype: Any, order: str = "K", casting: str = "unsafe", *, copy: bool = True) -> Tensor:
    check_cast(x.dtype, np.dtype(dtype), casting)
    if np.dtype(dtype).kind == "b":
        return x != 0
    result = as_complex(x, part_dtype(dtype), x)
    return result.copy(order) if (copy and result is x) or order not in ("K", "C") else result


@rule(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", **options: Any) -> Any:
    like, dtype = a._parts[0] if is_complex(a) else a, np.dtype(a.dtype if dtype is None else dtype)
    if dtype.kind != "c" and not is_complex(fill_value):
        return np.full_like(like, fill_value, dtype, order, **options)
    parts = as_complex(fill_value, part_dtype(dtype), like)._parts
    return _paired(*[np.full_like(like, x, x.dtype, order, **options) for x in parts])


def _filled_like(number: int) -> Callable[..., Tensor]:
    return lambda a, dtype=None, order="K", **options: _full_like(a, number, dtype, order, **options)


rule(np.zeros_like, np.empty_like)(_filled_like(0))
rule(np.ones_like)(_filled_like(1))


@rule(np.array)
def _array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0) -> Tensor:
    x = as_operand(object)
    x = x if isinstance(x, Tensor) else Tensor(x, dtype)
    result = x.astype(x.dtype if dtype is None else dtype, order, copy=bool(copy))
    if copy is False and result is not object:
        raise ValueError("Unable to avoid copy while creating an array as requested")
    return result[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else result


@rule(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: str = "K", *, copy: bool | None = None) -> Tensor:
    return _array(a, dtype, copy=copy, order=order)


@rule(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: str | None = None) -> Tensor:
    value = _array(fill_value, dtype)
    return _full_like(value, value, None, order, shape=shape, device=device)


def _converted(key: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Makes a real array, and converts it."""
    call = bound(key, args, kwargs)
    if np.dtype(dtype := call.arguments.get("dtype")).kind != "c":  # only `like` is complex
        return IMPLEMENTATIONS[key](*args, **kwargs)
    call.arguments["dtype"] = part_dtype(dtype)
    return IMPLEMENTATIONS[key](*call.args, **call.kwargs).astype(dtype)


for _function in (np.zeros, np.empty, np.ones, np.eye, np.identity, np.tri, np.arange):
    RULES[_function] = partial(_converted, _function)


# Writes


def _write(key: Any, name: str, /, *args: Any, **kwargs: Any) -> None:
    """Writes the argument `name` into the first argument, part by part."""
    call = bound(key, args, kwargs)
    first, target = next(iter(call.arguments.items()))
    if isinstance(target, np.ndarray):
        return (getattr(*key) if isinstance(key, tuple) else key)(*map(plain, args), **kwargs)
    value = as_complex(call.arguments[name], part_dtype(target.dtype), target)
    for own, part in zip(target._parts, value._parts):
        call.arguments.update({first: own, name: part})
        IMPLEMENTATIONS[key](*call.args, **call.kwargs)
    return None


for _key, _name in {
    "setitem": "value",
    (np.add, "at"): "b",
    (np.subtract, "at"): "b",
    np.copyto: "src",
    np.put: "v",
    np.put_along_axis: "values",
    np.putmask: "values",
    np.place: "vals",
    np.fill_diagonal: "val",
}.items():
    RULES[_key] = partial(_write, _key, _name)


@rule("getitem")
def _getitem(x: Any, index: Any) -> Tensor:
    raise IndexError("only integers, slices, ellipsis, None and integer or boolean arrays are valid indices")
