"""Lets `np.savez(path, **module.state_dict())`, and the other functions that only write data out, take tensors."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor


def _plain(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def _on_data(write: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(write)(lambda *args, **kwargs: write(*map(_plain, args), **{k: _plain(x) for k, x in kwargs.items()}))


for _write in (np.save, np.savez, np.savez_compressed, np.savetxt, np.array2string, np.array_str):
    IMPLEMENTATIONS[_write] = _on_data(_write)
