"""Lets `np.savez(path, **module.state_dict())` take tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor


def _plain(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def _save(write: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    write(*map(_plain, args), **{name: _plain(x) for name, x in kwargs.items()})


IMPLEMENTATIONS.update({write: partial(_save, write) for write in (np.savez, np.savez_compressed)})
