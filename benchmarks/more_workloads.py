"""Further workloads of the same families, to show whether a lead on the first seven is general.

They use only `lib` and the array methods that NumPy, PyTorch and JAX share.
"""

from functools import partial

import numpy as np
from workloads import Arrays, Workload, atoms, burgers_loss, critic_loss, layers, mlp, normals, tanh_net


def sine_net(lib, params, x):
    return mlp(lib.sin, params, x)


def swish_net(lib, params, x):
    return mlp(lambda h: h * lib.sigmoid(h), params, x)


def softplus_net(lib, params, x):
    return mlp(lambda h: lib.log(1.0 + lib.exp(h)), params, x)


def helmholtz_loss(lib, net, params, xy):
    """Residual of u_xx + u_yy + u = sin(pi x) sin(4 pi y)."""

    def slope_along(axis, xy):
        (du,), (u,) = lib.grad(lambda xy: (net(params, xy),), [xy])
        return du[:, axis], u[:, 0]

    (ddu_x,), (_, u) = lib.grad(partial(slope_along, 0), [xy])
    (ddu_y,), _ = lib.grad(partial(slope_along, 1), [xy])
    source = lib.sin(np.pi * xy[:, 0]) * lib.sin(4.0 * np.pi * xy[:, 1])
    return ((ddu_x[:, 0] + ddu_y[:, 1] + u - source) ** 2).mean()


def allen_cahn_loss(lib, net, params, xt):
    """Residual of u_t = 0.0001 u_xx + 5 u - 5 u^3."""

    def slope_in_x(xt):
        (du,), (u,) = lib.grad(lambda xt: (net(params, xt),), [xt])
        return du[:, 0], du[:, 1], u[:, 0]

    (ddu,), (_, u_t, u) = lib.grad(slope_in_x, [xt])
    return ((u_t - 1e-4 * ddu[:, 0] + 5.0 * u**3 - 5.0 * u) ** 2).mean()


def gru_cell(lib, params, x, h):
    w_x, w_h, bias = params
    reset_x, update_x, new_x = lib.split(x @ w_x + bias, 3, 1)
    reset_h, update_h, new_h = lib.split(h @ w_h, 3, 1)
    update = lib.sigmoid(update_x + update_h)
    return update * h + (1.0 - update) * lib.tanh(new_x + lib.sigmoid(reset_x + reset_h) * new_h)


def gru_loss(lib, cell, params, h0, *xs):
    """Penalty on the last state's sensitivity to the first."""

    def unroll(h):
        for x in xs:
            h = cell(params, x, h)
        return (h,)

    (slope,), (h,) = lib.grad(unroll, [h0])
    return (h * h).mean() + (slope * slope).mean()


def morse_energy(lib, params, positions, first, second):
    depth, stiffness, rest_length = params
    offset = positions[first] - positions[second]
    r = lib.sqrt((offset * offset).sum(1))
    well = 1.0 - lib.exp(-stiffness * (r - rest_length))
    return (depth * well * well * 0.5 * (lib.cos(r * (np.pi / 5.0)) + 1.0)).sum()


def morse_loss(lib, energy, params, positions, first, second, forces):
    (slope,), _ = lib.grad(lambda p: (energy(params, p, first, second),), [positions])
    return ((slope + forces) ** 2).mean()


def morse_batch(rng: np.random.Generator) -> Arrays:
    positions, first, second, _, forces = atoms(rng, count=1000, neighbours=48)
    return [positions, first, second, forces]


def sliced_score_loss(lib, energy, params, x, direction):
    """Sliced score matching for an energy-based model."""

    def projected_score(x):
        (score,), _ = lib.grad(lambda x: (-energy(params, x),), [x])
        return (score * direction).sum(1), score

    (curvature,), (_, score) = lib.grad(projected_score, [x])
    return ((curvature * direction).sum(1) + 0.5 * (score * score).sum(1)).mean()


def self_attention(lib, params, tokens):
    w_query, w_key, w_value, w_out = params
    keys = (tokens @ w_key).swapaxes(1, 2)
    weights = lib.exp((tokens @ w_query) @ keys / w_key.shape[1] ** 0.5)
    mixed = (weights / weights.sum(2)[:, :, None]) @ (tokens @ w_value)
    return lib.tanh(tokens + mixed) @ w_out


def attention_loss(lib, attend, params, tokens, target):
    """Squared error with a penalty on the sensitivity to the tokens."""
    (slope,), (prediction,) = lib.grad(lambda x: (attend(params, x),), [tokens])
    return ((prediction - target) ** 2).mean() + (slope * slope).mean()


def points(count: int):
    return lambda rng: [rng.uniform(-1.0, 1.0, size=(count, 2))]


WORKLOADS = {
    "helmholtz": Workload(3, lambda rng: layers(rng, 2, *[50] * 3, 1), points(3000), sine_net, helmholtz_loss),
    "pinn_wide": Workload(3, lambda rng: layers(rng, 2, *[128] * 4, 1), points(2048), tanh_net, burgers_loss),
    "cahn_f64": Workload(
        3, lambda rng: layers(rng, 2, *[32] * 5, 1), points(4000), tanh_net, allen_cahn_loss, "float64"
    ),
    "gru": Workload(
        2,
        lambda rng: [0.15 * rng.normal(size=shape) for shape in [(24, 144), (48, 144), 144]],
        normals((64, 48), *[(64, 24)] * 12),
        gru_cell,
        gru_loss,
    ),
    "morse": Workload(
        2, lambda rng: [rng.uniform(0.8, 1.2, size=1) for _ in range(3)], morse_batch, morse_energy, morse_loss
    ),
    "score": Workload(
        3, lambda rng: layers(rng, 10, 64, 64, 1), normals((512, 10), (512, 10)), softplus_net, sliced_score_loss
    ),
    "attention": Workload(
        2,
        lambda rng: [0.12 * rng.normal(size=shape) for shape in [(32, 32)] * 3 + [(32, 1)]],
        normals((16, 24, 32), (16, 24, 1)),
        self_attention,
        attention_loss,
    ),
    "swish_gan": Workload(
        2,
        lambda rng: layers(rng, 64, 96, 96, 96, 1),
        lambda rng: [*normals((256, 64), (256, 64))(rng), rng.uniform(size=(256, 1))],
        swish_net,
        critic_loss,
    ),
}
