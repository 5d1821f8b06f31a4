"""Transforms that turn a function into its derivative, or into its batched form. They nest in any order.

Loops and branches that compile once are here too.
"""

from stagejit.func.batched import vmap
from stagejit.func.control import checkpoint, cond, fori_loop, scan, while_loop
from stagejit.func.derivatives import grad, hessian, hvp, jacfwd, jacobian, jacrev, jvp, laplacian, value_and_grad, vjp
from stagejit.func.nesting import tree_leaves, tree_map
from stagejit.func.series import jet

__all__ = [
    "checkpoint",
    "cond",
    "fori_loop",
    "grad",
    "hessian",
    "hvp",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jet",
    "jvp",
    "laplacian",
    "scan",
    "tree_leaves",
    "tree_map",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
