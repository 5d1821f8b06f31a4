"""PyTorch training programs that need double backward, on other people's libraries. `run_programs.py` times them.

A builder gives the model, its `loss(batch)` and some batches. `make bench-programs` installs the libraries.
"""

import os

import numpy as np
import torch
from torch import nn

os.environ["DDE_BACKEND"] = "pytorch"
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # e3nn 0.4.4 loads its own constants


def molecule_batches():
    """Sixteen molecules each, with other numbers of atoms and edges, as a loader gives them.

    They are ethanol and methanol with displaced atoms, and the forces are those of ASE's effective medium theory.
    """
    from ase.build import molecule
    from ase.calculators.emt import EMT

    def displaced(formula):
        frame = molecule(formula, calculator=EMT())
        frame.rattle(0.1, rng=np.random)
        return frame

    return [list(map(displaced, ["CH3CH2OH"] * (12 - i) + ["CH3OH"] * (4 + i))) for i in range(4)]


def joined(arrays):
    return torch.tensor(np.concatenate(list(arrays)), dtype=torch.float32)


def schnet():
    from torch_geometric.nn.models import SchNet

    class GivenEdges(SchNet):
        def forward(self, numbers, positions, molecule, edges):
            lengths = (positions[edges[0]] - positions[edges[1]]).norm(dim=-1)
            h, basis = self.embedding(numbers), self.distance_expansion(lengths)
            for interaction in self.interactions:
                h = h + interaction(h, edges, lengths, basis)
            return self.readout(self.lin2(self.act(self.lin1(h))), molecule, dim=0, dim_size=16)

    model, batches = GivenEdges(64, 64, num_interactions=3, num_gaussians=25, cutoff=4.0), []
    for frames in molecule_batches():
        positions = joined(frame.positions for frame in frames)
        molecule = torch.repeat_interleave(torch.tensor([len(frame) for frame in frames]))
        near = (torch.cdist(positions, positions) < 4.0) & (molecule[:, None] == molecule)
        edges = near.fill_diagonal_(False).nonzero().T.contiguous()
        numbers = joined(frame.numbers for frame in frames).long()
        batches.append((numbers, positions, molecule, edges, joined(frame.get_forces() for frame in frames)))

    def loss(batch):
        numbers, positions, molecule, edges, forces = batch
        positions = positions.clone().requires_grad_()
        energy = model(numbers, positions, molecule, edges)
        (slope,) = torch.autograd.grad(energy.sum(), positions, create_graph=True)
        return energy.square().mean() + (slope + forces).square().mean()

    return model, loss, batches


def mace():
    from e3nn import o3
    from mace import data, modules, tools

    table, blocks = tools.AtomicNumberTable([1, 6, 8]), modules.interaction_classes
    model = modules.ScaleShiftMACE(
        r_max=4.0, num_bessel=8, num_polynomial_cutoff=5, max_ell=2, num_interactions=2, num_elements=3,
        interaction_cls=blocks["RealAgnosticResidualInteractionBlock"],
        interaction_cls_first=blocks["RealAgnosticInteractionBlock"],
        hidden_irreps=o3.Irreps("32x0e+32x1o"), MLP_irreps=o3.Irreps("16x0e"), gate=nn.functional.silu,
        atomic_energies=np.zeros(3), avg_num_neighbors=7.0, atomic_numbers=table.zs, correlation=3,
        atomic_inter_scale=1.0, atomic_inter_shift=0.0,
    )  # fmt: skip
    batches = []
    for frames in molecule_batches():
        graphs = [data.AtomicData.from_config(data.config_from_atoms(x), z_table=table, cutoff=4.0) for x in frames]
        batch = tools.torch_geometric.Batch.from_data_list(graphs).to_dict()
        batches.append((batch, joined(frame.get_forces() for frame in frames)))

    def loss(batch):
        inputs, forces = batch
        result = model(inputs | {"positions": inputs["positions"].detach()}, training=True)
        return result["energy"].square().mean() + (result["forces"] - forces).square().mean()

    return model, loss, batches


def deepxde_program(problem, net):
    import deepxde as dde

    model = dde.Model(problem, net)
    model.compile("adam", lr=1e-3, verbose=0)
    points, values, *auxiliary = problem.train_next_batch(None)
    return net, lambda _: model.outputs_losses_train(points, values, *(auxiliary or [None]))[1].sum(), [None]


def cavity():
    """Steady Navier-Stokes in DeepXDE."""
    import deepxde as dde

    def residuals(x, y):
        def d(i, j):
            return dde.grad.jacobian(y, x, i=i, j=j)

        def laplacian(k):
            return sum(dde.grad.hessian(y, x, component=k, i=j, j=j) for j in (0, 1))

        momentum = [y[:, :1] * d(k, 0) + y[:, 1:2] * d(k, 1) + d(2, k) - laplacian(k) / 20 for k in (0, 1)]
        return [*momentum, d(0, 0) + d(1, 1)]

    box = dde.geometry.Rectangle([0, 0], [1, 1])
    walls = [dde.icbc.DirichletBC(box, lambda x: np.sin(x[:, 1:]), lambda _, on: on, component=k) for k in (0, 1)]
    problem = dde.data.PDE(box, residuals, walls, num_domain=2000, num_boundary=200)
    return deepxde_program(problem, dde.nn.FNN([2, 50, 50, 50, 50, 3], "tanh", "Glorot normal"))


def normalising_flow():
    """torchdiffeq, with the exact divergence taken inside the vector field."""
    import torchdiffeq

    net = nn.Sequential(nn.Linear(3, 64), nn.Softplus(), nn.Linear(64, 64), nn.Softplus(), nn.Linear(64, 2))

    def field(t, state):
        z = state[0].requires_grad_()
        rate = net(torch.cat([z, t.expand(len(z), 1)], 1))
        return rate, -sum(torch.autograd.grad(rate[:, k].sum(), z, create_graph=True)[0][:, k] for k in range(2))

    def loss(x):
        start, times = (x, torch.zeros(len(x))), torch.tensor([0.0, 1.0])
        z, change = torchdiffeq.odeint(field, start, times, method="rk4", options={"step_size": 0.25})
        return (z[-1].square().sum(1) / 2 + change[-1]).mean()

    return net, loss, [torch.randn(512, 2), torch.randn(512, 2)]


def maml():
    import higher

    net = nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1))
    inner = torch.optim.SGD(net.parameters(), lr=0.01)

    def loss(tasks):
        total = 0
        for x, y in zip(*tasks):
            with higher.innerloop_ctx(net, inner, copy_initial_weights=False) as (adapted, optimiser):
                for _ in range(3):
                    optimiser.step(nn.functional.mse_loss(adapted(x[0]), y[0]))
                total = total + nn.functional.mse_loss(adapted(x[1]), y[1])
        return total

    return net, loss, [(x, torch.sin(x + torch.rand(4, 1, 1, 1))) for x in torch.rand(2, 4, 2, 10, 1) * 6 - 3]


def curvature_program(model):
    """The gradient of this loss is a Hessian-vector product."""
    params = list(model.eval().parameters())
    direction = [torch.randn_like(p) for p in params]

    def loss(tokens):
        slopes = torch.autograd.grad(model(tokens, labels=tokens, use_cache=False).loss, params, create_graph=True)
        return sum((slope * along).sum() for slope, along in zip(slopes, direction))

    return model, loss, [torch.randint(512, (8, 64)) for _ in range(2)]


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 512, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 4}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation="eager")
    return curvature_program(GPT2LMHeadModel(config))


def dcgan():
    """A gradient penalty on DCGAN's critic for images of 32 by 32."""
    critic = nn.Sequential(
        nn.Conv2d(3, 64, 4, 2, 1), nn.SiLU(),
        nn.Conv2d(64, 128, 4, 2, 1), nn.InstanceNorm2d(128, affine=True), nn.SiLU(),
        nn.Conv2d(128, 256, 4, 2, 1), nn.InstanceNorm2d(256, affine=True), nn.SiLU(),
        nn.Conv2d(256, 1, 4), nn.Flatten(),
    )  # fmt: skip

    def loss(batch):
        real, fake = batch
        between = torch.lerp(real, fake, 0.3).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return critic(fake).mean() - critic(real).mean() + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()

    return critic, loss, [tuple(torch.randn(2, 32, 3, 32, 32)) for _ in range(2)]


PROGRAMS = {build.__name__: build for build in (schnet, mace, cavity, normalising_flow, maml, gpt2, dcgan)}
