"""Training steps of physics-informed networks, with many outputs, many inputs or a high order.

`lib.field(fn, x)` gives partial derivatives in the contestant's own idiom: see `fields.py`.
stagejit's contestants use nested `grad` on the tape, as people write it. `make bench-equations` runs them.
"""

from functools import partial

from workloads import Workload, layers, mlp, tanh_net

equation = partial(Workload, uses_fields=True)


def points(count, inputs):
    return lambda rng: [rng.uniform(-1.0, 1.0, size=(count, inputs))]


def mean_square(*residuals):
    return sum((residual * residual).mean() for residual in residuals)


def navier_stokes_loss(lib, net, params, x):
    """Incompressible flow: (x, y, z, t) to (u, v, w, p)."""
    d, space = lib.field(lambda x: net(params, x), x), range(3)
    momentum = [d(k, 3) + sum(d(i) * d(k, i) for i in space) + d(3, k) - 0.01 * d.laplacian(k, space) for k in space]
    return mean_square(*momentum, sum(d(k, k) for k in space))


def poisson_loss(lib, net, params, x):
    d = lib.field(lambda x: net(params, x), x)
    return mean_square(d.laplacian(0, range(x.shape[1])) - lib.sin(x).sum(1))


def kuramoto_loss(lib, net, params, x):
    """Kuramoto-Sivashinsky, of fourth order: (x, t) to u."""
    d = lib.field(lambda x: net(params, x), x)
    return mean_square(d(0, 1) + d(0) * d(0, 0) + d(0, 0, 0) + d(0, 0, 0, 0, 0))


def sine_net(lib, params, x):
    return mlp(lib.sin, params, x)


def plate_loss(lib, net, params, x):
    """The biharmonic equation, with a mixed derivative of fourth order."""
    d = lib.field(lambda x: net(params, x), x)
    return mean_square(d(0, 0, 0, 0, 0) + 2.0 * d(0, 0, 0, 1, 1) + d(0, 1, 1, 1, 1) - 1.0)


def elasticity_loss(lib, net, params, x):
    """Navier-Cauchy in three dimensions, which needs every second derivative."""
    d, space = lib.field(lambda x: net(params, x), x), range(3)
    return mean_square(*[d.laplacian(k, space) + 2.5 * sum(d(i, i, k) for i in space) - 1.0 for k in space])


WORKLOADS = {
    "flow": equation(3, lambda rng: layers(rng, 4, *[64] * 4, 4), points(2048, 4), tanh_net, navier_stokes_loss),
    "poisson": equation(3, lambda rng: layers(rng, 16, *[64] * 3, 1), points(1024, 16), tanh_net, poisson_loss),
    "kuramoto": equation(5, lambda rng: layers(rng, 2, *[48] * 4, 1), points(2048, 2), tanh_net, kuramoto_loss),
    "plate": equation(5, lambda rng: layers(rng, 2, *[32] * 3, 1), points(1024, 2), sine_net, plate_loss, "float64"),
    "elastic": equation(3, lambda rng: layers(rng, 3, *[50] * 4, 3), points(2000, 3), tanh_net, elasticity_loss),
}
