"""Object code on disk. Any fault in the cache costs a recompile and nothing else.

An entry is the SHA-256 of its key and its code, followed by the code.
"""

import hashlib
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

LIMIT_BYTES = 64 << 20
_BLOCK_BYTES = 4096
_WRITES_BETWEEN_TRIMS = 256
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(kernel|\w+\.partial)")

_writes = 0


def _directory() -> Path | None:
    """The cache's folder, or None if it is unusable or another user could put machine code in it."""
    try:
        base = os.environ.get("STAGEJIT_CACHE_DIR")
        if not base:
            base = os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stagejit")
        os.makedirs(base, mode=0o700, exist_ok=True)
        folder = Path(base, "kernels")
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder if _is_private(folder.stat()) else None
    except (OSError, RuntimeError):
        return None


def _is_private(status: os.stat_result) -> bool:
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    if (folder := _directory()) is None:
        return None
    path = folder / f"{key}.kernel"
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            checksum, code = file.read(32), file.read(min(status.st_size, LIMIT_BYTES))
    except OSError:
        return None
    if not _is_private(status) or checksum != _checksum(key, code):
        return None
    with suppress(OSError):
        os.utime(path)  # trimming drops the entries that were used longest ago
    return code


def write(key: str, code: bytes) -> None:
    global _writes
    if (folder := _directory()) is None:
        return
    with suppress(OSError):
        if _writes % _WRITES_BETWEEN_TRIMS == 0:
            _trim(folder)
        _writes += 1
        # Not `tempfile`, which on Windows tries billions of names in a folder that it may not write to.
        partial = folder / f"{key}.{secrets.token_hex(8)}.partial"
        try:
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(_checksum(key, code) + code)
            os.replace(partial, folder / f"{key}.kernel")
        except OSError:  # such as on Windows, while another process reads the entry
            os.unlink(partial)


def _trim(folder: Path) -> None:
    entries = []
    for entry in os.scandir(folder):
        if _OUR_FILES.fullmatch(entry.name):
            with suppress(OSError):
                status = entry.stat()
                entries.append((status.st_mtime, max(status.st_size, _BLOCK_BYTES), entry.path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > LIMIT_BYTES * 3 // 4:
            with suppress(OSError):
                os.unlink(path)
