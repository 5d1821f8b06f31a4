"""The type of a value: a dtype and a shape."""

import math
from typing import NamedTuple

import numpy as np

from stagejit.errors import ComplexError, UnsupportedError

Shape = tuple[int, ...]

BOOL, INT64, FLOAT64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
DTYPES = frozenset(np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"))


class Type(NamedTuple):
    dtype: np.dtype
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return "tape" if self is TAPE else f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


TAPE = Type(np.dtype(object), ())  # the handle of an opaque node's private tape


def supported(dtype: np.dtype) -> np.dtype:
    if dtype not in DTYPES:
        if dtype.kind == "c":
            raise ComplexError(f"complex numbers ({dtype}) are not supported here; use the real and imaginary parts")
        raise UnsupportedError(
            f"dtype {dtype} is not supported; convert the data to float32, float64, an integer type or bool"
        )
    return dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if shape == result or not shape:
            continue
        rank = max(len(result), len(shape))
        pairs = list(zip(with_rank(result, rank), with_rank(shape, rank)))
        if any(a != b and a != 1 and b != 1 for a, b in pairs):
            listed = " ".join(str(each).replace(" ", "") for each in shapes)
            raise ValueError(f"operands could not be broadcast together with shapes {listed}")
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def with_rank(shape: Shape, rank: int) -> Shape:
    """`shape` with ones prepended, so that it has `rank` axes."""
    return (1,) * (rank - len(shape)) + shape
