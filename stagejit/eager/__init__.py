"""`Tensor`, the tape, and the NumPy functions that reach them."""

from stagejit.eager import numpy_api

__all__ = ["numpy_api"]
