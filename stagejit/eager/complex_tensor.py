"""A complex tensor, which is two real ones. Neither the tape nor the compiler ever sees a complex dtype.

The gradients by the two parts are the two parts of the gradient, which is PyTorch's convention. Where arguments and
results are taken apart, a complex tensor nests as a container of its parts (`trees.Pair`). Any other code that asks for
its value gets a `ComplexError`, so nothing takes it for real data.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np

from stagejit.devices import HOST, library_of
from stagejit.eager.conversions import stand_in_for_sparse
from stagejit.eager.dynamic import Dynamic, current, number_parts
from stagejit.eager.handle import read, read_in_mode
from stagejit.eager.interception import Interceptor
from stagejit.eager.placement import placed_like
from stagejit.eager.tape import owned, record
from stagejit.eager.tensor import (
    IMPLEMENTATIONS,
    PLOTTING,
    TAKE_LIKE,
    Tensor,
    as_supported_array,
    converted,
    number_as,
    on_complex,
    wrap,
)
from stagejit.errors import ComplexError, GradientError, UnsupportedError, user_line
from stagejit.ir.types import broadcast_shapes
from stagejit.ops.arithmetic import copy, integer_power, overwrite
from stagejit.ops.shaping import broadcast
from stagejit.trees import Pair, flatten, unflatten

_COMPLEX: dict[np.dtype, np.dtype] = {
    np.dtype(np.float32): np.dtype(np.complex64),
    np.dtype(np.float64): np.dtype(np.complex128),
}
_REAL = {whole: part for part, whole in _COMPLEX.items()}


class _Nowhere(Interceptor):
    """The maker of every complex tensor. It never runs, so `read` refuses such a tensor without a test of its own."""

    def escape_error(self) -> Any:
        return ComplexError(f"{user_line()}: a complex tensor is not supported here; pass its .real and its .imag")


_NOWHERE = _Nowhere()


def part_dtype(dtype: Any) -> np.dtype:
    """The dtype of each part of a complex dtype."""
    if (dtype := np.dtype(dtype).newbyteorder("=")) not in _REAL:
        if dtype.kind == "c":
            raise UnsupportedError(f"dtype {dtype} is not supported; convert the data to complex64 or complex128")
        raise TypeError(f"converting complex values to {dtype} would discard their imaginary part; take .real first")
    return _REAL[dtype]


def is_complex(value: Any) -> bool:
    """Whether it is a complex tensor, array or number."""
    if isinstance(value, Tensor):
        return type(value) is ComplexTensor
    if isinstance(value, np.ndarray | np.generic) or library_of(value):
        return value.dtype.kind == "c"
    return isinstance(value, complex)


def parts_of(value: Any) -> tuple[Any, Any]:
    """The real and imaginary parts of a complex value. Those of a tensor must not be handed to the user."""
    if type(value) is Dynamic:
        return number_parts(value)
    return value._parts if isinstance(value, Tensor) else (value.real, value.imag)


def real_tensors(x: Tensor) -> Sequence[Tensor]:
    """The two parts of a complex tensor, or a real tensor alone."""
    return x._parts if type(x) is ComplexTensor else (x,)


def datas_of(x: Tensor) -> list[Any]:
    return [read(part).data for part in real_tensors(x)]


def data_of(x: Tensor) -> Any:
    """The tensor's values as one array on its device."""
    datas = datas_of(x)
    return _complex_array(*datas) if datas[1:] else datas[0]


def _complex_array(real: Any, imag: Any) -> Any:
    if not isinstance(real, np.ndarray | np.generic | float):  # another library's array
        return real + 1j * imag
    array = np.empty(np.shape(real), np.result_type(real, imag, 1j))
    array.real, array.imag = real, imag  # arithmetic would turn an infinity into NaN, and lose the sign of a zero
    return array


def joined(real: Any, imag: Any, *, dtype: np.dtype | None = None) -> Any:
    """A new complex tensor from two real tensors, arrays or numbers, which are broadcast and converted to `dtype`.

    Each part gets its own place on the tape, and both require grad if either does. Only then is the gradient by the
    complex tensor that of its own uses, and complete.
    """
    like = read(real if isinstance(real, Tensor) else imag)
    dtype = like.dtype if dtype is None else dtype
    parts = []
    for x in (real, imag):
        if isinstance(x, Tensor):
            parts.append(converted(read_in_mode(x), dtype))
        else:
            parts.append(number_as(x, dtype) if type(x) is Dynamic else placed_like(owned(np.asarray(x, dtype)), like))
    shape = broadcast_shapes(parts[0].shape, parts[1].shape)
    parts = [x if x.shape == shape else record(broadcast, x, shape=shape) for x in parts]
    if tracked := next((x for x in parts if x.edge), None):
        parts = [
            record(copy, x) if x.edge else record(overwrite, record(integer_power, tracked, exponent=0), x)
            for x in parts
        ]
    return ComplexTensor.of(*map(wrap, parts))


def seeded_parts(output: Tensor, cotangent: Any) -> list[tuple[Tensor, Any]]:
    """The real tensors from which a backward pass from `output` starts, each with its cotangent."""
    if type(output) is not ComplexTensor:
        return [(output, cotangent)]
    if cotangent is None:
        raise GradientError(
            "grad can be implicitly created only for real scalar outputs; take .real or abs, or pass a cotangent"
        )
    cotangent = cotangent if isinstance(cotangent, Tensor) else Tensor(cotangent)
    pairs = list(zip(output._parts, real_tensors(cotangent)))
    return [pair for pair in pairs if read(pair[0]).edge] or [*pairs]


def _directly(key: Any) -> Any:
    return lambda self, *args, **kwargs: on_complex(key, self, *args, **kwargs)


def _operators(ufunc: np.ufunc) -> tuple[Any, Any]:
    return _directly(ufunc), lambda self, other: on_complex(ufunc, other, self)


class ComplexTensor(Tensor, Pair):
    """A tensor of complex64 or complex128. Its array methods and operators are rules in `numpy_api`."""

    __slots__ = ()

    @classmethod
    def of(cls, real: Any, imag: Any) -> Any:
        """The complex value that has these very parts. A transform may have put arrays or containers in their place."""
        if type(real) is type(imag) is Tensor:
            known = real._whole() if hasattr(real, "_whole") else None
            return known if known is not None and known._parts[1] is imag else object.__new__(cls)._hold(real, imag)
        (reals, tree), (imags, _) = flatten(real), flatten(imag)
        if any(is_complex(x) or hasattr(x, "_whole") for x in reals):
            raise UnsupportedError(
                "the derivative of a complex result by a complex argument is not one complex array. "
                "Pass the real and imaginary parts as two arguments, or use jvp or vjp."
            )
        if tree is not None:
            return unflatten(tree, map(cls.of, reals, imags))
        if isinstance(real, Tensor) or isinstance(imag, Tensor):
            return joined(real, imag)
        return None if real is None else _complex_array(real, imag)

    def _hold(self, real: Tensor, imag: Tensor) -> Self:
        self._parts, self._interceptor, self._sharing = (real, imag), _NOWHERE, None
        real._whole = weakref.ref(self)
        return self

    # The tape

    @property
    def requires_grad(self) -> bool:
        return any(part.requires_grad for part in self._parts)

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for part in self._parts:
            part.requires_grad_(requires_grad)
        return self

    @property
    def is_leaf(self) -> bool:
        return all(part.is_leaf for part in self._parts)

    @property
    def grad(self) -> Tensor | None:
        real, imag = self._parts
        if real.grad is None and imag.grad is None:
            return None
        for part, other in ((real, imag), (imag, real)):
            if part.grad is None:  # only the other part was used
                part.grad = Tensor(np.zeros_like(other.grad))
        return self.of(real.grad, imag.grad)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and (type(grad) is not ComplexTensor or grad.dtype != self.dtype):
            raise GradientError(f".grad must be None or a {self.dtype} tensor of shape {self.shape}")
        for part, own in zip(self._parts, (None, None) if grad is None else grad._parts):
            part.grad = own

    def backward(self, gradient: Any = None, retain_graph: bool | None = None, create_graph: bool = False) -> None:
        ends, seeds = zip(*seeded_parts(self, gradient))
        seeds = tuple(x.astype(end.dtype, copy=False) for end, x in zip(ends, seeds))
        IMPLEMENTATIONS[np.stack](ends).backward(IMPLEMENTATIONS[np.stack](seeds), retain_graph, create_graph)

    def detach(self) -> Tensor:
        return self.of(*[part.detach() for part in self._parts])

    # Leaving the tape

    def _observed(self, as_dtype: Any = None) -> np.ndarray:
        return _complex_array(*[part._observed() for part in self._parts])

    def _note_conversion(self) -> None:
        for part in self._parts:
            part._note_conversion()

    def numpy(self) -> np.ndarray:
        """A read-only copy of the data."""
        array = _complex_array(*[part.numpy() for part in self._parts])
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if (stand_in := stand_in_for_sparse(sys._getframe().f_back, not self.ndim)) is not None:
            return stand_in
        if copy is False:
            raise ValueError("a complex tensor can't become an ndarray without a copy")
        return np.asarray(_complex_array(*[part.__array__() for part in self._parts]), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        if any(read(part).edge for part in self._parts):
            raise BufferError("exporting a tensor that requires grad would cut its gradient; call .detach() first")
        if options.get("copy") is False:
            raise BufferError("a complex tensor can't be exported without a copy")
        array = self.numpy().copy() if self.device == HOST else data_of(self)
        return array.__dlpack__(**options | ({"copy": None} if "copy" in options else {}))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._parts[0].__dlpack_device__()

    def item(self) -> Any:
        return complex(*[part.item() for part in self._parts])

    def tolist(self) -> Any:
        return _complex_array(*[np.array(part.tolist(), float) for part in self._parts]).tolist()

    def __complex__(self) -> complex:
        real, imag = self._parts
        return complex(real._as_numbers(is_explicit=False).item(), imag._as_numbers(is_explicit=False).item())

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> NoReturn:
        raise TypeError("a complex tensor can't become a real number; take .real or abs first")

    __int__ = __index__ = __float__

    def __repr__(self) -> str:
        real, imag = self._parts
        if real._interceptor is not None:
            return f"complex({real!r}, {imag!r})"
        shown, where = np.array2string(self.numpy(), separator=", ", prefix="tensor("), self.device
        settings = f", device={where!r}" * (where != HOST) + ", requires_grad=True" * self.requires_grad
        return f"tensor({shown}, dtype={self.dtype}{settings})"

    def __str__(self) -> str:
        is_plain = self._parts[0]._interceptor is None and self.device == HOST and not self.requires_grad
        return str(self.numpy()) if is_plain else repr(self)

    def _slots_to_copy(self) -> dict[str, Any]:
        self._parts[0]._slots_to_copy()  # this raises unless it is a leaf
        return {"grad": self.grad} | ({"_is_parameter": True} if hasattr(self, "_is_parameter") else {})

    def __reduce__(self) -> tuple[Any, ...]:
        make = Tensor if self.device == HOST else partial(Tensor, device=self.device)
        return make, (self.numpy(), None, self.requires_grad), (None, self._slots_to_copy())

    def __copy__(self) -> Tensor:
        return self._marked_alike([part.__copy__() for part in self._parts])

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._marked_alike([part.__deepcopy__(memo) for part in self._parts])

    def _marked_alike(self, parts: Sequence[Tensor]) -> Tensor:
        twin = self.of(*parts)
        if hasattr(self, "_is_parameter"):
            twin._is_parameter = True
        return twin

    # NumPy's protocols

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if func not in IMPLEMENTATIONS or caller.startswith(PLOTTING):
            return IMPLEMENTATIONS["function"](func, args, kwargs, caller)
        result = on_complex(func, *args, **kwargs)
        return result.to(self.device) if func in TAKE_LIKE and kwargs.get("device") is None else result

    # As on an ndarray

    shape = property(lambda self: self._parts[0].shape)
    dtype = property(lambda self: _COMPLEX[self._parts[0].dtype])
    device = property(lambda self: self._parts[0].device)

    def to(self, device: str) -> Tensor:
        return self.of(*[part.to(device) for part in self._parts])

    def reshape(self, *shape: Any, **kwargs: Any) -> Tensor:
        return self.of(*[part.reshape(*shape, **kwargs) for part in self._parts])

    def transpose(self, *axes: Any) -> Tensor:
        return self.of(*[part.transpose(*axes) for part in self._parts])

    def compress(self, condition: Any, axis: int | None = None) -> Tensor:
        return on_complex(np.compress, condition, self, axis)

    def __getitem__(self, index: Any) -> Tensor:
        return self.of(*[part[index] for part in self._parts])

    @property
    def real(self) -> Tensor:
        return self._parts[0][...]

    @real.setter
    def real(self, value: Any) -> None:
        self[...] = joined(value, self._parts[1], dtype=self._parts[1].dtype)

    @property
    def imag(self) -> Tensor:
        return self._parts[1][...]

    @imag.setter
    def imag(self, value: Any) -> None:
        self[...] = joined(self._parts[0], value)

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __matmul__, __rmatmul__ = _operators(np.matmul)


# The array methods go straight to the rules, since code for real tensors might take a complex one and be wrong.
for _name, _inherited in vars(Tensor).items():
    if hasattr(_inherited, "key") and _name not in vars(ComplexTensor):
        setattr(ComplexTensor, _name, _directly(_inherited.key))


def _initialise(self: Tensor, data: Any, dtype: Any, requires_grad: bool, device: str | None) -> None:
    """Finishes `Tensor(data, ...)` where the data or the dtype has turned out to be complex."""
    if not (isinstance(data, Tensor) or type(data) is Dynamic or library_of(data)):
        data = np.array(data, dtype, subok=True)
        as_supported_array(np.empty_like(data, float, shape=()))  # this refuses a masked array
    own = part_dtype(getattr(current(data), "dtype", complex) if dtype is None else dtype)
    real = Tensor(parts_of(data)[0] if is_complex(data) else data, own, device=device)
    imag = Tensor(parts_of(data)[1] if is_complex(data) else np.zeros_like(real), own, device=device)
    self.__class__ = ComplexTensor
    ComplexTensor._hold(self, real, imag).requires_grad_(requires_grad)  # type: ignore[type-var]


IMPLEMENTATIONS["complex tensor"] = _initialise
