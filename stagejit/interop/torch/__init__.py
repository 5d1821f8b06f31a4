"""The back end of `torch.compile(model, backend="stagejit")`, whose results can be differentiated to any order."""

from typing import Any

from stagejit.interop.torch import entry

__all__ = ["backend"]

backend: Any


def __getattr__(name: str) -> Any:
    """PyTorch fetches `backend` when a user first names it, and only then is `nn.Module.compile` wrapped.

    Merely importing this package, as `sj.verify` does, changes nothing of PyTorch's.
    """
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = entry.backend
    entry.support_module_compile()
    return entry.backend
