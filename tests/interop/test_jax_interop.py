"""`sj.interop.to_jax` and `from_jax`. The oracles are mathematics, and JAX's own differentiation."""

import pickle

import numpy as np
import pytest
from extras import optional
from harness import all_modes, assert_close, derivatives, leaf, normal
from quick_xla import compile_quickly

import stagejit as sj
from stagejit.interop import from_jax, to_jax

jax = pytest.importorskip("jax")
jnp = pytest.importorskip("jax.numpy")
cloudpickle = optional("cloudpickle")


@pytest.fixture(autouse=True)
def x64(monkeypatch):
    compile_quickly(monkeypatch)
    with jax.enable_x64(True):
        yield


def tower(fn, order, step=jax.grad):
    functions = [fn]
    for _ in range(order):
        functions.append(step(functions[-1]))
    return lambda x: [each(x) for each in functions]


def network(xp):
    def loss(params, x, power=2):
        h = xp.tanh(x @ params["w"] + params["b"][0])
        return (h[np.array([0, -1, 0])] ** power).sum() + h.max()

    return loss


PARAMS, BATCH = {"w": normal(3, 4), "b": [normal(4)]}, normal(2, 5, 3)
TRANSFORMS = {
    "call": lambda f: f(PARAMS, BATCH[0], power=3),
    "grad": lambda f: jax.jit(jax.value_and_grad(f, (0, 1)))(PARAMS, BATCH[0]),
    "vmap of grad": lambda f: jax.jit(jax.vmap(jax.grad(f), (None, 1)))(PARAMS, BATCH.swapaxes(0, 1)),
    "grad of vmaps": lambda f: jax.jit(
        jax.grad(lambda p, x: jax.vmap(lambda w: jax.vmap(f, (None, 0))(p | {"w": w}, x))(x[:, :4].mT).prod(), (0, 1))
    )(PARAMS, BATCH),
    "hessian": lambda f: jax.jit(jax.hessian(f))(PARAMS, BATCH[0]),
    "grad of jvp": lambda f: jax.jit(jax.grad(lambda x: jax.jvp(lambda y: f(PARAMS, y), [x], [x])[1]))(BATCH[0]),
    "scan": lambda f: jax.jit(jax.grad(lambda p: jax.lax.scan(lambda c, x: (f(p, c * x), c), 1.0, BATCH)[0]))(PARAMS),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_equals_that_of_the_same_code_in_jax(name):
    jax.tree.map(assert_close, TRANSFORMS[name](to_jax(network(np))), TRANSFORMS[name](network(jnp)))


@sj.traceable
class Tripled(sj.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, g: 3 * g)


@pytest.mark.parametrize("step", [jax.grad, jax.jacfwd])
def test_our_rules_define_the_derivatives(step):
    cases = [
        (lambda x: np.logaddexp(0, x), 0.0, [np.log(2), 0.5, 0.25, 0]),
        (lambda x: x * x.detach() + x * x, 3.0, [18, 9, 2, 0]),
        (lambda x: Tripled.apply(x) ** 2, 2.0, [4, 12, 18, 0]),
        (lambda x: (x ** np.arange(4.0)).sum(), 0.0, [1, 1, 2, 6]),
        (lambda x: sj.grad(x**4, x, create_graph=True)[0], 1.0, [4, 12, 24, 24]),
    ]
    found = jax.jit(lambda xs: [tower(to_jax(fn), 3, step)(x) for (fn, *_), x in zip(cases, xs)])([x[1] for x in cases])
    assert_close(found, [expected for *_, expected in cases])


def test_an_absent_cotangent_is_not_zeros_and_results_may_repeat():
    fn = to_jax(lambda x: {"a": (y := x**2), "b": np.sqrt(x - 3), "c": y, "d": x, "e": x > 0, "f": None})
    assert jax.grad(lambda x: (r := fn(x))["a"] + 2 * r["c"] + r["d"] * r["e"])(3.0) == 19


def test_forward_mode_refuses_a_backward_that_is_not_linear():
    @sj.traceable
    class Clipped(sj.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, g: np.clip(g, -1, 1))

    fn = to_jax(lambda x: 5 * Clipped.apply(x))
    assert jax.grad(fn)(2.0) == 1
    with pytest.raises(NotImplementedError, match="linear"):
        jax.jvp(fn, [2.0], [1.0])


def test_captured_state_is_never_stale():
    weight, table = sj.tensor(1.0), np.ones(1)
    fn = to_jax(lambda x: weight * (table * x**3).sum())
    slope = jax.jit(jax.grad(fn))
    assert (fn(2.0), slope(2.0)) == (8, 12)
    table[0] = 2
    assert fn(2.0) == 16
    with pytest.raises(Exception, match="table changed"):
        slope(2.0).block_until_ready()
    table[0] = 1
    assert slope(2.0) == 12
    weight += 4
    with pytest.raises(Exception, match=r"captured tensor changed.*as an argument"):
        slope(2.0).block_until_ready()
    assert (fn(2.0), jax.grad(fn)(2.0), jax.jit(jax.grad(fn))(2.0)) == (40, 60, 60)


@pytest.mark.parametrize("change", ["write", "write and undo", "write to its base", "rebind to a sibling view"])
def test_a_call_that_runs_late_never_gives_another_moments_result(change):
    base = sj.tensor([1.0, 2.0])
    state = {"weight": sj.tensor(1.0) if change in ("write", "write and undo") else base[:1]}
    fn = jax.jit(to_jax(lambda x: state["weight"] * x[0, 0]))
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: x @ x, x))
    eye = jnp.eye(300)
    assert fn(slow(eye)) == 1
    if change == "rebind to a sibling view":
        state["weight"] = base[1:]
    else:
        (base if change == "write to its base" else state["weight"])[...] = 2.0
    with pytest.raises(Exception, match="captured tensor changed"):
        pending = fn(slow(eye))
        if change == "write and undo":
            state["weight"][...] = 1.0
        pending.block_until_ready()
    fn.clear_cache()
    assert fn(eye) == (1 if change == "write and undo" else 2)


def test_a_function_without_state_never_calls_back():
    assert "callback" not in jax.jit(jax.grad(to_jax(lambda x: np.sin(x)))).lower(1.0).as_text()


def test_to_jax_refuses_what_jax_could_not_replay():
    total, rng = sj.tensor(0.0), sj.random.default_rng(0)
    refused = {
        "reads a tensor's value": lambda x: x if x > 0 else -x,
        "random numbers": lambda x: x * rng.random(),
        "captured tensor": lambda x: total.__iadd__(x.detach()),
        "runs as Python": from_jax(jnp.sin),
    }
    for message, fn in refused.items():
        with pytest.raises(TypeError, match=message):
            to_jax(fn)(1.0)
    assert total.item() == 0
    with pytest.raises(TypeError, match="not tensors"):
        to_jax(np.sin)(total)


def test_to_jax_without_x64_mode_is_exact_or_raises():
    x, order = np.float32([1, 5, 3]), sj.tensor([2, 0])
    pick = to_jax(lambda x, i: (x[i] * 0.1 + x[order].sum(), x.argmax()))
    with jax.enable_x64(False):
        value, place = jax.jit(pick)(x, np.array([-1]))
        assert (value.dtype, value.tolist(), place.dtype, place) == (np.float32, [np.float32(4.3)], np.int32, 1)
        with pytest.raises(IndexError, match="index 3 is out of bounds"):
            jax.vmap(pick, (None, 0))(x, np.array([0, 3]))
        with pytest.raises(Exception, match="index 3 is out of bounds"):
            jax.block_until_ready(jax.jit(pick)(x, np.array([3])))
        with pytest.raises(OverflowError, match="x64"):
            to_jax(lambda x: x.argmax() * 2**40)(x)
        for bridge in (to_jax, from_jax):
            with pytest.raises(OverflowError, match="x64"):
                bridge(lambda i: i)(np.array(2**40))
            with pytest.raises(TypeError, match="x64"):
                bridge(lambda x: x)(np.ones(2))
            with pytest.raises(OverflowError, match="x64"):
                bridge(lambda i: i)(np.int64(2**40))


@all_modes
def test_from_jax_differentiates_to_any_order(jit):
    both = from_jax(lambda x, power: {"root": jnp.sqrt(x[0]), "unused": jnp.sqrt(x[0] - 4), "int": x[1] ** power})

    def fn(x):
        results = both([2 * x, np.array(3)], power=2)
        return results["root"] + results["int"]

    x = leaf(2.0)
    y = jit(fn)(x)
    assert (y.item(), y.device) == (11, "cpu")
    assert_close(derivatives(y, x, 3), [2 / 4, -4 / 32, 8 * 3 / 256])


def test_from_jax_differentiates_the_call_that_was_made():
    scale = np.array([2.0])
    x = sj.tensor([3.0], requires_grad=True, device="jax")
    y = from_jax(lambda x: scale * x**2)(x)
    scale[0] = 10
    y.backward()
    assert (y.device, x.grad.device, x.grad.item()) == ("jax", "jax", 12)
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_from_jax_never_repeats_a_callback():
    weight, x = sj.tensor(2.0), leaf(3.0)
    y = from_jax(to_jax(lambda x: weight * x))(x)
    assert y.item() == 6
    with pytest.raises(NotImplementedError, match="io_callback"):
        y.backward()


def test_a_random_key_goes_into_jax_but_not_out_of_it():
    def noisy(key, x):
        return x * jax.random.key_data(key)[1]

    bridged, x = from_jax(noisy), leaf(1.0)
    for fn in (bridged, sj.compile(lambda key, x: bridged(key, x))):
        assert [sj.grad(fn(jax.random.key(seed), x), x)[0].item() for seed in (3, 5)] == [3, 5]
    with pytest.raises(TypeError, match="draw the numbers in JAX"):
        to_jax(noisy)(jax.random.key(0), 1.0)


def test_a_bridged_function_pickles():
    for bridge in (to_jax, from_jax):
        fn = bridge(lambda x: 2 * x)
        assert fn(np.array(1.0)) == pickle.loads(cloudpickle.dumps(fn))(np.array(1.0)) == 2


def test_from_jax_works_under_our_transforms():
    sine, x = from_jax(jnp.sin), normal(2)
    assert_close(sj.func.hessian(lambda x: sine(x).sum())(x), np.diag(-np.sin(x)))
    assert_close(sj.func.vmap(sj.func.grad(sine))(x), np.cos(x))
    assert_close(sj.func.jvp(sine, (x,), (x,))[1], x * np.cos(x))
