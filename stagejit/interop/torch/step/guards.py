"""The guards on a step's tensors and on PyTorch's modes. Those on its Python state come from `state.py`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch.distributions import Distribution
from torch.utils._device import DeviceContext

from stagejit.closure.guards import miss_if
from stagejit.interop.torch.records import CPU, Ref
from stagejit.interop.torch.step.events import Recording
from stagejit.source import Source, listed

_CLASSES = (torch.Tensor, torch.nn.Parameter)
_GLOBAL_HOOKS = [
    table
    for module in ("torch.nn.modules.module", "torch.optim.optimizer")
    for name, table in vars(import_module(module)).items()
    if name.startswith("_global_") and name.endswith("_hooks")
]


def _is_ordinary(tensor: torch.Tensor, classes: Collection[type]) -> bool:
    """Whether it is a dense tensor on the CPU, whose memory holds its values as they are."""
    is_dense = type(tensor) in classes and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_quantized or tensor.is_inference())


def has_attributes(tensor: torch.Tensor) -> bool:
    """Whether Python code has put attributes on it. Those of a rehearsal's fake tensor are PyTorch's own."""
    return bool(tensor.__dict__) and type(tensor) in _CLASSES


class Description(NamedTuple):
    """All that a recording may depend on, apart from the tensor's values, its `.grad` and its place in memory."""

    kind: type
    layout: tuple[Any, ...]
    is_leaf: bool
    has_hooks: bool
    has_attributes: bool
    requires_grad: bool

    def without_sizes(self) -> Description:
        dtype, shape, _, *bits = self.layout
        return self._replace(layout=(dtype, len(shape), *bits))

    @property
    def is_parameter(self) -> bool:
        return self.kind is torch.nn.Parameter and self.requires_grad


def describe(tensor: torch.Tensor, classes: Collection[type] = _CLASSES) -> Any:
    """The fields of a `Description`, as a plain tuple, which is faster to make. None if the tensor isn't ordinary."""
    if not _is_ordinary(tensor, classes):
        return None
    has_hooks = bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
    grad_dtype = tensor.grad_dtype if tensor.is_leaf else tensor.dtype
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg(), tensor.is_conj(), grad_dtype
    return type(tensor), layout, tensor.is_leaf, has_hooks, has_attributes(tensor), tensor.requires_grad


def settings() -> tuple[Any, ...]:
    """The settings that decide which operators a step runs."""
    hooks = [key for table in _GLOBAL_HOOKS for key in table]
    kernels = torch.are_deterministic_algorithms_enabled(), torch._C._get_mkldnn_enabled()
    return torch.is_grad_enabled(), torch.get_default_dtype(), Distribution._validate_args, *kernels, *hooks


def active_mode() -> str | None:
    """The mode of PyTorch's that is on, if it is one that must see or change each operator."""
    modes = torch.overrides._get_current_function_mode_stack()
    # `set_default_device("cpu")`, which libraries call when they are imported, is a mode that changes nothing.
    if torch._C._len_torch_dispatch_stack() or any(type(x) is not DeviceContext or x.device != CPU for x in modes):
        return "a dispatch or function mode"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "torch.func or forward mode"
    if torch._C._is_any_autocast_enabled() or torch.is_inference_mode_enabled():
        return "autocast or inference mode"
    if torch.is_anomaly_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True):
        return "anomaly detection or hooks on saved tensors"
    if torch._C._get_tracing_state() or torch._C._current_graph_task_id() != -1:
        return "torch.jit.trace or a backward pass"
    return None


def shares_memory(written: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the storage of one of `written`, which are among `tensors`, overlaps that of another tensor."""
    targets = set(map(id, written))
    storages = [(x.untyped_storage(), id(x) in targets) for x in tensors if x.numel()]
    end = end_of_written = 0
    for start, size, is_written in sorted((x.data_ptr(), x.nbytes(), flag) for x, flag in storages):
        if start < (end if is_written else end_of_written):
            return True
        end = max(end, start + size)
        end_of_written = start + size if is_written else end_of_written
    return False


def overlaps(array: np.ndarray, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the array's memory overlaps the storage of one of these tensors."""
    start, end = byte_bounds(array)
    storages = [x.untyped_storage() for x in tensors]
    return any(max(start, x.data_ptr()) < min(end, x.data_ptr() + x.nbytes()) for x in storages)


def tensor_guard(recording: Recording, captured: Collection[int]) -> Callable[[Sequence[Any]], Any]:
    """Generates the function from a call's arguments to its externals and its symbols' values, or to a `Miss`.

    `captured` has the `id` of each tensor that the step can reach through its Python state.
    """
    source, externals = Source("externals", "leaves"), recording.externals
    names: dict[Ref, str] = {}
    sizes = source.assign(source.call(recording.sizes.values, "leaves") if recording.sizes else "()")
    miss_if(source, f"{sizes} is None", "the sizes of the arguments changed")
    for ref, external in externals.items():
        places = [f"leaves[{at}]" for at in external.positions]
        places += [source.constant(external.tensor)] if external.is_captured else []
        # An owner that comes later is compared with its `.grad` below.
        name = names[ref] = source.assign(places[0] if places else f"{names[external.grad_of[0]]}.grad")
        reason = f"{external.path} changed"
        for place in places[1:]:
            miss_if(source, f"{name} is not {place}", "other arguments are the same tensor")
        # The call's signature describes the arguments, except for their sizes if some of those vary.
        if not external.positions or (recording.sizes and not any(isinstance(x, torch.SymInt) for x in ref.shape)):
            expected = source.constant(external.description)
            miss_if(source, f"{name} is None or {source.call(describe, name)} != {expected}", reason)
        if not external.is_captured:
            miss_if(source, f"id({name}) in {source.constant(captured)}", f"{external.path} is also captured")
        if external.offset is not None:
            miss_if(source, f"{name}.storage_offset() != {external.offset}", reason)
        if external.has_no_grad:
            miss_if(source, f"{name}.is_leaf and {name}.grad is not None", f"{external.path}.grad changed")
    for ref, external in externals.items():
        for owner in external.grad_of:
            miss_if(source, f"{names[owner]}.grad is not {names[ref]}", f"{externals[owner].path}.grad changed")
    source.line(f"tensors = {listed(list(names.values()))}")
    if not all(x.is_captured for x in externals.values()):
        miss_if(source, f"len(set(map(id, tensors))) != {len(names)}", "other arguments are the same tensor")
    if written := [name for ref, name in names.items() if ref in recording.written]:
        miss_if(
            source, source.call(shares_memory, listed(written), "tensors"), "a tensor that it updates shares memory"
        )
    source.line(f"return tensors, {sizes}")
    return source.build()
