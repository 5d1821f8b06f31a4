"""The Laplace approximation of a hierarchical model: its mode by Newton's method, its evidence and its errors."""

import numpy

from science.hierarchy import UNKNOWNS, energy_function, observations

NEWTON_STEPS = 25


def make(np, scipy, func):
    def approximation(start, x, group, y):
        energy = energy_function(np, scipy, x, group, y)

        def newton_step(step, theta):
            damping = 200 * 0.7**step * np.eye(UNKNOWNS)
            return theta - np.linalg.solve(func.hessian(energy)(theta) + damping, func.grad(energy)(theta))

        mode = func.fori_loop(0, NEWTON_STEPS, newton_step, start)
        factor = scipy.linalg.cho_factor(func.hessian(energy)(mode))
        evidence = -energy(mode) - np.sum(np.log(np.diag(factor[0]))) + UNKNOWNS / 2 * np.log(2 * np.pi)
        return evidence, mode, np.sqrt(np.diag(scipy.linalg.cho_solve(factor, np.eye(UNKNOWNS))))

    return approximation, (numpy.zeros(UNKNOWNS), *observations())
