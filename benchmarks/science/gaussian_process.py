"""A Gaussian process at 500 points: its negative log marginal likelihood, with the gradient and the Hessian.

The Hessian by the logarithms of the hyperparameters is what a Newton step or a Laplace approximation needs.
"""

import numpy

POINTS, FEATURES = 500, 2


def make(np, scipy, func):
    """Takes a library's `numpy`, `scipy` and transforms, and gives the function to compile and its arguments."""

    def negative_log_likelihood(log_parameters, x, y):
        amplitude, noise, lengths = np.exp(log_parameters[0]), np.exp(log_parameters[1]), np.exp(log_parameters[2:])
        distances = np.sum(((x[:, None, :] - x[None, :, :]) / lengths) ** 2, axis=-1)
        covariance = amplitude**2 * np.exp(-0.5 * distances) + noise**2 * np.eye(len(y))
        low = scipy.linalg.cholesky(covariance, lower=True)
        alpha = scipy.linalg.cho_solve((low, True), y)
        return 0.5 * y @ alpha + np.sum(np.log(np.diag(low))) + 0.5 * len(y) * np.log(2 * np.pi)

    def newton_terms(log_parameters, x, y):
        value, gradient = func.value_and_grad(negative_log_likelihood)(log_parameters, x, y)
        return value, gradient, func.hessian(negative_log_likelihood)(log_parameters, x, y)

    rng = numpy.random.default_rng(0)
    x = rng.uniform(-3, 3, (POINTS, FEATURES))
    y = numpy.sin(x[:, 0]) * numpy.cos(0.5 * x[:, 1]) + 0.1 * rng.normal(size=POINTS)
    return newton_terms, (numpy.log([1.0, 0.2, 0.8, 1.5]), x, y)
