"""What users stored with release 0.1.0 still loads, and means what it did. `make.py`, beside the files, made them."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import stored_programs as user
from harness import assert_close, derivatives, hit, leaf

import stagejit as sj
from stagejit import nn, optim

FOLDER = Path(__file__).parents[1] / "fixtures" / "release_0_1_0"


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def value_and_derivatives(fn, at, order=2):
    x = leaf(at)
    with hit(fn):
        y = fn(x)
    return [y.item(), *derivatives(y, x, order)]


def after_a_first_call(fn):
    fn(leaf(1.0))
    return fn


# Files of `sj.save`


@pytest.mark.parametrize(
    ("name", "at", "expected"),
    [
        ("branches", 3.0, [9, 6, 2]),
        ("branches", -2.0, [8, -12, 12]),
        ("custom_backward", 2.0, [4, 12, 18]),
        ("inner_gradient", 2.0, [32, 48, 48]),
        ("module", 2.0, [12.5, 12, 6]),
        ("trace", 2.0, [np.sin(2), np.cos(2), -np.sin(2)]),
    ],
)
def test_a_saved_function_has_its_derivatives(name, at, expected):
    assert value_and_derivatives(sj.load(FOLDER / f"{name}.sj"), at) == pytest.approx(expected)


def test_a_saved_function_serves_any_size_and_has_its_captured_tensor():
    loaded, x = sj.load(FOLDER / "any_size.sj"), leaf(np.ones((10, 2)))
    with hit(loaded):
        energy = loaded(x)
    sj.grad(energy, [x], create_graph=True)[0].sum().backward()
    assert energy.item() == 250
    assert loaded.captured[0].grad.tolist() == [200, 200]


def test_a_saved_function_serves_any_number_and_nests_its_results():
    result = sj.load(FOLDER / "numbers.sj")(leaf(2.0), 7.25)
    assert (result["pair"].low.item(), result["pair"].high.item(), result["twice"]) == (-5.25, 9.25, 14.5)


def test_a_saved_training_step_goes_on_halving_its_parameter():
    step = sj.load(FOLDER / "training_step.sj")
    assert [step().item() for _ in range(3)] == [2, 1, 0.5]


# Tensors and modules


def test_pickled_tensors_keep_their_data_and_gradients():
    stored = unpickled("tensors")
    assert {name: (x.tolist(), x.dtype.name, x.requires_grad) for name, x in stored.items()} == {
        "with_grad": ([1, 2], "float64", True),
        "parameter": ([1.5], "float32", True),
        "integers": ([[1, 3], [2, 4]], "int32", False),
        "booleans": ([True, False], "bool", False),
    }
    assert isinstance(stored["parameter"], nn.Parameter)
    stored["with_grad"].sum().backward()
    assert stored["with_grad"].grad.tolist() == [3 + 1, 12 + 1]


def from_state_dict(state):
    network = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh(), nn.Dropout(0.5))
    network.load_state_dict(state)
    return network.eval()


def from_archive():
    with np.load(FOLDER / "module_state_dict.npz") as archive:
        return from_state_dict(archive)


@pytest.mark.parametrize(
    "load",
    [lambda: unpickled("modules")["network"], lambda: from_state_dict(unpickled("module_state_dict")), from_archive],
    ids=["pickle", "state_dict", "npz"],
)
def test_a_stored_network_keeps_its_weights_and_running_statistics(load):
    # Every parameter is 0.5. One batch gave the linear layer's outputs 1 and 3, of mean 2 and variance 2.
    normalised = (1.5 - 0.1 * 2) / np.sqrt(0.9 + 0.1 * 2 + 1e-5)
    assert_close(load()(sj.tensor([[1.0, 1.0]], np.float32)), np.full((1, 2), np.tanh(0.5 * normalised + 0.5)), 1e-6)


def test_every_pickled_layer_computes():
    conv, pool, flatten, embedding, layer_norm, cell, lstm, norm_2d, norm, *activations = unpickled("modules")["layers"]
    image, row = sj.tensor([[[[1.0, 2.0], [3.0, 4.0]]]]), np.array([[-1.0, 1.0]])
    assert (conv(image).item(), pool(image).item(), flatten(image).tolist()) == (5.5, 4, [[1, 2, 3, 4]])
    assert embedding(sj.tensor([1])).tolist() == [[0.5, 0.5]]
    assert_close(layer_norm(sj.tensor(row)), [[0.0, 1.0]], 1e-4)
    for each in norm_2d, norm:
        assert_close(each(image), 0.5 * (image.numpy() - 2.5) / np.sqrt(1.25) + 0.5, 1e-4)
    gate = scipy.special.expit(1.5)  # from one weight and two biases
    hidden = gate * np.tanh(gate * np.tanh(1.5))
    assert cell(sj.tensor([[1.0]]))[0].item() == pytest.approx(hidden)
    assert lstm(sj.tensor([[[1.0]]]))[0].item() == pytest.approx(hidden)
    logistic = scipy.special.expit(row)
    expected = [np.maximum(row, 0), row * logistic, logistic, np.log1p(np.exp(row)), scipy.special.log_softmax(row)]
    for activation, wanted in zip(activations, expected, strict=True):
        assert_close(activation(sj.tensor(row)), wanted)


def test_a_pickled_module_of_the_users_has_its_parameter_and_buffer():
    module = unpickled("modules")["plain"]
    assert module(sj.tensor(2.0)).item() == 12.5
    assert [name for name, _ in (*module.named_parameters(), *module.named_buffers())] == ["factor", "offset"]


@pytest.mark.parametrize("name", ["compiled_class", "compiled_instance"])
def test_a_pickled_compiled_module_compiles_again(name):
    assert value_and_derivatives(after_a_first_call(unpickled("modules")[name]), 2.0) == [12.5, 12, 6]


# Optimisers. Each had made two steps from (1, 1), so the third depends on its state.

CURVATURES = np.array([1.0, 4.0])


def sgd_after_three_steps():
    w, velocity = np.ones(2), 0
    for _ in range(3):
        velocity = 0.5 * velocity + CURVATURES * w
        w = w - 0.1 * velocity
    return w


def adam_after_three_steps(decay, amsgrad):
    w, mean, square, largest = np.ones(2), 0, 0, 0
    for step in (1, 2, 3):
        gradient = CURVATURES * w
        mean, square = 0.5 * mean + 0.5 * gradient, 0.75 * square + 0.25 * gradient**2
        largest = np.maximum(largest, square) if amsgrad else square
        w = w * (1 - 0.1 * decay) - 0.1 * mean / (1 - 0.5**step) / (np.sqrt(largest / (1 - 0.75**step)) + 1e-8)
    return w


def lbfgs_after_three_steps():
    steps = [-CURVATURES / CURVATURES.sum()]
    w = 1 + steps[0]
    for _ in range(2):
        change = CURVATURES * steps[-1]
        inverse = np.eye(2) * (steps[-1] @ change) / (change @ change)
        for s in steps:  # the BFGS update of the inverse Hessian
            y = CURVATURES * s
            projection = np.eye(2) - np.outer(s, y) / (s @ y)
            inverse = projection @ inverse @ projection.T + np.outer(s, s) / (s @ y)
        steps.append(-inverse @ (CURVATURES * w))
        w = w + steps[-1]
    return w


THIRD_STEPS = {
    "SGD": sgd_after_three_steps(),
    "Adam": adam_after_three_steps(0, amsgrad=True),
    "AdamW": adam_after_three_steps(0.25, amsgrad=False),
    "LBFGS": lbfgs_after_three_steps(),
}


@pytest.mark.parametrize("name", THIRD_STEPS)
def test_a_pickled_optimiser_goes_on(name):
    optimizer = unpickled("optimisers")[name]
    user.descend(optimizer, 1)
    assert_close(optimizer.param_groups[0]["params"][0], THIRD_STEPS[name])


def test_a_pickled_optimiser_compiles():
    optimizer = unpickled("optimisers")["Adam"]
    step = sj.compile(lambda: user.descend(optimizer, 1))
    step.graph_for()
    with hit(step):
        step()
    assert_close(optimizer.param_groups[0]["params"][0], THIRD_STEPS["Adam"])


@pytest.mark.parametrize("name", THIRD_STEPS)
def test_an_optimiser_goes_on_from_its_state_dict(name):
    w, state = unpickled("optimiser_state_dicts")[name]
    optimizer = getattr(optim, name)([w])
    optimizer.load_state_dict(state)
    user.descend(optimizer, 1)
    assert_close(w, THIRD_STEPS[name])


# Generators and compiled functions


def test_a_stored_generator_goes_on_with_numpys_stream():
    stored, restored = unpickled("generators"), sj.random.default_rng()
    restored.set_state(stored["state"])
    for generator in stored["generator"], restored:
        assert generator.normal(size=2).tolist() == np.random.default_rng(7).normal(size=5)[3:].tolist()


@pytest.mark.parametrize(
    ("name", "expected"), [("by_name", [16, 32, 48]), ("wrapped", [8, 12, 12]), ("method", [6, 6, 3])]
)
def test_a_pickled_compiled_function_compiles_again(name, expected):
    assert value_and_derivatives(after_a_first_call(unpickled("compiled_functions")[name]), 2.0) == expected


def test_a_pickled_compiled_function_keeps_its_options():
    stored = unpickled("compiled_functions")
    limited = after_a_first_call(stored["with_options"])
    assert value_and_derivatives(limited, 2.0, order=1) == [8, 12]
    assert "backend: numpy" in limited.jit_debug_info()
    with pytest.raises(RuntimeError, match="nderivs"):
        value_and_derivatives(limited, 2.0, order=2)
    assert stored["disabled"](leaf(2.0)).item() == 8
    assert "enabled=False" in stored["disabled"].jit_debug_info()


def test_a_compiled_function_that_was_pickled_by_a_script_is_found_in_that_script(monkeypatch):
    script = {"__name__": "__main__", "sj": sj}
    exec("@sj.compile\ndef defined_in_a_script(x):\n    return x**5", script)
    monkeypatch.setattr(sys.modules["__main__"], "defined_in_a_script", script["defined_in_a_script"], raising=False)
    assert value_and_derivatives(after_a_first_call(unpickled("compiled_in_a_script")), 2.0) == [32, 80, 160]
