"""`sj.verify`: checks a compiled function's values and gradients, order by order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import numpy as np

from stagejit.closure.compile import CompiledFunction, compile, function_behind
from stagejit.closure.device_arguments import as_tensors
from stagejit.closure.snapshot import Trace
from stagejit.eager.context import enable_grad
from stagejit.eager.interception import is_intercepted
from stagejit.errors import TracingError
from stagejit.modes import errstate
from stagejit.saving.loaded import LoadedFunction
from stagejit.trees import flatten
from stagejit.verification.agreement import Agreement
from stagejit.verification.differences import Differences, is_float_array
from stagejit.verification.operands import random_state_kept, reachable
from stagejit.verification.own_subject import OwnSubject
from stagejit.verification.perturbation import perturbed
from stagejit.verification.report import DIFFERENCES, EAGER, PERTURBED, Report
from stagejit.verification.subject import LOSS, Subject, Sweep, cotangent_name

_DEFAULT_NDERIVS = 2
# If the function's or an argument's class comes from one of these packages, that `Subject` is imported and used.
_BRIDGES = {"torch": "stagejit.interop.torch.subject:TorchSubject"}


def verify(
    fn: Callable[..., Any],
    args: Any,
    loss_fn: Callable[..., Any] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    nderivs: int | None = None,
    seed: int = 0,
    inner_gradients: bool = True,
) -> Report:
    """Checks `fn(*args, **kwargs)` and its gradients, to its `nderivs` or else to order 2.

    Compiled code is compared with eager code, with float64 finite differences, and again on perturbed
    inputs, for every argument and captured tensor that requires grad. The gradients that `fn` takes inside itself
    are compared with finite differences too. Returns a printable report, or raises `VerificationError`. Either way,
    tensors, their `.grad` and random generators are left as they were.

    fn: a compiled function, method or module, ours or PyTorch's. Any other callable is compiled first.
    args: a tuple or list of arguments, or the only argument.
    loss_fn: takes the outputs as positional arguments. Its result, of any shape, is checked with them.
    nderivs: the last order to check, in place of the function's own.
    seed: chooses the cotangents, directions and perturbations.
    inner_gradients: whether to compare the gradients that `fn` takes inside itself with finite differences. Turn it
        off if they pass a `Function` whose backward is meant to differ from its derivative, as clipping does.
    """
    if is_intercepted():
        raise TracingError("verify can't run inside a compiled function; call it on that function instead")
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable or None, not {loss_fn!r}")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be an integer that is not negative, not {seed!r}")
    if nderivs is not None and (type(nderivs) is not int or nderivs < 0):
        raise ValueError(f"nderivs must be None or an integer that is not negative, not {nderivs!r}")
    args, kwargs = tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {})
    if isinstance(fn, Trace | LoadedFunction):
        raise TypeError("verify runs the function's own Python, which a trace or a loaded function doesn't have")
    leaves = [fn, *flatten((args, kwargs))[0]]
    packages = {cls.__module__.partition(".")[0] for leaf in leaves for cls in type(leaf).__mro__}
    make: Callable[..., Subject]
    function: Any
    if subject := getattr(fn, "_verified_by", None):  # a step from `stagejit.torch.compile`
        make, function, own, inner = resolve_name(subject), fn, None, fn.__wrapped__  # type: ignore[attr-defined]
    elif bridges := sorted(packages & _BRIDGES.keys()):
        make, function, own = resolve_name(_BRIDGES[bridges[0]]), fn, None
        inner = getattr(fn, "_orig_mod", fn)
    else:
        function, args = _compiled(fn, args)
        args, kwargs = as_tensors(args, kwargs)
        if function._options.ndarrays:  # ndarray results would hide the gradients by captured tensors
            options = replace(function._options, ndarrays=False)
            function = CompiledFunction(function.__wrapped__, options, function._enabled)
        make, own, inner = OwnSubject, function._options.nderivs, function.__wrapped__
    depth = next(x for x in (nderivs, own, _DEFAULT_NDERIVS) if x is not None)
    report = Report(getattr(function, "__name__", type(inner).__name__), depth, int(seed))
    generators = [value for _, value in reachable(inner, args, kwargs)]
    with enable_grad(), errstate(all="ignore"), random_state_kept(generators):
        _check(make(function, args, kwargs, loss_fn, report), inner_gradients)
    _require_every_order(report)
    return report


def _compiled(fn: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The compiled function to check, and its arguments. A method becomes a function with `self` as the first."""
    function = function_behind(fn)
    if not isinstance(getattr(function, "__func__", function), CompiledFunction):
        function = function_behind(compile(fn))
    if isinstance(function, CompiledFunction):
        return function, args
    return function.__func__, (function.__self__, *args)


def _check(subject: Subject, inner_gradients: bool) -> None:
    report, depth = subject.report, subject.report.nderivs
    full = Sweep(depth)
    outputs = {name: x for name, x in subject.compiled(subject.given, Sweep(0))[0].items() if is_float_array(x)}
    # These cotangents require grad, so that the second order also checks the gradients by a first pass's cotangents.
    cotangents = {
        cotangent_name(name): subject.cotangent(1, name, x.shape).astype(x.dtype)
        for name, x in outputs.items()
        if depth > 1 and subject.differentiable
    }
    Agreement(subject, subject.given | cotangents, full, EAGER).require()
    for sweep in _other_sweeps(list(outputs), depth):
        Agreement(subject, subject.given, sweep, EAGER).require()
    if depth and subject.compiles_passes:
        sweep = Sweep(depth, description="with each backward pass as one stage, ", compiles_passes=True)
        Agreement(subject, subject.given | cotangents, sweep, EAGER).require()

    points = {"given": subject.given}
    if (point := perturbed(subject, full)) is None:
        for order in range(depth + 1):
            report.count(order, PERTURBED, False)
    else:
        Agreement(subject, point | cotangents, full, PERTURBED).require()
        points["perturbed"] = point  # the given point may sit on a kink, or on a zero that hides a wrong factor
    for label, point in points.items() if inner_gradients else ():
        subject.check_inner_gradients(point, label)
    for label, point in points.items() if depth else ():
        Differences(subject, point | cotangents, depth, label).require()


def _other_sweeps(outputs: list[str], depth: int) -> Iterator[Sweep]:
    """Sweeps that reach the stages' other variants: they stop at each depth, or leave some outputs unused."""
    if depth > 1:
        yield from map(Sweep, range(1, depth + 1))
    losses = frozenset(name for name in outputs if name.startswith(LOSS))
    results = [name for name in outputs if name not in losses]
    if depth and losses:
        yield Sweep(depth, frozenset(results), "with only the loss differentiated, ")
    for name in results if depth and len(results) > 1 else ():
        yield Sweep(depth, losses | {name}, f"with {name} unused, ")


def _require_every_order(report: Report) -> None:
    for order in range(report.nderivs + 1):
        check = DIFFERENCES if order else EAGER
        if not report.trusts_eager(order) and report.skipped[order, check]:
            raise report.failure(order, "compiled and eager gradients differ, and finite differences can't judge here")
        if report.made[order, check]:
            continue
        if skipped := report.skipped[order, check]:
            reason = f"all {skipped} were skipped, at a kink or where results aren't finite or stable. Try other inputs"
        elif order:
            reason = "no argument or captured tensor requires grad. Pass one that does, or compile with nderivs=0"
        else:
            reason = "the function returns and updates nothing"
        raise report.failure(order, f"no comparison with {check} was made at order {order}: {reason}")
