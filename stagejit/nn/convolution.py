"""Convolution and pooling, as the patches of the image followed by a matrix product or a maximum."""

from typing import Any

import numpy as np

from stagejit.eager.dynamic import as_size
from stagejit.eager.tensor import Tensor
from stagejit.nn.arguments import as_tensor, check_input, pair, parameter_dtype, refuse, uniform_parameter
from stagejit.nn.module import Module
from stagejit.nn.patches import WindowAxis, patches


def _window_axis(layer: Any, x: Tensor, axis: int, before: int, after: int) -> WindowAxis:
    """How the layer's window moves along `axis`, which is -2 or -1, of `x` with this padding."""
    kernel, stride, dilation = layer.kernel_size[axis], layer.stride[axis], layer.dilation[axis]
    span, padded = dilation * (kernel - 1) + 1, x.shape[axis] + before + after
    if padded < span:
        raise ValueError(f"the window spans {span} elements, but the padded input has only {padded!r}")
    return WindowAxis(as_size((padded - span) // stride + 1), kernel, stride, dilation, before, after)


class Conv2d(Module):
    """Cross-correlates inputs of shape (N, C, H, W) or (C, H, W). `padding` may also be "same" or "valid"."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        refuse(self, groups=groups != 1, padding_mode=padding_mode != "zeros")
        dtype = parameter_dtype(self, device, dtype)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = pair("kernel_size", kernel_size, 1), pair("stride", stride, 1)
        if isinstance(padding, str) and padding != "valid" and (padding, self.stride) != ("same", (1, 1)):
            raise ValueError(f"padding may be 'valid', or 'same' with a stride of 1, but not {padding!r} here")
        self.padding: Any = padding if isinstance(padding, str) else pair("padding", padding, 0)
        self.dilation = pair("dilation", dilation, 1)
        fan_in = in_channels * self.kernel_size[0] * self.kernel_size[1]
        self.weight = uniform_parameter((out_channels, in_channels, *self.kernel_size), fan_in, dtype)
        self.bias = uniform_parameter((out_channels,), fan_in, dtype) if bias else None

    def _borders(self, axis: int) -> tuple[int, int]:
        if not isinstance(self.padding, str):
            return self.padding[axis], self.padding[axis]
        total = self.dilation[axis] * (self.kernel_size[axis] - 1) if self.padding == "same" else 0
        return total // 2, total - total // 2

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(x)
        check_input(self, x, (3, 4), -3, self.in_channels)
        x = patches(x, [_window_axis(self, x, axis, *self._borders(axis)) for axis in (-2, -1)])
        *batch, channels, rows, columns, height, width = x.shape
        patch = channels * rows * columns
        y = self.weight.reshape(self.out_channels, patch) @ x.reshape((*batch, patch, height * width))
        y = y if self.bias is None else y + self.bias[:, None]
        return y.reshape((*batch, self.out_channels, height, width))


class MaxPool2d(Module):
    """The maximum of each window. Ties share the gradient equally, as in `np.max`."""

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        refuse(self, return_indices=return_indices, ceil_mode=ceil_mode)
        self.kernel_size = pair("kernel_size", kernel_size, 1)
        self.stride = self.kernel_size if stride is None else pair("stride", stride, 1)
        self.padding, self.dilation = pair("padding", padding, 0), pair("dilation", dilation, 1)
        if any(2 * border > size for border, size in zip(self.padding, self.kernel_size)):
            raise ValueError(f"the padding {padding} must be at most half of the kernel size {kernel_size}")

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(x)
        check_input(self, x, (3, 4))
        lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        axes = [_window_axis(self, x, axis, self.padding[axis], self.padding[axis]) for axis in (-2, -1)]
        return patches(x, axes, lowest).max((-4, -3))
