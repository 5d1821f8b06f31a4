"""Modes that show the operations of an eager PyTorch run to `verify`'s hooks, which expect arrays and primitives.

They do for PyTorch what `verification/sandbox.py` does for our own tape. Each is active only inside a `with` block.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from stagejit.interop.torch.operators import DTYPES
from stagejit.ir.primitive import Family
from stagejit.ops.arithmetic import stop_gradient
from stagejit.verification.hooks import Hook

_KINKED_AT_ZERO = ("abs", "relu", "elu", "sgn")


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def is_readable(x: torch.Tensor) -> bool:
    return x.dtype in DTYPES and x.layout == torch.strided and x.is_cpu and not x._is_zerotensor()


def _through(hook: Hook, primitive: Any, operands: Sequence[Any], x: torch.Tensor) -> torch.Tensor:
    """The result `x`, or a new tensor if the hook replaces its values."""
    if not is_readable(x):
        return x
    given = x.numpy(force=True).copy()
    taken = hook(primitive, operands or [given], given)
    return x if taken is given else torch.empty_like(x).copy_(torch.from_numpy(np.array(taken)))


class OutsideTensors(TorchFunctionMode):
    """Finds the tensors that a call reads and didn't make."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[torch.Tensor, None] = {}
        self._made: set[torch.Tensor] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= {x: None for x in tensors_in((args, kwargs)) if x not in self._made}
        result = function(*args, **kwargs or {})
        self._made.update(tensors_in(result))
        return result


class GradientStops(TorchFunctionMode):
    """Shows each gradient stop to the hook.

    A stop is any result that doesn't require grad although an operand does. The inside of an `autograd.Function`'s
    forward doesn't count, and is recognised by forward-mode differentiation being disabled there.
    """

    def __init__(self, hook: Hook) -> None:
        super().__init__()
        self._hook = hook

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not torch._C._is_fwd_grad_enabled() or not any(x.requires_grad for x in tensors_in((args, kwargs))):
            return result

        def held(x: torch.Tensor) -> torch.Tensor:
            return _through(self._hook, stop_gradient, (), x) if x.is_floating_point() and not x.requires_grad else x

        return tree_map_only(torch.Tensor, held, result) if tensors_in(result) else result


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype == torch.float32 else value
    return torch.float64 if value is torch.float32 else value


class Operations(TorchDispatchMode):
    """Shows each operator's result to the hooks. With `wide`, float32 becomes float64 throughout."""

    def __init__(self, hooks: Sequence[Hook], wide: bool) -> None:
        super().__init__()
        self._hooks, self._wide = hooks, wide

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._schema.is_mutable or op.is_view:
            return op(*args, **kwargs)
        if self._wide:
            args, kwargs = tree_map(_widened, (args, kwargs))
        result = op(*args, **kwargs)
        if self._wide and not tensors_in((args, kwargs)):
            result = tree_map(_widened, result)
        if not self._hooks or "empty" in op.__name__:
            return result
        operands = [x.numpy(force=True) for x in tensors_in(args) if is_readable(x)]
        primitive: Any = SimpleNamespace(name=str(op), family=Family.ELEMENTWISE, cost=1, derivative=None)
        for hook in self._hooks:
            # The hooks find kinks by watching comparisons, so they are shown the one that this operator hides.
            if operands and op.__name__.partition(".")[0].endswith(_KINKED_AT_ZERO):
                hook(primitive, operands, np.asarray(operands[0] > 0))
            result = tree_map_only(torch.Tensor, lambda x, hook=hook: _through(hook, primitive, operands, x), result)
        return result
