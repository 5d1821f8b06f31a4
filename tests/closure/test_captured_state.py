"""What a function reads besides its arguments is guarded, so a replay is never stale."""

import collections
import functools
import random
import threading
import types
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.stats

import stagejit as sj

SCALE = 1.0


def value_and_derivatives(fn):
    x = sj.tensor(2.0, requires_grad=True)
    y = fn(x)
    (first,) = sj.grad(y, [x], create_graph=True)
    (second,) = sj.grad(first, [x])
    return y.item(), first.item(), second.item()


def replayed(fn):
    """The value and derivatives of a call that must hit and run natively."""
    hits, calls = fn.hits, sj.counters().native_calls
    result = value_and_derivatives(fn)
    assert fn.hits == hits + 1
    assert sj.counters().native_calls > calls
    return result


def in_a_cell():
    c = 1.0

    def change():
        nonlocal c
        c = 5.0

    return lambda x: c * x**3, change


def in_a_global():
    globals()["SCALE"] = 1.0
    return lambda x: SCALE * x**3, lambda: globals().update(SCALE=5.0)


def behind_a_helper():
    globals()["SCALE"] = 1.0

    def factor():
        return np.sqrt(SCALE) ** 2

    return lambda x: round(factor()) * x**3, lambda: globals().update(SCALE=5.0)


def in_an_attribute():
    config = types.SimpleNamespace(inner=types.SimpleNamespace(c=1.0))
    return lambda x: config.inner.c * x**3, lambda: setattr(config.inner, "c", 5.0)


def in_an_item():
    table = {"c": [0.0, 1.0]}
    return lambda x: table["c"][1] * x**3, lambda: table["c"].__setitem__(1, 5.0)


def in_a_growing_list():
    terms = [1.0]
    return lambda x: sum(terms) * x**3, lambda: terms.append(4.0)


def in_a_long_list():
    terms = [0.0] * 99 + [1.0]
    return lambda x: sum(terms) * x**3, lambda: terms.__setitem__(50, 4.0)


def in_an_array_that_numpy_combines():
    c = np.array([0.5, 0.5])
    return lambda x: c.sum() * x**3, lambda: c.fill(2.5)


def in_a_default():
    c = np.array(1.0)
    return lambda x, c=c: c * x**3, lambda: c.fill(5.0)


def in_a_partial():
    c = [1.0]
    return functools.partial(lambda c, x: c[0] * x**3, c), lambda: c.__setitem__(0, 5.0)


def behind_a_property_and_a_class_default():
    class Base:
        training = True

        @property
        def factor(self):
            return 1.0 if self.training else 5.0

    class Model(Base):
        def __call__(self, x):
            return self.factor * x**3

    model = Model()
    return model, lambda: setattr(model, "training", False)


def in_a_slot():
    @dataclass(slots=True)
    class Model:
        c: float

        def forward(self, x):
            return getattr(self, "c") * x**3  # noqa: B009

    model = Model(1.0)
    return model.forward, lambda: setattr(model, "c", 5.0)


def in_a_replaced_method():
    class Model:
        def factor(self):
            return 1.0

    model = Model()
    return lambda x: model.factor() * x**3, lambda: setattr(model, "factor", lambda: 5.0)


def under_the_name_of_a_local():
    config = types.SimpleNamespace(c=0.5)

    def fn(x):
        c = config.c * 2
        return c * x**3

    return fn, lambda: setattr(config, "c", 2.5)


def in_a_chained_comparison():
    config = types.SimpleNamespace(c=1)
    return lambda x: (1 if 0 < config.c + 1 < 4 else 5) * x**3, lambda: setattr(config, "c", 9)


def behind_a_method_named_like_a_lists():
    class Grid:
        def extend(self, x):
            return self.c * x**3

    grid = Grid()
    grid.c = 1.0
    return lambda x: grid.extend(x), lambda: setattr(grid, "c", 5.0)


def absent_from_a_class():
    class Config:
        pass

    return lambda x: getattr(Config, "c", 1.0) * x**3, lambda: setattr(Config, "c", 5.0)


def supplied_by_getattr():
    class Config:
        def __getattr__(self, name):
            return self.entries[name]

    config = Config()
    config.entries = {"c": 1.0}
    return lambda x: config.c * x**3, lambda: config.entries.update(c=5.0)


def in_a_class_attribute_that_the_object_hides():
    class Model:
        c = 1.0

        def __call__(self, x):
            return type(self).c * self.c * x**3

    model = Model()
    model.c = 1.0
    return model, lambda: setattr(Model, "c", 5.0)


def in_a_structured_scalar():
    record = np.array([(1.0,)], [("c", float)])[0]
    return lambda x: record["c"] * x**3, lambda: record.__setitem__("c", 5.0)


def in_a_thread_local():
    state = threading.local()
    state.c = 1.0
    return lambda x: state.c * x**3, lambda: setattr(state, "c", 5.0)


def under_a_computed_name():
    model = types.SimpleNamespace(c0=0.0, c1=1.0)
    return lambda x: sum(getattr(model, f"c{i}") for i in range(2)) * x**3, lambda: setattr(model, "c1", 5.0)


def absent_at_first():
    model = types.SimpleNamespace()
    return lambda x: getattr(model, "c", 1.0) * x**3, lambda: setattr(model, "c", 5.0)


def on_a_list_subclass():
    class Layers(list):
        def __call__(self, x):
            return self.c * x**3

    layers = Layers()
    layers.c = 1.0
    return lambda x: layers(x), lambda: setattr(layers, "c", 5.0)


def in_a_mapping():
    table = collections.ChainMap({"c": 1.0})
    return lambda x: table["c"] * x**3, lambda: table.update(c=5.0)


def in_a_library_object():
    line = np.polynomial.Polynomial([1.0])
    return lambda x: line(0.0) * x**3, lambda: line.coef.fill(5.0)


def behind_a_compiled_method():
    class Model:
        forward = sj.compile(lambda self, x: self.c * x**3)

    model = Model()
    model.c, forward = 1.0, model.forward
    return lambda x: forward(x), lambda: setattr(model, "c", 5.0)


@pytest.mark.parametrize(
    "make",
    [
        in_a_cell,
        in_a_global,
        behind_a_helper,
        in_an_attribute,
        in_an_item,
        in_a_growing_list,
        in_a_long_list,
        in_an_array_that_numpy_combines,
        in_a_default,
        in_a_partial,
        behind_a_property_and_a_class_default,
        in_a_slot,
        in_a_replaced_method,
        under_the_name_of_a_local,
        in_a_chained_comparison,
        behind_a_method_named_like_a_lists,
        absent_from_a_class,
        supplied_by_getattr,
        in_a_class_attribute_that_the_object_hides,
        in_a_structured_scalar,
        in_a_thread_local,
        under_a_computed_name,
        absent_at_first,
        on_a_list_subclass,
        in_a_mapping,
        in_a_library_object,
        behind_a_compiled_method,
    ],
)
def test_a_changed_constant_is_seen(make):
    plain, change = make()
    fn = sj.compile(plain)
    assert value_and_derivatives(fn) == replayed(fn) == (8, 12, 12)
    change()
    assert value_and_derivatives(fn) == replayed(fn) == (40, 60, 60)
    assert fn.misses == 2
    assert "changed" in fn.jit_debug_info().split("retrace: ")[1]


def test_a_rebound_tensor_is_fetched_without_a_retrace():
    model = types.SimpleNamespace(layers=[{"w": sj.tensor(1.0, requires_grad=True)}])
    fn = sj.compile(lambda x: sum(layer["w"] for layer in model.layers) * x**3)
    value_and_derivatives(fn)
    new = sj.tensor(5.0, requires_grad=True)
    model.layers = [{"w": new}]
    assert replayed(fn) == (40, 60, 60)
    fn(sj.tensor(2.0, requires_grad=True)).backward()
    assert new.grad.item() == 8


def test_tied_parameters_that_come_apart_are_traced_again():
    tied = [sj.tensor(1.0)] * 2
    fn = sj.compile(lambda x: tied[0] * tied[1] * x**3)
    value_and_derivatives(fn)
    tied[1] = sj.tensor(5.0)
    assert value_and_derivatives(fn) == replayed(fn) == (40, 60, 60)


def test_both_settings_of_a_flag_stay_cached():
    class Model:
        @sj.compile
        def forward(self, x):
            return x**3 * (0.5 if self.training else 1)

    model = Model()
    for training in [True, False] * 20:
        model.training = training
        assert value_and_derivatives(model.forward) == ((4, 6, 6) if training else (8, 12, 12))
    assert (model.forward.misses, model.forward.hits) == (2, 38)


def test_logs_counters_and_unread_entries_are_not_guarded():
    log, count, totals = [], 0, {"calls": 0, "runs": 0, "c": 1.0, "epoch": 0}
    stats = types.SimpleNamespace(calls=0)

    @sj.compile
    def fn(x):
        nonlocal count
        count += 1
        totals["calls"] += 1
        stats.calls += 1
        totals["runs"] = totals["runs"] + 1
        log.append("traced")
        return totals["c"] * x**3

    value_and_derivatives(fn)
    log.clear()
    totals["epoch"] += 1
    assert replayed(fn) == (8, 12, 12)
    assert (log, count, totals["calls"], stats.calls) == ([], 1, 1, 1)


def test_state_that_the_function_reads_and_changes_gives_eager_results():
    state = types.SimpleNamespace(step=0)

    @sj.compile
    def fn(x):
        state.step += 1
        return state.step * x

    with pytest.warns(RuntimeWarning, match="test_captured_state.py.*state.step") as caught:
        assert [fn(sj.tensor(1.0)).item() for _ in range(20)] == list(range(1, 21))
    assert len(caught) == 1
    assert fn.misses < 10
    assert "fallback to eager" in fn.jit_debug_info()


def test_a_lazy_cache_settles():
    class Model:
        table = None

        def __call__(self, x):
            if self.table is None:
                self.table = np.ones(())
            return self.table * x**3

    fn = sj.compile(Model())
    assert value_and_derivatives(fn) == value_and_derivatives(fn) == replayed(fn) == (8, 12, 12)


@pytest.mark.parametrize("source", ["generator", "numpy", "python"])
def test_random_draws_are_not_frozen(source):
    rng = np.random.default_rng(0)
    draw = {"generator": lambda: rng.random(), "numpy": np.random.random, "python": random.random}[source]
    fn = sj.compile(lambda x: draw() * x)
    assert len({fn(sj.tensor(1.0)).item() for _ in range(3)}) == 3


def test_rebinding_state_to_a_new_tensor_runs_eagerly():
    model = types.SimpleNamespace(hidden=sj.tensor(1.0))

    @sj.compile
    def fn(x):
        model.hidden = model.hidden * x
        return model.hidden

    assert [fn(sj.tensor(2.0)).item() for _ in range(3)] == [2, 4, 8]
    assert "binds model.hidden" in fn.jit_debug_info()


def test_state_keyed_by_parameter_is_made_once_and_then_compiled():
    state = {}

    @sj.compile
    def step(p):
        if p not in state:
            state[p] = np.zeros_like(p)
        state[p][...] += 1
        p -= state[p]

    first, second = sj.tensor(0.0), sj.tensor(10.0)
    for p in (first, second, first, second, first, first):
        step(p)
    assert (first.item(), second.item(), step.hits) == (-10, 7, 2)


@pytest.mark.parametrize("first", [1.0, np.ones(1)])
def test_a_change_to_a_dict_argument_is_kept(first):
    def fn(x, state):
        state["step"] += 1
        return x * state["step"]

    f, state = sj.compile(fn), {"step": 0, "other": first}
    assert [f(sj.tensor(1.0), state).item() for _ in range(3)] == [1, 2, 3]
    assert state["step"] == 3 and state["other"] is first
    assert "list or a dict" in f.jit_debug_info()


def test_an_iterator_is_not_frozen():
    batches = iter([1.0, 2.0, 3.0])
    fn = sj.compile(lambda x: next(batches) * x)
    assert [fn(sj.tensor(1.0)).item() for _ in range(3)] == [1, 2, 3]
    assert "iterator" in fn.jit_debug_info()


def test_a_fresh_generator_and_a_sampler_are_not_frozen():
    sampler = scipy.stats.qmc.LatinHypercube(1, seed=0)
    for plain in (lambda x, seed=None: np.random.default_rng(seed).random() * x, lambda x: sampler.random(1) * x):
        fn = sj.compile(plain)
        assert len({fn(sj.tensor(1.0)).item() for _ in range(3)}) == 3


def test_equal_objects_are_told_apart():
    class Named:
        def __init__(self, c):
            self.c = c

        def __hash__(self):
            return 0

        def __eq__(self, other):
            return True

    fn = sj.compile(lambda x, named: named.c * x)
    assert [fn(sj.tensor(1.0), Named(c)).item() for c in (1, 5)] == [1, 5]


def test_an_abandoned_trace_changes_nothing():
    state = types.SimpleNamespace(count=0)

    def fn(x, k):
        if k >= 3:
            state.count += 1
        return x * state.count * float(k)

    f = sj.compile(fn)
    assert [f(sj.tensor(1.0), k).item() for k in (1.0, 2.0, 3.0)] == [0, 0, 3]


def test_flipping_a_flag_is_replayed():
    model = sj.nn.Dropout(1.0)
    train, evaluate = sj.compile(lambda x: model.train()(x)), sj.compile(lambda x: model.eval()(x))
    for _ in range(12):
        assert (evaluate(np.ones(1)).item(), model.training) == (1, False)
        assert (train(np.ones(1)).item(), model.training) == (0, True)
    assert (train.hits, evaluate.hits) == (11, 11)


def test_an_attribute_that_is_only_stored_gets_each_calls_tensor():
    log = types.SimpleNamespace()

    @sj.compile
    def fn(x):
        log.last = x * 2

    for at in (1.0, 2.0):
        fn(sj.tensor(at))
        assert log.last.item() == 2 * at
    assert "binds log.last" in fn.jit_debug_info()
