"""Linear algebra on real matrices and stacks of them. Each gives SciPy's own result when no argument is a tensor."""

from scipy.linalg import LinAlgError as LinAlgError
from scipy.linalg import LinAlgWarning as LinAlgWarning

from stagejit.scipy.linalg._decompositions import (
    eig,
    eigh,
    eigvals,
    eigvalsh,
    lstsq,
    norm,
    pinv,
    pinvh,
    qr,
    svd,
    svdvals,
)
from stagejit.scipy.linalg._functions import expm, solve_continuous_lyapunov, solve_sylvester, sqrtm
from stagejit.scipy.linalg._solvers import (
    cho_factor,
    cho_solve,
    cholesky,
    det,
    inv,
    lu,
    lu_factor,
    lu_solve,
    solve,
    solve_banded,
    solve_triangular,
)
from stagejit.scipy.linalg._structured import block_diag, circulant, hankel, toeplitz

__all__ = [
    "block_diag",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "circulant",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "hankel",
    "inv",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_solve",
    "norm",
    "pinv",
    "pinvh",
    "qr",
    "solve",
    "solve_banded",
    "solve_continuous_lyapunov",
    "solve_sylvester",
    "solve_triangular",
    "sqrtm",
    "svd",
    "svdvals",
    "toeplitz",
]
