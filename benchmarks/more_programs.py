"""More PyTorch programs, on libraries that `programs.py` doesn't use, or on other parts of those that it does."""

import os

import numpy as np
import torch
from programs import curvature_program, deepxde_program, molecule_batches
from torch import nn

os.environ["DDE_BACKEND"] = "pytorch"


def slope_of(value, x):
    return torch.autograd.grad(value.sum(), x, create_graph=True)[0]


def eikonal():
    """A signed distance function, as a SIREN."""
    from siren_pytorch import SirenNet

    net = SirenNet(dim_in=3, dim_hidden=64, dim_out=1, num_layers=3, w0_initial=10.0)

    def loss(batch):
        surface, space = (x.clone().requires_grad_() for x in batch)
        on_surface = net(surface)
        alignment = nn.functional.cosine_similarity(slope_of(on_surface, surface), batch[0], dim=-1)
        steepness = slope_of(net(space), space).norm(dim=-1)
        return on_surface.abs().mean() + (1 - alignment).mean() + (steepness - 1).square().mean()

    return net, loss, [(nn.functional.normalize(torch.randn(1024, 3)), torch.randn(1024, 3)) for _ in range(2)]


def laplace():
    """Laplace's equation in neurodiffeq, whose conditions are built into the solution."""
    from neurodiffeq import diff
    from neurodiffeq.conditions import DirichletBVP2D
    from neurodiffeq.networks import FCNN

    net = FCNN(n_input_units=2, n_output_units=1, hidden_units=(32, 32, 32))
    walls = DirichletBVP2D(
        x_min=0, x_min_val=lambda y: torch.sin(np.pi * y), x_max=1, x_max_val=lambda y: 0,
        y_min=0, y_min_val=lambda x: 0, y_max=1, y_max_val=lambda x: 0,
    )  # fmt: skip

    def loss(batch):
        x, y = (column.clone().requires_grad_() for column in batch)
        u = walls.enforce(net, x, y)
        return (diff(u, x, order=2) + diff(u, y, order=2)).square().mean()

    return net, loss, [tuple(torch.rand(2, 1024, 1)) for _ in range(2)]


def beam():
    """The Euler beam in DeepXDE: a fourth derivative, and conditions on the first three."""
    import deepxde as dde

    def curvature(x, y):
        return dde.grad.hessian(y, x)

    line = dde.geometry.Interval(0, 1)
    left, right = (lambda x, on, end=end: on and np.isclose(x[0], end) for end in (0, 1))
    ends = [
        dde.icbc.DirichletBC(line, lambda x: 0, left),
        dde.icbc.NeumannBC(line, lambda x: 0, left),
        dde.icbc.OperatorBC(line, lambda x, y, _: curvature(x, y), right),
        dde.icbc.OperatorBC(line, lambda x, y, _: dde.grad.jacobian(curvature(x, y), x), right),
    ]
    problem = dde.data.PDE(line, lambda x, y: dde.grad.hessian(curvature(x, y), x) + 1, ends, 500, 2)
    return deepxde_program(problem, dde.nn.FNN([1, 20, 20, 20, 1], "tanh", "Glorot uniform"))


def score_matching(density):
    """Sliced score matching, along the directions that come with the batch."""

    def loss(batch):
        x, along = batch[0].clone().requires_grad_(), batch[1]
        score = slope_of(density(x), x)
        return ((slope_of(score * along, x) * along).sum(1) + score.square().sum(1) / 2).mean()

    return loss, [tuple(torch.randn(2, 256, 4)) for _ in range(2)]


def spline_flow():
    import zuko

    flow = zuko.flows.NSF(features=4, transforms=2, hidden_features=(32, 32), activation=nn.ELU)
    return flow, *score_matching(lambda x: flow().log_prob(x))


def autoregressive_flow():
    from nflows.flows import MaskedAutoregressiveFlow

    flow = MaskedAutoregressiveFlow(4, 32, num_layers=3, num_blocks_per_layer=1, activation=torch.tanh)
    return flow, *score_matching(flow.log_prob)


def meta_adam():
    """Meta-learning through TorchOpt's differentiable Adam."""
    import torchopt

    net = nn.Sequential(nn.Linear(1, 40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 1))
    inner = torchopt.adam(lr=0.01, eps_root=1e-6)

    def error(params, x, y):
        return nn.functional.mse_loss(torch.func.functional_call(net, params, x), y)

    def loss(tasks):
        total = 0
        for x, y in zip(*tasks):
            params = dict(net.named_parameters())
            state = inner.init(params)
            for _ in range(2):
                slopes = torch.autograd.grad(error(params, x[0], y[0]), list(params.values()), create_graph=True)
                updates, state = inner.update(dict(zip(params, slopes)), state, inplace=False)
                params = torchopt.apply_updates(params, updates, inplace=False)
            total = total + error(params, x[1], y[1])
        return total

    return net, loss, [(x, torch.sin(x + torch.rand(4, 1, 1, 1))) for x in torch.rand(2, 4, 2, 10, 1) * 6 - 3]


def force_program(model, energy):
    """`energy(numbers, positions)` takes molecules of one size."""
    frames = [[frame for frame in batch if len(frame) == 9][:8] for batch in molecule_batches()]
    arrays = [
        [np.stack([frame.arrays[key] for frame in batch]) for key in ("numbers", "positions")] for batch in frames
    ]

    def loss(batch):
        numbers, positions = batch[0], batch[1].clone().requires_grad_()
        energies = energy(numbers, positions)
        return energies.square().mean() + slope_of(energies, positions).square().mean()

    return model, loss, [(torch.tensor(z), torch.tensor(r, dtype=torch.float32)) for z, r in arrays]


def egnn():
    from egnn_pytorch import EGNN_Network

    model = EGNN_Network(num_tokens=9, dim=32, depth=3, init_eps=0.1)
    return force_program(model, lambda numbers, positions: model(numbers, positions)[0].mean((1, 2)))


def ani():
    """TorchANI finds each molecule's neighbours inside the model, so sizes there depend on data."""
    from torchani.arch import simple_ani

    model = simple_ani(("H", "C", "O"), "wb97x-631gd")
    model.set_enabled("energy_shifter", False)
    return force_program(model, lambda numbers, positions: model((numbers, positions)).energies)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    return curvature_program(LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, attn_implementation="eager")))


def lagrangian():
    """A Lagrangian network, whose acceleration comes from `torch.func`'s Hessian and a linear solve."""
    net = nn.Sequential(nn.Linear(4, 64), nn.Softplus(), nn.Linear(64, 64), nn.Softplus(), nn.Linear(64, 1))

    def action(state):
        return net(state).sum() + state[2:].square().sum()

    def acceleration(state):
        hessian = torch.func.hessian(action)(state)
        return torch.linalg.solve(hessian[2:, 2:], torch.func.grad(action)(state)[:2] - hessian[2:, :2] @ state[2:])

    def loss(batch):
        return (torch.func.vmap(acceleration)(batch[0]) - batch[1]).square().mean()

    return net, loss, [(torch.randn(256, 4), torch.randn(256, 2)) for _ in range(2)]


_BUILDERS = eikonal, laplace, beam, spline_flow, autoregressive_flow, meta_adam, egnn, ani, llama, lagrangian
PROGRAMS = {build.__name__: build for build in _BUILDERS}
