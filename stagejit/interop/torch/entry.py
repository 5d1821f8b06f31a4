"""The function that `torch.compile` calls for each graph.

The bridge relies on private parts of PyTorch. The modules that use them are imported late and inside `try`, so that a
release of PyTorch in which one has changed runs the graph itself, with a line in the log.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from torch.fx import GraphModule

from stagejit.backends.registry import check_backend
from stagejit.interop.torch.eager_frame import run_frame_eagerly
from stagejit.interop.torch.fallback import LOGGER, reason_of, report
from stagejit.interop.torch.functions import call_regions_plainly, keep_functions_whole
from stagejit.stages.stage import Options

_OPTIONS = ("backend", "optimize")


def support_module_compile() -> None:
    try:
        import_module(f"{__package__}.module_compile").repair_module_compile(backend)
    except (ImportError, AttributeError) as error:
        LOGGER.warning("stagejit: use torch.compile(module), not module.compile(), here: %s", reason_of(error))


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `options` may hold `sj.compile`'s `backend` and `optimize`."""
    if unknown := sorted(set(options or ()) - set(_OPTIONS)):
        raise ValueError(f"stagejit has no option {unknown[0]!r}; it has {' and '.join(map(repr, _OPTIONS))}")
    chosen = Options(**options or {})
    check_backend(chosen.backend)
    if obstacle := keep_functions_whole(module):
        report("a whole frame", obstacle)
        return run_frame_eagerly(module)
    call_regions_plainly(module)
    try:
        function = import_module(f"{__package__}.assembly").assembled(module, inputs, chosen).forward
    except Exception as error:
        report("a whole graph", reason_of(error))
        return module.forward
    with suppress(Exception):  # trimming only saves time, so a failure needs no report
        import_module(f"{__package__}.prologue").trim_prologue(module, function)
    return function
