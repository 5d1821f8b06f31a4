"""The "jax" back end, and JAX's arrays on the tape."""

from stagejit.errors import DeviceError

try:
    import jax  # noqa: F401
except ImportError as error:
    raise DeviceError("JAX is not installed; install it with: pip install 'stagejit[jax]'") from error
