"""`Tensor`. Its array methods and operators look their work up in the tables that `numpy_api` fills."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any, Self

import numpy as np
from scipy.sparse import sparray, spmatrix

from stagejit.devices import device_of, imported, library_of, to_host
from stagejit.eager.context import GRAD_ENABLED, no_grad
from stagejit.eager.conversions import (
    CONVERTED,
    array_cuts_gradient,
    array_leaves_trace,
    check_array_api_number,
    check_comparison,
    check_number,
    may_be_differentiating,
    noted,
    sparse_operand,
    stand_in_for_sparse,
)
from stagejit.eager.dynamic import Dynamic, for_user
from stagejit.eager.handle import Handle, Sharing, is_contiguous, local, read, read_in_mode, share, write
from stagejit.eager.inner_gradients import backward_pass
from stagejit.eager.interception import INTERCEPTOR, innermost, is_tracing
from stagejit.eager.jumps import INTEGRATION, JUMPING, check_jump
from stagejit.eager.placement import adopted, constant_like, device_name, on_device, placed_like
from stagejit.eager.scalar_updates import warn_if_shared
from stagejit.eager.tape import Leaf, Var, constant, new_var, owned, record, stopped
from stagejit.errors import ComplexError, DeviceError, GradientError, TracingError, UnsupportedError
from stagejit.ir.types import Shape, broadcast_shapes, supported
from stagejit.ops.arithmetic import add, cast
from stagejit.trees import Pair

# The key is a NumPy function or ufunc, a pair of a ufunc and its method, or the name of an operator that NumPy has no
# function for.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}

# NumPy removes the argument `like` from calls of these before it dispatches. Only the tensor that receives the call
# knows its device, so it moves the result there.
TAKE_LIKE = {np.array, np.asarray, np.asanyarray, np.zeros, np.ones, np.empty, np.full}
TAKE_LIKE |= {np.eye, np.identity, np.tri, np.arange}

_SPARSE = (sparray, spmatrix)
SCALINGS = (np.multiply, np.divide)  # the operators whose other operand may be a sparse matrix
PLOTTING = ("matplotlib.", "mpl_toolkits.")  # these need real ndarrays from NumPy's functions

UNREAD: Any = object()  # the `.grad` of a proxy, until the traced function asks for it


def on_complex(key: Any, *args: Any, **kwargs: Any) -> Any:
    """Makes a call by the rules for complex numbers, after its implementation has raised `ComplexError`.

    Catching that error costs real operands nothing, whereas looking for complex ones would slow every call.
    """
    return IMPLEMENTATIONS["complex"](key, args, kwargs)


def implemented(key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the implementation for `key`, or the rule for complex numbers if it meets one."""
    try:
        return IMPLEMENTATIONS[key](*args, **kwargs)
    except ComplexError:
        pass
    return on_complex(key, *args, **kwargs)


def _method(key: Any) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            return IMPLEMENTATIONS[key](self, *args, **kwargs)
        except ComplexError:
            pass
        return on_complex(key, self, *args, **kwargs)

    method.key = key  # type: ignore[attr-defined]
    return method


def _operator(ufunc: np.ufunc, is_reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    takes_sparse = ufunc in SCALINGS

    def apply(x: Any, y: Any) -> Tensor:
        is_sparse = takes_sparse and type(y) is not Tensor and isinstance(y, _SPARSE)
        if is_reflected:
            x, y = y, x
        try:
            return IMPLEMENTATIONS["sparse"](ufunc, x, y) if is_sparse else IMPLEMENTATIONS[ufunc](x, y)
        except ComplexError:
            pass
        return on_complex(ufunc, x, y)

    return apply


def _operators(ufunc: np.ufunc) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """The plain, the reflected and the in-place operator."""
    plain = _operator(ufunc)

    def in_place(self: Tensor, other: Any) -> Any:
        if not shape_of(self) and GRAD_ENABLED.get():  # under `no_grad`, it is a parameter's update
            warn_if_shared(self, sys._getframe(1))
        return store(self, plain(self, other), ufunc)

    return plain, _operator(ufunc, is_reflected=True), in_place


def edges_of(values: Iterable[Any]) -> list[Any]:
    """The edges of those values that are tensors and require grad."""
    return [edge for each in values if isinstance(each, Tensor) and (edge := read(each).edge)]


def _compared(ufunc: np.ufunc, x: Tensor, y: Any) -> Tensor:
    try:
        if may_be_differentiating():
            check_comparison(edges_of((x, y)), sys._getframe(2))
        if (integration := INTEGRATION.get()) and ufunc in JUMPING:
            check_jump(integration, edges_of((x, y)), sys._getframe(2))
        return IMPLEMENTATIONS[ufunc](x, y)
    except ComplexError:
        pass
    return on_complex(ufunc, x, y)


def _ordering(ufunc: np.ufunc) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: _compared(ufunc, self, other)


def _equality(ufunc: np.ufunc) -> Callable[[Tensor, Any], Any]:
    def compare(self: Tensor, other: Any) -> Any:
        if isinstance(other, Tensor | np.ndarray | np.number | np.bool_ | int | float | complex | list | tuple):
            return _compared(ufunc, self, other)
        return NotImplemented

    return compare


def store(out: Any, result: Tensor, ufunc: np.ufunc) -> Any:
    """Writes a ufunc's result to its `out` argument, by NumPy's rules for casting and broadcasting."""
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot cast ufunc '{ufunc.__name__}' output from {result.dtype} to {out.dtype}")
    if isinstance(out, Tensor) and not isinstance(out, Pair) and shape_of(result) == shape_of(out):
        var = converted(read(result), out.dtype)
        write(out, placed_like(var, read(out)) if type(var[0]) is np.ndarray else var)
    elif broadcast_shapes(shape_of(result), shape_of(out)) == shape_of(out):
        out[...] = result
    else:
        raise ValueError(f"an output of shape {out.shape} doesn't match the broadcast shape {result.shape}")
    return out


class Tensor(Handle):
    """An array on the tape. Make one with `sj.tensor`."""

    __slots__ = ()

    def __init__(self, data: Any, dtype: Any = None, requires_grad: bool = False, *, device: str | None = None) -> None:
        try:
            if isinstance(data, Tensor) or (type(data) is not np.ndarray and library_of(data)):
                var = stopped(read(data).data if isinstance(data, Tensor) else adopted(data))
                var = var if dtype is None else converted(var, supported(np.dtype(dtype)))
            elif type(data) is Dynamic:
                var = number_as(data, supported(np.array(data.value, dtype).dtype))
            else:
                var = constant(as_supported_array(np.array(data, dtype, order="C", subok=True)))
        except ComplexError:
            IMPLEMENTATIONS["complex tensor"](self, data, dtype, requires_grad, device)
            return
        var = var if device is None else on_device(var, device)
        self._var, self._grad, self._sharing, self._interceptor = var, None, None, INTERCEPTOR.get()
        if requires_grad:
            self.requires_grad_()

    # The tape

    @property
    def requires_grad(self) -> bool:
        """Whether the tensor is on the tape."""
        if interceptor := INTERCEPTOR.get():
            interceptor.note_requires_grad_read()
        return read(self).edge is not None

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Makes the tensor a leaf of the tape, or takes a leaf off it."""
        data, edge = read(self)
        if bool(requires_grad) == (edge is not None):
            return self
        if data.dtype.kind != "f":
            raise GradientError(f"only a floating-point tensor can require grad, and this one is {data.dtype}")
        own, interceptor = local(self), innermost()
        if interceptor.is_proxy(own):
            if not requires_grad:
                raise TracingError("a compiled function can't turn off requires_grad of an input; use .detach()")
            interceptor.start_gradient(own)
        elif requires_grad:
            own._var = new_var((interceptor.distinct(data), (Leaf(own), 0)))
        elif self.is_leaf:
            own._var = stopped(data)
        else:
            raise GradientError("only a leaf's requires_grad can be turned off; use .detach()")
        if (sharing := own._sharing) and sharing.base is not None:
            own._sharing = Sharing(sharing.storage, sharing.version, sharing.route)
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded operation made it."""
        if interceptor := INTERCEPTOR.get():
            interceptor.note_requires_grad_read()
        edge = read(self).edge
        return edge is None or isinstance(edge[0], Leaf)

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has accumulated for a leaf, or None."""
        own = local(self)
        if own._grad is UNREAD and own._interceptor is not None:
            own._grad = own._interceptor.read_grad(own)
        return own._grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and (
            not isinstance(grad, Tensor) or (grad.dtype, shape_of(grad)) != (self.dtype, shape_of(self))
        ):
            raise GradientError(f".grad must be None or a {self.dtype} tensor of shape {self.shape}")
        local(self)._grad = grad

    def backward(self, gradient: Any = None, retain_graph: bool | None = None, create_graph: bool = False) -> None:
        """Adds the gradient of this tensor to the `.grad` of every leaf that it was computed from."""
        retain = create_graph if retain_graph is None else retain_graph
        gradients = backward_pass([read(self)], [seed(self, gradient)], None, create_graph, retain)
        for (node, _), found in gradients.items():
            assert isinstance(node, Leaf)
            leaf = node.tensor()
            if leaf is None or (own := read(leaf)).edge != (node, 0):
                continue
            found = placed_like(found, own)
            if leaf.grad is None:
                leaf._grad = wrap(found)
            elif create_graph or leaf._grad.requires_grad:
                leaf._grad = wrap(record(add, read(leaf._grad), found))
            else:
                write(leaf._grad, record(add, read(leaf._grad), found))

    def detach(self) -> Tensor:
        """A view that doesn't require grad."""
        view = wrap(stopped(read(self).data))
        share(view, local(self), (), detached=True)
        return view

    @property
    def data(self) -> Tensor:
        """As in PyTorch, `detach()` as an attribute. Assigning to it writes without recording."""
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        with no_grad():
            self[...] = value

    # Leaving the tape

    def _observed(self, as_dtype: Any = None) -> np.ndarray:
        """The data, for Python to use. In a trace, a guard checks on each call that it is the same.

        With `as_dtype`, only the converted data is guarded, so `if t:` doesn't retrace for each nonzero `t`.
        """
        data, interceptor = read(self).data, INTERCEPTOR.get()
        if isinstance(data, np.ndarray) or interceptor is None or library_of(data):
            return to_host(data)
        if (
            as_dtype is not None
            and np.isfinite(interceptor.concrete(data)).all()
            and abs(interceptor.concrete(data)).max(initial=0) < 2**62
        ):
            data = interceptor(cast, data, dtype=np.dtype(as_dtype))
        return interceptor.observe(data)

    def _note_conversion(self) -> None:
        if (converted := CONVERTED.get()) is not None:
            converted.append(read(self))

    def numpy(self) -> np.ndarray:
        """The data, read-only. It is copied only from a device."""
        self._note_conversion()
        data = to_host(read(self).data)
        if not isinstance(data, np.ndarray):
            raise array_leaves_trace()
        array = data.view()
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if (stand_in := stand_in_for_sparse(sys._getframe().f_back, not self.ndim)) is not None:
            return stand_in
        if (library := library_of(read(self).data)) and not library.mixes_with_host:
            raise DeviceError(f"a tensor on {self.device} isn't copied to the host implicitly; use .to('cpu')")
        if innermost().is_captured_constant(read(self).data) and not self.requires_grad:
            self._note_conversion()
            array = self._observed().view()
            array.flags.writeable = False
        else:
            array = self.numpy()
        if self.requires_grad and GRAD_ENABLED.get():
            raise array_cuts_gradient()
        return np.array(array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a copy, since a write would change what the tape has saved. `copy=False` promises no write."""
        data, edge = read(self)
        if edge is not None:
            raise BufferError("exporting a tensor that requires grad would cut its gradient; call .detach() first")
        array = data if library_of(data) else self.numpy()
        if options.get("copy") is not False:
            library = library_of(array)
            copy = library.copy(array) if library else array
            array = array.copy() if copy is array else copy  # PyTorch can write even to JAX's arrays
            if options.get("copy") and options.get("dl_device") in (None, array.__dlpack_device__()):
                options["copy"] = None  # it is a copy already, and CuPy refuses to make one within a device
        return array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        data = read(self).data
        return (data if library_of(data) else self.numpy()).__dlpack_device__()

    def _as_numbers(self, is_explicit: bool) -> np.ndarray:
        """The data, for a method that hands it to its caller as Python's numbers, which have no gradient."""
        self._note_conversion()
        if may_be_differentiating():
            check_number(read(self).edge, sys._getframe(2), is_explicit)
        elif read(self).edge and GRAD_ENABLED.get():
            check_array_api_number(sys._getframe(2))
        try:
            return self._observed()
        except TracingError as error:  # under `vmap` there is no single value
            noted(error)
            raise

    def item(self) -> Any:
        return self._as_numbers(is_explicit=True).item()

    def tolist(self) -> Any:
        return self._as_numbers(is_explicit=True).tolist()

    def __bool__(self) -> bool:
        return bool(self._observed(bool))

    def __float__(self) -> float:
        return float(self._as_numbers(is_explicit=False).item())

    def __complex__(self) -> complex:
        return complex(self._as_numbers(is_explicit=False).item())

    def __int__(self) -> int:
        return int(self._observed(np.int64).item())

    def __index__(self) -> int:
        return self._observed().__index__()

    def __repr__(self) -> str:
        data, edge = self._var if self._interceptor else read(self)
        where, data = f", device={device_of(data)!r}" if library_of(data) else "", to_host(data)
        shown = np.array2string(data, separator=", ", prefix="tensor(") if isinstance(data, np.ndarray) else data
        return f"tensor({shown}, dtype={data.dtype}{where}{', requires_grad=True' if edge else ''})"

    def __str__(self) -> str:
        """NumPy's text for plain data on the host, so that a script prints what it would with ndarrays."""
        data, edge = self._var if self._interceptor else read(self)
        return str(data) if isinstance(data, np.ndarray) and edge is None else repr(self)

    def __format__(self, spec: str) -> str:
        return format(self._observed(), spec) if spec else str(self)

    def _slots_to_copy(self) -> dict[str, Any]:
        if not self.is_leaf:
            raise GradientError("only a leaf tensor can be pickled or copied this way; use .detach() or .copy()")
        return {name: getattr(self, name) for name in ("_grad", "_is_parameter") if hasattr(self, name)}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the data as an ndarray, since JAX's own pickle narrows 64-bit data where x64 mode is off."""
        slots = self._slots_to_copy()
        make = partial(Tensor, device=self.device) if library_of(read(self).data) else Tensor
        return make, (self.numpy(), None, self.requires_grad), (None, slots)

    def __copy__(self) -> Tensor:
        """Unlike a pickle, a copy keeps the sharding of a JAX array."""
        slots, data = self._slots_to_copy(), read(self).data
        twin = Tensor(data if library_of(data) else self.numpy(), None, self.requires_grad)
        for name, value in slots.items():
            setattr(twin, name, value)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = self.__copy__()
        twin._grad = deepcopy(twin._grad, memo)
        return twin

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        try:
            if (integration := INTEGRATION.get()) and ufunc in JUMPING:
                check_jump(integration, edges_of(inputs), sys._getframe(1))
            if type(self) is Tensor or not isinstance(self, Pair):
                try:
                    if method == "__call__" and not kwargs and (implementation := IMPLEMENTATIONS.get(ufunc)):
                        return implementation(*inputs)
                    return IMPLEMENTATIONS["ufunc"](ufunc, method, inputs, dict(kwargs))
                except ComplexError:
                    pass
            return on_complex("ufunc", ufunc, method, inputs, kwargs)
        except UnsupportedError:
            if (result := IMPLEMENTATIONS["ufunc on constants"](ufunc, method, inputs, kwargs)) is None:
                raise
            return result

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if func not in IMPLEMENTATIONS or caller.startswith(PLOTTING):
            return IMPLEMENTATIONS["function"](func, args, kwargs, caller)
        try:
            result = IMPLEMENTATIONS[func](*args, **kwargs)
        except ComplexError:
            result = on_complex(func, *args, **kwargs)
        return result.to(self.device) if func in TAKE_LIKE and kwargs.get("device") is None else result

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        """`stagejit.numpy`, which is imported by name, since it is a layer above this one."""
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]  # checks the version
        return import_module("stagejit.numpy")

    # As on an ndarray

    @property
    def shape(self) -> Shape:
        own = local(self)
        return own._var.data.shape if own._interceptor is None else tuple(map(for_user, own._var.data.shape))

    @property
    def dtype(self) -> np.dtype:
        return local(self)._var.data.dtype

    @property
    def device(self) -> str:
        """`"cpu"` for NumPy's data, `"cuda:N"` for CuPy's, and `"jax"`."""
        return device_name(read(self))

    def to(self, device: str) -> Tensor:
        """This tensor if it is on `device`, and otherwise a copy there, whose gradient flows back."""
        var = read_in_mode(self)
        return self if (placed := on_device(var, device)) is var else wrap(placed)

    def to_device(self, device: str, /) -> Tensor:
        return self.to(device)

    @property
    def ndim(self) -> int:
        return len(shape_of(self))

    @property
    def size(self) -> int:
        return IMPLEMENTATIONS[np.size](self)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return operator.index(shape_of(self)[0])

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def reshape(self, *shape: Any, **kwargs: Any) -> Tensor:
        return IMPLEMENTATIONS[np.reshape](self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Tensor:
        return IMPLEMENTATIONS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Tensor:
        return self.copy().ravel(order)

    @property
    def flat(self) -> Tensor:
        if not is_contiguous(local(self)):
            raise UnsupportedError(
                ".flat of a tensor that isn't contiguous is not supported; use .flatten() to read it"
            )
        return self.reshape(-1)

    @flat.setter
    def flat(self, values: Any) -> None:
        IMPLEMENTATIONS[np.putmask](self, np.ones(self.shape, bool), values)

    def view(self, dtype: Any = None, /) -> Tensor:
        if isinstance(dtype, int | tuple) or (dtype is not None and np.dtype(dtype) != self.dtype):
            raise UnsupportedError("a tensor has no view of another dtype or shape; use .astype or .reshape")
        return self[...]

    def tobytes(self, order: Any = "C") -> bytes:
        return self._as_numbers(is_explicit=True).tobytes(order)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = IMPLEMENTATIONS[np.partition](self, *args, **kwargs)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = IMPLEMENTATIONS[np.sort](self, *args, **kwargs)

    def compress(self, condition: Any, axis: int | None = None) -> Tensor:
        return IMPLEMENTATIONS[np.compress](condition, self, axis)

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item()) if ndigits is None else self.round(ndigits)

    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    all, any = _method(np.all), _method(np.any)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    max, min, mean = _method(np.max), _method(np.min), _method(np.mean)
    sum, prod, std, var = _method(np.sum), _method(np.prod), _method(np.std), _method(np.var)
    astype, clip, copy, dot = _method(np.astype), _method(np.clip), _method(np.copy), _method(np.dot)
    ravel, squeeze, swapaxes = _method(np.ravel), _method(np.squeeze), _method(np.swapaxes)
    take, repeat, nonzero = _method(np.take), _method(np.repeat), _method(np.nonzero)
    put, choose, argpartition = _method(np.put), _method(np.choose), _method(np.argpartition)
    trace, diagonal = _method(np.trace), _method(np.diagonal)
    cumsum, cumprod = _method(np.cumsum), _method(np.cumprod)
    argsort, searchsorted = _method(np.argsort), _method(np.searchsorted)
    round, conj, conjugate = _method(np.round), _method(np.conjugate), _method(np.conjugate)
    real, imag = property(_method(np.real)), property(_method(np.imag))

    __getitem__, __setitem__ = _method("getitem"), _method("setitem")
    __neg__, __pos__ = _method(np.negative), _method(np.positive)
    __abs__, __invert__ = _method(np.absolute), _method(np.invert)
    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __lt__, __le__ = _ordering(np.less), _ordering(np.less_equal)
    __gt__, __ge__ = _ordering(np.greater), _ordering(np.greater_equal)
    __eq__, __ne__ = _equality(np.equal), _equality(np.not_equal)
    __hash__ = Handle.__hash__


def tensor(data: Any, dtype: Any = None, requires_grad: bool = False, *, device: str | None = None) -> Tensor:
    """A new leaf that holds a copy of `data`, on `device` or else where `data` is."""
    return Tensor(data, dtype, requires_grad, device=device)


def from_dlpack(source: Any) -> Tensor:
    """A new leaf that holds a copy of any array that offers DLPack, on the same device."""
    if not hasattr(source, "__dlpack_device__"):
        raise TypeError(f"a {type(source).__name__} doesn't offer DLPack")
    return Tensor(imported(source))


_allocate = object.__new__


def wrap(value: Var | np.ndarray) -> Tensor:
    """A new tensor for a value. Every operation calls this, so it skips `__init__`."""
    result = _allocate(Tensor)
    result._var = value if type(value) is Var else owned(value)
    result._grad = result._sharing = None
    result._interceptor = INTERCEPTOR.get()
    return result


def as_supported_array(value: Any) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray | np.matrix):
        raise UnsupportedError(
            f"a {type(value).__name__} is not supported, as it computes differently; pass an ndarray"
        )
    array = np.asarray(value)  # this raises for an array on another device
    if array.dtype.hasobject and type(value).__module__.startswith("scipy.sparse"):
        raise sparse_operand()
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    supported(array.dtype)
    return array


def shape_of(value: Any) -> Shape:
    """The shape with each symbolic size as a `Size`. `Tensor.shape` gives the user a `Dynamic` in its place."""
    if not isinstance(value, Tensor):
        return np.shape(value)
    return local(value if type(value) is Tensor or not isinstance(value, Pair) else value._parts[0])._var.data.shape


def number_as(number: Any, dtype: np.dtype) -> Var:
    """A Python number as a 0-d value. One that changes from call to call becomes an input of the trace."""
    if type(number) is Dynamic and number.is_live and is_tracing():
        return constant(innermost().host_input(np.array, (number, dtype), ()))
    return constant(np.array(number, dtype))


def operand(value: Any) -> Any:
    """What `record` takes: a `Var` for a tensor, a `Dynamic` or a device's array, and otherwise a bare ndarray."""
    if isinstance(value, Tensor):
        return read_in_mode(value)
    if type(value) is Dynamic:
        return number_as(value, supported(np.array(value.value).dtype))
    return new_var((adopted(value), None)) if library_of(value) else as_supported_array(value)


def converted(value: Any, dtype: np.dtype) -> Any:
    return value if value.dtype == dtype else record(cast, value, dtype=dtype)


def seed(output: Tensor, gradient: Any) -> Var:
    """The cotangent with which a backward pass from `output` starts."""
    var = read(output)
    if var.edge is None:
        raise GradientError("the tensor being differentiated does not require grad")
    if gradient is None:
        if (shape := var.shape) and any(size != 1 for size in shape):
            raise GradientError("grad can be implicitly created only for scalar outputs; pass a cotangent")
        return constant_like(1, var)
    given = read(gradient) if isinstance(gradient, Tensor) else owned(operand(gradient))
    if given.shape != var.shape:
        raise GradientError(f"the cotangent has shape {given.shape}, but its output has shape {var.shape}")
    return placed_like(converted(given, var.dtype), var)
