"""Compares compiled code with eager code, and with itself after a save and a load."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from stagejit.closure.compile import CompiledFunction, checked_options
from stagejit.eager.context import GradMode, enable_grad, no_grad
from stagejit.eager.handle import read
from stagejit.eager.tensor import Tensor, tensor
from stagejit.func.nesting import is_array
from stagejit.nn.compiled import Forward
from stagejit.nn.module import Module
from stagejit.saving.files import load, save
from stagejit.testing.assertions import assert_compiled
from stagejit.testing.gradients import repeated_gradients
from stagejit.tracing.records import Traced
from stagejit.trees import flatten, flatten_opening, unflatten

_Found = dict[str, Any]  # what one run gave, by name


def _fresh(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Copies of the arguments, which the function may write to. An array that is passed twice is copied once."""
    leaves, tree = flatten(args)
    copies: dict[int, Any] = {id(x): x.copy() for x in leaves if isinstance(x, np.ndarray)}
    with enable_grad():
        copies |= {
            id(x): tensor(x.numpy(), requires_grad=x.requires_grad).copy() for x in leaves if isinstance(x, Tensor)
        }
    return unflatten(tree, (copies.get(id(x), x) for x in leaves))


@contextmanager
def _state_kept(traced: Traced) -> Iterator[None]:
    def restore(captured: Tensor, data: np.ndarray, gradient: Tensor | None) -> None:
        captured.grad = gradient
        if read(captured).data is not data:
            with no_grad():
                captured[...] = data

    with ExitStack() as stack:
        for generator in traced.generators:
            stack.callback(generator.set_state, generator.get_state())
        for each in traced.captured:
            stack.callback(restore, each, read(each).data, each.grad)
        yield


def _run(fn: Callable[..., Any], args: tuple[Any, ...], captured: Sequence[Tensor], order: int) -> _Found:
    args = _fresh(args)
    operands = {f"argument {at}": x for at, x in enumerate(flatten(args)[0]) if isinstance(x, Tensor | np.ndarray)}
    operands |= {f"captured tensor {at}": x for at, x in enumerate(captured)}
    with GradMode(order > 0):
        outputs, tree = flatten_opening(fn(*args), is_array)
    found: _Found = {"the nesting of the results": tree}
    found |= {f"result {at}": x for at, x in enumerate(outputs)}
    found |= {f"{name} after the call": x for name, x in operands.items()}
    targets = {name: x for name, x in operands.items() if isinstance(x, Tensor) and x.requires_grad}
    gradients = repeated_gradients(outputs, list(targets.values()), order, _loss, create_graph=False, retain_graph=True)
    for level, each in enumerate(gradients, 1):
        found |= {f"the gradient of order {level} by {name}": x for name, x in zip(targets, each)}
    return {name: np.array(x.numpy()) if isinstance(x, Tensor) else x for name, x in found.items()}


def _loss(found: list[list[Any]]) -> Any:
    """A scalar of the latest results. The sine keeps a linear function's second derivative from vanishing."""
    live = [(at, x) for at, x in enumerate(found[-1]) if isinstance(x, Tensor) and x.requires_grad]
    return sum((np.sin(x) * _weights(x, len(found), at)).sum() for at, x in live)


def _weights(x: Tensor, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(0.5, 1.5, x.shape).astype(x.dtype)


def _compare(actual: _Found, expected: _Found, who: str, tolerance: float | None) -> None:
    if tolerance is None:
        is_single = any(getattr(x, "dtype", None) == np.float32 for x in expected.values())
        tolerance = 2e-4 if is_single else 1e-9
    for name, wanted in expected.items():
        got, problem = actual[name], f"{who} differs from eager in {name}"
        if not isinstance(wanted, np.ndarray | np.generic):
            if got != wanted:
                raise AssertionError(f"{problem}: {got!r} != {wanted!r}")
        elif wanted.dtype.kind == "f":
            wanted = np.asarray(wanted)
            scale = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
            # The last term allows for a value that is zero but for rounding.
            slack = tolerance * scale + 100 * np.finfo(wanted.dtype).eps
            np.testing.assert_allclose(got, wanted, rtol=0, atol=slack, err_msg=problem, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=problem, strict=True)


def _reloaded(compiled: CompiledFunction) -> Any:
    buffer = io.BytesIO()
    save(compiled, buffer)
    buffer.seek(0)
    return load(buffer)


def check_trace(
    fn: Callable[..., Any],
    args: Any,
    *,
    nderivs: int = 2,
    backend: str | None = None,
    saved: bool = True,
    tolerance: float | None = None,
) -> CompiledFunction:
    """Compiles `fn`, and compares its hits with eager calls: under `no_grad`, and at each order up to `nderivs`.

    Arguments, captured tensors and `sj.random` generators are left as they were. Gives the compiled function.

    args: a tuple or list of arguments, or the only argument.
    saved: whether to compare it again after a save and a load. A trace with random draws can't be saved.
    tolerance: relative to each array's largest element; by default 1e-9, or 2e-4 if anything is float32.
    """
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if isinstance(fn, Module):
        fn = Forward(fn)
    elif hasattr(fn, "jit_debug_info"):  # a compiled function or method
        fn = fn.__wrapped__  # type: ignore[attr-defined]
    compiled = CompiledFunction(fn, checked_options(nderivs, backend=backend), enabled=True)
    for order in range(nderivs + 1):
        with GradMode(order > 0):
            traced = compiled._traced_for(_fresh(args), {}).traced
        mode = f"at order {order}" if order else "under no_grad"
        # A loaded function has captured tensors of its own, which can't be compared from outside.
        rivals = [(f"the compiled function, {mode},", compiled, traced.captured)]
        if saved and not traced.generators:
            rivals.append((f"the loaded function, {mode},", _reloaded(compiled), ()))
        for who, rival, captured in rivals:
            with _state_kept(traced):
                expected = _run(fn, args, captured, order)
            with _state_kept(traced), assert_compiled(rival):
                actual = _run(rival, args, captured, order)
            _compare(actual, expected, who, tolerance)
    return compiled


def check_module(module: Module, args: Any, **options: Any) -> None:
    """`check_trace`, with its options, in training mode and in evaluation mode. The module is left as it was."""
    modes = [(each, each.training) for each in module.modules()]
    try:
        for training in (True, False):
            module.train(training)
            check_trace(module, args, **options)
    finally:
        for each, training in modes:
            each.training = training
