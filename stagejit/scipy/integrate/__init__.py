"""Integrals of samples and of functions, and solutions of differential equations."""

from stagejit.scipy.integrate._initial_value import odeint, solve_ivp
from stagejit.scipy.integrate._quadrature import quad
from stagejit.scipy.integrate._samples import cumulative_trapezoid, simpson, trapezoid

__all__ = ["cumulative_trapezoid", "odeint", "quad", "simpson", "solve_ivp", "trapezoid"]
