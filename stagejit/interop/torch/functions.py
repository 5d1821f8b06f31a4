"""Keeps users' `autograd.Function`s and nested regions differentiable to any order.

Dynamo replaces a Function's backward by a trace of it under `no_grad`, which silently loses the second derivative.
Where Dynamo believes that no input requires grad, as for the argument of `torch.func.grad`, it keeps only the forward.
So the frame is traced again, with the class marked as one that Dynamo puts in the graph *whole*, without looking
inside. The mark is removed as soon as that frame is compiled, so other back ends never see it.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from types import CodeType, MethodType
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from stagejit.holders import closure_variables
from stagejit.interop.torch.fallback import LeftToPyTorchError, reason_of
from stagejit.interop.torch.records import uses_transforms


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


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _reads_outer_tensor(cls: Any, traced: Collection[Any]) -> bool:
    """Whether `forward`, or a function that it calls, names a tensor that it wasn't passed."""
    values, seen, names = [cls.forward], set[int](), set[str]()
    for value in values:  # the list grows as the search goes on
        if isinstance(value, torch.Tensor | torch.nn.Module):
            return True
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, staticmethod | classmethod | MethodType):
            values.append(value.__func__)
        elif not inspect.isfunction(value):
            values += tree_leaves([value, *(inspect.getattr_static(value, name, None) for name in names)])
        elif value.__code__ in traced:
            names |= (own := _names(value.__code__))
            values += [*map(value.__globals__.get, own), *closure_variables(value).values()]
            values.append(value.__defaults__)
    return False


def keep_functions_whole(module: GraphModule) -> str | None:
    """Makes Dynamo trace the frame again, by raising, if it has looked inside a Function that a gradient could reach.

    It returns None if the graph is fine as it is, and the reason if tracing again would not help.
    """
    nodes = [node for each in _graphs(module) for node in each.graph.nodes]
    has_traced_backward = any(_calls(node, "autograd_function_apply") for node in nodes)
    if not has_traced_backward and not _may_be_differentiated(nodes):
        return None
    try:
        traced = _traced_code()
        classes = _traced_functions(traced)
        if not classes and not has_traced_backward:
            return None
        restart = _mark_functions(classes, nodes, traced)
    except Exception as error:
        return reason_of(error)
    raise restart


def _may_be_differentiated(nodes: list[Node]) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in nodes if node.op != "placeholder"])
    return uses_transforms(nodes) or any(isinstance(x, torch.Tensor) and x.requires_grad for x in values)


def _traced_code() -> set[CodeType]:
    """The code that Dynamo followed calls into. The frame itself is left out, since it may be a Function's forward."""
    frame = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return set(torch._guards.TracingContext.get().traced_code) - {frame.f_code}


def _traced_functions(traced: Collection[CodeType]) -> list[Any]:
    is_marked = torch._dynamo.trace_rules.is_callable_allowed
    return [cls for cls in _subclasses(torch.autograd.Function) if _code(cls.forward) in traced and not is_marked(cls)]


def _mark_functions(classes: list[Any], nodes: list[Node], traced: Collection[CodeType]) -> Exception:
    """Marks the classes, and returns the exception that makes Dynamo trace the frame again."""
    dynamo = torch._dynamo
    # Dynamo runs a marked class on fake tensors, which mix with neither NumPy nor real tensors.
    uses_numpy = any(type(node.target).__module__ == "torch._dynamo.utils" for node in nodes)
    if uses_numpy or not classes or any(_reads_outer_tensor(cls, traced) for cls in classes):
        raise LeftToPyTorchError("it calls an autograd.Function that Dynamo can't keep whole")
    restart = dynamo.exc.TensorifyScalarRestartAnalysis()  # the only restart that a back end may ask for
    # The log holds the choices of this trace, and the next one takes another path.
    dynamo.symbolic_convert.InstructionTranslator.current_tx().speculation_log.clear()
    _mark_until_compiled(classes)
    return restart


def _mark_until_compiled(classes: list[Any]) -> None:
    """Does what `torch.compiler.allow_in_graph` does, until Dynamo has compiled the frame or has failed to.

    The marks belong to the whole process, but Dynamo compiles under a lock, so no other thread reads them meanwhile.
    """
    marks, callbacks = torch._dynamo.trace_rules._allowed_callable_ids, torch._dynamo.callback_handler

    def unmark(_details: Any) -> None:
        for cls in classes:
            marks.remove(id(cls))
        # Dynamo is looping over the list, so removing an item in place would make it skip the next callback.
        callbacks.end_callbacks = [each for each in callbacks.end_callbacks if each is not unmark]

    callbacks.register_end_callback(unmark)
    for cls in classes:
        marks.add(id(cls))


def nested_compile_region(body: Callable[..., Any], _name: str, *operands: Any) -> Any:
    return body(*operands)


def call_regions_plainly(module: GraphModule) -> None:
    """Makes each `nested_compile_region` a plain call. Only AOTAutograd gives its operator a backward."""
    for each in _graphs(module):
        for node in [node for node in each.graph.nodes if _calls(node, "invoke_subgraph")]:
            node.target = nested_compile_region
            each.recompile()
