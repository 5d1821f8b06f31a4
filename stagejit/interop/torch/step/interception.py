"""Records what the dispatcher doesn't see: backward passes as a whole, `.grad`, and reads of a tensor's memory."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from types import CodeType, FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from stagejit.closure.captured.libraries import package_of
from stagejit.interop.torch.fallback import LeftToPyTorchError, reason_of
from stagejit.interop.torch.records import Ref
from stagejit.interop.torch.step.events import Backward, Gradient, leaves_of, tracking_of
from stagejit.interop.torch.step.recorder import Recorder, unprofiled, users_frame, users_line
from stagejit.interop.torch.step.returned import Count, is_only_returned

_is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor

_REFUSED = {
    **dict.fromkeys(["numpy", "__array__", "__dlpack__"], "it hands a tensor's data to NumPy or another library"),
    **dict.fromkeys(["data_ptr", "untyped_storage", "storage", "_typed_storage"], "it reaches a tensor's memory"),
    **dict.fromkeys(["__repr__", "__format__"], "it makes text of a tensor; return the tensor, and print it outside"),
    **dict.fromkeys(["__reduce_ex__", "__deepcopy__"], "it pickles or deep-copies a tensor; use clone()"),
    **dict.fromkeys(["apply_", "map_", "map2_"], "it applies a Python function to a tensor's elements"),
    **dict.fromkeys(["share_memory_", "data.__set__"], "it replaces a tensor's memory; write to it with copy_()"),
    "_version.__get__": "it reads a tensor's version counter",
}
_HOOKING = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")
_READING = ("item", "tolist", "__float__", "__int__", "__bool__", "__index__", "__complex__", "is_nonzero")
_FROM_SEQUENCES = ("tensor", "as_tensor", "asarray", "new_tensor", "new")
# These read the memory of their integer operands in C++, before any operator reaches the dispatcher.
_READING_INTEGERS = ("tensor_split", "ctc_loss", "lstm", "gru", "rnn_tanh", "rnn_relu", "_pad_packed_sequence")
_BUILT_IN_NODE = re.compile(r"\w+Backward\d+|AccumulateGrad|CopySlices|CopyBackwards")
_ENGINE = torch.autograd.graph._engine_run_backward.__code__
_ZERO_GRADS = {inspect.unwrap(kind.zero_grad).__code__ for kind in (torch.optim.Optimizer, torch.nn.Module)}


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return f"{function.__self__.__name__}.{name}" if name in ("__get__", "__set__", "__delete__") else name


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while _is_wrapper(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def _is_under_users_code(frame: FrameType | None) -> bool:
    """Whether the backward pass has called code that isn't PyTorch's, on the way to this frame."""
    while frame is not None and frame.f_code is not _ENGINE:
        if package_of(frame.f_globals.get("__name__")) not in ("torch", "stagejit", "contextlib"):
            return True
        frame = frame.f_back
    return False


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, torch.Tensor) else list(value)


def nodes_behind(outputs: Iterable[torch.Tensor], seen: dict[Any, None]) -> Iterator[Any]:
    """The nodes of PyTorch's tape that these tensors depend on, apart from those already `seen`."""
    pending = [x.grad_fn for x in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            yield node
            pending += [following for following, _ in node.next_functions]


class Interception(TorchFunctionMode):
    """`code` is that of the step itself, whose `return` may hand on a number without looking at it."""

    def __init__(self, recorder: Recorder, code: CodeType | None) -> None:
        super().__init__()
        self._recorder, self._code = recorder, code
        self._checked_nodes: dict[Any, None] = {}
        self.spent_nodes: dict[Any, None] = {}  # those behind the outputs of a pass that didn't retain its graph
        self.numbers: list[tuple[float, Ref]] = []  # each such number, and the tensor that it came from

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, self._recorder
        if not recorder.is_recording:
            return function(*args, **kwargs)
        name, caller = _name_of(function), sys._getframe(1)
        # Only a symbolic size brings `sym_float` here, and only a real tensor brings `.device`.
        if torch._C._current_graph_task_id() == -1 and not (name.startswith("sym_") or name.endswith(".__get__")):
            with unprofiled():
                recorder.guide.note_call(users_frame(), (args, kwargs))
        if function in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            return self._backward(function, types, args, kwargs)
        if name in ("item", "__float__") and self._is_result(args[0], name, caller):
            return self._number(args[0], function)
        with unprofiled():
            recorder.attempt(self._before, name, args, kwargs, caller)
        result = function(*args, **kwargs)
        if name == "data.__get__":
            self._recorder.attempt(lambda: recorder.unversioned.add(recorder.ref(_unwrapped(result))))
        elif name in _HOOKING or (name == "grad_fn.__get__" and result is not None):
            recorder.needs_engine("it may put a hook on a gradient")
        return result

    def _before(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> None:
        recorder = self._recorder
        if recorder.is_rehearsal and name.endswith("shrink"):
            # On symbolic sizes PyTorch decomposes `hardshrink` and `softshrink`, and loses their derivative formulas.
            raise LeftToPyTorchError(f"it calls {name}")
        if torch._C._current_graph_task_id() != -1 and _is_under_users_code(caller):
            recorder.needs_engine("a backward pass runs Python code")  # only this shows a hook on a node of the tape
        if name in _REFUSED:
            raise LeftToPyTorchError(_REFUSED[name])
        # Any call may read a tensor's shape or flags, or change them, so the tensor is described before it.
        tensors = [*map(_unwrapped, leaves_of((args, kwargs), torch.Tensor))]
        tensors = [x for x in tensors if not (x.is_meta or torch._C._functorch.is_legacy_batchedtensor(x))]
        for tensor in tensors:
            recorder.ref(tensor)
        if name.startswith("grad.") and not _is_wrapper(args[0]):
            is_clearing = caller.f_code in _ZERO_GRADS and caller.f_locals["set_to_none"]
            is_read = name == "grad.__get__" and not is_clearing
            (recorder.note_grad_read if is_read else recorder.note_grad_set)(args[0])
        elif name in ("storage_offset", "_base.__get__", "_is_view"):
            recorder.pin_offset(tensors[0])
        elif name == "tolist":
            self._check_values(tensors)
        elif name in _FROM_SEQUENCES or name in ("__getitem__", "__setitem__"):
            # A sequence of tensors is converted with the dispatch modes turned off.
            is_index = name not in _FROM_SEQUENCES and type(args[1]) is tuple
            parts = [*args[1]] if is_index else [*args, *kwargs.values()]
            self._check_values(leaves_of([x for x in parts if isinstance(x, list | tuple)], torch.Tensor))
        elif name in _READING_INTEGERS:
            self._check_values(x for x in tensors if not x.is_floating_point())
        elif name in _READING and not _dispatches_to_python():
            self._check_values(tensors)

    def _check_values(self, tensors: Iterable[torch.Tensor]) -> None:
        with _disable_current_modes(), torch._C._DisableFuncTorch():
            for tensor in tensors:
                self._recorder.check_value(_unwrapped(tensor))

    def _is_result(self, tensor: torch.Tensor, name: str, caller: FrameType) -> bool:
        is_number = tensor.is_floating_point() or (name == "item" and tensor.dtype in (torch.int32, torch.int64))
        return is_number and not _is_wrapper(tensor) and caller.f_code is self._code and is_only_returned(caller)

    def _number(self, tensor: torch.Tensor, read: Callable[..., float]) -> float:
        copy = tensor.detach().clone()  # since the step may write to the tensor before it returns
        with _disable_current_modes():
            if copy.is_floating_point():
                number = float("nan") if self._recorder.is_rehearsal else read(copy)
            else:
                number = Count(0 if self._recorder.is_rehearsal else read(copy))
        self._recorder.attempt(lambda: self.numbers.append((number, self._recorder.ref(copy))))
        return number

    # Backward passes

    def _backward(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if not hasattr(torch.overrides, "redispatch_function"):
            recorder.refuse("this version of PyTorch can't show what a backward pass runs")
            return function(*args, **kwargs)
        recorder.has_passes = True
        is_method = function is torch.Tensor.backward  # which calls `torch.autograd.backward`
        finish = None if is_method else self._recorder.attempt(self._start_pass, function, args, kwargs)
        recorder.open_passes += not is_method
        try:
            # Hooks and `autograd.Function`s run Python inside the pass, which must be seen too.
            with self, nullcontext() if recorder.passes_need_watching else unprofiled():
                result = torch.overrides.redispatch_function(function, types, args, kwargs)
        except Exception as error:
            recorder.refuse(f"a backward pass raised {reason_of(error)}")
            raise
        finally:
            recorder.open_passes -= not is_method
        if finish:
            self._recorder.attempt(finish, result)
        return result

    def check_nodes(self, outputs: Iterable[torch.Tensor]) -> None:
        """Our rules stand in only for PyTorch's own derivative formulas."""
        externals = self._recorder.recording.externals.values()
        self._checked_nodes |= dict.fromkeys(x.tensor.grad_fn for x in externals)  # what lies behind isn't the step's
        for node in nodes_behind(outputs, self._checked_nodes):
            if isinstance(node, BackwardCFunction) or not _BUILT_IN_NODE.fullmatch(type(node).__name__):
                self._recorder.needs_engine(f"it goes through {type(node).__name__}")

    def _start_pass(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        """Notes what the pass will use, and gives the function that adds its event once it has run."""
        recorder, accumulates = self._recorder, function is torch.autograd.backward
        outputs, create_graph = _as_list(args[0]), bool(kwargs.get("create_graph"))
        given = _as_list(kwargs.get("grad_tensors" if accumulates else "grad_outputs")) or [None] * len(outputs)
        targets = _as_list(kwargs.get("inputs") if accumulates else args[1])
        everything = [x for x in (*outputs, *given, *targets) if x is not None]
        if not all(isinstance(x, torch.Tensor) for x in everything):
            raise LeftToPyTorchError("it gives a backward pass something other than tensors")
        if any(map(_is_wrapper, everything)) and not accumulates:
            recorder.needs_engine("it uses torch.func")
            return None
        self.check_nodes(outputs)
        retains = create_graph if kwargs.get("retain_graph") is None else kwargs["retain_graph"]
        if not retains:
            list(nodes_behind(outputs, self.spent_nodes))
        if accumulates:
            leaves = [node.variable for node in nodes_behind(outputs, {}) if type(node).__name__ == "AccumulateGrad"]
            targets = list({id(x): x for x in targets or [*leaves, *(x for x in outputs if x.is_leaf)]}.values())
            for target in targets:
                recorder.note_grad_read(target)
        is_unusual = kwargs.get("is_grads_batched") or recorder.open_passes or (accumulates and create_graph)
        if (
            is_unusual
            or torch._C._are_functorch_transforms_active()
            or (accumulates and not all(x.is_leaf for x in targets))
        ):
            recorder.needs_engine("it runs a batched, a nested or an accumulating pass of higher order")
            return None
        if recorder.wrote_unversioned:
            recorder.needs_engine("it writes to .data before a backward pass")
        tracking = {recorder.ref(x): tracking_of(x) for x in (*everything, *targets)}
        before = [None if x.grad is None else (x.grad, x.grad._version) for x in targets] if accumulates else []

        def finish(results: Any) -> None:
            gradients = []
            for at, target in enumerate(targets):
                result, old = (target.grad, before[at]) if accumulates else (results[at], None)
                if old is not None and old[0] is not result:
                    recorder.needs_engine("a backward pass replaces a .grad")
                elif result is not None and (old is None or old[1] != result._version):
                    gradients.append(Gradient(recorder.ref(target), recorder.ref(result), old is not None))
            if not accumulates:
                recorder.gradient_storages.update(x.result.storage for x in gradients)
            cotangents = [None if x is None else recorder.ref(x) for x in given]
            event = Backward(
                list(map(recorder.ref, outputs)), cotangents, gradients, create_graph, tracking, users_line()
            )
            recorder.recording.events.append(event)

        return finish


def _dispatches_to_python() -> bool:
    """It doesn't while a constructor such as `torch.Tensor` reads the items of a sequence."""
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
