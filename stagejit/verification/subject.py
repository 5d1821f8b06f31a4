"""The call that is being verified. It can be run and differentiated at any point, compiled or eagerly."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stagejit.closure.compile import CompiledFunction
from stagejit.closure.eager_call import call_eagerly
from stagejit.closure.guards import written_and_shared
from stagejit.closure.replay import Fallback, Match
from stagejit.devices import HOST, to_host
from stagejit.eager.context import tracing
from stagejit.eager.grad import grad
from stagejit.eager.handle import read
from stagejit.eager.tensor import Tensor, as_supported_array, wrap
from stagejit.errors import VerificationError
from stagejit.random import Generator, default_generator
from stagejit.trace import GRADIENT_LEAVES_TRACE
from stagejit.trees import flatten, paths, unflatten
from stagejit.verification.draws import Draws
from stagejit.verification.operands import isolated, named_operands, reachable
from stagejit.verification.report import Report
from stagejit.verification.sandbox import FLOAT32, Hook, Sandbox, widened

Point = dict[str, np.ndarray]  # a value for each operand, and for any cotangent that is to require grad
Orders = list[dict[str, Any]]  # the outputs by name, then each order's gradients by input; absent ones left out

LOSS = "the loss"


class Sweep(NamedTuple):
    """Backward passes in a row. Each differentiates a random weighting of what the one before gave."""

    depth: int
    unused: frozenset[str] = frozenset()  # the outputs that get no cotangent
    description: str = ""


def cotangent_name(output: str) -> str:
    return f"the cotangent of {output}"


class Subject:
    def __init__(
        self,
        function: CompiledFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loss_fn: Callable[..., Any] | None,
        report: Report,
    ) -> None:
        self.report, self._function, self._loss_fn = report, function, loss_fn
        self._leaves, self._tree = flatten((args, kwargs))
        replay, _ = function._replay_for(args, kwargs)
        if isinstance(replay, Fallback):
            raise self._never_hit(replay.reason)
        traced, match = replay.traced, replay.run(args, kwargs, True)
        captured = match.captured if isinstance(match, Match) else traced.captured
        arrays = [*(x for x in self._leaves if isinstance(x, Tensor | np.ndarray)), *captured]
        # The runs below make the operands independent, which would hide that the call as given falls back.
        if any(
            x.leaves_trace([read(x).edge if isinstance(x, Tensor) else None for x in arrays]) for x in traced.gradients
        ):
            raise self._never_hit(GRADIENT_LEAVES_TRACE)
        updated = [update.operand for update in traced.updates]
        if (written := [*traced.started, *updated]) and written_and_shared(arrays, written):
            raise self._never_hit("an input that the function changes shares its data with another input")

        known = list(reachable(function.__wrapped__, args, kwargs))
        self._draws = Draws(report.seed)
        self._draws.watch([default_generator, *traced.generators, *(x for _, x in known if isinstance(x, Generator))])
        self._operands = named_operands(self._leaves, captured, known)
        self._updated = {name for name, x in self._operands.items() if any(x is arrays[i] for i in updated)}
        self._tensors = {name: x for name, x in self._operands.items() if isinstance(x, Tensor)}
        self._computed = {name for name, x in self._tensors.items() if not x.is_leaf}
        self._cotangents: dict[tuple[int, str], np.ndarray] = {}
        self.differentiable = [name for name, x in self._tensors.items() if x.requires_grad]
        self.given: Point = {
            name: to_host(read(x).data) if isinstance(x, Tensor) else as_supported_array(x)
            for name, x in self._operands.items()
        }
        # Compiled code runs where the tensors are, and the eager code that judges it on the host.
        self._device = next((x.device for x in self._tensors.values() if x.device != HOST), HOST)
        values = [*traced.graph.inputs, *(x for node in traced.graph.nodes for x in node.outputs)]
        self.uses_float32 = any(x.dtype == FLOAT32 for x in values)

    def _never_hit(self, reason: str) -> VerificationError:
        return self.report.failure(0, f"the call never hit the cache, so no compiled code was checked: {reason}")

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.report.seed, zlib.crc32(purpose.encode())])

    def weights(self, purpose: str, shape: tuple[int, ...]) -> np.ndarray:
        """Random, exact in float32, and never near zero, so that every element counts."""
        draws = self.rng(purpose).uniform(-1, 1, shape)
        return np.asarray(draws + np.copysign(0.5, draws), FLOAT32)

    def cotangent(self, order: int, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """What the backward pass of this order sends to the array `name` of the order before."""
        if (order, name) not in self._cotangents:
            self._cotangents[order, name] = self.weights(f"cotangent {order} {name}", shape)
        return self._cotangents[order, name]

    def variables(self, point: Point) -> list[str]:
        return [name for name in point if name in self.differentiable or name not in self._operands]

    def compiled(self, point: Point, sweep: Sweep) -> Orders:
        """The results of a cache hit."""
        for _ in range(2):
            with isolated(self._tensors.values()), self._draws.rewound():
                leaves, inputs = self._fresh_inputs(point, self._device)
                for name, tensor in self._tensors.items():
                    tensor._var = read(inputs[name])
                inputs = {name: point[name].copy("K") for name in self._operands} | self._tensors
                hits = self._function.hits
                outputs = self._outputs(self._function, inputs)
                if self._function.hits > hits:
                    return self._differentiate(outputs, leaves, sweep)
        raise self._never_hit(self._function.jit_debug_info().splitlines()[-1])

    def eager(self, point: Point, sweep: Sweep, *hooks: Hook, wide: bool = False, stops: Hook | None = None) -> Orders:
        """The results of the function's own Python. `stops` sees the call alone, and `hooks` the sweep too."""
        sandbox = Sandbox(*hooks, *([stops] if stops else []), draws=self._draws, wide=wide)
        with tracing(sandbox), self._draws.rewound():
            leaves, inputs = self._fresh_inputs({name: widened(x) for name, x in point.items()} if wide else point)
            sandbox.stand_ins.update({tensor: inputs[name] for name, tensor in self._tensors.items()})
            outputs = self._outputs(
                lambda *args, **kwargs: call_eagerly(self._function.__wrapped__, args, kwargs), inputs
            )
            sandbox.hooks = hooks
            return self._differentiate(outputs, leaves, sweep)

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
        outputs |= {f"{name} after the call": _settled(x) for name, x in inputs.items() if name in self._updated}
        if self._loss_fn is not None:
            outputs |= _named(LOSS, self._loss_fn(*returned if isinstance(returned, tuple | list) else [returned]))
        return outputs

    def _differentiate(self, outputs: dict[str, Any], leaves: dict[str, Tensor], sweep: Sweep) -> Orders:
        orders = [outputs]
        ends = {name: x for name, x in outputs.items() if name not in sweep.unused}
        for order in range(1, sweep.depth + 1):
            ends = {name: x for name, x in ends.items() if isinstance(x, Tensor) and x.requires_grad}
            if ends and leaves:
                cotangents = [
                    leaves.get(cotangent_name(name) if order == 1 else "", self.cotangent(order, name, x.shape))
                    for name, x in ends.items()
                ]
                found = grad(
                    ends.values(), leaves.values(), cotangents, create_graph=order < sweep.depth, allow_unused=True
                )
                ends = {name: x for name, x in zip(leaves, found) if x is not None}
            orders.append(ends if leaves else {})
        return [{name: to_host(read(x).data) if isinstance(x, Tensor) else x for name, x in y.items()} for y in orders]


def _settled(value: Any) -> Any:
    """A tensor that later writes can't reach, or the value itself if it isn't an array."""
    if isinstance(value, np.ndarray):
        return Tensor(value)
    return wrap(read(value)) if isinstance(value, Tensor) else value


def _named(prefix: str, value: Any) -> dict[str, Any]:
    leaves, tree = flatten(value)
    return dict(zip(paths(tree, prefix), map(_settled, leaves)))
