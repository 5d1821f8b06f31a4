"""Partial derivatives of a network by its inputs, by nested reverse passes, as people write them.

A field stands for `u = fn(x)`, where each row of `u` depends on the same row of `x` alone.
`field(k, i, j)` is the derivative of `u[:, k]` by `x[:, i]` and `x[:, j]`; any number of axes may follow `k`.
"""

from functools import cache


class Field:
    def __call__(self, k, *axes):
        raise NotImplementedError

    def laplacian(self, k, axes):
        return sum(self(k, i, i) for i in axes)


class TapeField(Field):
    """As DeepXDE and most papers do: the network runs once, and each `grad` is taken once."""

    def __init__(self, grad, fn, x):
        self.grad, self.x = grad, x.detach().requires_grad_()
        self.u = fn(self.x)
        self.gradient = cache(self.gradient)

    def __call__(self, k, *axes):
        return self.gradient(k, axes[:-1])[:, axes[-1]] if axes else self.u[:, k]

    def gradient(self, k, axes):
        return self.grad(self(k, *axes).sum(), [self.x], create_graph=True)[0]


class FunctionalField(Field):
    """The same passes through a functional `grad`; the compiler merges the repeated ones."""

    def __init__(self, grad, fn, x):
        self.grad, self.fn, self.x = grad, fn, x

    def __call__(self, k, *axes):
        def column(x, axes):
            if not axes:
                return self.fn(x)[:, k]
            return self.grad(lambda x: column(x, axes[:-1]).sum())(x)[:, axes[-1]]

        return column(self.x, axes)
