"""The base of optimisers. State is made up front and updated in place, so that a whole step compiles."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from stagejit.closure.captured.stateful import Stateful
from stagejit.eager.complex_tensor import ComplexTensor, is_complex, real_tensors
from stagejit.eager.context import enable_grad, no_grad
from stagejit.eager.tensor import Tensor
from stagejit.optim.groups import ParamGroup

State = dict[str, Any]


def checked(name: str, value: Any, below: float = np.inf) -> Any:
    """A setting that must not be negative, as a float or as the tensor that it was."""
    if isinstance(value, str | list | tuple) or getattr(value, "size", 1) != 1:
        raise ValueError(f"Invalid {name}: {value!r} is not one number")
    if not 0 <= value < below:
        raise ValueError(f"Invalid {name}: {value} is not in [0, {below})")
    return value if isinstance(value, Tensor) else 1.0 * value


def zeros_like(parameter: Tensor) -> Tensor:
    return Tensor(np.zeros_like(parameter))


def matches(buffer: Tensor | None, parameter: Tensor) -> bool:
    return buffer is not None and (buffer.dtype, buffer.device) == (parameter.dtype, parameter.device)


def _ordered(params: Any) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise TypeError("optimizer parameters need a fixed order, which a set doesn't have; use a list")
    return list(params)


def _copied(value: Any) -> Any:
    return Tensor(value) if isinstance(value, Tensor) else value


def no_steps(parameter: Tensor) -> Tensor:
    """A count of zero steps, in the parameter's precision and on its device."""
    return placed(0, real_tensors(parameter)[0])


def placed(value: Any, like: Tensor) -> Tensor:
    """A copy with the dtype and the device of `like`."""
    copy = Tensor(value, like.dtype)
    return copy if copy.device == like.device else copy.to(like.device)


class Optimizer(Stateful):
    """Holds `param_groups` and `state`. A subclass passes its default settings, and defines `step`."""

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor | Mapping) or not isinstance(params, Iterable):
            raise TypeError(f"params must be an iterable of tensors or of dicts, not a {type(params).__name__}")
        self.defaults = dict(defaults)
        self.param_groups: list[ParamGroup] = []
        self.state: defaultdict[Tensor, State] = defaultdict(dict)
        groups = _ordered(params)
        if not groups:
            raise ValueError("optimizer got an empty parameter list")
        for group in groups if isinstance(groups[0], Mapping) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds `param_group["params"]`, with the settings that differ from the defaults."""
        if not isinstance(param_group, Mapping):
            raise TypeError(f"param_group must be a dict, not a {type(param_group).__name__}")
        given = param_group["params"]
        params, names = [given] if isinstance(given, Tensor) else _ordered(given), {}
        if params and all(isinstance(x, tuple) for x in params):
            params, names = [x for _, x in params], {"param_names": [name for name, _ in params]}
        for parameter in params:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"optimizer can only optimize Tensors, but got a {type(parameter).__name__}")
            if not parameter.is_leaf:
                raise ValueError("can't optimize a non-leaf Tensor")
        if len(set(params)) != len(params):
            warnings.warn("optimizer contains a parameter group with duplicate parameters", UserWarning, stacklevel=2)
        if not set(params).isdisjoint(self._parameters()):
            raise ValueError("some parameters appear in more than one parameter group")
        group = ParamGroup({"params": params}, self.defaults, {**param_group, "params": params, **names})
        self.param_groups.append(group)
        for parameter in params:
            self._state_of(parameter, group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            parameter.grad = None if set_to_none or parameter.grad is None else zeros_like(parameter)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a `.grad`. It first calls `closure`, if given, and returns its result."""
        with enable_grad():
            loss = None if closure is None else closure()
        with no_grad():
            for group in self._groups():
                for parameter in group["params"]:
                    if (grad := parameter.grad) is not None:
                        update = self._update_parts if type(parameter) is ComplexTensor else self._update
                        update(parameter, grad, group, self._state_of(parameter, group))
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Copies of the state and the settings, with each parameter replaced by its position."""
        positions = {x: position for position, x in enumerate(self._parameters())}
        states = {position: self.state[x] for x, position in positions.items() if self.state.get(x)}
        return {
            "state": {position: {key: _copied(x) for key, x in state.items()} for position, state in states.items()},
            "param_groups": [
                {key: [positions[p] for p in x] if key == "params" else _copied(x) for key, x in group.items()}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copies in what `state_dict` gave. If it raises, nothing has been changed."""
        saved_groups = state_dict["param_groups"]
        if [len(x["params"]) for x in saved_groups] != [len(x["params"]) for x in self.param_groups]:
            raise ValueError("the loaded state dict's parameter groups don't match the optimizer's in number or size")
        settings = [{key: _copied(x) for key, x in saved.items() if key != "params"} for saved in saved_groups]
        states = {}
        for group, saved, setting in zip(self.param_groups, saved_groups, settings):
            loaded = ParamGroup(group, setting)
            for parameter, position in zip(group["params"], saved["params"]):
                states[parameter] = self._loaded(parameter, loaded, state_dict["state"].get(position))
        for group, setting in zip(self.param_groups, settings):
            group.update(setting)
        self.state.clear()
        self.state.update({parameter: state for parameter, state in states.items() if state})

    def __repr__(self) -> str:
        groups = [{key: x for key, x in group.items() if key != "params"} for group in self.param_groups]
        return f"{type(self).__name__}({', '.join(map(repr, groups))})"

    def _groups(self) -> list[ParamGroup]:
        if not all(isinstance(group, ParamGroup) for group in self.param_groups):
            raise TypeError("param_groups can't hold a plain dict; call add_param_group, or a group's update")
        return self.param_groups

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _initial_state(self, parameter: Tensor, group: ParamGroup) -> State:
        return {}

    def _fits(self, state: State, parameter: Tensor, group: ParamGroup) -> bool:
        """False where the state was cleared, a setting asks for more of it, or the parameter was cast or moved."""
        return True

    def _update(self, parameter: Tensor, grad: Tensor, group: ParamGroup, state: State) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def _update_parts(self, parameter: Tensor, grad: Tensor, group: ParamGroup, state: State) -> None:
        """As in PyTorch, a complex parameter is two real ones. They share a step count, which only one advances."""
        for at in (1, 0):
            own = {key: x._parts[at] if is_complex(x) else _copied(x) if at else x for key, x in state.items()}
            self._update(parameter._parts[at], grad._parts[at], group, own)

    def _state_of(self, parameter: Tensor, group: ParamGroup) -> State:
        state = self.state.get(parameter, {})
        if not self._fits(state, parameter, group):
            for key, initial in self._initial_state(parameter, group).items():
                state[key] = (
                    placed(state[key], initial) if key in state and state[key].shape == initial.shape else initial
                )
            self.state[parameter] = state
        return state

    def _loaded(self, parameter: Tensor, group: ParamGroup, saved: State | None) -> State:
        initial = self._initial_state(parameter, group)
        state = {key: _copied(x) for key, x in (saved or initial).items()}
        for key, like in initial.items():
            if key not in state or np.shape(state[key]) != like.shape:
                raise ValueError(f"the loaded state dict lacks a {key} of shape {like.shape} for {type(self).__name__}")
            state[key] = placed(state[key], like)
        return state

    def _guarded_attributes(self) -> tuple[str, ...]:
        return "param_groups", "state"
