"""Further equations, with the architectures and the idioms that published physics-informed networks use.

| Workload | Equation | Network | Derivatives |
|---|---|---|---|
| `stream` | 2-D Navier-Stokes by a stream function, with data | normalised inputs | separate columns |
| `heat` | 3-D heat, with a boundary term | residual | slices and `grad_outputs` |
| `wave` | 3-D wave | Fourier features, a factor that enforces the boundary | slices and `grad_outputs` |
| `kdv` | Korteweg-de Vries, with an initial term | gated, normalised inputs | separate columns |
| `cahn` | 2-D Cahn-Hilliard, by its chemical potential | SiLU | `grad` of a sum |
| `options` | 10-D Black-Scholes, with a terminal term | plain | `vmap` of `hessian` and `jacobian` |

`fields.py` has the idioms. A library without a tape takes the same derivatives through its transforms.
"""

import numpy as np
from equations import equation, mean_square
from more_workloads import swish_net
from workloads import Workload, layers, mlp, tanh_net

ASSETS = 10


def uniform(low, high, *counts):
    """One array of points for each of `counts`, in the box from `low` to `high`."""
    return lambda rng: [rng.uniform(low, high, size=(count, len(low))) for count in counts]


def with_box(low, high, *counts):
    """The points of `uniform`, followed by the corners of their box."""
    return lambda rng: [*uniform(low, high, *counts)(rng), np.array(low), np.array(high)]


def normalise(x, low, high):
    return 2.0 * (x - low) / (high - low) - 1.0


def stream_batch(rng):
    return [*with_box([1.0, -2.0, 0.0], [8.0, 2.0, 20.0], 2000)(rng), rng.normal(size=(2000, 2))]


def stream_loss(lib, net, params, xyt, low, high, measured):
    """(x, y, t) to the stream function and the pressure. The velocity is the curl of the stream function."""
    d, (x, y, t) = lib.column_field(lambda xyt: net(params, normalise(xyt, low, high)), xyt), range(3)
    u, v = d.derive(lambda d: d(0, y)), d.derive(lambda d: -d(0, x))
    momentum = [
        w(0, t) + u(0) * w(0, x) + v(0) * w(0, y) + d(1, axis) - 0.01 * w.laplacian(0, (x, y))
        for w, axis in [(u, x), (v, y)]
    ]
    return mean_square(*momentum, u(0) - d.column(measured, 0), v(0) - d.column(measured, 1))


def residual_net(lib, params, x):
    h = lib.tanh(x @ params[0] + params[1])
    for start in range(2, len(params) - 2, 4):
        h = lib.tanh(h + mlp(lib.tanh, params[start : start + 4], h))
    return h @ params[-2] + params[-1]


def heat_batch(rng):
    inside, boundary = uniform([0.0] * 4, [1.0] * 4, 2048, 384)(rng)
    boundary[np.arange(384), np.arange(384) % 3] = np.arange(384) % 2
    return [inside, boundary]


def heat_loss(lib, net, params, inside, boundary):
    """(x, y, z, t) to the temperature, which is held at zero on the walls of a cube."""
    d = lib.sliced_field(lambda x: net(params, x), inside)
    source = lib.exp(-d.coordinate(3)) * lib.sin(np.pi * d.coordinate(0))
    return mean_square(d(0, 3) - 0.4 * d.laplacian(0, range(3)) - source) + 10.0 * mean_square(net(params, boundary))


def fourier_net(lib, params, x, frequencies):
    phases = 2.0 * np.pi * x @ frequencies
    return tanh_net(lib, params, lib.concatenate([lib.sin(phases), lib.cos(phases)], 1))


def wave_batch(rng):
    return [*uniform([0.0] * 4, [1.0] * 4, 1536)(rng), 0.5 * rng.normal(size=(4, 32))]


def wave_loss(lib, net, params, points, frequencies):
    """(x, y, z, t) to a displacement that meets its initial and boundary conditions by construction."""

    def displacement(points):
        x, y, z, t = (points[:, i : i + 1] for i in range(4))
        zero_on_walls = 64.0 * x * (1.0 - x) * y * (1.0 - y) * z * (1.0 - z)
        return zero_on_walls * (1.0 + t**2 * net(params, points, frequencies))

    d = lib.sliced_field(displacement, points)
    return mean_square(d(0, 3, 3) - 0.25 * d.laplacian(0, range(3)))


def gated_params(rng):
    return [*layers(rng, 2, 48), *layers(rng, 2, 48), *layers(rng, 2, *[48] * 4, 1)]


def gated_net(lib, params, x):
    """The "modified MLP": each layer's output mixes two encodings of the input."""
    first, second = lib.tanh(x @ params[0] + params[1]), lib.tanh(x @ params[2] + params[3])

    def mix(h):
        gate = lib.tanh(h)
        return (1.0 - gate) * first + gate * second

    return mlp(mix, params[4:], x)


def kdv_batch(rng):
    inside, initial, low, high = with_box([-1.0, 0.0], [1.0, 1.0], 2048, 256)(rng)
    return [inside, initial * [1.0, 0.0], low, high]


def kdv_loss(lib, net, params, inside, initial, low, high):
    """(x, t) to u, with u_t + u u_x + 0.0025 u_xxx = 0 and u(x, 0) = cos(pi x)."""

    def u(xt):
        return net(params, normalise(xt, low, high))

    d = lib.column_field(u, inside)
    residual = d(0, 1) + d(0) * d(0, 0) + 0.0025 * d(0, 0, 0, 0)
    return mean_square(residual, u(initial) - lib.cos(np.pi * initial[:, 0:1]))


def cahn_loss(lib, net, params, xyt):
    """(x, y, t) to the phase field, whose rate of change is the Laplacian of the chemical potential."""
    d, space = lib.field(lambda xyt: net(params, xyt), xyt), range(2)
    potential = d.derive(lambda d: d(0) ** 3 - d(0) - 0.01 * d.laplacian(0, space))
    return mean_square(d(0, 2) - potential.laplacian(0, space))


def options_batch(rng):
    return [*uniform([0.5] * ASSETS, [1.5] * ASSETS, 1024, 256)(rng), rng.uniform(size=(1024, 1))]


def options_loss(lib, net, params, prices, final_prices, times):
    """The value of an option on ten independent assets, written for one point and mapped over the batch."""
    vmap, jacobian, hessian = lib.func.vmap, lib.func.jacobian, lib.func.hessian
    rate, volatility = 0.05, 0.4

    def value(prices, time):
        return net(params, lib.concatenate([prices, time], 0))[0]

    delta, theta = vmap(jacobian(value, argnums=(0, 1)))(prices, times)
    gamma = vmap(hessian(value))(prices, times).diagonal(0, 1, 2)
    drift = rate * ((prices * delta).sum(1) - vmap(value)(prices, times))
    residual = theta[:, 0] + drift + 0.5 * volatility**2 * (prices**2 * gamma).sum(1)
    at_expiry = vmap(value)(final_prices, lib.ones_like(final_prices[:, :1]))
    return mean_square(residual, at_expiry - (final_prices**2).mean(1))


def stack(*widths):
    return lambda rng: layers(rng, *widths)


WORKLOADS = {
    "stream": equation(4, stack(3, *[20] * 8, 2), stream_batch, tanh_net, stream_loss),
    "heat": equation(3, stack(4, *[48] * 5, 1), heat_batch, residual_net, heat_loss),
    "wave": equation(3, stack(*[64] * 4, 1), wave_batch, fourier_net, wave_loss),
    "kdv": equation(4, gated_params, kdv_batch, gated_net, kdv_loss),
    "cahn": equation(5, stack(3, *[32] * 3, 1), uniform([-1.0] * 3, [1.0] * 3, 1024), swish_net, cahn_loss),
    "options": Workload(3, stack(ASSETS + 1, *[64] * 3, 1), options_batch, tanh_net, options_loss),
}
