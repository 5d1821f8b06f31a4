"""The step of one of `torch.optim`'s optimisers, which is a single event of a recording.

A replay calls the optimiser again, so its settings and its state are read at run time, and need no guards. Adam's own
step runs a dozen operators for each parameter, so in the usual case PyTorch's fused kernel runs in its place.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stagejit.closure.signature import static_key
from stagejit.interop.torch.fallback import LeftToPyTorchError
from stagejit.interop.torch.step.events import OptimiserStep
from stagejit.interop.torch.step.recorder import Recorder

_UNUSUAL = ("amsgrad", "capturable", "differentiable", "fused")
_FLOATS = (torch.float32, torch.float64)
_SCHEDULERS_ATTRIBUTES = {"step", "_opt_called"}  # by these a scheduler learns whether the optimiser has stepped


def is_stock(value: Any) -> bool:
    """Whether it is one of PyTorch's own optimisers. Any other is recorded like the rest of the step."""
    return issubclass(type(value), Optimizer) and f"{type(value).__module__}.".startswith("torch.optim.")


def parameters_of(optimiser: Optimizer) -> list[torch.Tensor]:
    return [x for group in optimiser.param_groups for x in group["params"]]


def summary_of(optimiser: Optimizer) -> Any:
    """What a recording assumes: the parameters that `zero_grad` visits, no hooks, and the names of the attributes."""
    step = vars(optimiser).get("step")
    is_replaced = step is not None and not hasattr(step, "_wrapped_by_lr_sched")
    names = vars(optimiser).keys() - _SCHEDULERS_ATTRIBUTES
    return list(map(id, parameters_of(optimiser))), _has_hooks(optimiser), is_replaced and id(step), names


def settings_of(optimiser: Optimizer) -> Any:
    groups = [{**group, "params": list(map(id, group["params"]))} for group in optimiser.param_groups]
    return static_key([list(group.items()) for group in groups])


def require_settings_kept(recorder: Recorder, optimiser: Optimizer) -> None:
    """Raises if the step's own code has changed the settings since the optimiser or its scheduler last stepped."""
    steps = [x for x in recorder.recording.events if isinstance(x, OptimiserStep) and x.optimiser is optimiser]
    if steps and steps[-1].settings != settings_of(optimiser):
        raise LeftToPyTorchError("it changes an optimiser's settings; do that outside the step")


def _has_hooks(optimiser: Optimizer) -> bool:
    return bool(optimiser._optimizer_step_pre_hooks or optimiser._optimizer_step_post_hooks)


def leave_out_parameters(optimiser: Optimizer, stack: ExitStack) -> None:
    """Makes the optimiser's step do nothing, until the stack is closed."""
    for group in optimiser.param_groups:
        stack.callback(group.__setitem__, "params", group["params"])
        group["params"] = []


@contextmanager
def recording_steps(recorder: Recorder) -> Iterator[None]:
    """In this block, the step of a stock optimiser is recorded as one event, and its operators are not."""
    versions: dict[Any, int] = {}

    def start(optimiser: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if any(x is not None for x in (*args[1:], *kwargs.values())):
            raise LeftToPyTorchError("it gives the optimiser a closure; compile the closure instead")
        has_global_hooks = len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks) > 2  # besides these two
        if _has_hooks(optimiser) or has_global_hooks or optimiser.defaults.get("differentiable"):
            raise LeftToPyTorchError("its optimiser has hooks, or is differentiable")
        require_settings_kept(recorder, optimiser)
        recorder.flush_grads()
        recorder.recording.events.append(OptimiserStep(optimiser, settings_of(optimiser)))
        versions.update((x, x.tensor._version) for x in recorder.recording.externals.values())
        recorder.is_paused = True
        if recorder.is_rehearsal:
            leave_out_parameters(optimiser, stack)

    def before(optimiser: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_stock(optimiser) and recorder.is_on_this_thread:
            with torch._C.DisableTorchFunction():
                recorder.attempt(start, optimiser, args, kwargs)

    def after(optimiser: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if recorder.is_paused and recorder.is_on_this_thread:
            for external, version in versions.items():
                external.version += external.tensor._version - version
            recorder.is_paused = False
            stack.close()

    with ExitStack() as stack, register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield
    if recorder.is_paused:
        recorder.refuse("it catches an error from its optimiser")


def step(optimiser: Any) -> None:
    """Does what `optimiser.step()` does."""
    if "step" in vars(optimiser):  # a scheduler has wrapped the method, to learn whether it was called
        optimiser._opt_called = True
    is_adam = type(optimiser) in (Adam, AdamW)
    groups = [_fusable(optimiser, group) for group in optimiser.param_groups] if is_adam else [None]
    if any(tensors is None for tensors in groups):
        type(optimiser).step(optimiser)
        return
    for group, tensors in zip(optimiser.param_groups, groups):
        if tensors:
            _fused_adam(group, *map(list, zip(*tensors)))


def _fusable(optimiser: Any, group: dict[str, Any]) -> list[tuple[torch.Tensor, ...]] | None:
    """The tensors of each parameter that has a gradient, or None if the fused kernel can't serve this group."""
    numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
    if any(group[name] for name in _UNUSUAL) or not all(isinstance(x, float | int) for x in numbers):
        return None
    found: list[tuple[torch.Tensor, ...]] = []
    for parameter in group["params"]:
        if (grad := parameter.grad) is None:
            continue
        if not (state := optimiser.state.get(parameter)) or not parameter.is_cpu or grad.is_sparse:
            return None
        tensors = parameter, grad, state["exp_avg"], state["exp_avg_sq"]
        dtype, shape = (found[0][0] if found else parameter).dtype, parameter.shape
        for x in tensors:  # the kernel checks none of this, and reads the memory in order
            if x.dtype is not dtype or x.shape != shape or not x.is_contiguous():
                return None
        if dtype not in _FLOATS or state["step"].dtype not in _FLOATS:
            return None
        found.append((*tensors, state["step"]))
    # Adam's own step counts and updates a repeated parameter twice in turn, and the kernel would count twice first.
    return found if len({id(x[0]) for x in found}) == len(found) else None


def _fused_adam(group: dict[str, Any], parameters: Any, grads: Any, means: Any, squares: Any, counts: Any) -> None:
    is_decoupled = group["decoupled_weight_decay"]
    kernel = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
    beta1, beta2 = group["betas"]
    options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    with torch.no_grad():
        torch._foreach_add_(counts, _ONES[counts[0].dtype], alpha=1.0)
        kernel(parameters, grads, means, squares, [], counts, beta1=beta1, beta2=beta2, **options)
    # The kernel raises no version counter, so each rises here by as much as in Adam's own step.
    decayed = parameters if is_decoupled and group["weight_decay"] else []
    torch.autograd.graph.increment_version([*parameters, *decayed, *means, *squares, *squares])


_ONES = {dtype: torch.ones((), dtype=dtype, device="cpu") for dtype in _FLOATS}
