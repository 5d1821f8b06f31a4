"""SGD and Adam."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from stagejit.eager.tensor import Tensor
from stagejit.optim.groups import ParamGroup, assign
from stagejit.optim.optimizer import Optimizer, State, checked, matches, no_steps, zeros_like


def _with_decay(grad: Tensor, parameter: Tensor, group: ParamGroup) -> Tensor:
    return grad if group._is_zero("weight_decay") else grad + group._number("weight_decay", grad) * parameter


def _bias_correction(beta: Any, step: Any) -> Any:
    """Computes `1 - beta**step` without the cancellation that would lose half of float32's digits."""
    return -np.expm1(step * np.log(np.maximum(beta, 1e-30)))


class SGD(Optimizer):
    """Gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": checked("learning rate", lr),
            "momentum": checked("momentum", momentum),
            "dampening": 1.0 * dampening,
            "weight_decay": checked("weight_decay", weight_decay),
        }
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(params, {**defaults, "nesterov": nesterov, "maximize": maximize})

    def _initial_state(self, parameter: Tensor, group: ParamGroup) -> State:
        return (
            {}
            if group._is_zero("momentum")
            else {"step": no_steps(parameter), "momentum_buffer": zeros_like(parameter)}
        )

    def _fits(self, state: State, parameter: Tensor, group: ParamGroup) -> bool:
        return group._is_zero("momentum") or matches(state.get("momentum_buffer"), parameter)

    def _update(self, parameter: Tensor, grad: Tensor, group: ParamGroup, state: State) -> None:
        grad = _with_decay(-grad if group["maximize"] else grad, parameter, group)
        if not group._is_zero("momentum"):
            momentum, buffer = group._number("momentum", grad), state["momentum_buffer"]
            added: Any = grad
            if not group._is_zero("dampening"):  # as in PyTorch, the first gradient isn't dampened
                added = np.where(state["step"] == 0, 1, 1 - group._number("dampening", grad)) * grad
            assign(buffer, momentum * buffer + added)
            assign(state["step"], state["step"] + 1)
            grad = grad + momentum * buffer if group["nesterov"] else buffer
        parameter -= group._number("lr", grad) * grad


class Adam(Optimizer):
    """Kingma and Ba's method. Weight decay is added to the gradient, unless it is decoupled."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        if len(betas) != 2:
            raise ValueError(f"Invalid betas: {betas!r} is not a pair")
        defaults = {
            "lr": checked("learning rate", lr),
            "betas": tuple(checked("beta", beta, below=1) for beta in betas),
            "eps": checked("epsilon", eps),
            "weight_decay": checked("weight_decay", weight_decay),
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    @staticmethod
    def _moments(group: ParamGroup) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]

    def _initial_state(self, parameter: Tensor, group: ParamGroup) -> State:
        return {"step": no_steps(parameter), **{key: zeros_like(parameter) for key in self._moments(group)}}

    def _fits(self, state: State, parameter: Tensor, group: ParamGroup) -> bool:
        return all(matches(state.get(key), parameter) for key in self._moments(group))

    def _update(self, parameter: Tensor, grad: Tensor, group: ParamGroup, state: State) -> None:
        lr, (beta1, beta2), eps = (group._number(key, grad) for key in ("lr", "betas", "eps"))
        step, mean, square = state["step"], state["exp_avg"], state["exp_avg_sq"]
        grad = -grad if group["maximize"] else grad
        if not group["decoupled_weight_decay"]:
            grad = _with_decay(grad, parameter, group)
        elif not group._is_zero("weight_decay"):
            parameter *= 1 - lr * group._number("weight_decay", grad)
        assign(step, step + 1)
        assign(mean, mean + (1 - beta1) * (grad - mean))
        assign(square, beta2 * square + (1 - beta2) * grad * grad)
        if group["amsgrad"]:
            assign(state["max_exp_avg_sq"], square := np.maximum(state["max_exp_avg_sq"], square))
        spread = np.sqrt(square) * (1 / np.sqrt(_bias_correction(beta2, step))) + eps
        parameter -= lr / _bias_correction(beta1, step) * (mean / spread)


class AdamW(Adam):
    """Adam with decoupled weight decay, after Loshchilov and Hutter."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)
