"""Special functions, and the losses that are built on them."""

import math
from typing import Any

import numpy as np

from stagejit.interop.torch.operators.activations import MEAN, reduced
from stagejit.interop.torch.operators.indexing import failing_unless
from stagejit.interop.torch.operators.pointwise import clamp, pointwise
from stagejit.interop.torch.operators.table import cast, lowers, require, with_value
from stagejit.ir.types import Type
from stagejit.scipy import special

_LEAST_VARIANCE = float(np.float32(1e-12))

pointwise("sinc")(np.sinc)
pointwise("xlogy.Tensor")(lambda x, y: special.xlogy(x, cast(y, x.dtype)))
pointwise("special_xlog1py")(lambda x, y: special.xlog1py(x, cast(y, x.dtype)))
pointwise("special_entr")(lambda x: np.where(x < 0, -math.inf, -special.xlogy(x, x)))
pointwise("logaddexp2")(lambda x, y: np.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2))

pointwise("erfinv")(special.erfinv)
pointwise("i0")(special.i0)
for _name in ("erfcx", "ndtri", "log_ndtr", "i0e", "i1", "i1e"):
    pointwise(f"special_{_name}")(getattr(special, _name))
pointwise("igamma")(special.gammainc)
pointwise("igammac")(special.gammaincc)

# PyTorch gives these no derivative, and their results don't require grad.
_CONSTANT: dict[str, Any] = {
    **{f"bessel_{name}": getattr(special, name) for name in ("j0", "j1")},
    **{f"modified_bessel_{name}": getattr(special, name) for name in ("i0", "i1", "k0", "k1")},
    **{f"scaled_modified_bessel_{name}": getattr(special, f"{name}e") for name in ("k0", "k1")},
    "spherical_bessel_j0": lambda x: special.spherical_jn(0, x),
}
for _name, _function in _CONSTANT.items():
    pointwise(f"special_{_name}")(lambda x, function=_function: function(x.detach()))


@pointwise("logit")
def _logit(x: Any, eps: Any = None) -> Any:
    require(eps is None or 0 <= eps <= 0.5, "this margin")
    return special.logit(x if eps is None else clamp(x, eps, 1 - eps))


@lowers("polygamma")
def _polygamma(out: Type, *args: Any) -> Any:
    """The order comes first, except in the in-place form."""
    order, x = args if isinstance(args[0], int) else reversed(args)
    return special.polygamma(order, cast(x, out.dtype))


@pointwise("binary_cross_entropy")
def _binary_cross_entropy(p: Any, target: Any, weight: Any = None, reduction: int = MEAN) -> Any:
    """PyTorch keeps each logarithm above -100, and the slope `(p - target) / (p * (1 - p))` within 1e12."""
    fixed, is_steep = p.detach(), p * (1 - p) < _LEAST_VARIANCE
    value = (target - 1) * np.maximum(np.log1p(-p), -100) - target * np.maximum(np.log(p), -100)
    safe = np.where(is_steep, 0.5, p)
    tangent = (p - fixed) * (fixed - target) / _LEAST_VARIANCE - target * special.logit(fixed)
    losses = with_value(np.where(is_steep, tangent, (target - 1) * np.log1p(-safe) - target * np.log(safe)), value)
    losses = losses + failing_unless((p >= 0) & (p <= 1) & (target >= 0) & (target <= 1))
    return reduced(losses if weight is None else losses * weight, reduction)
