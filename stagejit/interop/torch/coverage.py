"""Counts the operators that PyTorch itself runs in a call, so that `verify` can say how much of it was compiled."""

from collections import Counter
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class OperatorCount(TorchDispatchMode):
    """Counts the operators by name. Views and reads of a scalar compute nothing, so they aren't counted."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.names: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would run everything eagerly under this mode."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.__name__.partition(".")[0]
        if not getattr(op, "is_view", False) and name not in ("_unsafe_view", "_local_scalar_dense"):
            self.names[name] += 1
        return op(*args, **kwargs or {})
