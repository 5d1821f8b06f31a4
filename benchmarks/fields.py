"""Partial derivatives of a network by its inputs, in each of the ways that people write them.

A field stands for `u = fn(x)`, where each row of `u` depends on the same row of `x` alone.
`field(k, i, j)` is the derivative of `u[:, k]` by `x[:, i]` and `x[:, j]`; any number of axes may follow `k`.
It has one entry for each row, as a vector or as a column, and `field.coordinate(i)` is `x[:, i]` in the same shape.
`field.derive(formula)` is the field whose only output is `formula(field)`, which can be differentiated in turn.
"""

import copy
from functools import cache


class Field:
    def __call__(self, k, *axes):
        raise NotImplementedError

    def column(self, matrix, index):
        return matrix[:, index]

    def coordinate(self, axis):
        return self.column(self.x, axis)

    def laplacian(self, k, axes):
        return sum(self(k, i, i) for i in axes)


class TapeField(Field):
    """The network runs once, and each derivative is `grad(u[:, k].sum(), x)[:, i]`, taken once."""

    def __init__(self, lib, fn, x):
        self.lib, self.gradients = lib, {}
        u = self.run(fn, x)
        self.output = lambda k: self.column(u, k)

    def run(self, fn, x):
        self.x = x.detach().requires_grad_()
        return fn(self.x)

    def __call__(self, k, *axes):
        if not axes:
            return self.output(k)
        key = (k, axes[:-1])
        if key not in self.gradients:
            self.gradients[key] = self.gradient(self(k, *axes[:-1]), self.x)
        return self.column(self.gradients[key], axes[-1])

    def gradient(self, u, x):
        return self.lib.tape_grad(u.sum(), [x], create_graph=True)[0]

    def derive(self, formula):
        derived, value = copy.copy(self), formula(self)
        derived.output, derived.gradients = lambda k: value, {}
        return derived


class SlicedField(TapeField):
    """As DeepXDE writes it: `grad(u[:, k:k + 1], x, grad_outputs=ones_like(...))[:, i:i + 1]`."""

    def column(self, matrix, index):
        return matrix[:, index : index + 1]

    def gradient(self, u, x):
        return self.lib.tape_grad(u, [x], grad_outputs=self.lib.ones_like(u), create_graph=True)[0]


class ColumnField(SlicedField):
    """Each input is a leaf of one column, concatenated for the network, and each `grad` is by one of the leaves."""

    def run(self, fn, x):
        self.leaves = [self.column(x, i).detach().requires_grad_() for i in range(x.shape[1])]
        return fn(self.lib.concatenate(self.leaves, 1))

    def coordinate(self, axis):
        return self.leaves[axis]

    def __call__(self, k, *axes):
        if not axes:
            return self.output(k)
        if (k, axes) not in self.gradients:
            self.gradients[k, axes] = self.gradient(self(k, *axes[:-1]), self.leaves[axes[-1]])
        return self.gradients[k, axes]


class FunctionalField(Field):
    """The reverse passes of `TapeField` through a functional `grad`. The compiler merges the repeated ones."""

    def __init__(self, transforms, fn, x):
        self.transforms, self.fn, self.x = transforms, fn, x

    def __call__(self, k, *axes):
        def column(x, axes):
            if not axes:
                return self.fn(x)[:, k]
            return self.transforms.grad(lambda x: column(x, axes[:-1]).sum())(x)[:, axes[-1]]

        return column(self.x, axes)

    def derive(self, formula):
        kind, transforms = type(self), self.transforms
        return kind(transforms, lambda x: formula(kind(transforms, self.fn, x))[:, None], self.x)


class ForwardField(FunctionalField):
    """JAX's nested `jvp`, which gives a derivative of every output at once."""

    def __init__(self, jax, fn, x):
        super().__init__(jax, fn, x)
        self.derivatives = cache(self.derivatives)

    def __call__(self, k, *axes):
        return self.derivatives(axes)[:, k]

    def direction(self, axis):
        jnp = self.transforms.numpy
        return jnp.broadcast_to(jnp.eye(self.x.shape[1], dtype=self.x.dtype)[axis], self.x.shape)

    def derivatives(self, axes):
        fn = self.fn
        for axis in axes:
            fn = self.along(axis, fn)
        return fn(self.x)

    def along(self, axis, fn):
        return lambda x: self.transforms.jvp(fn, (x,), (self.direction(axis),))[1]


class JetField(ForwardField):
    """JAX's Taylor mode where a derivative is by one input alone, and nested `jvp` for the mixed ones."""

    def derivatives(self, axes):
        from jax.experimental.jet import jet

        if len(axes) < 2 or len(set(axes)) > 1:
            return super().derivatives(axes)
        direction = self.direction(axes[0])
        _, series = jet(self.fn, (self.x,), ([direction] + [0 * direction] * (len(axes) - 1),))
        return series[-1]


class FolxField(JetField):
    """The forward Laplacian of the package folx for Laplacians, and Taylor mode for the rest."""

    def __init__(self, jax, fn, x):
        super().__init__(jax, fn, x)
        self.laplacians = cache(self.laplacians)

    def laplacian(self, k, axes):
        return self.laplacians(tuple(axes))[:, k]

    def laplacians(self, axes):
        import folx

        jax, count = self.transforms, len(axes)
        if axes != tuple(range(count)):
            raise ValueError(f"The Laplacian must be over the leading inputs, not over {axes}.")

        def at_point(point):
            def by_space(space):
                return self.fn(jax.numpy.concatenate([space, point[count:]])[None])[0]

            return folx.forward_laplacian(by_space)(point[:count]).laplacian

        return jax.vmap(at_point)(self.x)
