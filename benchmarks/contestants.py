"""Each contestant turns a workload into `step(params, batch) -> (loss, gradients)`.

Libraries are imported by the builders, so that a process holds only the one that it measures.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from fields import ColumnField, FolxField, ForwardField, FunctionalField, JetField, SlicedField, TapeField
from scanned import SCANNED
from workloads import Workload

FUNCTIONS = ("tanh", "exp", "sqrt", "sin", "cos", "log", "concatenate", "ones_like")
BASELINE_FOLDER = "STAGEJIT_BENCH_BASELINE"  # the environment variable that tells `sj-baseline` where its source is


class Entry(NamedTuple):
    """A step, with what converts one NumPy array for it, and what lays out a batch of them beforehand."""

    step: Callable[..., Any]
    convert: Callable[[np.ndarray], Any]
    arrange: Callable[[list[Any]], list[Any]] = list


def library(module: Any, **extra: Any) -> SimpleNamespace:
    return SimpleNamespace(**{name: getattr(module, name) for name in FUNCTIONS}, repeat=python_loop, **extra)


def python_loop(step, state, count):
    for _ in range(count):
        state = step(state)
    return state


def scanned_loop(scan, step, state, count):
    return scan(lambda state, _: (step(state), None), tuple(state), length=count)[0]


def on_tape(lib: SimpleNamespace, grad) -> SimpleNamespace:
    """Adds `lib.grad` and the fields, built on the `grad` of the library's tape."""

    def differentiate(fn, xs):
        xs = [x if x.requires_grad else x.detach().requires_grad_() for x in xs]
        outputs = fn(*xs)
        return grad(outputs[0].sum(), xs, create_graph=True), outputs

    lib.grad, lib.tape_grad = differentiate, grad
    lib.field, lib.sliced_field, lib.column_field = (partial(f, lib) for f in (TapeField, SlicedField, ColumnField))
    return lib


def tape_step(workload, lib, grad, unit):
    def step(params, batch):
        params = [p.detach().requires_grad_() for p in params]
        loss = workload.loss(lib, unit, params, *batch)
        return loss.detach(), grad(loss, params, allow_unused=True)

    return step


def functional(lib: SimpleNamespace, transforms: Any, field: type = FunctionalField) -> SimpleNamespace:
    """Adds `lib.grad` and the fields, built on the library's transforms. The tape's three idioms become one."""

    def differentiate(fn, xs):
        def summed(xs):
            outputs = fn(*xs)
            return outputs[0].sum(), outputs

        return transforms.grad(summed, has_aux=True)(list(xs))

    lib.grad = differentiate
    lib.field = lib.sliced_field = lib.column_field = partial(field, transforms)
    return lib


def functional_step(workload, lib):
    unit = partial(workload.unit, lib)

    def step(params, batch):
        gradients, (loss,) = lib.grad(lambda *p: (workload.loss(lib, unit, list(p), *batch),), params)
        return loss, gradients

    return step


def stagejit(workload: Workload, mode: str) -> Entry:
    """`staged` compiles the unit alone, under the eager tape; `whole` compiles the full step."""
    import scipy.special

    import stagejit as sj

    lib = on_tape(library(np, sigmoid=scipy.special.expit, split=np.split, func=sj.func), sj.grad)
    if mode == "whole" and hasattr(sj.func, "scan"):  # an older baseline has none
        lib.repeat = partial(scanned_loop, sj.func.scan)

    def unit(*args):
        return workload.unit(lib, *args)

    if mode == "staged":
        unit = sj.compile(unit, nderivs=workload.nderivs)
    step = tape_step(workload, lib, sj.grad, unit)
    return Entry(sj.compile(step, nderivs=0) if mode == "whole" else step, sj.tensor)


def baseline(workload: Workload) -> Entry:
    """`sj-whole` from the revision that `run.py --baseline` has exported."""
    folder = os.environ[BASELINE_FOLDER]
    sys.path.insert(0, folder)
    entry = stagejit(workload, "whole")
    if not sys.modules["stagejit"].__file__.startswith(folder):
        raise ImportError(f"stagejit was not imported from {folder}")
    return entry


def torch_library() -> SimpleNamespace:
    import torch

    func = SimpleNamespace(vmap=torch.func.vmap, jacobian=torch.func.jacrev, hessian=torch.func.hessian)
    return library(torch, sigmoid=torch.sigmoid, split=torch.chunk, func=func)


def torch_tape(workload: Workload, mode: str) -> Entry:
    """Plain PyTorch under its own tape.

    `script` compiles the unit with TorchScript, `stagejit` compiles it with us, and `whole` gives us the full step.
    """
    import torch

    grad = torch.autograd.grad
    lib = on_tape(torch_library(), grad)
    traced = []

    def unit(*args):
        return workload.unit(lib, *args)

    def scripted(*args):
        if not traced:
            traced.append(torch.jit.trace(unit, args, check_trace=False))
        return traced[0](*args)

    chosen = scripted if mode == "script" else unit
    if mode == "stagejit":
        chosen = torch.compile(unit, backend="stagejit", fullgraph=True)
    step = tape_step(workload, lib, grad, chosen)
    return Entry(import_module("stagejit.torch").compile(step) if mode == "whole" else step, torch.from_numpy)


def torch_compile(workload: Workload, mode: str | None = None) -> Entry:
    """The whole step over `torch.func`: `torch.compile` refuses double backward under the tape."""
    import torch

    lib = functional(torch_library(), torch.func)
    return Entry(torch.compile(functional_step(workload, lib), fullgraph=True, mode=mode), torch.from_numpy)


def jax_jit(workload: Workload, field: type = FunctionalField) -> Entry:
    """`field` is the idiom in which an equation's partial derivatives are taken."""
    import jax

    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    lib = functional(library(jax.numpy, sigmoid=jax.nn.sigmoid, split=jax.numpy.split, func=jax), jax, field)
    lib.repeat = partial(scanned_loop, jax.lax.scan)
    step = jax.jit(functional_step(workload, lib))
    return Entry(lambda *args: jax.block_until_ready(step(*args)), jax.numpy.asarray)


def jax_scan(workload: Workload) -> Entry:
    """JAX's own idiom for a recurrence. Its sequence is stacked before the clock starts."""
    import jax

    loss, states = SCANNED[workload.loss]
    entry = jax_jit(replace(workload, loss=partial(loss, jax.lax.scan)))
    return entry._replace(arrange=lambda batch: [*batch[:states], jax.numpy.stack(batch[states:])])


CONTESTANTS: dict[str, Callable[[Workload], Entry]] = {
    "sj-eager": partial(stagejit, mode="eager"),
    "sj-staged": partial(stagejit, mode="staged"),
    "sj-whole": partial(stagejit, mode="whole"),
    "sj-baseline": baseline,
    "sj-torch": partial(torch_tape, mode="stagejit"),
    "sj-torch-whole": partial(torch_tape, mode="whole"),
    "torch-script": partial(torch_tape, mode="script"),
    "torch-compile": torch_compile,
    "jax-jit": jax_jit,
    "jax-scan": jax_scan,
    "jax-forward": partial(jax_jit, field=ForwardField),
    "jax-jet": partial(jax_jit, field=JetField),
    "jax-folx": partial(jax_jit, field=FolxField),
    "torch-eager": partial(torch_tape, mode="eager"),
}
JAX_IDIOMS = ("jax-scan", "jax-forward", "jax-jet", "jax-folx")  # each differs from `jax-jit` in one idiom


# These differ from the ones above only on a GPU.
GPU_CONTESTANTS: dict[str, Callable[[Workload], Entry]] = {
    "sj-untiled": partial(stagejit, mode="whole"),
    "torch-graphs": partial(torch_compile, mode="reduce-overhead"),
}


def takes_part(contestant: str, workload: Workload) -> bool:
    """An idiom of JAX is left out of the workloads that have no use for it."""
    if contestant == "sj-baseline":
        return BASELINE_FOLDER in os.environ
    if contestant == "jax-folx" and not importlib.util.find_spec("folx"):
        return False
    if contestant == "jax-scan":
        return workload.loss in SCANNED
    return workload.uses_fields or contestant not in JAX_IDIOMS
