"""Runs SciPy's functions that follow the Array API standard. SciPy reads `SCIPY_ARRAY_API` when it is imported."""

import numpy as np
import pytest
from harness import assert_close, hit, leaf
from scipy import integrate, optimize, special, stats
from scipy.spatial.transform import Rotation

import stagejit as sj
from stagejit.errors import ConversionError

POINT, DIRECTION = np.random.default_rng(0).uniform(0.2, 0.8, (2, 9))
KEEP_THE_GRADIENT = [
    *(special.erf, sj.special.gammaln, special.ndtr, special.logsumexp, special.softmax, optimize.rosen),
    *(stats.gmean, stats.skew, stats.kurtosis, stats.zscore, stats.sem, stats.circmean, stats.differential_entropy),
    *(integrate.trapezoid, integrate.cumulative_simpson, integrate.romb),
    lambda x: special.rel_entr(x, x[::-1]),
    lambda x: sj.scipy.stats.norm.cdf(x) + sj.scipy.stats.gamma.logpdf(POINT, x),
    lambda x: Rotation.from_rotvec(x[:3]).apply(x[3:6]),
]

for function in KEEP_THE_GRADIENT:

    def total(x, function=function):
        return np.sum(np.sin(function(x)))

    (gradient,) = sj.grad(value := total(x := leaf(POINT)), [x])
    assert_close(value, total(POINT))
    assert_close(gradient @ DIRECTION, (total(POINT + 1e-6 * DIRECTION) - total(POINT - 1e-6 * DIRECTION)) / 2e-6, 1e-5)

compiled = sj.compile(sj.func.grad(optimize.rosen), backend="numpy")
compiled(POINT)
with hit(compiled):
    assert_close(compiled(POINT), optimize.rosen_der(POINT))

# The first computes with NumPy. The second takes `float` of one argument, and would keep only the other's gradient.
for function in (special.struve, stats.boxcox_llf):
    with pytest.raises((ConversionError, NotImplementedError)):
        function(leaf(0.5), leaf(POINT))
