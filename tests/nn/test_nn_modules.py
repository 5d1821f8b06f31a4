"""Modules: their members, compiling them, what is guarded, and copies."""

import copy
import io
import pickle

import numpy as np
import pytest
from harness import assert_close, assert_same, derivatives, field, hit, leaf, normal, stages

import stagejit as sj
from stagejit import nn

X = normal(4, 2).astype(np.float32)


class Cube(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(1.0)

    def forward(self, x):
        return self.scale * x**3 * (0.5 if self.training else 1)


@sj.compile(nderivs=2)
class CubeClass(Cube):
    pass


@sj.compile
class CubeWithNamedSuper(Cube):
    def __init__(self):
        super(CubeWithNamedSuper, self).__init__()  # noqa: UP008


class CubeMethod(Cube):
    @sj.compile
    def forward(self, x):
        return super().forward(x)


WAYS = {
    "class": CubeClass,
    "named super": CubeWithNamedSuper,
    "class by a call": sj.compile(Cube),
    "method": CubeMethod,
    "instance": lambda: sj.compile(Cube()),
}
ways = pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1))


def replayed(compiled, *args):
    compiled.graph_for(*args)
    with hit(compiled):
        return compiled(*args)


@ways
def test_a_compiled_module_follows_its_mode_and_its_parameters(make):
    module, x = make(), leaf(2.0)
    for training, expected in ((True, [4, 6, 6]), (False, [8, 12, 12]), (True, [4, 6, 6])):
        y = replayed(module.train(training), x)
        assert [y.item(), *derivatives(y, x, 2)] == expected
    module.scale = nn.Parameter(3.0)
    with hit(module):
        module(x).backward()
    assert module.scale.grad.item() == 4
    assert isinstance(module, Cube)
    assert not hasattr(Cube(), "hits")


@ways
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_is_compiled_and_independent(make, duplicate):
    module, x = make().eval(), leaf(2.0)
    module(x)
    other = duplicate(module)
    other.load_state_dict({"scale": 5})
    assert (replayed(other, x).item(), replayed(module, x).item()) == (40, 8)
    assert [name for name, _ in other.named_parameters()] == ["scale"]


def test_compiling_an_instance_shares_its_state_and_leaves_it_eager():
    module = network()
    compiled = sj.compile(module)
    assert not compiled.eval().training and not module.training
    assert list(compiled.state_dict()) == list(module.state_dict())
    before = sj.counters().native_calls
    expected = module(X)
    assert sj.counters().native_calls == before
    assert_same(replayed(compiled, X), expected)


def test_a_shared_parameter_is_one_input_and_stays_shared_in_a_copy():
    net = nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False))
    net[1].weight = net[0].weight
    compiled = sj.compile(net)
    assert len(field(stages(compiled.graph_for(X))[0], "captured")) == len(list(net.parameters())) == 1
    other = copy.deepcopy(net)
    assert other[0].weight is other[1].weight is not net[0].weight
    net[1].weight = nn.Parameter(np.eye(2, dtype=np.float32))
    assert_same(replayed(compiled, X), X @ net[0].weight.numpy().T)


def test_a_traced_modules_parameters_are_inputs():
    layer = nn.Linear(2, 1)
    trace, _ = sj.trace(layer, (X,), nderivs=1)
    layer.load_state_dict({"weight": [[1, 2]], "bias": [3]})
    assert len(trace.graph.inputs) == 3
    assert_close(y := trace(X), X @ [[1], [2]] + 3, 1e-6)
    assert sj.grad(y.sum(), [layer.bias])[0].tolist() == [4]


def test_casting_a_submodule_gives_a_new_signature():
    inner = sj.compile(nn.Linear(2, 1))
    outer, weight = nn.Sequential(inner), inner.weight
    inner(X).sum().backward()
    assert not outer.to(np.float64)[0].has_trace_for(X)
    assert inner.weight is weight and weight.is_leaf and weight.requires_grad
    assert replayed(inner, X).dtype == weight.grad.dtype == np.float64
    outer.astype(np.float32)
    with hit(inner):
        assert outer(X).dtype == np.float32


CHANGES = {
    "hyperparameter": lambda net: setattr(net[1], "eps", 0.5),
    "inner mode": lambda net: net[1].eval(),
    "replaced layer": lambda net: net.__setitem__(2, nn.Sigmoid()),
    "appended layer": lambda net: net.append(nn.Linear(1, 1)),
    "removed bias": lambda net: setattr(net[3], "bias", None),
    "new parameter": lambda net: setattr(net[2], "extra", nn.Parameter(np.float32(2))),
    "replaced parameter": lambda net: setattr(net[3], "bias", nn.Parameter(np.float32([7]))),
    "cast": lambda net: net[3].astype(float),
    "own forward": lambda net: setattr(net[2], "forward", np.sin),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_a_captured_module_is_seen(change):
    net = network()

    def loss(x):
        return (net(x) ** 3).sum() + sum((p**2).sum() for p in net.parameters())

    compiled = sj.compile(loss, backend="numpy")
    before = compiled(X).item()
    change(net)
    assert_close(after := replayed(compiled, X), loss(X), 1e-5)
    assert after.item() != before


def test_bookkeeping_on_a_module_costs_no_retrace():
    class Logged(Cube):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    module, x = sj.compile(Logged()), leaf(2.0)
    module.calls, module.history = 0, []
    module(x)
    with hit(module, 2):
        for _ in range(2):
            module.history.append(module(x).item())
    assert (module.calls, module.history) == (1, [4, 4])


def test_a_whole_training_step_compiles():
    def step(net, x):
        net.zero_grad()
        (net(x) ** 2).mean().backward()
        with sj.no_grad():
            for parameter in net.parameters():
                parameter -= 0.1 * parameter.grad

    net, compiled = network().astype(float), sj.compile(step)
    other = copy.deepcopy(net)
    for _ in range(3):
        step(other, X)
        replayed(compiled, net, X)
    assert_same(list(net.state_dict().values()), list(other.state_dict().values()))


def test_submodules_open_scopes_by_their_names():
    class Net(nn.Module):
        def __init__(self):
            self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(2, 2), nn.Tanh())])
            self.head = sj.compile(nn.Linear(2, 1))

        def forward(self, x):
            return self.head(self.blocks[0](x))

    for stage in stages(sj.compile(copy.deepcopy(Net()), backend="numpy").graph_for(X)):
        assert "Net/blocks.0/1" in stage and "Net/head" in stage


def test_members_are_listed_by_role():
    net = network()
    net.constant = sj.tensor(1.0, requires_grad=True)
    net.register_buffer("scratch", np.ones(2), persistent=False)
    assert [name for name, _ in net.named_parameters()] == [f"{i}.{x}" for i in "013" for x in ("weight", "bias")]
    assert [name for name, _ in net.named_buffers()][:2] == ["scratch", "1.running_mean"]
    assert "scratch" not in net.state_dict()
    assert isinstance(net[0].weight, nn.Parameter) and not isinstance(net.constant, nn.Parameter)
    with pytest.raises(TypeError, match="Parameter"):
        net[0].weight = net[0].weight * 2


def test_state_round_trips_through_savez():
    net, other, file = network(), network(), io.BytesIO()
    net(X)
    np.savez(file, **net.state_dict())
    file.seek(0)
    other.load_state_dict(np.load(file))
    assert_same(other.eval()(X), net.eval()(X))
    assert other[1].num_batches_tracked.item() == 1


@pytest.mark.parametrize(
    ("extra", "text"), [({}, "missing"), ({"bias": [0, 0]}, "size mismatch"), ({"bias": [0], "b": 0}, "unexpected")]
)
def test_a_bad_state_changes_nothing(extra, text):
    layer = nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match=text):
        layer.load_state_dict({"weight": [[9]], **extra})
    assert abs(layer.weight.item()) <= 1


@ways
def test_verify_checks_the_modules_own_trace(make):
    module = make()
    sj.verify(module, (leaf(2.0),))
    assert module.hits > 0 and module.scale.grad is None


def test_verify_restores_buffers_and_the_generator():
    net = network().append(nn.Dropout(0.25))
    state = net.state_dict()
    sj.random.seed(0)
    sj.verify(net, (X,))
    assert_same(list(net.state_dict().values()), list(state.values()))
    assert sj.random.default_generator.random().item() == np.random.default_rng(0).random()


def test_a_parameter_stays_one_when_copied_or_traced():
    weight = copy.deepcopy(sj.nn.Parameter(np.ones(2)))
    assert isinstance(weight, sj.nn.Parameter)
    assert sj.compile(lambda p: isinstance(p, sj.nn.Parameter))(weight)
    assert not isinstance(weight * 1, sj.nn.Parameter)


def test_pytorchs_idioms_for_devices_and_data():
    layer = sj.nn.Linear(1, 1).to("cpu", np.float64)
    layer.weight.data = np.full((1, 1), 3.0)
    layer.weight.data -= 1
    assert (layer.weight.dtype, layer.weight.item(), layer.weight.requires_grad) == (np.float64, 2, True)
    with pytest.raises(ValueError, match="no device 'tpu'"):
        layer.to(device="tpu")
