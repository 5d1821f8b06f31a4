"""A call of one of our own compiled functions, as `verify` runs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.closure.compile import CompiledFunction
from stagejit.closure.eager_call import call_eagerly
from stagejit.closure.replay import Fallback, Match
from stagejit.devices import HOST, to_host
from stagejit.eager.grad import grad
from stagejit.eager.handle import read
from stagejit.eager.interception import intercepting
from stagejit.eager.passes.cache import PassCache, using_pass_cache
from stagejit.eager.tensor import Tensor, as_supported_array, wrap
from stagejit.random import Generator, default_generator
from stagejit.tracing.effects import Update
from stagejit.trees import flatten, flatten_opening, paths, unflatten
from stagejit.verification.draws import Draws
from stagejit.verification.hooks import Hook
from stagejit.verification.inner_gradients import check_inner_gradients
from stagejit.verification.operands import isolated, named_operands, reachable
from stagejit.verification.report import Report
from stagejit.verification.sandbox import FLOAT32, Sandbox, widened
from stagejit.verification.subject import LOSS, Orders, Point, Subject, Sweep
from stagejit.verification.tape_log import TapeLog


class OwnSubject(Subject):
    compiles_passes = True

    def __init__(
        self,
        function: CompiledFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loss_fn: Callable[..., Any] | None,
        report: Report,
    ) -> None:
        super().__init__(report)
        self._function, self._loss_fn = function, loss_fn
        self._leaves, self._tree = flatten((args, kwargs))
        replay, _ = function._replay_for(args, kwargs)
        if isinstance(replay, Fallback):
            raise self._never_hit(replay.reason)
        traced, match = replay.traced, replay.run(args, kwargs, True)
        captured = match.captured if isinstance(match, Match) else traced.captured
        arrays = [*(x for x in self._leaves if isinstance(x, Tensor | np.ndarray)), *captured]
        # The later runs pass fresh, unrelated tensors. They could hit the cache although the user's own call can't.
        if reason := traced.broken_precondition(arrays):
            raise self._never_hit(reason)
        updated = [update.operand for update in traced.effects_of(Update)]

        known = list(reachable(function.__wrapped__, args, kwargs))
        self._draws = Draws(report.seed)
        self._draws.watch([default_generator, *traced.generators, *(x for _, x in known if isinstance(x, Generator))])
        self._operands = named_operands(self._leaves, captured, known)
        self._updated = {name for name, x in self._operands.items() if any(x is arrays[i] for i in updated)}
        self._tensors = {name: x for name, x in self._operands.items() if isinstance(x, Tensor)}
        self._computed = {name for name, x in self._tensors.items() if not x.is_leaf}
        self.differentiable = [name for name, x in self._tensors.items() if x.requires_grad]
        self.given: Point = {
            name: to_host(read(x).data) if isinstance(x, Tensor) else as_supported_array(x)
            for name, x in self._operands.items()
        }
        # Compiled code runs on the tensors' device. The eager reference always runs on the host.
        self._device = next((x.device for x in self._tensors.values() if x.device != HOST), HOST)
        values = [*traced.graph.inputs, *(x for node in traced.graph.nodes for x in node.outputs)]
        self.uses_float32 = any(x.dtype == FLOAT32 for x in values)

    def compiled(self, point: Point, sweep: Sweep) -> Orders:
        """The results of a cache hit. The first attempt may have to trace, so there are two."""
        for _ in range(2):
            with isolated(self._tensors.values()), self._draws.rewound():
                leaves, inputs = self._fresh_inputs(point, self._device)
                for name, tensor in self._tensors.items():
                    tensor._var = read(inputs[name])
                inputs = {name: point[name].copy("K") for name in self._operands} | self._tensors
                hits = self._function.hits
                outputs = self._outputs(self._function, inputs)
                if self._function.hits > hits:
                    with using_pass_cache(sweep.compiles_passes and PassCache(at_once=True)):
                        return self._differentiate(outputs, leaves, sweep)
        raise self._never_hit(self._function.jit_debug_info().splitlines()[-1])

    def eager(self, point: Point, sweep: Sweep, *hooks: Hook, wide: bool = False, stops: Hook | None = None) -> Orders:
        sandbox = Sandbox(*hooks, *([stops] if stops else []), draws=self._draws, wide=wide)
        with intercepting(sandbox), self._draws.rewound():
            leaves, inputs = self._fresh_inputs({name: widened(x) for name, x in point.items()} if wide else point)
            outputs = self._eager_outputs(sandbox, inputs)
            sandbox.hooks = hooks
            return self._differentiate(outputs, leaves, sweep)

    def check_inner_gradients(self, point: Point, label: str) -> None:
        sandbox = Sandbox(draws=self._draws, wide=True)
        with intercepting(sandbox), self._draws.rewound():
            _, inputs = self._fresh_inputs({name: widened(x) for name, x in point.items()})
            log = sandbox.tape_observer = TapeLog({name: read(x).data for name, x in inputs.items()})
            self._eager_outputs(sandbox, inputs)
        log.is_recording = False
        check_inner_gradients(log, sandbox, self.report, label)

    def _eager_outputs(self, sandbox: Sandbox, inputs: dict[str, Any]) -> dict[str, Any]:
        sandbox.stand_ins.update({tensor: inputs[name] for name, tensor in self._tensors.items()})
        return self._outputs(lambda *args, **kwargs: call_eagerly(self._function.__wrapped__, args, kwargs), inputs)

    def _fresh_inputs(self, point: Point, device: str | None = None) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The leaves to differentiate by, and the tensors to pass, which the function may write to."""
        leaves = {name: Tensor(point[name], requires_grad=True, device=device) for name in self.variables(point)}
        inputs = {
            name: leaves[name] if name in leaves else Tensor(point[name], device=device) for name in self._operands
        }
        return leaves, inputs | {name: inputs[name].copy() for name in self._computed}

    def _outputs(self, function: Callable[..., Any], inputs: dict[str, Any]) -> dict[str, Any]:
        """The results, the operands that were updated, and the loss."""
        passed = {id(self._operands[name]): x for name, x in inputs.items()}
        args, kwargs = unflatten(self._tree, (passed.get(id(x), x) for x in self._leaves))
        returned = function(*args, **kwargs)
        outputs = _named("the result", returned)
        outputs |= {f"{name} after the call": _snapshot(x) for name, x in inputs.items() if name in self._updated}
        if self._loss_fn is not None:
            outputs |= _named(LOSS, self._loss_fn(*returned if isinstance(returned, tuple | list) else [returned]))
        return outputs

    def _is_tracked(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.requires_grad

    def _gradients(self, ends: list[Any], leaves: list[Any], cotangents: list[Any], is_recorded: bool) -> Any:
        return grad(ends, leaves, cotangents, create_graph=is_recorded, allow_unused=True)

    def _data(self, value: Any) -> Any:
        return to_host(read(value).data) if isinstance(value, Tensor) else value


def _snapshot(value: Any) -> Any:
    """A tensor that later writes can't reach, or the value itself if it isn't an array."""
    if isinstance(value, np.ndarray):
        return Tensor(value)
    return wrap(read(value)) if isinstance(value, Tensor) else value


def _named(prefix: str, value: Any) -> dict[str, Any]:
    leaves, tree = flatten_opening(value, lambda leaf: isinstance(leaf, Tensor))
    return dict(zip(paths(tree, prefix), map(_snapshot, leaves)))
