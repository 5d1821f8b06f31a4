"""A call on PyTorch's tensors, as `sj.verify` runs it. PyTorch's eager code is the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stagejit.backends.counters import TOTALS
from stagejit.errors import UnsupportedError
from stagejit.interop.torch.coverage import OperatorCount
from stagejit.interop.torch.entry import backend
from stagejit.interop.torch.verify_modes import GradientStops, Operations, OutsideTensors, is_readable, tensors_in
from stagejit.trees import flatten, paths, unflatten
from stagejit.verification.hooks import Hook
from stagejit.verification.operands import reachable
from stagejit.verification.report import Report
from stagejit.verification.sandbox import FLOAT32, widened
from stagejit.verification.subject import LOSS, Orders, Point, Subject, Sweep

_ROOM_TO_RECOMPILE = 256  # the checks vary what requires grad, and each variation needs a graph
_ALL_IN_PYTORCH = 'all of it ran in PyTorch. If it was compiled with backend="stagejit", the log may say why'


def _named(prefix: str, value: Any) -> dict[str, Any]:
    leaves, tree = flatten(tuple(value) if type(value).__module__ == "torch.return_types" else value)
    return dict(zip(paths(tree, prefix), leaves))


class TorchSubject(Subject):
    is_eager_fallible = True

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loss_fn: Callable[..., Any] | None,
        report: Report,
    ) -> None:
        super().__init__(report)
        original = getattr(function, "_orig_mod", getattr(function, "_torchdynamo_orig_callable", function))
        # A module that was compiled in place is checked as it runs, even if that compiles nothing.
        is_compiled = original is not function or getattr(function, "_compiled_call_impl", None) is not None
        self._function = function if is_compiled else torch.compile(function, backend=backend)
        self._loss_fn, (self._leaves, self._tree) = loss_fn, flatten((args, kwargs))
        known = list(reachable(original, args, kwargs))
        for name, module in [(name, x) for name, x in known if isinstance(x, torch.nn.Module)]:
            known = [*module.named_parameters(name), *module.named_buffers(name), *known]
        names = {id(value): name for name, value in reversed(known)}
        names |= {id(value): name for name, value in reversed(list(reachable(len, args, kwargs)))}
        self._arguments = {names[id(x)]: x for x in tensors_in(self._leaves)}
        self._captured = {}
        for position, x in enumerate(self._find_captured([x for _, x in known if isinstance(x, torch.Tensor)])):
            self._captured[f"captured {names.get(id(x), f'tensor {position} of shape {tuple(x.shape)}')}"] = x
        self._operands = self._arguments | self._captured
        if unreadable := [name for name, x in self._operands.items() if not is_readable(x)]:
            raise UnsupportedError(
                f"verify needs dense CPU tensors of a supported dtype, and {unreadable[0]} is not one"
            )
        self.given = {name: x.numpy(force=True) for name, x in self._operands.items()}
        self.differentiable = [name for name, x in self._operands.items() if x.requires_grad]
        self.uses_float32 = any(x.dtype == FLOAT32 for x in self.given.values())
        self._require_compiled_operators()

    def _require_compiled_operators(self) -> None:
        """Raises if nothing was compiled. An operator counts as compiled if PyTorch runs it only in the eager call."""
        eager, compiled, report = OperatorCount(), OperatorCount(), self.report
        with torch.compiler.set_stance("force_eager"):
            self._run(self.given, Sweep(0), inside=eager, has_loss=False)
        calls = TOTALS.native_calls
        with torch._dynamo.config.patch(recompile_limit=_ROOM_TO_RECOMPILE):
            self._run(self.given, Sweep(0), inside=compiled, has_loss=False)
        report.operators = eager.names
        report.uncompiled = eager.names if TOTALS.native_calls == calls else eager.names & compiled.names
        if report.uncompiled == report.operators:
            raise self._never_hit(f"{_ALL_IN_PYTORCH} ({report.coverage()})")

    def _find_captured(self, known: list[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors besides its arguments that the call reads. Writes to the `known` ones are undone afterwards."""
        copies = {id(x): x.detach().requires_grad_(x.requires_grad).clone() for x in self._arguments.values()}
        with self._isolated({x: x.detach().clone() for x in known}), self._eagerly(), OutsideTensors() as captured:
            self._call(copies)
        return [x for x in captured.found if not any(x is copy for copy in copies.values())]

    @contextmanager
    def _isolated(self, values: dict[torch.Tensor, torch.Tensor]) -> Iterator[None]:
        """Gives these tensors other data for one run. Every such run draws the same random numbers."""
        with ExitStack() as stack, torch.random.fork_rng([]), torch.enable_grad():
            for tensor, value in values.items():
                if tensor.is_leaf:
                    stack.callback(setattr, tensor, "grad", tensor.grad)
                    tensor.grad = None
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = value
            yield

    @contextmanager
    def _eagerly(self) -> Iterator[None]:
        """Runs PyTorch's eager code, without its fused attention, which has no second derivative."""
        with torch.compiler.set_stance("force_eager"), sdpa_kernel(SDPBackend.MATH):
            yield

    def _call(self, replaced: dict[int, torch.Tensor]) -> Any:
        args, kwargs = unflatten(self._tree, (replaced.get(id(x), x) for x in self._leaves))
        return self._function(*args, **kwargs)

    def _run(self, point: Point, sweep: Sweep, around: Any = None, inside: Any = None, has_loss: bool = True) -> Orders:
        """The mode `around` is active for the call and its backward passes, and `inside` for the call alone."""
        values = {name: torch.from_numpy(np.array(x)) for name, x in point.items()}
        with self._isolated({x: values[name] for name, x in self._captured.items()}):
            variables = self.variables(point)
            leaves = {name: self._captured.get(name, values[name]) for name in variables}
            for name in set(variables) - set(self._captured):
                leaves[name].requires_grad_()
            # The function may write to an argument that isn't a leaf, so it gets a clone, which isn't one either.
            passed = {name: values[name] if x.is_leaf else values[name].clone() for name, x in self._arguments.items()}
            with around or nullcontext():
                with inside or nullcontext():
                    returned = self._call({id(x): passed[name] for name, x in self._arguments.items()})
                    outputs = _named("the result", returned)
                    if has_loss and self._loss_fn is not None:
                        results = returned if isinstance(returned, tuple | list) else [returned]
                        outputs |= _named(LOSS, self._loss_fn(*results))
                return self._differentiate(outputs, leaves, sweep)

    def compiled(self, point: Point, sweep: Sweep) -> Orders:
        calls = TOTALS.native_calls
        with torch._dynamo.config.patch(recompile_limit=_ROOM_TO_RECOMPILE):
            orders = self._run(point, sweep)
        if TOTALS.native_calls == calls:
            raise self._never_hit(_ALL_IN_PYTORCH)
        return orders

    def eager(self, point: Point, sweep: Sweep, *hooks: Hook, wide: bool = False, stops: Hook | None = None) -> Orders:
        point = {name: widened(x) for name, x in point.items()} if wide else point
        with self._eagerly():
            operations = Operations(hooks, wide) if hooks or wide else None
            orders = self._run(point, sweep, operations, stops and GradientStops(stops))
        first = self.report.overruled
        # From this order on, PyTorch's own gradients were found wrong, so finite differences check the compiled ones.
        if first is not None and first <= sweep.depth:
            orders[first:] = self.compiled(point, sweep)[first:]
        return orders

    def _is_tracked(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.requires_grad

    def _gradients(self, ends: list[Any], leaves: list[Any], cotangents: list[Any], is_recorded: bool) -> Any:
        cotangents = [torch.as_tensor(x).to(end.dtype) for x, end in zip(cotangents, ends)]
        return torch.autograd.grad(ends, leaves, cotangents, create_graph=is_recorded, allow_unused=True)

    def _data(self, value: Any) -> Any:
        return value.to_dense().numpy(force=True).copy() if isinstance(value, torch.Tensor) else value
