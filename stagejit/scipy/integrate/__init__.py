"""Integrals. Each function gives SciPy's own result when no argument is a tensor."""

from stagejit.scipy.integrate._samples import cumulative_trapezoid, simpson, trapezoid

__all__ = ["cumulative_trapezoid", "simpson", "trapezoid"]
