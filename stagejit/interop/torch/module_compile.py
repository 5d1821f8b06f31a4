"""Makes `module.compile(backend="stagejit")` do what it says. PyTorch's own method has two silent faults.

It compiles nothing where `forward` is PyTorch's own, as a `Sequential`'s is. And it stores a function that is bound
to the module, so a copy of the module's attributes, such as `higher` makes, runs with the original's parameters.

PyTorch calls a back end in neither case, so the only place to repair them is `nn.Module.compile` itself. Wrapping it is
the one lasting change that the bridge makes to PyTorch. A call for another back end goes to the original unchanged.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from types import FrameType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo import trace_rules
from torch._dynamo.external_utils import wrap_inline
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.nn import GRU, LSTM, RNN, Module

from stagejit.interop.torch.fallback import report

_MODULE_CALL = Module._wrapped_call_impl.__code__


def _compiled_call(module: Module, compile: Callable[[Any], Any]) -> Callable[..., Any]:
    """The function for `module._compiled_call_impl`. `compile` is `torch.compile` with the user's settings."""
    if not torch._dynamo.config.allow_rnn:
        for name in sorted({type(x).__name__ for x in module.modules() if isinstance(x, RNN | GRU | LSTM)}):
            report(
                name, "Dynamo doesn't trace PyTorch's recurrent layers; a loop over a cell, such as LSTMCell, compiles"
            )
    # Dynamo never starts tracing at one of PyTorch's own frames, but it does follow a call into one from a wrapper.
    is_skipped = trace_rules.check(module.forward)
    compiled = compile(wrap_inline(module._call_impl) if is_skipped else module._call_impl)
    is_reported = False

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_reported
        # A function stored on an instance gets no `self`, so only the caller's frame shows which module was called.
        caller = sys._getframe(1)
        called = caller.f_locals["self"] if caller.f_code is _MODULE_CALL else module
        if called is module:
            return compiled(*args, **kwargs)
        if not is_reported:
            is_reported = True
            report(f"a copy of a compiled {type(module).__name__}", "only the original module was compiled")
        return called._call_impl(*args, **kwargs)

    set_code_exec_strategy(call.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
    return update_wrapper(call, compiled)


def _frame_running(function: Callable[..., Any]) -> FrameType | None:
    """The innermost call of `function` that is under way in this thread."""
    frame, code = inspect.currentframe(), inspect.unwrap(function).__code__
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame


def _repair_running_call(method: Callable[..., Any], frame: FrameType) -> None:
    """Repairs the call of PyTorch's own `method` that is running in `frame`, which began before it was wrapped.

    Its next step, after looking up the back end, is to call `torch._dynamo.optimize`. That function is replaced for
    this one call, and is put back before anything else can fail.
    """
    optimize, thread, module = torch._dynamo.optimize, threading.get_ident(), frame.f_locals["self"]

    @wraps(optimize)
    def optimize_once(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            torch._dynamo.optimize = optimize
        compile = optimize(*args, **kwargs)
        return (lambda _call_impl: _compiled_call(module, compile)) if _frame_running(method) is frame else compile

    torch._dynamo.optimize = optimize_once


def repair_module_compile(backend: Callable[..., Any]) -> None:
    original = Module.compile

    def is_ours(settings: dict[str, Any]) -> bool:
        get_default = getattr(torch.compiler, "get_default_backend", lambda: None)  # older releases lack it
        return (settings.get("backend") or get_default()) in ("stagejit", backend)

    @wraps(original)
    def compile(self: Module, *args: Any, **kwargs: Any) -> None:
        if is_ours(kwargs) and not args:
            self._compiled_call_impl = _compiled_call(self, partial(torch.compile, **kwargs))
        else:
            original(self, *args, **kwargs)

    Module.compile = compile
    # PyTorch loads a back end when it is first named, and that may be inside a call of the original method.
    if (frame := _frame_running(original)) is not None and is_ours(frame.f_locals["kwargs"]):
        _repair_running_call(original, frame)
