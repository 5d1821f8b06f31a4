"""Elementary functions, emitted inline as portable vector code.

Each takes float32 or float64 registers of any width and is within 4 ulp everywhere, subnormals included.
A lane's result depends only on that lane's operands.
"""

from collections.abc import Callable

from stagejit.backends.cpu.assembly import Reg
from stagejit.backends.cpu.vecmath import exponential, hyperbolic, logarithm, power, trigonometric

FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "erf": exponential.erf,
    "erfc": exponential.erfc,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "sigmoid": hyperbolic.sigmoid,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "asinh": hyperbolic.asinh,
    "acosh": hyperbolic.acosh,
    "atanh": hyperbolic.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "pow": power.power,
    "hypot": power.hypot,
    "cbrt": power.cbrt,
}
