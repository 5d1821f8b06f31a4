"""Bridges to JAX and PyTorch. Neither is imported until its bridge is used."""

from collections.abc import Callable
from typing import Any

from stagejit.backends import check_backend

__all__ = ["from_jax", "to_jax"]


def _check(name: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"{name} takes a function, not {fn!r}")
    check_backend("jax")


def to_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, a function of tensors, as one of JAX's arrays that JAX's transforms accept.

    Its derivatives, of any order, come from stagejit's rules. Under `jax.jit` what it captures is fixed when
    JAX traces it, and a call that finds it changed fails: pass tensors that change as arguments.
    """
    _check("to_jax", fn)
    from stagejit.interop.jax_export import exported

    return exported(fn)


def from_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, a function of JAX's arrays, as one of tensors, which JAX differentiates to any order."""
    _check("from_jax", fn)
    from stagejit.interop.jax_import import imported

    return imported(fn)
