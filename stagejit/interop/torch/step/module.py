"""What `stagejit.torch.compile` makes of a module."""

from collections.abc import Callable
from typing import Any, Self

import torch

from stagejit.interop.torch.step.function import CompiledStep

_SHARED = (
    *("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"),
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
_OF_THE_STEP = ("hits", "misses", "graph_for", "profile", "jit_debug_info", "__wrapped__", "_verified_by")


class CompiledModule(torch.nn.Module):
    """Calls a module through a `CompiledStep`. It shares the module's children and tensors, under the same names."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.__dict__.update({name: vars(module)[name] for name in _SHARED}, _step=CompiledStep(module))
        del self.__dict__["training"]  # so that `__getattr__` gives the original's

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self.__wrapped__.train(mode)
        return self

    def apply(self, fn: Callable[[torch.nn.Module], None]) -> Self:
        self.__wrapped__.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """This is how `to()`, `double()` and the like reach a module, whose class may override it."""
        self.__wrapped__._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """A parent's `load_state_dict` calls this, and not the method above."""
        self.__wrapped__._load_from_state_dict(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """The step reads the original's attributes, so that is where they are set."""
        if name == "__class__":
            raise TypeError("a compiled module can't change its class; parametrize the module before you compile it")
        if "_step" in vars(self):
            setattr(self.__wrapped__, name, value)
        if "_step" not in vars(self) or name in vars(self):
            self.__dict__[name] = value

    def __getattr__(self, name: str) -> Any:
        if "_step" not in vars(self) or (name.startswith("__") and name not in _OF_THE_STEP):
            raise AttributeError(name)
        step = vars(self)["_step"]
        return getattr(step if name in _OF_THE_STEP else step.__wrapped__, name)
