"""The names of `numpy.linalg`, with tensors for arrays."""

import numpy as _numpy

from stagejit.numpy._functions import members_of as _members_of

globals().update(_members_of(_numpy.linalg, __name__))
__all__ = _numpy.linalg.__all__
