"""A shortcut for `t[index] = value` in eager code where no gradient is involved, as when a script fills an array.

A write ordinarily makes a new array, so that a loop over the rows would take quadratic time. If nothing else refers to
the tensor's data, no one can tell that it was changed in place instead.
"""

import sys
from typing import Any

import numpy as np

from stagejit.eager.constants import CONSTANTS
from stagejit.eager.handle import read, write
from stagejit.eager.interception import is_intercepted
from stagejit.eager.tape import Var, new_var
from stagejit.eager.tensor import Tensor


def _references(x: Tensor) -> tuple[int, int]:
    """The reference counts of the tensor's value and of its data, without the reference from its own storage."""
    in_storage = x._sharing is not None and x._sharing.storage.data is x._var.data
    return sys.getrefcount(x._var), sys.getrefcount(x._var.data) - in_storage


_UNSHARED = _references(Tensor([0.0]))  # measured, since the interpreter's own references vary with its version


def _is_basic(item: Any) -> bool:
    if type(item) is Tensor:
        return not item.ndim and item.dtype.kind in "iu" and item.device == "cpu"
    return item is None or item is ... or type(item) in (int, slice) or isinstance(item, np.integer)


def _is_plain(value: Any) -> bool:
    return type(value) is np.ndarray or (type(value) is Var and type(value.data) is np.ndarray and not value.edge)


def stored_directly(x: Tensor, index: Any, value: Any) -> bool:
    """Makes the store and returns True, unless it needs the general path. `value` is an operand of the dtype of `x`."""
    if is_intercepted() or CONSTANTS.get() is not None or not (_is_plain(read(x)) and _is_plain(value)):
        return False
    items = index if type(index) is tuple else (index,)
    if not all(map(_is_basic, items)):
        return False
    is_unshared = _references(x) == _UNSHARED and x._var.data.flags.owndata and x._var.data.flags.writeable
    is_view = x._sharing is not None and (x._sharing.base is not None or x._sharing.route is not None)
    data = x._var.data if is_unshared and not is_view else x._var.data.copy()
    # With an ellipsis, NumPy broadcasts to a single element as it does to a slice.
    data[items if any(item is ... for item in items) else (*items, ...)] = value.data if type(value) is Var else value
    write(x, new_var((data, None)))
    return True
