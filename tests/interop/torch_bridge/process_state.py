"""Scenarios for a fresh process. The one named on the command line prints what the back end changed for other code."""

import json
import sys
from contextlib import nullcontext, suppress
from unittest.mock import patch

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch import nn
from torch._decomp import decomposition_table
from torch._dynamo import trace_rules
from torch._dynamo.testing import CompileCounterWithBackend

OURS = {"backend": "stagejit", "options": {"backend": "numpy"}}
SCALE = torch.tensor([2.0, 3.0])


class Cube(torch.autograd.Function):
    """The back end has Dynamo keep this one whole."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


class Scaled(torch.autograd.Function):
    """It reads a global tensor, so the back end runs its caller eagerly."""

    @staticmethod
    def forward(ctx, x):
        return x * SCALE

    @staticmethod
    def backward(ctx, g):
        return g * SCALE


class ScaledLayer(nn.Module):
    def forward(self, x):
        return Scaled.apply(x)


def with_cube(x):
    return Cube.apply(x.sin()).cos()


def with_scaled(x):
    return Scaled.apply(x.sin()).cos()


def with_modes_and_a_break(x):
    with torch.no_grad(), torch.autocast("cpu"):
        y = x.exp()
    torch._dynamo.graph_break()
    return x.tanh() * y


def sequential():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh())


def programs():
    return [with_cube, with_scaled, with_modes_and_a_break, sequential(), nn.Sequential(ScaledLayer(), nn.Tanh())]


def leaf():
    return torch.ones(2, requires_grad=True)


def graphs_of_other_back_ends():
    """The operators of each graph that "eager" and "aot_eager" are given."""
    found = []
    for name in ("eager", "aot_eager"):
        counter = CompileCounterWithBackend(name)
        for program in programs():
            torch.compile(program, backend=counter)(leaf())
        for module in (sequential(), ScaledLayer()):
            module.compile(backend=counter)
            module(leaf())
        found += [[str(getattr(x.target, "__name__", x.op)) for x in each.graph.nodes] for each in counter.graphs]
    return found


def snapshot():
    state = {}
    for config in (torch._dynamo.config, torch._inductor.config, torch._functorch.config):
        state |= {f"{config.__name__}.{key}": repr(value) for key, value in config.get_config_copy().items()}
    classes = [nn.Module, nn.Sequential, torch.Tensor, torch.autograd.Function, Cube, Scaled, Cube._backward_cls]
    for owner in [torch, torch.autograd, torch.compiler, torch._dynamo, torch._dynamo.eval_frame, *classes]:
        # A module's other attributes include counters, and the submodules that have been imported so far.
        names = [name for name, value in vars(owner).items() if owner in classes or callable(value)]
        state |= {f"{owner.__name__}.{name}": vars(owner)[name] for name in names}
    for name in ("_allowed_callable_ids", "_disallowed_callable_ids", "_nonstrict_trace_callable_ids"):
        state[name] = set(getattr(trace_rules, name)())
    callbacks = torch._dynamo.callback_handler
    return state | {
        "inlined modules": set(trace_rules.MOD_INLINELIST),
        "skipped folders": list(trace_rules.SKIP_DIRS),
        "callbacks": [*callbacks.start_callbacks, *callbacks.end_callbacks],
        "decompositions": dict(decomposition_table),
        "stance": torch._dynamo.eval_frame._stance.stance,
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_dtype()),
        "mode stacks": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "saved tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "fused attention": torch.backends.cuda.flash_sdp_enabled(),
    }


def changed_since(before):
    now = snapshot()
    return sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))


def full_use():
    found = {"graphs before": graphs_of_other_back_ends()}
    torch.compiler.reset()
    before = snapshot()

    import stagejit as sj

    sj.verify(lambda x: x.sin(), leaf())
    found["changed by verify"] = changed_since(before)

    compiled, calls = [torch.compile(program, **OURS) for program in programs()], sj.counters().native_calls
    (module := sequential()).compile(**OURS)
    generator = torch.get_rng_state()
    for program in [*compiled, module]:
        (slope,) = torch.autograd.grad(program(x := leaf()).sum(), x, create_graph=True)
        torch.autograd.grad(slope.sum(), x)
    assert sj.counters().native_calls > calls and torch.equal(generator, torch.get_rng_state())

    found["changed by use"] = changed_since(before)
    with torch._dynamo.config.patch(recompile_limit=32):  # Dynamo counts the graphs of all back ends together
        found["graphs after use"] = graphs_of_other_back_ends()
    torch.compiler.reset()
    found["changed after reset"] = changed_since(before)
    found["graphs after reset"] = graphs_of_other_back_ends()
    return found


def first_named_by_module_compile(is_interrupted=False):
    torch.compile(with_cube, backend="eager")(leaf())  # Dynamo's own first use patches PyTorch
    before = snapshot()
    interruption = patch("torch._dynamo.eval_frame._optimize", side_effect=KeyboardInterrupt)
    with suppress(KeyboardInterrupt), interruption if is_interrupted else nullcontext():
        sequential().compile(**OURS)
    return changed_since(before)


def first_named_by_an_interrupted_call():
    return first_named_by_module_compile(is_interrupted=True)


if __name__ == "__main__":
    assert "stagejit" not in sys.modules
    print(json.dumps(globals()[sys.argv[1]]()))
