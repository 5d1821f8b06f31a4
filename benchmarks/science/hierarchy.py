"""A hierarchical logistic regression, with an intercept for each of 20 groups, on 1,000 observations."""

import numpy

GROUPS, FEATURES, OBSERVATIONS = 20, 5, 1000
UNKNOWNS = 2 + FEATURES + GROUPS


def observations():
    """The features, the group and the outcome of each."""
    rng = numpy.random.default_rng(0)
    x, group = rng.normal(size=(OBSERVATIONS, FEATURES)), rng.integers(GROUPS, size=OBSERVATIONS)
    logits = x @ rng.normal(size=FEATURES) + rng.normal(0.5, 1.0, GROUPS)[group]
    return x, group, 1.0 * (rng.logistic(size=OBSERVATIONS) < logits)


def energy_function(np, scipy, x, group, y):
    """The negative log posterior density."""
    norm = scipy.stats.norm

    def energy(theta):
        mean, log_spread, slopes, offsets = theta[0], theta[1], theta[2 : 2 + FEATURES], theta[2 + FEATURES :]
        logits = x @ slopes + (mean + np.exp(log_spread) * offsets)[group]
        prior = norm.logpdf(mean, 0, 5) + scipy.stats.gamma.logpdf(np.exp(log_spread), 4.0, scale=0.25) + log_spread
        prior += np.sum(norm.logpdf(slopes, 0, 2)) + np.sum(norm.logpdf(offsets))
        return -prior - np.sum(y * logits - np.logaddexp(0, logits))

    return energy
