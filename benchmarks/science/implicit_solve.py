"""The Hessian of a misfit by the 8 parameters of a nonlinear diffusion, whose steady state on 50 points is a root."""

import numpy

POINTS, PARAMETERS = 50, 8


def make(np, scipy, func):
    def misfit(parameters, target):
        x = np.linspace(0, 1, POINTS + 2)[1:-1]
        source = np.sin(np.pi * np.outer(x, np.arange(1, PARAMETERS))) @ parameters[1:]

        def residual(u):
            padded = np.pad(u, 1)
            return (POINTS + 1) ** 2 * (padded[:-2] - 2 * u + padded[2:]) - np.exp(parameters[0]) * np.sinh(u) + source

        return np.sum((scipy.optimize.root(residual, np.zeros(POINTS)).x - target) ** 2)

    def newton_terms(parameters, target):
        return *func.value_and_grad(misfit)(parameters, target), func.hessian(misfit)(parameters, target)

    return newton_terms, (numpy.array([1.0, 30, -20, 10, 5, -5, 8, 2]), numpy.ones(POINTS))
