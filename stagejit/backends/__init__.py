"""A back end turns a stage's graph into an `Executable`."""

from stagejit.backends.interface import Executable
from stagejit.backends.registry import backend_for, build, check_backend

__all__ = ["Executable", "backend_for", "build", "check_backend"]
