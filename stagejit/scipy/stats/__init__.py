"""Densities and distribution functions, with SciPy's signatures. They take tensors, ndarrays and numbers."""

from stagejit.scipy.stats import _continuous, _discrete
from stagejit.scipy.stats._continuous import *  # noqa: F403
from stagejit.scipy.stats._discrete import *  # noqa: F403
from stagejit.scipy.stats._multivariate import dirichlet, gaussian_kde, multinomial, multivariate_normal

__all__ = ["dirichlet", "gaussian_kde", "multinomial", "multivariate_normal"]
__all__ += _continuous.__all__
__all__ += _discrete.__all__
