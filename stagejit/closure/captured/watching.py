"""Reports each Python function and each built-in that is called during a trace.

It uses `sys.monitoring`, or `sys.setprofile` on Python 3.11, and leaves a profiler, a debugger or coverage working.
"""

import gc
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, MethodDescriptorType
from typing import Any, Protocol

from stagejit.eager.interception import running_tracer
from stagejit.locks import Lock
from stagejit.tracing.records import NeedsEagerError

_PACKAGE = __name__.partition(".")[0] + "."


class Listener(Protocol):
    def entered(self, frame: FrameType) -> None:
        """A Python function that isn't stagejit's is about to run in `frame`."""

    def calls(self, frame: FrameType, builtin: BuiltinFunctionType) -> None:
        """`frame`, which isn't stagejit's, is about to call a function that is written in C."""

    def reads_all_attributes(self, value: Any) -> None:
        """stagejit itself is about to read every attribute of the user's `value`."""


class CannotWatchError(NeedsEagerError):
    """Python reports no calls just now, as at a debugger's prompt."""


# The listener of each running trace. Calls are reported only to the trace that they run under. That leaves out other
# threads, and code that runs outside the trace on every call, such as an opaque `Function`.
_LISTENERS: dict[Any, Listener] = {}
_LOCK = Lock()
_is_ours: dict[Any, bool] = {}  # by module name


def _classify(module: Any) -> bool:
    _is_ours[module] = isinstance(module, str) and module.startswith(_PACKAGE)
    return _is_ours[module]


def note_all_attributes_read(value: Any) -> None:
    """Has the running trace guard every attribute of `value`.

    Normally only the attributes that the user's code names are guarded. stagejit's own code isn't watched, so it has
    to report what it reads, as when `tree_map` visits the fields of a captured dataclass.
    """
    if _LISTENERS and (listener := _LISTENERS.get(running_tracer())):
        listener.reads_all_attributes(value)


class _Probe:
    """Finds out whether calls are reported at all."""

    has_heard = False

    def entered(self, frame: FrameType) -> None:
        self.has_heard = True

    def calls(self, frame: FrameType, builtin: BuiltinFunctionType) -> None:
        pass

    def reads_all_attributes(self, value: Any) -> None:
        pass


_foreign_function = eval("lambda: None", {})


def _check_reporting(listener: Listener) -> None:
    trace = running_tracer()
    _LISTENERS[trace] = probe = _Probe()
    _foreign_function()
    _LISTENERS[trace] = listener
    if not probe.has_heard:
        raise CannotWatchError("a debugger or a profiler keeps Python from reporting the calls of a trace")


def _run_checked(listener: Listener, call: Callable[[], Any]) -> Any:
    _check_reporting(listener)
    result = call()
    _check_reporting(listener)  # the function may have started a profiler of its own
    return result


if sys.version_info >= (3, 12):
    _EVENTS = sys.monitoring.events
    _tool: int | None = None

    def _on_start(_code: Any, _offset: int) -> Any:
        frame = sys._getframe(1)
        if _is_ours.get(module := frame.f_globals.get("__name__")) or _classify(module):
            return sys.monitoring.DISABLE
        if listener := _LISTENERS.get(running_tracer()):
            listener.entered(frame)

    def _on_call(_code: Any, _offset: int, called: Any, first_argument: Any) -> Any:
        frame = sys._getframe(1)
        if _is_ours.get(module := frame.f_globals.get("__name__")) or _classify(module):
            return sys.monitoring.DISABLE
        if listener := _LISTENERS.get(running_tracer()):
            if type(called) is MethodDescriptorType and issubclass(type(first_argument), called.__objclass__):
                called = called.__get__(first_argument, type(first_argument))  # Python 3.12 crashes without the type
            if issubclass(type(called), BuiltinFunctionType):
                listener.calls(frame, called)

    def _start_reporting() -> None:
        global _tool
        _tool = next((tool for tool in (4, 3, 5) if sys.monitoring.get_tool(tool) is None), None)
        if _tool is not None:
            sys.monitoring.use_tool_id(_tool, "stagejit")
            sys.monitoring.register_callback(_tool, _EVENTS.PY_START, _on_start)
            sys.monitoring.register_callback(_tool, _EVENTS.CALL, _on_call)
            sys.monitoring.set_events(_tool, _EVENTS.PY_START | _EVENTS.CALL)

    def _stop_reporting() -> None:
        global _tool
        if _tool is not None and sys.monitoring.get_tool(_tool) == "stagejit":
            sys.monitoring.set_events(_tool, 0)
            sys.monitoring.free_tool_id(_tool)
        _tool = None

    _run_reported = _run_checked

else:

    def _start_reporting() -> None:
        """A profile function belongs to one thread, so `_run_reported` sets it."""

    _stop_reporting = _start_reporting

    def _on_event(frame: FrameType, event: str, argument: Any) -> None:
        if event[0] != "c" or _is_ours.get(module := frame.f_globals.get("__name__")) or _classify(module):
            return
        if listener := _LISTENERS.get(running_tracer()):
            if event == "call":
                listener.entered(frame)
            elif event == "c_call":
                listener.calls(frame, argument)

    def _run_reported(listener: Listener, call: Callable[[], Any]) -> Any:
        earlier: Any = sys.getprofile()

        def to_both(frame: FrameType, event: str, argument: Any) -> None:
            earlier(frame, event, argument)
            _on_event(frame, event, argument)

        # cProfile's hook is written in C and can't be called from here. It pauses, and its `enable` resumes it.
        is_paused = earlier is not None and not callable(earlier)
        if is_paused and not hasattr(earlier, "enable"):
            raise CannotWatchError("a profiler holds the hook that reports the calls of a trace")
        try:
            sys.setprofile(to_both if callable(earlier) and earlier is not _on_event else _on_event)
            return _run_checked(listener, call)
        finally:
            if is_paused:
                earlier.enable()
            else:
                sys.setprofile(earlier)


_was_collecting = False


def run_watched(listener: Listener, call: Callable[[], Any]) -> Any:
    """Runs `call` in the running trace. The garbage collector waits, since it would run other people's code there."""
    global _was_collecting
    trace = running_tracer()
    try:
        with _LOCK:
            _LISTENERS[trace] = listener
            if len(_LISTENERS) == 1:
                _was_collecting = gc.isenabled()
                gc.disable()
                _start_reporting()
        return _run_reported(listener, call)
    finally:
        try:
            _stop_watching(trace)
        except KeyboardInterrupt:  # Ctrl-C must not leave the garbage collector off
            _stop_watching(trace)
            raise


def _stop_watching(trace: Any) -> None:
    """Doing this twice, or after half of the set-up, does no harm."""
    global _was_collecting
    with _LOCK:
        _LISTENERS.pop(trace, None)
        if not _LISTENERS:
            _stop_reporting()
            if _was_collecting:
                gc.enable()
            _was_collecting = False
