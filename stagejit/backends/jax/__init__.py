"""The "jax" back end, and JAX's arrays on the tape."""

from stagejit.errors import DeviceError

try:
    import jax  # noqa: F401
except ImportError as error:
    raise DeviceError("JAX (the extra stagejit[jax]) is not installed: pip install jax") from error
