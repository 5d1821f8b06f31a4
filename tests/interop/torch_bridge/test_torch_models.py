"""Whole models match eager code through training steps, and pass `gradgradcheck`, with nothing left to PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from bridge_harness import agree, compiled, leaf, native
from torch import nn

import stagejit as sj


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(3 * x)


def mlp(*activations):
    layers = [layer for activation in activations for layer in (nn.Linear(3, 3), activation)]
    return nn.Sequential(*layers, nn.Linear(3, 1))


class SchNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.filter = nn.Embedding(4, 3), nn.Linear(2, 3)
        self.readout = mlp(nn.Softplus())
        self.register_buffer("centres", torch.linspace(0, 2, 2))

    def forward(self, positions, species, edges):
        first, second = edges
        distance = (positions[first] - positions[second]).norm(dim=-1, keepdim=True)
        gate = self.filter(torch.exp(-((distance - self.centres) ** 2))) * (torch.cos(distance) + 1)
        features = self.embedding(species)
        features = features + torch.zeros_like(features).index_add_(0, first, features[second] * gate)
        return self.readout(features).sum()


def molecule(atoms=4, edges=5):
    first = torch.randint(atoms, (edges,))
    second = (first + torch.randint(1, atoms, (edges,))) % atoms
    return leaf(atoms, 3), torch.randint(4, (atoms,)), torch.stack([first, second])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(3, 2), nn.GRUCell(2, 2)

    def forward(self, x):
        h, c = self.lstm(x, self.lstm(x))
        return self.gru(h, c)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(4, 2, batch_first=True), nn.LayerNorm(4)

    def forward(self, x):
        return self.norm(x + self.attention(x, x, x)[0])


def critic():
    layers = nn.Conv2d(1, 2, 3, 2, 1), nn.LeakyReLU(0.2, inplace=True), nn.Conv2d(2, 2, 2), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2, 1))


MODELS = {
    "mlp": lambda: (mlp(nn.Tanh(), Sine(), nn.SiLU(), nn.GELU(), nn.Softplus(), nn.LayerNorm(3)), [leaf(2, 3)]),
    "schnet": lambda: (SchNet(), molecule()),
    "recurrent": lambda: (Recurrent(), [leaf(2, 3)]),
    "attention": lambda: (Attention(), [leaf(2, 3, 4)]),
    "critic": lambda: (critic(), [leaf(2, 1, 4, 4)]),
}


def train(model, x, *others, steps=3):
    optimiser = torch.optim.SGD(model.parameters(), 0.05, weight_decay=0.1)
    for _ in range(steps):
        optimiser.zero_grad()
        (slope,) = torch.autograd.grad(model(x, *others).sin().sum(), x, create_graph=True)
        (slope - 1).square().mean().backward()
        optimiser.step()


@pytest.mark.parametrize("name", MODELS)
def test_training_and_gradgradcheck(name):
    model, inputs = MODELS[name]()
    twin = copy.deepcopy(model.double())
    train(twin, *inputs)
    with native():
        fast = compiled(model, fullgraph=True)
        train(fast, *inputs)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-10, atol=1e-12)
        assert torch.autograd.gradgradcheck(lambda x: fast(x, *inputs[1:]), inputs[:1], fast_mode=True)


def test_fourth_order():
    agree(mlp(nn.Tanh(), nn.Tanh()).double(), leaf(4, 3), order=4)


def test_layer_norm_is_right_at_third_order():
    t = torch.zeros((), dtype=torch.float64, requires_grad=True)
    with native():
        y = compiled(lambda t: F.layer_norm(torch.stack([t, t * 0 + 1, t * 0 + 3]), (3,), eps=0)[0])(t)
        for expected in (0.22908106449636376, 0.19635519813974036, 0.18232982684404462):
            (y,) = torch.autograd.grad(y, t, create_graph=True)
            assert y.item() == pytest.approx(expected, rel=1e-12)


def test_second_derivatives_that_pytorch_gets_wrong_or_lacks():
    def fn(x, g):
        heads = x[None, None]
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        return torch._weight_norm(x, g), F.hardsigmoid(x), torch.cdist(x, x + g), attended

    with native():
        fast, inputs = compiled(fn, options={"backend": "numpy"}), (leaf(2, 3), leaf(2, 1))
        torch.testing.assert_close(fast(*inputs), fn(*inputs))
        assert torch.autograd.gradcheck(fast, inputs) and torch.autograd.gradgradcheck(fast, inputs)


def test_a_convolution_whose_weights_have_symbolic_sizes():
    fast = compiled(lambda x, w: F.conv2d(x, w, stride=2), dynamic=True, options={"backend": "numpy"})
    for rows in (7, 8):
        agree(lambda x, w: F.conv2d(x, w, stride=2), leaf(5, 4, rows, 9), leaf(6, 4, 3, 3), candidate=fast)


def test_flattening_to_a_fixed_width_leaves_the_batch_symbolic():
    def fn(x):
        return x.sin().view(-1, 12).exp()

    fast = compiled(fn, dynamic=True, options={"backend": "numpy"})
    agree(fn, leaf(5, 3, 4), candidate=fast)
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(fn, leaf(7, 3, 4), candidate=fast)


def test_a_cell_whose_weights_have_symbolic_sizes():
    def cell(x, c, w):
        i, f, g, o = (x @ w).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    fast = compiled(cell, dynamic=True, options={"backend": "numpy"})
    for rows in (5, 6):
        agree(cell, leaf(rows, 3), leaf(rows, 2), leaf(3, 8), candidate=fast)


@pytest.mark.parametrize("dynamic", [None, True])
def test_changing_atom_and_edge_counts_share_one_graph(dynamic):
    model = SchNet().double()
    fast = compiled(model, dynamic=dynamic, fullgraph=True)
    for sizes in [(8, 17), (9, 18)]:
        agree(model, *molecule(*sizes), candidate=fast)
    kernels = sj.counters().kernels_compiled
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in [(10, 21), (13, 29)]:
            agree(model, *molecule(*sizes), candidate=fast)
    assert sj.counters().kernels_compiled == kernels


def test_sizes_and_floats_as_numbers():
    def fn(x, scale):
        rows = x.shape[0]
        shifted = (x[1:] - x[:-1]).sin().mean(0) * scale / rows + x[: rows // 2].cos().sum(0)
        return (
            shifted,
            F.hardshrink(x),
            x.softmax(0).max(0).values,
            (x * torch.arange(rows)[:, None]).view(-1)[2:],
            rows + 1,
        )

    fast = compiled(fn, dynamic=True, options={"backend": "numpy"})
    for rows, scale in [(6, 0.5), (9, 1.5), (7, -2.0)]:
        agree(fn, leaf(rows, 3), scale, candidate=fast)


@pytest.mark.parametrize("dynamic", [False, True])
def test_batch_norm_tracks_its_statistics(dynamic):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.ReLU(), nn.MaxPool1d(2)).double()
    twin, x = copy.deepcopy(model), leaf(4, 2, 7)
    with native("add_"):  # of the count of batches
        fast = compiled(model, dynamic=dynamic, options={"backend": "numpy"})
        for each in (twin, fast):
            (each(x).sum() + each(2 * x.detach().requires_grad_()).sum()).backward()
            train(each, x, steps=1)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-10, atol=1e-12)
    agree(model.eval(), x, dynamic=dynamic, options={"backend": "numpy"})
