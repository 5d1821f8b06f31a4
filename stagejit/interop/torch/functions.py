"""Keeps users' `autograd.Function`s as they were written.

Dynamo replaces one by a trace of its backward under `no_grad`, which silently loses the second derivative. So
the frame is traced again, with the class marked as one that Dynamo puts in the graph without looking inside.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import exc, trace_rules
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext

from stagejit.interop.torch.fallback import report


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _code(function: Any) -> Any:
    return getattr(function, "__code__", None)


def keep_functions_whole(module: torch.fx.GraphModule) -> None:
    """Returns only if Dynamo has looked inside none."""
    nodes = [node for each in module.modules() if isinstance(each, torch.fx.GraphModule) for node in each.graph.nodes]
    if not any(node.target is torch.ops.higher_order.autograd_function_apply for node in nodes):
        return
    traced = set(TracingContext.get().traced_code)
    classes = [
        cls
        for cls in _subclasses(torch.autograd.Function)
        if {_code(cls.forward), _code(cls.backward)} <= traced and not trace_rules.is_callable_allowed(cls)
    ]
    # Dynamo runs a marked class on fake tensors, which NumPy can't read.
    uses_numpy = any(type(node.target).__module__ == "torch._dynamo.utils" for node in nodes)
    if uses_numpy or not classes:
        report("a whole frame", "it calls an autograd.Function that Dynamo can't keep whole")
        raise exc.SkipFrame("stagejit keeps autograd.Functions differentiable")
    for cls in classes:
        torch.compiler.allow_in_graph(cls)
    InstructionTranslator.current_tx().speculation_log.clear()  # the next trace takes another path
    raise exc.TensorifyScalarRestartAnalysis  # the one restart that a back end may ask for
