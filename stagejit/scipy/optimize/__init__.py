"""Roots and fixed points. They are differentiated by the implicit function theorem, and not through their searches."""

from stagejit.scipy.optimize._bracketing import brentq
from stagejit.scipy.optimize._fixed_point import fixed_point
from stagejit.scipy.optimize._systems import fsolve, root

__all__ = ["brentq", "fixed_point", "fsolve", "root"]
