"""100 draws from a hierarchical model, each by 20 leapfrog steps. Both libraries are given the same random numbers."""

import numpy

from science.hierarchy import UNKNOWNS, energy_function, observations

DRAWS, LEAPFROG_STEPS, STEP_SIZE = 100, 20, 0.01


def make(np, scipy, func):
    def sample(start, momenta, uniforms, x, group, y):
        energy = energy_function(np, scipy, x, group, y)

        def leapfrog(_, state):
            theta, momentum = state
            theta = theta + STEP_SIZE / 2 * momentum
            momentum = momentum - STEP_SIZE * func.grad(energy)(theta)
            return theta + STEP_SIZE / 2 * momentum, momentum

        def transition(theta, noise):
            momentum, uniform = noise
            proposal, last = func.fori_loop(0, LEAPFROG_STEPS, leapfrog, (theta, momentum))
            gain = energy(theta) - energy(proposal) + (momentum @ momentum - last @ last) / 2
            theta = np.where(np.log(uniform) < gain, proposal, theta)
            return theta, theta

        draws = func.scan(transition, start, (momenta, uniforms))[1]
        return np.mean(draws), draws

    rng = numpy.random.default_rng(1)
    return sample, (numpy.zeros(UNKNOWNS), rng.normal(size=(DRAWS, UNKNOWNS)), rng.random(DRAWS), *observations())
