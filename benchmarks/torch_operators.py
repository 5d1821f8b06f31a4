"""Survey the differentiable operators in PyTorch's own test database, OpInfo: which compile, and are any wrong?

An operator *compiles* if `torch.compile(backend="stagejit")` leaves nothing to PyTorch in any of the samples tried.
Every sample is compared with eager code in its values and its first and second derivatives. It is then compared again
with its operands rounded to halves, which puts them at ties, kinks and zeros. OpInfo needs the `expecttest` package.
"""

import argparse
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map_only

from stagejit.interop.torch.entry import backend

# Their results are whatever the memory held.
UNDEFINED = ("empty", "new_empty")
# PyTorch's second derivative of these misses a term where the exponent is 0 (docs/torch.md).
WRONG_IN_PYTORCH = {(name, "order 2 at ties") for name in ("pow", "float_power", "__rpow__")}
# PyTorch's gradient of these isn't zero in the triangle that they don't read.
WRONG_IN_PYTORCH |= {(name, "order 1") for name in ("cholesky_solve", "cholesky_inverse", "linalg.pinv.hermitian")}
# PyTorch's gradient of `polar` is 0 at a length of 0, and that of a repeated singular value's vectors is noise.
WRONG_IN_PYTORCH |= {(name, "order 1 at ties") for name in ("polar", "svd", "linalg.svd")}
# These have several right results, which differ in signs or in the choice between equal pivots.
NOT_UNIQUE = {(name, "order 0") for name in ("svd", "linalg.svd", "linalg.eig", "linalg.eigh")}
NOT_UNIQUE |= {(name, "order 0 at ties") for name in ("lu", "qr", "linalg.qr", "svd", "linalg.svd")}


class Log(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage().removeprefix("stagejit: "))


def differentiable_operators() -> dict[str, Any]:
    usable = [x for x in database.op_db if x.supports_autograd and torch.float64 in x.supported_dtypes("cpu")]
    return {x.full_name: x for x in usable}


def samples_of(operator: Any, count: int) -> list[Any]:
    """The arguments of `count` samples, evenly spaced from the first to the last. Empty tensors are left out."""
    torch.manual_seed(0)
    samples = [((x.input, *x.args), x.kwargs) for x in operator.sample_inputs("cpu", torch.float64, requires_grad=True)]
    samples = [x for x in samples if all(y.numel() for y in tensors_in(x))] or samples
    places = {round(at * (len(samples) - 1) / max(count - 1, 1)) for at in range(count)}
    return [samples[at] for at in sorted(places)] if samples else []


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def fresh(sample: Any, is_rounded: bool) -> Any:
    def copy(x: torch.Tensor) -> torch.Tensor:
        is_changed = is_rounded and x.requires_grad and x.layout == torch.strided and not x.is_complex()
        return ((x.detach() * 2).round() / 2 if is_changed else x.detach().clone()).requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, sample)


def derivatives(function: Callable[..., Any], sample: Any) -> Iterator[list[Any]]:
    """Yields the results, their gradients under random cotangents, and the gradients of those."""
    variables = [x for x in tensors_in(sample) if x.requires_grad]
    torch.manual_seed(0)
    level = tensors_in(function(*sample))
    yield [*level, *tensors_in(sample), torch.rand(1)]  # the last two show the effects on operands and the generator
    for order in (1, 2):
        generator = torch.Generator().manual_seed(order)
        weighted = [(x, torch.rand(x.shape, generator=generator) + 0.5) for x in level if x is not None]
        ends = [(x, weight.to(x.dtype).requires_grad_()) for x, weight in weighted if x.requires_grad]
        if not ends:
            return
        outputs, cotangents = zip(*ends)
        level = list(torch.autograd.grad(outputs, variables, cotangents, create_graph=order == 1, allow_unused=True))
        yield level
        variables = [*variables, *cotangents]


def differs(got: Any, wanted: Any, value: Any) -> bool:
    """Compares two results, or two derivatives of the result `value`. An absent gradient counts as zero.

    A derivative isn't compared where PyTorch's isn't finite, or at a point where the value isn't. At the poles of
    the trigamma function PyTorch gives about 1e31, and we give infinity.
    """
    if got is None or wanted is None:
        return any(x is not None and bool(x.to_dense().nan_to_num(0, 0, 0).any()) for x in (got, wanted))
    got, wanted = got.detach().to_dense(), wanted.detach().to_dense()
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return True
    if value is not None:
        is_defined = value.to_dense().isfinite()
        is_defined = is_defined if value.shape == got.shape else is_defined.all() | ~got.isnan()
        got = torch.where(wanted.isfinite() & is_defined, got, wanted)
    got = torch.where(got.isinf() & (wanted.abs() > 1e30), wanted, got) if got.is_floating_point() else got
    tolerance = 1e-6 if wanted.dtype == torch.float64 else 1e-3
    return not torch.allclose(got, wanted, rtol=tolerance, atol=tolerance / 10, equal_nan=True)


def mismatch(eager: Callable[..., Any], compiled: Callable[..., Any], sample: Any, is_rounded: bool) -> str | None:
    expected = []
    with suppress(Exception), sdpa_kernel(SDPBackend.MATH):  # only the orders that PyTorch has are compared
        for level in derivatives(eager, fresh(sample, is_rounded)):
            expected.append(level)
    actual = derivatives(compiled, fresh(sample, is_rounded))
    for order, wanted in enumerate(expected):
        value = expected[0][0] if order else None
        if any(differs(*pair, value) for pair in zip(next(actual, [None] * len(wanted)), wanted, strict=True)):
            return f"order {order}{' at ties' * is_rounded}"
    return None


def survey(operator: Any, count: int, stage_backend: str, log: Log) -> tuple[str, str]:
    """The operator's verdict, which is "compiled", "partly", "pytorch" or "wrong", and the reason for it."""
    function, graphs, reasons = operator.op, [], []

    def eager(args: Any, kwargs: Any) -> Any:
        # PyTorch takes any view that a compiled part returns, so the copy is what makes views run compiled.
        return [x.clone() for x in tensors_in(function(*args, **kwargs))]

    def counting(module: Any, inputs: Any) -> Any:
        graphs.append(module)
        return backend(module, inputs, options={"backend": stage_backend})

    for at, sample in enumerate(samples_of(operator, count)):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        del log.lines[:], graphs[:]
        compiled = torch.compile(eager, backend=counting, dynamic=False)
        try:
            found = mismatch(eager, compiled, sample, False) or mismatch(eager, compiled, sample, True)
        except Exception as error:
            found, first_line = None, str(error).strip().partition("\n")[0]
            log.lines.append(f"it raises {type(error).__name__}: {first_line}")
        is_whole = graphs and not torch._dynamo.utils.counters["graph_break"]
        reasons.append(log.lines[0] if log.lines else None if is_whole else "Dynamo doesn't trace it")
        is_expected = {(operator.name, found), (operator.full_name, found)} & (WRONG_IN_PYTORCH | NOT_UNIQUE)
        if found and not operator.name.startswith(UNDEFINED) and not is_expected:
            return "wrong", f"sample {at}, {found}"
    left = [reason for reason in reasons if reason] if reasons else ["it has no samples"]
    return ("compiled", "") if not left else ("partly" if len(left) < len(reasons) else "pytorch", left[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="OpInfo's names; by default, all")
    parser.add_argument("--samples", type=int, default=4, help="the most samples to try for each operator")
    parser.add_argument("--backend", default="numpy", help="stagejit's back end")
    arguments, operators, log, verdicts = parser.parse_args(), differentiable_operators(), Log(), Counter[str]()
    warnings.simplefilter("ignore")
    logging.getLogger("stagejit.torch").addHandler(log)
    # OpInfo's own way to seed a random operator hides the operator from Dynamo.
    database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    for name in arguments.names or operators:
        verdict, reason = survey(operators[name], arguments.samples, arguments.backend, log)
        verdicts[verdict] += 1
        print(f"{verdict:9} {name:45} {reason}".rstrip(), flush=True)
    print(f"Of {verdicts.total()} operators: " + ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    sys.exit(verdicts["wrong"] > 0)


if __name__ == "__main__":
    main()
