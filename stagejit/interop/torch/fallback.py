"""How the bridge says that something runs in PyTorch."""

import logging

LOGGER = logging.getLogger("stagejit.torch")


class LeftToPyTorchError(Exception):
    """Its message is the reason. It never reaches the user."""


class StageError(RuntimeError):
    """A stage couldn't read its inputs or run, for the reason that is this error's cause."""


def require_internal(owner: object, *names: str) -> None:
    """For PyTorch's private attributes that only generated code uses, when it is too late to step aside."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise LeftToPyTorchError(f"this version of PyTorch has no {missing[0]}")


def reason_of(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, LeftToPyTorchError) else f"{type(error).__name__}: {text}"


def report(what: str, reason: str) -> None:
    LOGGER.warning("stagejit: %s runs in PyTorch: %s", what, reason)
