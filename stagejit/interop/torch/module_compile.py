"""Makes `module.compile(backend="stagejit")` do what it says. PyTorch's own method has two silent faults.

It compiles nothing where `forward` is PyTorch's own, as a `Sequential`'s is. And it stores a function that is bound
to the module, so a copy of the module's attributes, such as `higher` makes, runs with the original's parameters.

A back end hears of neither, so `nn.Module.compile` itself is wrapped. Calls for other back ends pass through it.
"""

import inspect
import sys
from collections.abc import Callable
from functools import update_wrapper, wraps
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo import trace_rules
from torch._dynamo.external_utils import wrap_inline
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.nn import GRU, LSTM, RNN, Module

from stagejit.interop.torch.fallback import report

_MODULE_CALL = Module._wrapped_call_impl.__code__


def _compile_in_place(module: Module, **settings: Any) -> None:
    if not torch._dynamo.config.allow_rnn:
        for name in sorted({type(x).__name__ for x in module.modules() if isinstance(x, RNN | GRU | LSTM)}):
            report(
                name, "Dynamo doesn't trace PyTorch's recurrent layers; a loop over a cell, such as LSTMCell, compiles"
            )
    # Dynamo never starts at a frame of PyTorch's own, but it follows a call into one.
    is_skipped = trace_rules.check(module.forward)
    compiled = torch.compile(wrap_inline(module._call_impl) if is_skipped else module._call_impl, **settings)
    is_reported = False

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_reported
        caller = sys._getframe(1)  # an instance's attribute isn't told which instance it was read from
        called = caller.f_locals["self"] if caller.f_code is _MODULE_CALL else module
        if called is module:
            return compiled(*args, **kwargs)
        if not is_reported:
            is_reported = True
            report(f"a copy of a compiled {type(module).__name__}", "only the original module was compiled")
        return called._call_impl(*args, **kwargs)

    set_code_exec_strategy(call.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
    module._compiled_call_impl = update_wrapper(call, compiled)


class _FirstAssignment:
    """Stands in for `Module._compiled_call_impl` until the call of PyTorch's method that is under way assigns it."""

    def __init__(self, module: Module, settings: dict[str, Any]) -> None:
        self._module, self._settings = module, settings

    def __get__(self, module: Module | None, _owner: type) -> Any:
        return None if module is None else vars(module).get("_compiled_call_impl")

    def __set__(self, module: Module, value: Any) -> None:
        vars(module)["_compiled_call_impl"] = value
        if module is self._module:
            Module._compiled_call_impl = None
            if sys._getframe(2).f_locals.get("kwargs") is self._settings:  # and not a later call, after an error
                _compile_in_place(module, **self._settings)


def repair_module_compile(backend: Callable[..., Any]) -> None:
    original = Module.compile

    def is_ours(settings: dict[str, Any]) -> bool:
        get_default = getattr(torch.compiler, "get_default_backend", lambda: None)  # which older releases lack
        return (settings.get("backend") or get_default()) in ("stagejit", backend)

    @wraps(original)
    def compile(self: Module, *args: Any, **kwargs: Any) -> None:
        method = _compile_in_place if is_ours(kwargs) and not args else original
        method(self, *args, **kwargs)

    Module.compile = compile
    # PyTorch imports a back end when it is first named, which may be in a call of the original method.
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not inspect.unwrap(original).__code__:
        frame = frame.f_back
    if frame is not None and is_ours(frame.f_locals["kwargs"]):
        Module._compiled_call_impl = _FirstAssignment(frame.f_locals["self"], frame.f_locals["kwargs"])
