"""The likelihood of 1,000 positions of a body in the plane, by a Kalman filter, with its gradient."""

import numpy

STEPS, DT = 1000, 0.1


def make(np, scipy, func):
    def log_likelihood(log_parameters, positions):
        drag, push, noise = np.exp(log_parameters)
        kept = 1 - drag * DT
        motion = np.array([[1, 0, DT, 0], [0, 1, 0, DT], [0, 0, kept, 0], [0, 0, 0, kept]])
        disturbance, seen = push**2 * DT * np.diag(np.array([0.01, 0.01, 1, 1])), np.eye(2, 4)

        def step(state, position):
            mean, covariance = motion @ state[0], motion @ state[1] @ motion.T + disturbance
            spread = seen @ covariance @ seen.T + noise**2 * np.eye(2)
            gain = scipy.linalg.cho_solve(scipy.linalg.cho_factor(spread), seen @ covariance).T
            density = scipy.stats.multivariate_normal.logpdf(position, seen @ mean, spread)
            return (mean + gain @ (position - seen @ mean), covariance - gain @ spread @ gain.T), density

        return np.sum(func.scan(step, (np.zeros(4), np.eye(4)), positions)[1])

    rng = numpy.random.default_rng(0)
    positions = numpy.cumsum(0.1 * rng.normal(size=(STEPS, 2)), 0) + 0.3 * rng.normal(size=(STEPS, 2))
    return func.value_and_grad(log_likelihood), (numpy.log([0.5, 1.0, 0.3]), positions)
