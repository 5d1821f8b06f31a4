"""The environment variables that switch something on."""

import os


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")
