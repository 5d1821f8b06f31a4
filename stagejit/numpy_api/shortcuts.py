"""Shortcuts for the commonest eager calls: arithmetic on plain float tensors, and their sums.

On small arrays, the general path's type promotion and bookkeeping take several times as long as NumPy does.
Anything unusual (a trace, a stale view, mixed dtypes, a device, a large array) takes that path instead.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from stagejit.eager.constants import CONSTANTS
from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.handle import read_in_mode
from stagejit.eager.interception import INTERCEPTOR
from stagejit.eager.tape import PrimitiveNode, new_type, new_var, next_order, record
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, wrap
from stagejit.ir.evaluation import POOLED_ELEMENTS
from stagejit.ir.primitive import Primitive
from stagejit.numpy_api import reductions, ufuncs  # noqa: F401 - they register the general paths
from stagejit.ops import arithmetic
from stagejit.ops.shaping import sum_

_allocate = object.__new__
_NO_ATTRS: dict[str, Any] = {}


def _binary(primitive: Primitive, general: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    ufunc, derivative = primitive.evaluate, primitive.derivative
    assert derivative is not None
    reads = [[derivative.reads((first, second), {}) for second in (True, False)] for first in (True, False)]

    def binary(x: Any, y: Any) -> Tensor:
        if type(x) is Tensor:
            if x._interceptor or ((view := x._sharing) and view.version != view.storage.version):
                return general(x, y)
            a, a_edge = x._var
        if type(y) is Tensor:
            if y._interceptor or ((view := y._sharing) and view.version != view.storage.version):
                return general(x, y)
            b, b_edge = y._var
            if type(x) is not Tensor:
                if type(x) not in (float, int) or b.dtype.kind != "f":
                    return general(x, y)
                a, a_edge = np.array(x, b.dtype), None
        elif type(y) in (float, int) and type(x) is Tensor and a.dtype.kind == "f":
            b, b_edge = np.array(y, a.dtype), None
        else:
            return general(x, y)
        if type(a) is not np.ndarray or type(b) is not np.ndarray:
            return general(x, y)
        dtype = a.dtype
        if dtype is not b.dtype or dtype.kind != "f" or a.size + b.size >= POOLED_ELEMENTS or INTERCEPTOR.get():
            return general(x, y)
        data, edge = np.asarray(ufunc(a, b)), None
        if (a_edge or b_edge) and GRAD_ENABLED.get():
            keeps_output, (keeps_a, keeps_b) = reads[a_edge is None][b_edge is None]
            node = _allocate(PrimitiveNode)
            node.edges, node.order, node.primitive, node.attrs = (a_edge, b_edge), next_order(), primitive, _NO_ATTRS
            node.saves, node.outputs = keeps_output or keeps_a or keeps_b, (data if keeps_output else None,)
            node.operands = [a if keeps_a else new_type((dtype, a.shape)), b if keeps_b else new_type((dtype, b.shape))]
            edge = (node, 0)
        elif (constants := CONSTANTS.get()) is not None:
            constants.note(primitive, [each._var[0] for each in (x, y) if type(each) is Tensor], data)
        result = _allocate(Tensor)
        result._var = new_var((data, edge))
        result._grad = result._sharing = result._interceptor = None
        return result

    return binary


def _whole(general: Callable[..., Tensor], is_mean: bool) -> Callable[..., Tensor]:
    @wraps(general)
    def reduce(a: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or INTERCEPTOR.get() or (var := read_in_mode(a)).dtype.kind != "f" or not var.shape:
            return general(a, *args, **kwargs)
        total = wrap(record(sum_, var, axes=tuple(range(len(var.shape)))))
        return IMPLEMENTATIONS[np.divide](total, var.data.size) if is_mean else total

    return reduce


IMPLEMENTATIONS[np.sum] = _whole(IMPLEMENTATIONS[np.sum], is_mean=False)
IMPLEMENTATIONS[np.mean] = _whole(IMPLEMENTATIONS[np.mean], is_mean=True)

for _primitive in (arithmetic.add, arithmetic.sub, arithmetic.mul, arithmetic.div):
    IMPLEMENTATIONS[_primitive.evaluate] = _binary(_primitive, IMPLEMENTATIONS[_primitive.evaluate])
