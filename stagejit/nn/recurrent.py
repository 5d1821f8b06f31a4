"""LSTMs. The gates are in PyTorch's order: input, forget, cell, output."""

from typing import Any

import numpy as np
from scipy.special import expit

from stagejit.eager.tensor import Tensor
from stagejit.func import scan
from stagejit.nn.activations import checked_probability, dropout
from stagejit.nn.arguments import as_tensor, check_input, parameter_dtype, refuse, uniform_parameter
from stagejit.nn.linear import affine
from stagejit.nn.module import Module

State = tuple[Any, Any]


class _Gated(Module):
    hidden_size: int
    bias: bool

    def _add_weights(self, suffix: str, input_size: int, dtype: np.dtype) -> None:
        size = self.hidden_size
        for name, columns in (("weight_ih", input_size), ("weight_hh", size)):
            setattr(self, name + suffix, uniform_parameter((4 * size, columns), size, dtype))
        for name in ("bias_ih", "bias_hh"):
            setattr(self, name + suffix, uniform_parameter((4 * size,), size, dtype) if self.bias else None)

    def _affine(self, x: Any, suffix: str) -> Any:
        return affine(x, getattr(self, f"weight_{suffix}"), getattr(self, f"bias_{suffix}"))

    def _step(self, x: Any, state: State, suffix: str) -> State:
        i, f, g, o = np.split(self._affine(x, f"ih{suffix}") + self._affine(state[0], f"hh{suffix}"), 4, -1)
        cell = expit(f) * state[1] + expit(i) * np.tanh(g)
        return expit(o) * np.tanh(cell), cell

    def _initial(self, given: State | None, shape: tuple[Any, ...], like: Any) -> State:
        if given is None:
            zeros = np.broadcast_to(Tensor(0, like.dtype, device=like.device), shape)
            return zeros, zeros
        hidden, cell = map(as_tensor, given)
        if hidden.shape != shape or cell.shape != shape:
            raise ValueError(f"the hidden and cell states must have shape {shape}, not {hidden.shape} and {cell.shape}")
        return hidden, cell


class LSTMCell(_Gated):
    """One step: `cell(x, (h, c))` gives the next `(h, c)`. The state defaults to zeros."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_weights("", input_size, parameter_dtype(self, device, dtype))

    def forward(self, x: Any, hx: State | None = None) -> State:
        x = as_tensor(x)
        check_input(self, x, (1, 2), -1, self.input_size)
        return self._step(x, self._initial(hx, (*x.shape[:-1], self.hidden_size), x), "")


class LSTM(_Gated):
    """`lstm(x, (h0, c0))` gives `output, (hn, cn)`. It is a `scan`, so one trace serves any sequence length."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        refuse(self, proj_size=proj_size)
        if hidden_size < 1 or num_layers < 1:
            raise ValueError(f"hidden_size and num_layers must be positive, not {hidden_size} and {num_layers}")
        self.input_size, self.hidden_size, self.num_layers, self.bias = input_size, hidden_size, num_layers, bias
        self.batch_first, self.dropout, self.bidirectional = batch_first, checked_probability(dropout), bidirectional
        for layer in range(num_layers):
            for suffix in (suffixes := self._suffixes(layer)):
                width = hidden_size * len(suffixes) if layer else input_size
                self._add_weights(suffix, width, parameter_dtype(self, device, dtype))

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def forward(self, x: Any, hx: State | None = None) -> tuple[Any, State]:
        x = as_tensor(x)
        check_input(self, x, (2, 3), -1, self.input_size)
        time = 1 if self.batch_first and x.ndim == 3 else 0
        steps = np.moveaxis(x, time, 0)
        if steps.shape[0] == 0:
            raise ValueError("LSTM expects a sequence of at least one step")
        sweeps = self.num_layers * (2 if self.bidirectional else 1)
        hidden, cell = self._initial(hx, (sweeps, *steps.shape[1:-1], self.hidden_size), x)
        finals: list[State] = []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                steps = dropout(steps, self.dropout)
            directions = []
            for reverse, suffix in zip((False, True), self._suffixes(layer)):
                final, outputs = self._sweep(steps, (hidden[len(finals)], cell[len(finals)]), suffix, reverse)
                finals.append(final)
                directions.append(outputs)
            steps = np.concatenate(directions, -1) if self.bidirectional else directions[0]
        return np.moveaxis(steps, 0, time).copy(), (np.stack([h for h, _ in finals]), np.stack([c for _, c in finals]))

    def _sweep(self, steps: Any, state: State, suffix: str, reverse: bool) -> tuple[State, Any]:
        """One layer in one direction: its last state, and its output at each step."""

        def step(state: State, x: Any) -> tuple[State, Any]:
            state = self._step(x, state, suffix)
            return state, state[0]

        dtype = np.result_type(*(x.dtype for x in (steps, *state, getattr(self, f"weight_hh{suffix}"))))
        return scan(step, (state[0].astype(dtype), state[1].astype(dtype)), steps, reverse=reverse)
