"""`scipy.special`, for formulas that mix tensors with ndarrays.

With `SCIPY_ARRAY_API=1`, SciPy wraps many of its ufuncs in functions that refuse such a mixture.
"""

from typing import Any

import numpy as np
import scipy.special

from stagejit.eager.tensor import IMPLEMENTATIONS
from stagejit.numpy_api.arguments import holds_tensor


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # such as `__path__`
        raise AttributeError(name)
    function = getattr(scipy.special, name)
    if isinstance(function, np.ufunc) or not callable(function) or function not in IMPLEMENTATIONS:
        return function
    # Like a ufunc, it must not become a bound method as an attribute of a class.
    return staticmethod(lambda *args: (IMPLEMENTATIONS[function] if holds_tensor(args) else function)(*args))
