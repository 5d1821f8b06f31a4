"""Products of complex arrays, as sums of the same product of their parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import opt_einsum

from stagejit.eager.complex_tensor import ComplexTensor, is_complex, joined, part_dtype
from stagejit.eager.dynamic import current
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor
from stagejit.numpy_api.arguments import real_or_complex, stored
from stagejit.numpy_api.complex_rules.elementwise import split
from stagejit.numpy_api.complex_rules.table import RULES, as_complex, as_operand, as_they_are, beside, bound, rule
from stagejit.numpy_api.einsum import subscripts_and_arrays


def _bilinear(product: Callable[[Any, Any], Any], x: Any, y: Any) -> Tensor:
    """Takes four real products, or two if one operand is real."""
    x, y = as_operand(x), as_operand(y)
    (a, b), (c, d) = split(x, y)
    if not is_complex(x):
        return joined(product(a, c), product(a, d))
    if not is_complex(y):
        return joined(product(a, c), product(b, c))
    return joined(product(a, c) - product(b, d), product(a, d) + product(b, c))


def _product(key: Any, conjugated: int | None, /, *args: Any, **kwargs: Any) -> Tensor:
    """Calls a function that is bilinear in its first two arguments, once the one at `conjugated` is conjugated."""
    call = bound(key, args, kwargs)
    out = call.arguments.pop("out", None)
    factors = [np.conjugate(x) if at == conjugated else x for at, x in enumerate(map(real_or_complex, call.args[:2]))]
    return stored(_bilinear(lambda x, y: IMPLEMENTATIONS[key](x, y, *call.args[2:], **call.kwargs), *factors), out)


_key: Any
for _key in (np.matmul, np.dot, np.tensordot, np.inner, np.outer, np.kron, np.cross, np.convolve):
    RULES[_key] = partial(_product, _key, None)
for _key in (np.linalg.matmul, np.linalg.tensordot, np.linalg.outer, np.linalg.cross):
    RULES[_key] = partial(_product, _key, None)
for _key in (np.vdot, np.vecdot, np.linalg.vecdot):
    RULES[_key] = partial(_product, _key, 0)
RULES[np.correlate] = partial(_product, np.correlate, 1)
if hasattr(np, "matvec"):  # from NumPy 2.2
    RULES[np.matvec], RULES[np.vecmat] = partial(_product, np.matvec, None), partial(_product, np.vecmat, 0)
as_they_are(np.einsum_path, np.vander, np.polyval)


def _contracted(subscripts: str, *arrays: Any) -> Any:
    """`einsum` of one or two operands."""
    if not (any(map(is_complex, arrays)) and any(isinstance(x, Tensor) for x in arrays)):
        return np.einsum(subscripts, *arrays)
    if len(arrays) == 1:
        return ComplexTensor.of(*[np.einsum(subscripts, part) for part in arrays[0]._parts])
    return _bilinear(partial(np.einsum, subscripts), *arrays)


@rule(np.einsum)
def _einsum(*operands: Any, out: Any = None, optimize: Any = False, dtype: Any = None) -> Tensor:
    """Contracts two operands at a time, since expanding all of them would double the work with each one."""
    subscripts, given = subscripts_and_arrays(operands)
    arrays = list(map(real_or_complex, given))
    if dtype is not None:
        arrays = [as_complex(x, part_dtype(dtype), beside(arrays)) for x in arrays]
    if len(arrays) <= 2:
        return stored(_contracted(subscripts, *arrays), out)
    path = [tuple(step) for step in optimize[1:]] if isinstance(optimize, list) else "auto"
    shapes = [current(x.shape) for x in arrays]
    for places, _, step, *_ in opt_einsum.contract_path(subscripts, *shapes, shapes=True, optimize=path)[
        1
    ].contraction_list:
        terms, result = step.split("->")
        waiting, labels = [arrays.pop(place) for place in places], terms.split(",")
        while len(waiting) > 2:  # a step may take more than two operands
            merged = "".join(dict.fromkeys(labels[0] + labels[1]))
            waiting[:2], labels[:2] = [_contracted(f"{labels[0]},{labels[1]}->{merged}", *waiting[:2])], [merged]
        arrays.append(_contracted(f"{','.join(labels)}->{result}", *waiting))
    return stored(arrays[0], out)
