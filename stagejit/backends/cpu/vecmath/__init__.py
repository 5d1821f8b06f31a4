"""Elementary functions, emitted inline as vector code."""

from collections.abc import Callable
from functools import partial

from stagejit.backends.cpu.assembly import Reg


def _libm(name: str, *operands: Reg) -> Reg:
    fn, ty = operands[0].fn, operands[0].ty
    symbol = name + "f" * (ty.bits == 32)
    return fn.vector([fn.call(symbol, ty.times(1), *(x.lane(i) for x in operands)) for i in range(ty.lanes)])


def _sigmoid(x: Reg) -> Reg:
    decay = _libm("exp", -x.intrinsic("fabs"))
    return (x < 0).select(decay, 1) / (decay + 1)


_NAMES = "exp exp2 expm1 log log2 log10 log1p tanh sin cos tan asin acos atan atan2"
_NAMES += " sinh cosh asinh acosh atanh erf pow hypot cbrt"
FUNCTIONS: dict[str, Callable[..., Reg]] = {name: partial(_libm, name) for name in _NAMES.split()}
FUNCTIONS["sigmoid"] = _sigmoid
