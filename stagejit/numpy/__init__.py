"""NumPy's names, with tensors for arrays: `import stagejit.numpy as np`.

It is also the namespace that tensors give for the Array API standard. The names are taken from NumPy by rule, and a
call looks its implementation up when it is made, so a function that `numpy_api` gains needs no entry here.
"""

from importlib import import_module as _import_module
from typing import Any as _Any

import numpy as _numpy

from stagejit.numpy import _builders, _constructors, _functions, _standard

globals().update(_functions.members_of(_numpy, __name__))
globals().update(_constructors.CONSTRUCTORS)
fft, linalg, random = (_import_module(f"{__name__}.{name}") for name in ("fft", "linalg", "random"))

c_, r_, mgrid, ogrid = _builders.c_, _builders.r_, _builders.mgrid, _builders.ogrid
ndarray, isscalar, special = _standard.ndarray, _standard.isscalar, _standard.SpecialFunctions()

__all__ = _numpy.__all__
__array_api_version__ = _numpy.__array_api_version__


def __getattr__(name: str) -> _Any:
    """NumPy's other submodules, which it imports on first use, and its advice on the names that it has removed."""
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_numpy, name)
