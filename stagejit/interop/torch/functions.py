"""Keeps users' `autograd.Function`s and nested regions as they were written.

Dynamo replaces a Function by a trace of its backward under `no_grad`, which silently loses the second derivative.
So the frame is traced again, with the class marked as one that Dynamo puts in the graph without looking inside.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from stagejit.interop.torch.fallback import LeftToPyTorchError, reason_of, report
from stagejit.verification.operands import reachable


def _graphs(module: GraphModule) -> list[GraphModule]:
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def _calls(node: Node, name: str) -> bool:
    return getattr(node.target, "__name__", None) == name


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _code(function: Any) -> Any:
    return getattr(function, "__code__", None)


def _reads_outer_tensor(cls: Any, traced: Collection[Any]) -> bool:
    """Whether `forward`, or a function that it calls, can reach a tensor that it wasn't passed."""
    names = [name for name in dir(cls) if name != "backward" and name not in dir(torch.autograd.Function)]
    values, seen = [cls.forward, *(getattr(cls, name) for name in names)], set()
    for value in values:  # which grows
        if isinstance(value, torch.Tensor | torch.nn.Module):
            return True
        if _code(value) in traced and _code(value) not in seen:
            seen.add(_code(value))
            values += [x for _, x in reachable(value, (), {})]
    return False


def keep_functions_whole(module: GraphModule) -> None:
    """Returns only if Dynamo has looked inside none."""
    nodes = [node for each in _graphs(module) for node in each.graph.nodes]
    if not any(_calls(node, "autograd_function_apply") for node in nodes):
        return
    try:
        restart = _mark_functions(nodes)
    except Exception as error:
        report("a whole frame", reason_of(error))
        raise torch._dynamo.exc.SkipFrame("stagejit keeps autograd.Functions differentiable") from None
    raise restart


def _mark_functions(nodes: list[Node]) -> Exception:
    """Gives the exception that makes Dynamo trace the frame again."""
    dynamo, traced = torch._dynamo, set(torch._guards.TracingContext.get().traced_code)
    classes = [
        cls
        for cls in _subclasses(torch.autograd.Function)
        if {_code(cls.forward), _code(cls.backward)} <= traced and not dynamo.trace_rules.is_callable_allowed(cls)
    ]
    # Dynamo runs a marked class on fake tensors, which mix with neither NumPy nor real tensors.
    uses_numpy = any(type(node.target).__module__ == "torch._dynamo.utils" for node in nodes)
    if uses_numpy or not classes or any(_reads_outer_tensor(cls, traced) for cls in classes):
        raise LeftToPyTorchError("it calls an autograd.Function that Dynamo can't keep whole")
    restart = dynamo.exc.TensorifyScalarRestartAnalysis()  # the one restart that a back end may ask for
    dynamo.symbolic_convert.InstructionTranslator.current_tx().speculation_log.clear()  # it will take another path
    for cls in classes:
        torch.compiler.allow_in_graph(cls)
    return restart


def nested_compile_region(body: Callable[..., Any], _name: str, *operands: Any) -> Any:
    return body(*operands)


def call_regions_plainly(module: GraphModule) -> None:
    """PyTorch's operator for `torch.compiler.nested_compile_region` has a backward only under AOTAutograd."""
    for each in _graphs(module):
        for node in [node for node in each.graph.nodes if _calls(node, "invoke_subgraph")]:
            node.target = nested_compile_region
            each.recompile()
