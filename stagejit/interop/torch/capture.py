"""Runs each node of Dynamo's graph on fake tensors, and records the ATen operators that autograd sees for it.

These are the operators for which PyTorch has derivative formulas. Decomposing them further would preserve their values,
but not always their derivatives. A node that can't be translated keeps its place in Dynamo's graph, and so runs
exactly as it would eagerly.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stagejit.interop.torch.fallback import LeftToPyTorchError
from stagejit.interop.torch.layouts import eager_orders, empty_in_order, memory_order
from stagejit.interop.torch.operators import DECOMPOSITIONS, LOWERINGS, VIEWS
from stagejit.interop.torch.operators.table import dtype_problem
from stagejit.interop.torch.records import (
    CPU,
    SYMBOLIC,
    Call,
    CapturedNode,
    Ref,
    name_of,
    refs_in,
    symbols_of,
    uses_transforms,
)

aten = torch.ops.aten

_PURE_MODULES = {"torch", "torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft", "torch._tensor"}
_PURE_MODULES |= {"torch.functional", "torch.nn.functional", "_operator", "math", "builtins"}
_EFFECTS = ("requires_grad_", "retain_grad", "detach_", "backward", "setattr", "register_hook", "share_memory_")
# Their results share memory, but autograd doesn't know them as views. Until a write, that makes no difference.
_UNSAFE_SPLITS = (aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
_SIZE_QUERIES = ("size", "numel", "nelement", "sym_size", "sym_numel", "len")


def _problem(tensor: torch.Tensor) -> str | None:
    """The reason, if no stage can take or return this tensor."""
    if type(tensor) is not FakeTensor or tensor.is_nested or tensor.layout != torch.strided:
        return "a tensor is not a plain dense one"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"the device {tensor.device.type} is not supported"
    return dtype_problem(tensor)


def makes_new_tensors(op: Any) -> bool:
    return op not in (aten._unsafe_view.default, *_UNSAFE_SPLITS) and not any(x.alias_info for x in op._schema.returns)


def with_eager_strides(result: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Replaces each fake result whose strides differ from those that the real kernel gives."""
    tensors = [x for x in tree_leaves(result) if x is not None]
    if all(x.ndim < 2 for x in tensors) or len(orders := eager_orders(op, args, kwargs) or ()) != len(tensors):
        return result
    differs = [len(order) == x.ndim and order != memory_order(x.shape, x.stride()) for x, order in zip(tensors, orders)]
    corrected = iter([empty_in_order(x, o) if d else x for x, o, d in zip(tensors, orders, differs)])
    return tree_map_only(torch.Tensor, lambda _: next(corrected), result)


class _Recorder(TorchDispatchMode):
    """Adds each operator that reaches the dispatcher to the calls of `current`, the node that is being run."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.current: Any = None
        self._refs: dict[int, tuple[Ref, torch.Tensor]] = {}
        self._storages: list[Any] = []  # they are kept alive, since their addresses identify them
        self._unsafely_split: set[int] = set()  # the storages that `unsafe_split` has shared
        self.saved: list[tuple[torch.Tensor, int]] = []  # what autograd saved, each with its version at that time

    def ref(self, tensor: torch.Tensor, is_new: bool = False) -> Ref:
        if is_new or id(tensor) not in self._refs:
            is_dense = tensor.layout == torch.strided and not tensor.is_nested
            self._storages.append(tensor.untyped_storage() if is_dense else tensor)
            shape, strides = (tuple(tensor.shape), tensor.stride()) if is_dense else ((), ())
            ref = Ref(tensor.dtype, shape, strides, self._storages[-1]._cdata, tensor.device, _problem(tensor))
            self._refs[id(tensor)] = ref, tensor
        return self._refs[id(tensor)][0]

    def refs(self, value: Any) -> Any:
        return tree_map_only(torch.Tensor, self.ref, value)

    def flags(self, value: Any) -> dict[Ref, bool]:
        """The tensors in `value`, and whether each requires grad."""
        return {self.ref(x): x.requires_grad for x in tree_leaves(value) if isinstance(x, torch.Tensor)}

    def note_saved(self, tensor: torch.Tensor) -> torch.Tensor:
        self.current.saves.add(self.ref(tensor).storage)
        self.saved.append((tensor, 0 if tensor.is_inference() else tensor._version))
        return tensor

    def refuse(self, reason: str) -> None:
        if self.current.reason is None:
            self.current.reason = reason

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if op.namespace == "prim" or op.__name__.startswith(("sym_", "is_")):
            return op(*args, **kwargs)
        if self.current.reason is None and (result := self._decomposed(op, args, kwargs)) is not NotImplemented:
            return self._as_own_tensor(result, op, args, kwargs) if op in DECOMPOSITIONS else result
        if op is aten.convolution.default:  # our graph depends on its geometry, and `int` makes Dynamo guard that
            list(map(int, tree_leaves([*args[1].shape[2:], *args[3:]])))
        if op is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            given = args, kwargs  # a tensor literal keeps its real data, which becomes a constant
        else:
            given = self.refs((args, kwargs))
        result = op(*args, **kwargs)
        if op in LOWERINGS and makes_new_tensors(op) and not any(ref.problem for ref in refs_in(given)):
            result = with_eager_strides(result, op, args, kwargs)
        if op is aten.detach.default and given[0][0] not in self.current.operands and not args[0].requires_grad:
            # PyTorch detaches a new tensor on its way to Python. That is the same tensor, and no gradient stop.
            self._refs[id(result)] = given[0][0], result
            return result
        reshapes = torch.Tag.inplace_view in op.tags
        if reshapes:
            self.ref(result, is_new=True)
        call = Call(op, *given, self.refs(result), torch.is_grad_enabled())
        is_unsafe_view = op in _UNSAFE_SPLITS and call.args[0] in self.current.operands
        if is_unsafe_view:
            self._unsafely_split.add(call.args[0].storage)
        if op in VIEWS or is_unsafe_view:
            for ref in refs_in(call.result):
                ref.view_of = call
        self._check(call, reshapes)
        self.current.calls.append(call)
        return result

    def _decomposed(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the operator's decomposition if it should be decomposed, and otherwise returns `NotImplemented`.

        Autograd normally decomposes composite operators before we see them. One gets here only where autograd is
        skipped: in inference mode, or inside a decomposition.
        """
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
        is_composite = has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
        decomposition = DECOMPOSITIONS.get(op, op.decompose if is_composite else None)
        with self:
            return decomposition(*args, **kwargs) if decomposition else NotImplemented

    def _as_own_tensor(self, result: torch.Tensor, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Copies the result of a decomposition, which may be a view where the operator returns a new tensor."""
        (order,) = eager_orders(op, args, kwargs) or [list(range(result.ndim))]
        own = empty_in_order(result, order)
        self.current.calls.append(
            Call(aten.clone.default, (self.ref(result),), {}, self.ref(own), torch.is_grad_enabled())
        )
        return own

    def _check(self, call: Call, reshapes: bool) -> None:
        """Leaves the node to PyTorch if this call has an effect that a stage can't reproduce."""
        # Autograd doesn't track a change of shape in place, so we accept one only on the node's own temporaries.
        if reshapes and call.args[0] in self.current.operands:
            self.refuse(f"{call.op} is not supported")
        for written in refs_in(call.args[0]) if call.is_inplace else ():
            if written.storage in self._unsafely_split:
                self.refuse("it writes to memory that unsafe_split has shared")
            while written.view_of:
                if written.view_of.op is aten.detach.default:  # it would get a history that its base doesn't have
                    self.refuse("it writes to a detached tensor")
                written = written.view_of.args[0]
        if call.grad_enabled and not self.current.grad_enabled:
            self.refuse("it changes the grad mode")


def _is_pure(node: Node) -> bool:
    """Whether the dispatcher sees everything that the node does."""
    if name_of(node) in _EFFECTS:
        return False
    if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(node.target).startswith("aten.")
    return node.op == "call_method" or getattr(node.target, "__module__", None) in _PURE_MODULES


def _mixes_devices(each: CapturedNode) -> bool:
    """Whether the node uses several devices in a way that a stage can't.

    A stage on a GPU can read tensors on the CPU, but the engine moves a gradient back there only for a scalar.
    """
    if each.device is None:
        return False
    elsewhere = {ref: requires_grad for ref, requires_grad in each.operands.items() if ref.device != each.device}
    is_unreadable = any(ref.device != CPU or (requires_grad and ref.shape) for ref, requires_grad in elsewhere.items())
    return is_unreadable or any(ref.device != each.device for ref in each.results)


def _is_number(value: Any) -> bool:
    return isinstance(value, (*SYMBOLIC, int, float, torch.Size))


def _stand_in(example: Any, requires_grad: bool) -> Any:
    """A new fake tensor like `example`. Dynamo's own can't be used: it is in its state at the end of the graph."""
    if not isinstance(example, torch.Tensor) or example.layout != torch.strided or example.is_nested:
        return example
    fake = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)
    if not requires_grad:
        return fake
    with torch.inference_mode(False), torch.enable_grad():
        return _Intermediate.apply(fake.requires_grad_())


class _Intermediate(torch.autograd.Function):
    """Returns a tensor with the same strides that requires grad but is not a leaf, and so may be written to."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class _Capture(Interpreter):
    """Runs the graph on fake tensors, and makes a `CapturedNode` of each node."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self._given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
        self.recorder = _Recorder()
        self.captured: list[CapturedNode] = []
        self.binders: dict[Any, Node] = {}  # for each symbol, a node whose value it is

    def run_node(self, node: Node) -> Any:
        recorder, example = self.recorder, node.meta.get("example_value")
        operands = recorder.flags([self.env[x] for x in node.all_input_nodes])
        each = recorder.current = CapturedNode(node, torch.is_grad_enabled(), operands)
        self.captured.append(each)
        if _is_number(example):
            value = example
            self._place_number(each, value)
        elif node.op in ("placeholder", "get_attr"):
            given = self._given[node] if node in self._given else super().run_node(node)
            is_tensor, each.reason = isinstance(given, torch.Tensor), ""
            value = _stand_in(given if example is None else example, given.requires_grad) if is_tensor else given
        elif node.op == "output":
            value, each.reason = None, ""
        else:
            value = self._run_operator(each, example)
        each.value, each.results = recorder.refs(value), recorder.flags(value)
        if _mixes_devices(each):
            recorder.refuse("it moves data between devices")
        return value

    def leave_modes(self) -> None:
        """Exits the modes that a failed run is still in.

        If autocast were left open, it would never clear its cache, and so never cast a changed weight again.
        """
        for node in self.graph.nodes:
            if node not in self.env and name_of(node).startswith("_exit_") and node.args[0] in self.env:
                node.target(self.env[node.args[0]])

    def _place_number(self, each: CapturedNode, value: Any) -> None:
        """Handles a node whose value is a number or a shape.

        If earlier symbols determine the value, the node is compiled as a formula, and reads no tensor. Otherwise
        PyTorch runs it, and if its value is a symbol, later segments read that symbol from it.
        """
        node = each.node
        is_formula = _is_pure(node) and (not each.operands or each.name.partition(".")[0] in _SIZE_QUERIES)
        if node.op != "placeholder" and is_formula and symbols_of(value) <= self.binders.keys():
            each.operands = {}
            return
        each.reason = ""
        if isinstance(value, SYMBOLIC) and value.node.expr.is_Symbol:
            self.binders.setdefault(value.node.expr, node)

    def _run_operator(self, each: CapturedNode, example: Any) -> Any:
        node, recorder = each.node, self.recorder
        if not _is_pure(node):
            each.reason = "it is not an ATen operator"
        # The Python dispatcher would decompose `hardshrink` and `softshrink`, and so lose their derivative formulas. It
        # would also turn dropout into an operator that eager code doesn't run on the CPU.
        dispatcher = no_python_dispatcher() if each.name.endswith(("shrink", "dropout")) else nullcontext()
        with dispatcher, recorder, torch.autograd.graph.saved_tensors_hooks(recorder.note_saved, lambda x: x):
            value = super().run_node(node)
        tensors = [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]
        if not tensors and all(call.op.__name__.startswith("_assert") for call in each.calls):
            each.reason = ""  # such as a change of mode, or an assertion
        elif not all(x is None or isinstance(x, torch.Tensor) for x in tree_leaves(value)):
            recorder.refuse("it returns more than tensors")
        elif set(free_unbacked_symbols(tensors)) - symbols_of(list(each.operands)) - self.binders.keys():
            each.reason = "the size of its result depends on data"
            return tree_map_only(torch.Tensor, lambda x: _stand_in(x, x.requires_grad), example)
        return value


def capture(module: GraphModule, inputs: Sequence[Any]) -> tuple[list[CapturedNode], dict[Any, Node]]:
    """Returns a record of each node, and for each of Dynamo's symbols a node whose value it is."""
    for x in inputs:
        if isinstance(x, torch.Tensor) and type(x) not in (torch.Tensor, torch.nn.Parameter):
            raise LeftToPyTorchError(f"an input is a {type(x).__name__}")
    if torch._C._are_functorch_transforms_active():
        raise LeftToPyTorchError("it is called inside a torch.func transform")
    if uses_transforms(module.graph.nodes):
        raise LeftToPyTorchError("it uses torch.func or forward mode")
    examples = [x for node in module.graph.nodes for x in tree_leaves(node.meta.get("example_value"))]
    mode = torch._guards.TracingContext.get().fake_mode
    interpreter = _Capture(module, inputs)
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        stack.enter_context(mode)
        stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        if any(free_symbols(x) for x in examples if isinstance(x, torch.SymInt)):
            stack.enter_context(enable_python_dispatcher())  # composites in C++ would make the sizes constant
        stack.callback(interpreter.leave_modes)
        interpreter.run(*inputs)
    if any(not x.is_inference() and x._version != version for x, version in interpreter.recorder.saved):
        raise LeftToPyTorchError("it writes to a tensor that the backward pass needs, which PyTorch will report")
    return interpreter.captured, interpreter.binders
