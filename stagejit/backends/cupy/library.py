"""The eager tape on CuPy's arrays. A view is a change of strides, and any other primitive a stage of one node."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from stagejit.backends.cupy.executable import CupyExecutable, upload
from stagejit.backends.cupy.runtime import cupy
from stagejit.devices import ArrayLibrary
from stagejit.errors import DeviceError
from stagejit.ir.graph import GraphBuilder, Value
from stagejit.ir.layout import Layout
from stagejit.ir.primitive import Family, Primitive, with_typed_numbers
from stagejit.ir.types import Type


@lru_cache(maxsize=4096)
def _one_node(primitive: Primitive, types: tuple[Any, ...], attrs: tuple[Any, ...]) -> CupyExecutable:
    builder = GraphBuilder()
    made = builder(primitive, *[builder.input(Type(*each)) for each in types], **dict(attrs))
    return CupyExecutable(builder.finish(primitive.results(made)), fuse=True, tiles=False)


def _view(primitive: Primitive, x: Any, attrs: Mapping[str, Any]) -> Any:
    dtype, shape = primitive.infer(Value(Type(x.dtype, x.shape)), **attrs)
    if 0 in shape:
        with x.device:
            return cupy.ndarray(shape, dtype)
    moved = primitive.body(Layout(x.shape, tuple([stride // dtype.itemsize for stride in x.strides])), **attrs)
    if moved is None:
        x, moved = LIBRARY.copy(x), Layout.dense(shape)
    strides = tuple([stride * dtype.itemsize for stride in moved.strides])
    return cupy.ndarray(shape, dtype, x.data + moved.offset * dtype.itemsize, strides)


class _CupyLibrary:
    backend = "cupy"
    mixes_with_host = False

    def owns(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray)

    def device_of(self, array: Any) -> str:
        return f"cuda:{array.data.device_id}"

    def evaluate(self, primitive: Primitive, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        if primitive.family is Family.VIEW:
            return _view(primitive, operands[0], attrs)
        arrays = with_typed_numbers(operands)
        results = _one_node(primitive, tuple([(x.dtype, x.shape) for x in arrays]), (*attrs.items(),)).launch(arrays)
        return tuple(results) if primitive.has_several_results else results[0]

    def from_host(self, array: np.ndarray, device: str) -> Any:
        index, count = device.partition(":")[2], cupy.cuda.runtime.getDeviceCount()
        if index and int(index) >= count:
            raise DeviceError(f"there is no device {device}; the last one is cuda:{count - 1}")
        with cupy.cuda.Device(int(index) if index else None):
            return upload(array, blocking=True)

    def to_host(self, array: Any) -> np.ndarray:
        with array.device:
            return array.get()

    def copy(self, array: Any) -> Any:
        with array.device:  # CuPy would copy to the current one
            return array.copy()


LIBRARY: ArrayLibrary = _CupyLibrary()
