"""`module.compile(backend="stagejit")`, which compiles a module in place."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from bridge_harness import assert_matches, leaf, native
from torch import nn

from stagejit.interop.torch import backend  # noqa: F401 (the first use, which fetches it, has a test of its own)

QUICK = {"backend": "stagejit", "options": {"backend": "numpy"}}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2, dtype=torch.float64))

    def forward(self, x):
        return (x @ self.weight).tanh()


def sequential():
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh()).double()


def test_a_module_of_pytorchs_own_is_compiled_with_its_hooks():
    model = sequential()
    model.register_forward_hook(lambda module, args, result: result * 2)
    model.compile(**QUICK)
    x = leaf(4, 2)
    with native():
        assert_matches(model(x), 2 * model[0](x).tanh())


def test_a_compiled_module_may_be_part_of_another():
    inner, x = sequential(), leaf(4, 2)
    outer = nn.Sequential(inner, nn.Softplus())
    expected = outer(x)
    inner.compile(**QUICK)
    with native():
        assert_matches(torch.compile(outer, fullgraph=True, **QUICK)(x), expected)


def test_a_recurrent_layer_that_dynamo_skips_is_logged_and_a_cell_is_compiled(caplog):
    nn.Sequential(nn.LSTM(2, 3)).compile(**QUICK)
    assert "LSTM runs in PyTorch" in caplog.text
    cell, x = nn.LSTMCell(2, 3).double(), leaf(4, 2)
    expected = cell(x)[0]
    cell.compile(**QUICK)
    with native():
        assert_matches(cell(x)[0], expected)


def test_a_copy_of_the_attributes_runs_with_its_own_parameters():
    """`higher` and `DataParallel` both make their modules so."""
    model, twin, x = Net(), Net(), leaf(4, 2)
    model.compile(**QUICK)
    vars(twin).update({name: value for name, value in vars(model).items() if name != "_parameters"})
    with native("a copy of a compiled Net"):
        for each in (model, twin, twin):
            assert_matches(each(x), (x @ each.weight).tanh())


def test_functional_calls_deep_copies_and_pickles_work():
    model, x, weight = Net(), leaf(4, 2), leaf(2, 2)
    model.compile(**QUICK)
    with native():
        assert_matches(torch.func.functional_call(model, {"weight": weight}, x), (x @ weight).tanh())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.weight.data.zero_()
        assert not twin(x).any()


@pytest.mark.skipif(not hasattr(torch.compiler, "set_default_backend"), reason="this PyTorch has no default to set")
def test_the_default_back_end_counts_as_named(request):
    model, x = sequential(), leaf(4, 2)
    request.addfinalizer(lambda: torch.compiler.set_default_backend(None))
    torch.compiler.set_default_backend("stagejit")
    model.compile(options={"backend": "numpy"})
    with native():
        assert_matches(model(x), model[0](x).tanh())


def test_another_back_end_gets_pytorchs_own_method():
    model = Net()
    model.compile(backend="eager")
    assert model._compiled_call_impl.__wrapped__ == model._call_impl


FIRST_USE = """
import sys, torch
assert "stagejit" not in sys.modules
model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh())
model.compile(backend="stagejit", options={"backend": "numpy"})
model(torch.ones(2))
assert vars(torch.nn.Module)["_compiled_call_impl"] is None
print(sys.modules["stagejit"].counters().native_calls)
"""


def test_the_call_that_first_names_the_back_end_compiles_too():
    finished = subprocess.run([sys.executable, "-c", FIRST_USE], capture_output=True, text=True)
    assert finished.stdout.strip() == "1", finished.stderr
