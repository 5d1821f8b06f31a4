"""Hypothesis strategies. Each imports Hypothesis when it is called, since that is no dependency."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from stagejit.eager.tensor import Tensor, tensor
from stagejit.ir.types import supported
from stagejit.testing.program import GeneratedProgram
from stagejit.testing.writers import small_program

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def tensors(
    shape: Any = None, dtype: Any = np.float64, *, elements: Any = None, requires_grad: bool = False
) -> SearchStrategy[Tensor]:
    """Leaf tensors.

    shape: a shape or a strategy for one; by default up to three axes of up to five elements.
    elements: a strategy; by default floats lie between -2 and 2, and other dtypes take any value.
    """
    from hypothesis.extra import numpy as arrays

    dtype = supported(np.dtype(dtype))
    if requires_grad and dtype.kind != "f":
        raise TypeError(f"only floating-point tensors can require grad, not {dtype}")
    if shape is None:
        shape = arrays.array_shapes(min_dims=0, max_dims=3, min_side=1, max_side=5)
    if elements is None and dtype.kind == "f":
        elements = {"min_value": -2, "max_value": 2, "allow_subnormal": False}
    return arrays.arrays(dtype, shape, elements=elements).map(partial(tensor, requires_grad=requires_grad))


def programs() -> SearchStrategy[GeneratedProgram]:
    """Small programs with finite derivatives. Run one as `p.function(*p.arguments(p.tensors()))`."""
    from hypothesis import strategies

    return strategies.randoms(use_true_random=False).map(small_program)
