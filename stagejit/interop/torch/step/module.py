"""What `stagejit.torch.compile` makes of a module."""

from typing import Any, Self

import torch

from stagejit.interop.torch.step.function import CompiledStep

_SHARED = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_OF_THE_STEP = ("hits", "misses", "graph_for", "profile", "jit_debug_info", "__wrapped__", "_verified_by")


class CompiledModule(torch.nn.Module):
    """Calls a module through a `CompiledStep`. It shares the module's children and tensors, under the same names."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.__dict__.update({name: vars(module)[name] for name in _SHARED}, _step=CompiledStep(module))
        self.training = module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self.__wrapped__.train(mode)
        self.training = self.__wrapped__.training
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.load_state_dict(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """The step reads the original's attributes, so that is where they are set."""
        if "_step" in vars(self):
            setattr(self.__wrapped__, name, value)
        if "_step" not in vars(self) or name in vars(self):
            self.__dict__[name] = value

    def __getattr__(self, name: str) -> Any:
        if "_step" not in vars(self) or (name.startswith("__") and name not in _OF_THE_STEP):
            raise AttributeError(name)
        step = vars(self)["_step"]
        return getattr(step if name in _OF_THE_STEP else step.__wrapped__, name)
