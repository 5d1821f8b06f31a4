"""Each layer gives the values and the first two derivatives of its definition, written in JAX."""

import numpy as np
import pytest
import quick_xla
from extras import is_installed, optional
from harness import all_modes, assert_close, derivatives, hit, leaf, normal, on_hits

import stagejit as sj
from stagejit import nn
from stagejit.trees import flatten

jax = optional("jax")
jnp = optional("jax.numpy")

if is_installed("jax"):
    jax.config.update("jax_enable_x64", True)


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 1e-5)


def lstm_step(p, x, h, c, suffix=""):
    gates = x @ p[f"weight_ih{suffix}"].T + h @ p[f"weight_hh{suffix}"].T + p[f"bias_ih{suffix}"]
    i, f, g, o = jnp.split(gates + p[f"bias_hh{suffix}"], 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def lstm(p, x):
    early = lstm_step(p, x[:, 0], *jnp.zeros((2, x.shape[0], 2)), "_l0")
    hidden, cell = lstm_step(p, x[:, 1], *early, "_l0")
    return jnp.stack([early[0], hidden], 1), hidden[None], cell[None]


def conv(p, x, stride, padding, dilation):
    return jax.lax.conv_general_dilated(x, p["weight"], stride, padding, None, dilation) + p["bias"][:, None, None]


def pool(_, x):
    x = jnp.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    return jnp.stack([x[..., i : i + 3 : 2, j : j + 3 : 2] for i in range(3) for j in range(3)]).max(0)


# A layer, the shape of one example, and its definition.
LAYERS = {
    "linear": (lambda: nn.Linear(3, 2), (3,), lambda p, x: x @ p["weight"].T + p["bias"]),
    "no bias": (lambda: nn.Linear(3, 2, bias=False), (2, 3), lambda p, x: x @ p["weight"].T),
    "cell": (lambda: nn.LSTMCell(3, 2), (3,), lambda p, x: lstm_step(p, x, *jnp.zeros((2, x.shape[0], 2)))),
    "lstm": (lambda: nn.LSTM(3, 2, batch_first=True), (2, 3), lstm),
    "conv": (lambda: nn.Conv2d(2, 3, (3, 2), 2, 1), (2, 4, 3), lambda p, x: conv(p, x, (2, 2), [(1, 1)] * 2, None)),
    "same": (lambda: nn.Conv2d(1, 2, 2, 1, "same", (1, 2)), (1, 3, 3), lambda p, x: conv(p, x, (1, 1), "SAME", (1, 2))),
    "pool": (lambda: nn.MaxPool2d(3, 2, 1), (2, 4, 4), pool),
    "batch norm": (
        lambda: nn.BatchNorm2d(2),
        (2, 2, 3),
        lambda p, x: standardised(x, (0, 2, 3)) * p["weight"][:, None, None] + p["bias"][:, None, None],
    ),
    "layer norm": (lambda: nn.LayerNorm(3), (2, 3), lambda p, x: standardised(x, -1) * p["weight"] + p["bias"]),
    "activations": (
        lambda: nn.Sequential(
            nn.SiLU(), nn.Tanh(), nn.ReLU(inplace=True), nn.Softplus(2), nn.Sigmoid(), nn.Flatten(), nn.LogSoftmax(1)
        ),
        (2, 3),
        lambda _, x: jax.nn.log_softmax(
            jax.nn.sigmoid(jax.nn.softplus(2 * jax.nn.relu(jnp.tanh(jax.nn.silu(x)))) / 2).reshape(-1, 6)
        ),
    ),
}
layers = pytest.mark.parametrize(("make", "shape", "definition"), LAYERS.values(), ids=LAYERS)


def tower(outputs, inputs):
    first = sj.grad(sum(np.sin(y + 1).sum() for y in outputs), inputs, create_graph=True)
    return [*outputs, *first, *sj.grad(sum((g**2).sum() for g in first), inputs)]


@layers
def test_layer_matches_its_definition_to_second_order(make, shape, definition):
    layer, x = make().astype(float), leaf(normal(3, *shape))
    names = [name for name, _ in layer.named_parameters()]
    layer.load_state_dict(
        {name: normal(*p.shape, seed=i) for i, (name, p) in enumerate(layer.named_parameters())}, False
    )
    inputs = [x, *layer.parameters()]

    def outputs(values):
        return jax.tree.leaves(definition(dict(zip(names, values[1:])), values[0]))

    first = jax.grad(lambda values: sum(jnp.sin(y + 1).sum() for y in outputs(values)))
    second = jax.grad(lambda values: sum((g**2).sum() for g in first(values)))
    oracle = jax.jit(lambda v: [*outputs(v), *first(v), *second(v)], compiler_options=quick_xla.OPTIONS)
    expected = oracle([each.numpy() for each in inputs])
    compiled = sj.compile(layer, nderivs=2)
    compiled(x)
    with hit(compiled):
        replayed = compiled(x)
    for result in (layer(x), replayed):
        for actual, wanted in zip(tower(flatten(result)[0], inputs), expected, strict=True):
            assert_close(actual, wanted, 1e-9)


@layers
def test_layer_keeps_float32_and_serves_every_batch_size_from_one_trace(make, shape, definition):
    layer = make()
    compiled = sj.compile(layer, backend="numpy")
    for batch in (5, 6):
        compiled(np.ones((batch, *shape), np.float32))
    x = normal(7, *shape).astype(np.float32)
    with hit(compiled):
        results = flatten(compiled(x))[0]
    for actual, expected in zip(results, flatten(layer(x))[0], strict=True):
        assert actual.dtype == np.float32
        assert_close(actual, expected, 1e-5)


@all_modes
def test_embedding_sums_repeated_rows_and_skips_the_padding(jit):
    table = nn.Embedding(4, 2, padding_idx=-1, dtype=float)
    rows, weight = jit(lambda i: table(i))(sj.tensor([[1, 1], [3, 0]])), table.weight.numpy()
    assert_close(rows, weight[[[1, 1], [3, 0]]])
    assert weight[3].tolist() == [0, 0]
    counts = np.array([[1], [2], [0], [0]])
    (first,) = sj.grad(((rows + 1) ** 3).sum(), [table.weight], create_graph=True)
    assert_close(first, 3 * counts * (weight + 1) ** 2)
    assert_close(sj.grad(first.sum(), [table.weight])[0], 6 * counts * (weight + 1))


def test_a_deep_lstm_is_its_layers_in_turn():
    deep, single, x = nn.LSTM(2, 2, 2, dtype=float), nn.LSTM(2, 2, dtype=float), normal(3, 4, 2)
    h0, c0 = normal(2, 2, 4, 2)
    output, (hn, cn) = deep(x, (h0, c0))
    for k in range(2):
        single.load_state_dict({f"{name[:-1]}0": p for name, p in deep.named_parameters() if name[-1] == str(k)})
        x, (h, c) = single(x, (h0[k : k + 1], c0[k : k + 1]))
        assert_close(np.concatenate([h, c]), np.stack([hn[k], cn[k]]))
    assert_close(output, x)


def test_one_trace_of_an_lstm_serves_every_sequence_length():
    model = nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True, dtype=float)
    compiled = on_hits(lambda x: model(x)[0], "cpu")
    for length in (3, 4, 5, 40):
        x = sj.tensor(normal(2, length, 2), requires_grad=True)
        for actual, expected in zip(
            *(sj.grad((f(x) ** 2).sum(), [x, *model.parameters()]) for f in (compiled, lambda x: model(x)[0]))
        ):
            assert_close(actual, expected)
    assert compiled.compiled.misses == 2


def test_a_bidirectional_lstm_also_reads_backwards():
    both, single, x = nn.LSTM(2, 2, bidirectional=True, dtype=float), nn.LSTM(2, 2, dtype=float), normal(3, 2)
    output, (hn, _) = both(x)
    for k, (suffix, order) in enumerate((("", 1), ("_reverse", -1))):
        single.load_state_dict({name: getattr(both, name + suffix) for name in single.state_dict()})
        expected, (h, _) = single(x[::order])
        assert_close(output[::order, 2 * k : 2 * k + 2], expected)
        assert_close(hn[k], h[0])


@all_modes
@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(3, eps=0), lambda: nn.BatchNorm1d(1, eps=0)])
def test_third_derivative_goes_through_the_statistics(jit, make):
    layer, t = make().astype(float), leaf(0.0)
    shape = (3,) if isinstance(layer, nn.LayerNorm) else (3, 1)
    y = jit(lambda t: layer((t * np.array([1, 0, 0]) + np.array([0, 1, 3])).reshape(shape)).ravel()[0])(t)
    assert derivatives(y, t, 3) == pytest.approx([0.22908106449636376, 0.19635519813974036, 0.18232982684404462])


@all_modes
@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_tracks_statistics_on_every_call_and_uses_them_in_eval(jit, momentum):
    layer, mean, variance = nn.BatchNorm(2, momentum=momentum, dtype=float), np.zeros(2), np.ones(2)
    f = jit(lambda x: layer(x))
    for step in range(1, 4):
        x, rate = normal(5, 2, seed=step), momentum or 1 / step
        f(leaf(x))
        mean, variance = mean + rate * (x.mean(0) - mean), variance + rate * (x.var(0, ddof=1) - variance)
    layer.eval()
    assert_close(f(leaf(x)), (x - mean) / np.sqrt(variance + 1e-5))
    assert layer.num_batches_tracked.item() == 3
    assert not layer.running_mean.requires_grad


@all_modes
def test_dropout_draws_a_mask_for_each_call_and_keeps_it_through_the_stages(jit):
    layer, x = nn.Dropout(0.25), leaf(np.full(40, 2.0))
    f = jit(lambda x: layer(x**3))
    sj.random.seed(0)
    results = [f(x), f(x)]
    for y, draws in zip(results, np.random.default_rng(0).random((2, 40), np.float32)):
        mask = (draws >= 0.25) / 0.75
        (first,) = sj.grad(y.sum(), [x], create_graph=True)
        assert_close(np.stack([y, first, *sj.grad(first.sum(), [x])]), np.outer([8, 12, 12], mask))
    layer.eval()
    assert_close(f(x), np.full(40, 8.0))


@all_modes
@pytest.mark.parametrize(("layer", "expected"), [(nn.ReLU(True), [0, 0, 4]), (nn.Dropout(1, True), [0, 0, 0])])
def test_inplace_layers_write_to_their_input(jit, layer, expected):
    def f(x):
        layer(y := 2 * x)
        return y

    y = jit(f)(x := leaf([-1.0, 0.0, 2.0]))
    assert y.tolist() == expected
    assert sj.grad(y.sum(), [x])[0].tolist() == [value / 2 for value in expected]


def test_log_softmax_does_not_overflow():
    assert_close(nn.log_softmax(np.array([1000.0, 1000.0, -np.inf])), [-np.log(2), -np.log(2), -np.inf])


def test_initialisation_is_seeded_and_bounded_by_the_fan_in():
    sj.random.manual_seed(1)
    expected = np.random.default_rng(1).uniform(-1 / 6, 1 / 6, (5, 4, 3, 3)).astype(np.float32)
    np.testing.assert_array_equal(nn.Conv2d(4, 5, 3).weight.numpy(), expected, strict=True)


def test_an_alexnet_traces():
    features = [nn.Conv2d(3, 4, 11, 4, 2), nn.ReLU(True), nn.MaxPool2d(3, 2)]
    features += [nn.Conv2d(4, 4, 5, padding=2), nn.ReLU(True), nn.MaxPool2d(3, 2)]
    features += [layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(True))]
    head = [nn.MaxPool2d(3, 2), nn.Flatten(), nn.Dropout(), nn.Linear(4 * 6 * 6, 8), nn.ReLU(True), nn.Linear(8, 10)]
    net, x = nn.Sequential(*features, *head), normal(1, 3, 224, 224).astype(np.float32)
    sj.random.seed(0)
    trace, result = sj.trace(net, (x,))
    assert len(trace.graph.inputs) == 1 + 14 + 1  # the image, the parameters and the mask's draws
    sj.random.seed(0)
    assert_close(result, net(x), 1e-5)


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda: nn.Conv2d(2, 2, 1, groups=2), NotImplementedError, "groups"),
        (lambda: nn.MaxPool2d(2, ceil_mode=True), NotImplementedError, "ceil_mode"),
        (lambda: nn.LSTM(2, 2, proj_size=1), NotImplementedError, "proj_size"),
        (lambda: nn.Embedding(2, 2, sparse=True), NotImplementedError, "sparse"),
        (lambda: nn.Linear(2, 2, device="cuda"), NotImplementedError, "device"),
        (lambda: nn.Dropout(1.5), ValueError, "probability"),
        (lambda: nn.Conv2d(1, 1, 3)(np.ones((1, 2, 2))), ValueError, "window"),
        (lambda: nn.BatchNorm1d(2)(np.ones((1, 2))), ValueError, "more than 1 value"),
        (lambda: nn.BatchNorm2d(2)(np.ones((3, 2))), ValueError, "4 dimensions"),
        (lambda: nn.LayerNorm(3)(np.ones((3, 1))), ValueError, "ends in"),
        (lambda: nn.LSTMCell(2, 2)(np.ones((3, 2)), np.ones((2, 1, 2))), ValueError, "states"),
        (lambda: nn.Embedding(2, 2)(np.ones(2, bool)), TypeError, "integer"),
    ],
)
def test_bad_arguments_are_named(action, error, text):
    with pytest.raises(error, match=text):
        action()
