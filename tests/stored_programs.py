"""The user's side of the stored files. Pickles refer to these names, so none may be renamed or moved."""

import collections

import numpy as np

import stagejit as sj
from stagejit import nn

Pair = collections.namedtuple("Pair", "low high")


def cube(x):
    return (x**3).sum()


@sj.compile(nderivs=2)
def fourth_power(x):
    return (x**4).sum()


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = nn.Parameter(np.array(factor))
        self.register_buffer("offset", sj.tensor(0.5))

    def forward(self, x):
        return self.factor * x**2 + self.offset


@sj.compile(nderivs=2)
class CompiledScale(Scale):
    pass


class Spring:
    def __init__(self, stiffness):
        self.stiffness = sj.tensor(stiffness, requires_grad=True)

    @sj.compile
    def energy(self, x):
        return 0.5 * self.stiffness * x**2


@sj.traceable
class Tripled(sj.Function):
    """The identity, with three times its gradient."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * cotangent


def descend(optimizer, steps):
    """Steps on `(w[0]**2 + 4 * w[1]**2) / 2`, where `w` is the optimiser's one parameter."""
    (w,) = optimizer.param_groups[0]["params"]

    def closure():
        optimizer.zero_grad()
        loss = 0.5 * (np.array([1.0, 4.0]) * w**2).sum()
        loss.backward()
        return loss.detach()

    for _ in range(steps):
        optimizer.step(closure)
