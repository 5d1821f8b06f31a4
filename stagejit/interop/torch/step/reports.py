"""Describes a plan to the user: its listing, its profile, and the share of it that is compiled."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from stagejit.closure.listing import Listing, stage_lines
from stagejit.closure.profile import KernelRow, Profile, profile_stages
from stagejit.interop.torch.step.events import OptimiserStep
from stagejit.interop.torch.step.planning import InPyTorch, Part, Plan
from stagejit.ir.printer import Printer
from stagejit.ir.sizes import substitute


def _parts(plan: Plan) -> list[Part]:
    return [step for step in plan.steps if isinstance(step, Part)]


def _in_pytorch(step: InPyTorch | OptimiserStep) -> str:
    if isinstance(step, OptimiserStep):
        return f"in PyTorch: the step of {type(step.scheduler or step.optimiser).__name__}"
    return f"in PyTorch: {step.operation.op} at {step.operation.line}: {step.reason}"


def listing(plan: Plan) -> Listing:
    lines: list[str] = []
    for step in plan.steps:
        if isinstance(step, Part):
            _, *body = stage_lines(Printer(), step.compiled.stage, {}, lowered=True)[0]
            lines += [*step.modes, f"compiled part {_parts(plan).index(step)}", *body]
        elif isinstance(step, InPyTorch | OptimiserStep):
            lines.append(_in_pytorch(step))
    return Listing("\n".join(lines))


def profile(plan: Plan) -> Profile:
    """Each part is listed as a stage. It runs at the recorded sizes, on ones, and on zeros for integers."""
    rows: list[KernelRow] = []
    for number, part in enumerate(_parts(plan)):
        sizes = part.sizes.examples
        arrays = [
            np.full(substitute(x.shape, sizes), x.dtype.kind == "f", x.dtype) for x in part.compiled.stage.graph.inputs
        ]
        rows += [row._replace(stage=number) for row in profile_stages(part.compiled.stage, arrays, sizes).kernels]
    return Profile(tuple(rows))


def summary(plan: Plan) -> Iterator[str]:
    """The share counts the recorded operators, apart from views and those of the optimiser's step."""
    total = plan.compiled_count + sum(isinstance(step, InPyTorch) for step in plan.steps)
    share = 100 * plan.compiled_count // total if total else 100
    yield f"compiled: {share}% ({plan.compiled_count} of {total} operators), in {len(_parts(plan))} native call(s)"
    if plan.needs_engine:
        yield f"backward passes are compiled as PyTorch ran them: {plan.needs_engine}"
    for part in _parts(plan):
        yield from part.modes
    left = Counter(_in_pytorch(step) for step in plan.steps if isinstance(step, InPyTorch | OptimiserStep))
    yield from (line if count == 1 else f"{line} ({count} times)" for line, count in left.items())
