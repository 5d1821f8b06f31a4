"""The errors by which the bridge falls back to PyTorch, and the log in which it reports that."""

import logging

LOGGER = logging.getLogger("stagejit.torch")


class LeftToPyTorchError(Exception):
    """Something can't be compiled. The bridge always catches this, and logs its message as the reason."""


class StageError(RuntimeError):
    """A stage couldn't read its inputs or run, for the reason that is this error's cause."""


def require_internal(owner: object, *names: str) -> None:
    """Checks now for private attributes that generated code will use, since by then it is too late to fall back."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise LeftToPyTorchError(f"this version of PyTorch has no {missing[0]}")


def reason_of(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, LeftToPyTorchError) else f"{type(error).__name__}: {text}"


def report(what: str, reason: str) -> None:
    LOGGER.warning("stagejit: %s runs in PyTorch: %s", what, reason)
