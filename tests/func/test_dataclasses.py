"""Dataclasses in the arguments and results of the transforms, eagerly and compiled."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pytest
from extras import optional
from harness import all_modes, array, assert_close, backends, hit, leaf

import stagejit as sj
from stagejit.eager.interception import is_tracing
from stagejit.errors import UnsupportedError
from stagejit.func import grad, hessian, hvp, jacobian, jvp, tree_leaves, tree_map, value_and_grad, vjp, vmap

W, B, X = np.array([1.0, 2.0]), np.array(0.5), np.array([3.0, -1.0])


@dataclass
class Plain:
    w: np.ndarray
    b: np.ndarray


@dataclass(frozen=True, slots=True)
class Frozen:
    w: np.ndarray
    b: np.ndarray


@dataclass(kw_only=True)
class Base:
    w: np.ndarray


@dataclass(kw_only=True)
class Derived(Base):
    b: np.ndarray


@dataclass
class Checked:
    """Its constructor would reject the gradients below, and a batch."""

    w: np.ndarray
    b: np.ndarray
    size: int = field(init=False)

    def __post_init__(self):
        assert self.w is W
        self.size, self.note = 2, "not a field"


@dataclass
class WithSettings:
    w: np.ndarray
    b: float
    name: str = "layer"
    power: int = 2
    shape: tuple = (2,)
    missing: None = None
    activation: Callable = np.tanh
    rate: float = field(default=0.25, metadata={"static": True})
    mask: np.ndarray = field(default_factory=lambda: np.array([True, False]), metadata={"static": True})


@dataclass
class Metrics:
    total: np.ndarray
    label: str = "train"


kinds = pytest.mark.parametrize("kind", [Plain, Frozen, Derived, Checked, WithSettings])


def loss(p, x=X):
    """Its gradient is 2 b w x by w, and the sum of w² x by b."""
    return p.b * (p.w**2 * x).sum()


def assert_fields(found, kind, w, b):
    assert type(found) is kind
    assert_close(found.w, w)
    assert_close(found.b, b)


@all_modes
@kinds
def test_a_gradient_is_an_instance_of_the_same_class(kind, jit):
    value, found = jit(lambda p, x: value_and_grad(loss)(p, x))(kind(w=W, b=B), X)
    assert_close(value, -0.5)
    assert_fields(found, kind, [3, -2], -1)


def test_results_are_tensors_only_if_the_dataclass_held_one():
    assert type(grad(loss)(Plain(W, B)).w) is np.ndarray
    assert type(grad(loss)(Plain(sj.tensor(W), B)).w) is sj.Tensor
    assert type(vmap(lambda p: p.w)(Plain(sj.tensor(W), W))) is sj.Tensor


def test_a_gradient_stays_on_the_tape_of_a_field_that_requires_grad():
    w = leaf(W)
    assert_close(sj.grad(grad(loss)(Frozen(w, B)).b, w)[0], 2 * W * X)


def test_settings_reach_the_function_and_the_gradient_unchanged():
    p = WithSettings(W, 0.5)
    found = grad(lambda p: p.rate * p.b * p.activation(p.w**p.power)[p.mask].sum())(p)
    assert_fields(found, WithSettings, [0.25 / np.cosh(1) ** 2, 0], 0.25 * np.tanh(1))
    for name in ("name", "power", "shape", "missing", "activation", "rate", "mask"):
        assert getattr(found, name) is getattr(p, name)
    assert (grad(loss)(Checked(W, B)).size, grad(loss)(Checked(W, B)).note) == (2, "not a field")


def test_a_cached_property_is_computed_again_from_the_new_fields():
    @dataclass
    class Cached:
        w: np.ndarray

        @cached_property
        def square(self):
            return (self.w**2).sum()

    p = Cached(W)
    assert p.square == 5
    assert_close(grad(lambda p: p.square)(p).w, 2 * W)


def test_an_integer_array_is_refused_by_its_path():
    with pytest.raises(TypeError, match=r"args\[0\]\['layers'\]\[0\]\.b is int64"):
        grad(lambda p: 0.0)({"layers": [Plain(W, np.arange(2))]})


@all_modes
def test_dataclasses_nest_in_containers_and_in_each_other(jit):
    def total(p):
        return loss(p.w[0]) + 2 * loss(p.b["last"])

    found = jit(lambda p: grad(total)(p))(Plain([Frozen(sj.tensor(W), B), "relu"], {"last": Plain(sj.tensor(W), B)}))
    assert found.w[1] == "relu"
    assert_fields(found.w[0], Frozen, [3, -2], -1)
    assert_fields(found.b["last"], Plain, [6, -4], -2)


@all_modes
def test_products_take_and_give_dataclasses(jit):
    def f(p):
        return Frozen(p.w * p.b, p.b**2)

    def products(w, b):
        p, v = Plain(w, b), Plain(X, 2.0)
        return vjp(f, p)[1](Frozen(X, 1.0))[0], jvp(f, (p,), (v,))[1], hvp(loss)(p, v)

    pulled, pushed, curved = jit(products)(W, B)
    assert_fields(pulled, Plain, B * X, W @ X + 2 * B)
    assert_fields(pushed, Frozen, B * X + 2 * W, 4 * B)
    assert_fields(curved, Plain, 2 * B * X * X + 4 * W * X, (2 * W * X) @ X)


@all_modes
def test_jacobians_nest_as_the_result_and_then_as_the_argument(jit):
    first = jit(lambda w: jacobian(lambda p: Metrics(p.w * p.b))(Plain(w, B)))(W)
    assert first.label == "train"
    assert_fields(first.total, Plain, B * np.eye(2), W)
    second = jit(lambda w: hessian(loss)(Frozen(w, B)))(W)
    assert_fields(second.w, Frozen, np.diag(2 * B * X), 2 * W * X)
    assert_fields(second.b, Frozen, 2 * W * X, 0)


@all_modes
def test_aux_may_be_a_dataclass(jit):
    found, aux = jit(grad(lambda w: ((w**2).sum(), Metrics(w.sum())), has_aux=True))(W)
    assert_close(found, 2 * W)
    assert (array(aux.total), aux.label) == (3, "train")
    assert not getattr(aux.total, "requires_grad", False)


@all_modes
@pytest.mark.parametrize("axes", [Frozen(1, None), {"w": 1, "b": None}])
def test_vmap_takes_an_axis_for_each_field(axes, jit):
    ws = np.arange(6.0).reshape(2, 3)
    found = jit(lambda ws: vmap(grad(loss), (axes,), Frozen(1, 0), chunk_size=2)(Frozen(ws, B)))(ws)
    assert_fields(found, Frozen, 2 * B * ws * X[:, None], X @ ws**2)


def test_one_axis_stands_for_every_array_and_the_other_fields_are_shared():
    ws = np.arange(6.0).reshape(3, 2)
    found = vmap(lambda p: dataclasses.replace(p, w=p.w * p.b))(WithSettings(ws, 0.5))
    assert_close(found.w, ws / 2)
    assert (found.b, found.name, found.mask.shape) == (0.5, "layer", (2,))


def test_vmap_gives_a_shared_result_without_a_batch_axis():
    _, shared = vmap(lambda x, w: (x, Metrics(w.sum())), (0, None), (0, None))(X, W)
    assert_close(shared.total, 3)
    with pytest.raises(ValueError, match=r"result\.total differs from example to example"):
        vmap(Metrics, out_dims=None)(X)


def test_a_dataclass_that_is_only_passed_along_stays_the_same_object():
    @dataclass
    class State:
        scale: sj.Tensor
        calls: int = 0
        parent: object = None

    state = State(sj.tensor(2.0))
    state.parent = state

    def f(x, given):
        assert given is state
        given.calls += 1
        return (given.scale * x).sum(), given

    found, aux = grad(f, has_aux=True)(X, state)
    assert type(found) is np.ndarray and aux is state
    assert vmap(f, (0, None), (0, None))(X, state)[1] is state
    assert vmap(f, out_dims=(0, None))(X, given=state)[1] is state
    assert state.calls == 3


def test_scipy_minimises_over_a_dataclass():
    result = sj.optim.minimize(lambda p: ((p.w - X) ** p.power).sum() + (p.b - 4) ** 2, WithSettings(W, 0.5))
    assert result.x.name == "layer"
    assert_close(result.x.w, X, 1e-5)
    assert_close(result.x.b, 4, 1e-5)


def test_check_trace_compares_the_fields_of_a_result():
    sj.testing.check_trace(lambda x: Metrics(np.sin(x)), leaf(X), saved=False)
    with pytest.raises(AssertionError, match="differs from eager in result 0"):
        sj.testing.check_trace(lambda x: Metrics(x * (1 + is_tracing())), leaf(X), saved=False)


# sj.compile


@backends
@kinds
def test_a_training_loop_settles_on_one_trace(kind, backend):
    def step(p, x):
        return tree_map(lambda value, slope: value - 0.125 * slope, p, grad(loss)(p, x))

    compiled, p, w, b = sj.compile(step, backend=backend), kind(w=W, b=B), W, B
    for count in range(5):
        w, b = w - 0.125 * 2 * b * w * X, b - 0.125 * (w**2 * X).sum()
        if count < 2:
            p = compiled(p, X)
        else:
            assert compiled.has_trace_for(p, X)
            with hit(compiled):
                p = compiled(p, X)
        assert_fields(p, kind, w, b)


@backends
def test_a_changed_setting_is_never_stale(backend):
    f = sj.compile(lambda p: dataclasses.replace(p, w=p.activation(p.w) ** p.power), backend=backend)
    for activation, power in [(np.tanh, 2), (np.tanh, 2), (np.sin, 2), (np.sin, 3), (np.sin, 4), (np.sin, 5)]:
        found = f(WithSettings(sj.tensor(W), 0.5, power=power, activation=activation))
        assert_close(found.w, activation(W) ** power)
        assert type(found.power) is int and found.power == power


@backends
@pytest.mark.parametrize("kind", [Plain, Frozen])
def test_fields_that_only_a_transform_reads_are_guarded(kind, backend):
    p = kind(W.copy(), Plain(1, 2))
    f = sj.compile(lambda x: sum((x * each).sum() for each in tree_leaves(p)), backend=backend)
    assert f(X).item() == 1
    with hit(f):
        f(X)
    p.w[0] = 2
    assert f(X).item() == 4
    p.b.b = 10.0
    assert f(X).item() == 24
    object.__setattr__(p, "w", np.zeros(2))
    assert f(X).item() == 20


@backends
def test_by_default_a_compiled_function_takes_a_dataclass_as_one_object(backend):
    p, other = Plain(sj.tensor(W), B), Plain(sj.tensor(W), B)
    f = sj.compile(lambda q, x: (loss(q, x) * (q is p), q), backend=backend)
    f(p, X)
    with hit(f):
        value, returned = f(p, X)
    assert value.item() == -0.5 and returned is p
    assert (f(other, X)[0].item(), f.misses) == (0, 2)


@backends
def test_a_write_to_a_dataclass_that_is_taken_by_its_fields_reaches_the_caller(backend):
    def f(p, writes):
        if writes:
            p.b = "written"
        return Plain(p.w * 2, None)

    compiled = sj.compile(f, backend=backend)
    p = compiled(Plain(sj.tensor(W), None), False)
    assert_close(compiled(p, True).w, 4 * W)
    assert p.b == "written"
    assert "it changes a dataclass" in compiled.jit_debug_info()


@backends
def test_transforms_of_a_compiled_function_hit(backend):
    f = sj.compile(loss, backend=backend)
    for _ in range(2):
        grad(f)(Plain(W, B))
    with hit(f):
        assert_fields(grad(f)(Plain(W, 2 * B)), Plain, [6, -4], -1)
    g, batch = sj.compile(loss, backend=backend), Frozen(np.stack([W, 2 * W]), np.ones(2))
    vmap(g)(batch)
    with hit(g):
        assert_close(vmap(g)(batch), [-1, -4])


def test_ndarrays_come_back_inside_a_dataclass():
    f = sj.compile(lambda x: Metrics(x * 2), ndarrays=True)
    assert [type(f(X).total) for _ in range(2)] == [np.ndarray] * 2


def test_saving_refuses_a_dataclass_by_name(tmp_path):
    f = sj.compile(lambda x: Metrics(x * 2))
    f(X)
    with pytest.raises(UnsupportedError, match="Metrics"):
        sj.save(f, tmp_path / "f.sj")


def test_an_argument_that_logs_a_traced_value_is_returned_as_itself():
    def f(x, log):
        log.w.append(x * 2)
        return log

    log = Plain([], None)
    assert sj.compile(f)(X, log) is log


def test_verify_checks_the_fields_of_a_result():
    class Wrong(sj.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: g * 3)

    sj.verify(sj.compile(lambda p: Metrics(np.sin(p.w))), (Plain(leaf(W), B),))
    with pytest.raises(AssertionError, match="differs from finite differences"):
        sj.verify(sj.compile(lambda x: Metrics(Wrong.apply(x))), (leaf(X),))


def test_an_exported_function_may_return_a_dataclass():
    jax = optional("jax")
    found = sj.interop.to_jax(lambda x: Plain(x * 2, x.sum()))(jax.numpy.ones(2))
    assert_fields(found, Plain, [2, 2], 2)


def test_a_trace_may_return_a_dataclass():
    trace, _ = sj.trace(lambda x: Metrics(x * 2), (X,))
    assert_close(trace(W).total, 2 * W)
    assert_close(vmap(trace)(np.stack([W, X])).total, [2 * W, 2 * X])


@all_modes
def test_gradients_for_each_example_of_a_shared_dataclass(jit):
    xs = np.stack([X, W, X + W])
    found = jit(lambda p, xs: vmap(grad(loss), (None, 0))(p, xs))(Checked(W, B), xs)
    assert_fields(found, Checked, 2 * B * W * xs, xs @ W**2)


RETURNING_AUX = {
    "grad": lambda f: grad(f, has_aux=True)(X),
    "value_and_grad": lambda f: value_and_grad(f, has_aux=True)(X)[0],
    "jacobian": lambda f: jacobian(f, has_aux=True)(X),
    "jacfwd": lambda f: sj.func.jacfwd(f, has_aux=True)(X),
    "vjp": lambda f: vjp(f, X, has_aux=True),
    "jvp": lambda f: jvp(f, (X,), (X,), has_aux=True),
    "vmap": lambda f: vmap(f, out_dims=(0, None))(X),
    "vmap of grad": lambda f: vmap(grad(f, has_aux=True), out_dims=(0, None))(X),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("way", RETURNING_AUX)
def test_a_captured_dataclass_of_tensors_is_returned_as_itself(way, requires_grad):
    state = Plain(sj.tensor(W, requires_grad=requires_grad), sj.tensor(B))
    assert RETURNING_AUX[way](lambda x: ((x * x).sum(), state))[-1] is state
