"""SGD and Adam. Coefficients are worked out in float64, and then cast to the parameter's dtype."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from stagejit.eager.tensor import Tensor
from stagejit.optim.groups import ParamGroup, assign
from stagejit.optim.optimizer import Optimizer, State, checked, matches, zeros_like


def _times(coefficient: Any, x: Any) -> Any:
    return (coefficient if coefficient.dtype == x.dtype else coefficient.astype(x.dtype)) * x


def _with_decay(grad: Tensor, parameter: Tensor, group: ParamGroup) -> Tensor:
    return grad if group._is_zero("weight_decay") else grad + _times(group._number("weight_decay"), parameter)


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
        return {} if group._is_zero("momentum") else {"step": Tensor(0.0), "momentum_buffer": zeros_like(parameter)}

    def _fits(self, state: State, parameter: Tensor, group: ParamGroup) -> bool:
        return group._is_zero("momentum") or matches(state.get("momentum_buffer"), parameter)

    def _update(self, parameter: Tensor, grad: Tensor, group: ParamGroup, state: State) -> None:
        grad = _with_decay(-grad if group["maximize"] else grad, parameter, group)
        if not group._is_zero("momentum"):
            momentum, buffer, added = group._number("momentum"), state["momentum_buffer"], grad
            if not group._is_zero("dampening"):  # which spares the first gradient
                added = _times(np.where(state["step"] == 0, 1.0, 1 - group._number("dampening")), grad)
            assign(buffer, _times(momentum, buffer) + added)
            assign(state["step"], state["step"] + 1)
            grad = grad + _times(momentum, buffer) if group["nesterov"] else buffer
        parameter -= _times(group._number("lr"), grad)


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
        return {"step": Tensor(0.0), **{key: zeros_like(parameter) for key in self._moments(group)}}

    def _fits(self, state: State, parameter: Tensor, group: ParamGroup) -> bool:
        return all(matches(state.get(key), parameter) for key in self._moments(group))

    def _update(self, parameter: Tensor, grad: Tensor, group: ParamGroup, state: State) -> None:
        lr, (beta1, beta2) = group._number("lr"), group._number("betas")
        step, mean, square = state["step"], state["exp_avg"], state["exp_avg_sq"]
        grad = -grad if group["maximize"] else grad
        if not group["decoupled_weight_decay"]:
            grad = _with_decay(grad, parameter, group)
        elif not group._is_zero("weight_decay"):
            assign(parameter, _times(1 - lr * group._number("weight_decay"), parameter))
        assign(step, step + 1)
        assign(mean, mean + _times(1 - beta1, grad - mean))
        assign(square, _times(beta2, square) + _times(1 - beta2, grad) * grad)
        if group["amsgrad"]:
            assign(state["max_exp_avg_sq"], square := np.maximum(state["max_exp_avg_sq"], square))
        spread = _times(1 / np.sqrt(1 - beta2**step), np.sqrt(square)) + group._number("eps").astype(grad.dtype)
        parameter -= _times(lr / (1 - beta1**step), mean / spread)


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
