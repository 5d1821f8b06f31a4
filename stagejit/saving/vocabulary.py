"""The names that a file may use. They are a contract: a name may be added, but never changed or removed."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.dynamic import _same_type
from stagejit.ir.types import DTYPES

DTYPE_NAMES = {dtype.name: dtype for dtype in DTYPES}
NUMBER_TYPES: dict[str, type] = {
    "bool": bool,
    "int": int,
    "float": float,
    "complex": complex,
    "numpy.complex128": np.complex128,
    **{f"numpy.{name}": dtype.type for name, dtype in DTYPE_NAMES.items()},
}


class Usage(NamedTuple):
    operands: int | None  # None is one or more
    kinds: str  # of the dtype of the first operand, which the type rule relates to the others
    attributes: tuple[str, ...] = ()


def _each(names: str, operands: int | None, kinds: str, *attributes: str) -> dict[str, Usage]:
    return dict.fromkeys(names.split(), Usage(operands, kinds, attributes))


USAGES = {
    **_each("stop_gradient copy abs floor ceil trunc", 1, "biuf"),
    **_each("neg sign", 1, "iuf"),
    **_each("not", 1, "biu"),
    **_each("rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sigmoid softplus_slope erf", 1, "f"),
    **_each("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", 1, "f"),
    **_each("add mul maximum minimum lt le eq ne overwrite gather", 2, "biuf"),
    **_each("sub floor_divide remainder pow matmul", 2, "iuf"),
    **_each("and or xor", 2, "biu"),
    **_each("div hypot atan2 logaddexp softplus softplus_gate", 2, "f"),
    **_each("erfc gammaln", 1, "f"),
    **_each("bitcast", 1, "uf"),
    **_each("polygamma sinc", 1, "f", "order"),
    **_each("erfinv erfcinv", 1, "f"),
    **_each("erfcx", 1, "f", "order"),
    **_each("bessel_j spherical_j", 1, "f", "degree"),
    **_each("power_series", 1, "f", "coefficients"),
    **_each("copysign nextafter direction gap", 2, "f"),
    **_each("shift_left shift_right gcd", 2, "iu"),
    **_each("fmod", 2, "iuf"),
    **_each("cusp", 2, "f", "order"),
    **_each("monomial", 3, "f"),
    **_each("det slogdet cofactor cholesky eigh eigh_upper eigvalsh", 1, "f"),
    **_each("slogdet_pair eigh_pair eigh_upper_pair", 1, "f"),
    **_each("resolvent", 6, "f"),
    **_each("solve", 2, "f"),
    **_each("finite svdvals eig lu expm sqrtm", 1, "f"),
    **_each("svd qr", 1, "f", "full"),
    **_each("pivot_order", 1, "i"),
    **_each("pseudo_inverse", 2, "f"),
    **_each("triangular_solve", 2, "f", "lower", "right", "transposed"),
    **_each("banded_solve", 2, "f", "below", "transposed"),
    **_each("sylvester", 3, "f"),
    **_each("singular_resolvent", 8, "f"),
    **_each("cumsum cumprod argsort", 1, "biuf"),
    **_each("searchsorted", 2, "biuf", "right"),
    **_each("checked", 2, "biuf", "failure"),
    **_each("rfft", 1, "f"),
    **_each("fft", 2, "f"),
    **_each("irfft", 2, "f", "odd"),
    **_each("where", 3, "b"),
    **_each("cast", 1, "biuf", "dtype"),
    **_each("integer_power", 1, "iuf", "exponent"),
    **_each("sum prod max min transpose", 1, "biuf", "axes"),
    **_each("reshape broadcast", 1, "biuf", "shape"),
    **_each("slice", 1, "biuf", "window"),
    **_each("pad", 1, "biuf", "shape", "window"),
    **_each("concatenate", None, "biuf", "axis"),
    **_each("scatter_add scatter_max", 2, "biuf", "rows"),
}

# A file knows a primitive by its own name, apart from these. In a file, their own names mean both results packed into
# one array, which `saving/graphs.py` rebuilds.
FILE_NAMES = {"slogdet": "slogdet_pair", "eigh": "eigh_pair", "eigh_upper": "eigh_upper_pair"}

_UFUNCS = (
    "absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt ceil copysign cos cosh deg2rad degrees "
    "divide equal exp exp2 expm1 fabs float_power floor floor_divide fmax fmin fmod greater greater_equal hypot "
    "isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp maximum minimum multiply negative not_equal "
    "positive power rad2deg radians reciprocal remainder rint sign sin sinh sqrt square subtract tan tanh trunc"
)
_OPERATORS = "add sub mul truediv floordiv mod pow lt le gt ge eq ne"
_MOST_BITS = 4096


@dataclass(frozen=True)
class NumberFunction:
    """A function of a loaded formula. Python's integers have no bound, so it sets one."""

    name: str
    function: Callable[..., Any]
    operands: tuple[int, ...]  # how many it may take

    def __call__(self, *numbers: Any) -> Any:
        if not self._would_be_huge(*numbers):
            result = self.function(*numbers)
            if type(result) is not int or result.bit_length() <= _MOST_BITS:
                return result
        raise OverflowError(f"{self.name} in a loaded function gives an integer of over {_MOST_BITS} bits")

    def _would_be_huge(self, x: Any, y: Any = 0) -> bool:
        if type(x) is not int or not isinstance(y, int | np.integer):
            return False
        if self.function is round:
            return int(y) < -_MOST_BITS
        return self.function is operator.pow and (abs(x).bit_length() - 1) * int(y) > _MOST_BITS


FUNCTIONS = {
    each.name: each
    for each in [
        *(NumberFunction(name, getattr(operator, name), (2,)) for name in _OPERATORS.split()),
        *(NumberFunction(f.__name__, f, (1,)) for f in (operator.neg, operator.pos, abs, math.floor, math.ceil)),
        NumberFunction("bool", bool, (1,)),
        *(NumberFunction(f.__name__, f, (1,)) for f in (np.real, np.imag)),
        NumberFunction("round", round, (1, 2)),
        NumberFunction("same_type", _same_type, (2,)),
        *(NumberFunction(f"numpy.{name}", getattr(np, name), (getattr(np, name).nin,)) for name in _UFUNCS.split()),
    ]
}
