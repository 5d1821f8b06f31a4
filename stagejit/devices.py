"""Arrays that live outside NumPy. A library is imported only when one of its arrays, or its name, turns up."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from stagejit.errors import DeviceError

HOST = "cpu"
_DLPACK_CUDA = (2, 13)  # device memory and managed memory


class ArrayLibrary(Protocol):
    """The interface through which the tape uses the arrays of CuPy or JAX.

    A library whose arrays can be sharded also has the method `laid_out_like(array, other)`.
    """

    backend: str  # the back end that compiles for this library's arrays
    mixes_with_host: bool  # whether a host tensor may meet one of its own in an operation

    def owns(self, value: Any) -> bool: ...

    def device_of(self, array: Any) -> str:
        """The name of the array's device, such as "cuda:0"."""

    def evaluate(self, primitive: Any, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Evaluates a primitive, at least one of whose operands is an array of this library.

        The other operands may be ndarrays, or Python numbers as `Apply` describes.
        """

    def from_host(self, array: np.ndarray, device: str) -> Any:
        """Copies an ndarray to `device`, whose name may lack an index."""

    def to_host(self, array: Any) -> np.ndarray: ...

    def copy(self, array: Any) -> Any:
        """An array that no write to `array` can reach: `array` itself, if it is immutable."""


# By the kind of device: the module that has its `LIBRARY`, and the packages that define its arrays.
_LIBRARIES = {
    "cuda": ("stagejit.backends.cupy.library", ("cupy",)),
    "jax": ("stagejit.backends.jax.library", ("jax", "jaxlib")),
}


def is_device_name(name: str) -> bool:
    return name.partition(":")[0] in (HOST, *_LIBRARIES)


def library_for(device: str) -> ArrayLibrary | None:
    """The library that serves a device, or None for the host, where NumPy does."""
    if device == HOST:
        return None
    kind, _, index = device.partition(":") if isinstance(device, str) else ("", "", "")
    if kind not in _LIBRARIES or not (index.isdigit() or device == kind):
        raise ValueError(f"there is no device {device!r}; choose 'cpu', 'cuda', 'cuda:N' or 'jax'")
    return _loaded(kind)


@cache
def _loaded(kind: str) -> ArrayLibrary:
    return import_module(_LIBRARIES[kind][0]).LIBRARY


@cache
def _kind_of_device(module: str) -> str | None:
    package = module.partition(".")[0]
    return next((name for name, (_, packages) in _LIBRARIES.items() if package in packages), None)


def library_of(value: Any) -> ArrayLibrary | None:
    """The library that owns `value`, or None for an ndarray and for anything that isn't an array."""
    kind = _kind_of_device(type(value).__module__)
    library = _loaded(kind) if kind else None
    return library if library and library.owns(value) else None


def device_of(value: Any) -> str:
    library = library_of(value)
    return library.device_of(value) if library else HOST


def to_host(array: Any) -> np.ndarray:
    library = library_of(array)
    return library.to_host(array) if library else array


def names_device(name: str, device: str) -> bool:
    """Whether `name` refers to `device`. A name without an index, such as "cuda", refers to any device of its kind."""
    return name in (device, device.partition(":")[0])


def moved(array: Any, device: str) -> Any:
    """A copy of `array` on `device`, or `array` itself if it is there already."""
    library = library_for(device)
    if names_device(device, device_of(array)):
        return array
    return library.from_host(to_host(array), device) if library else to_host(array)


def imported(source: Any) -> Any:
    """The array that `source` exports through DLPack."""
    if library_of(source):
        return source
    if source.__dlpack_device__()[0] not in _DLPACK_CUDA:
        return np.from_dlpack(source)
    library_for("cuda")  # if CuPy is missing, this raises an error that says what to install
    return import_module("cupy").from_dlpack(source)


def common_device(arrays: Sequence[Any]) -> str:
    """Where an operation on tensors that hold these arrays runs. As in PyTorch, a 0-d host array goes anywhere."""
    libraries = [library_of(array) for array in arrays]
    devices = {library.device_of(array) for library, array in zip(libraries, arrays) if library}
    if not devices:
        return HOST
    if not all(library.mixes_with_host for library in libraries if library):
        devices |= {HOST for library, array in zip(libraries, arrays) if not library and array.shape}
    if len(devices) > 1:
        raise DeviceError(f"the tensors are on different devices, {' and '.join(sorted(devices))}; move them with .to")
    return devices.pop()
