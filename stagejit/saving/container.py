"""The bytes of a file: a header, a description in JSON, the arrays' data, and a checksum."""

import hashlib
import json
import os
import secrets
import stat
import struct
from contextlib import suppress
from typing import Any, BinaryIO

MAGIC = b"\x89SJIT\r\n\x1a"  # a transfer in text mode would change these bytes, and so be detected
VERSION = 1
MOST_DESCRIPTION_BYTES = 2**26
_HEADER = struct.Struct("<8sIQQ")  # the magic, the version, and the lengths of the description and the data
_CHECKSUM_BYTES = 32
_CHUNK = 2**20


def pack(description: Any, data: bytes) -> bytes:
    text = json.dumps(description, separators=(",", ":"), sort_keys=True, allow_nan=False).encode("ascii")
    body = b"".join([_HEADER.pack(MAGIC, VERSION, len(text), len(data)), text, data])
    return body + hashlib.sha256(body).digest()


def _read(file: BinaryIO, count: int) -> bytearray:
    """Reads up to `count` bytes in pieces, so that a false length in the header can't make it allocate that much."""
    found = bytearray()
    while len(found) < count and (piece := file.read(min(_CHUNK, count - len(found)))):
        found += piece
    return found


def unpack(file: BinaryIO, max_bytes: int) -> tuple[Any, memoryview]:
    header = _read(file, _HEADER.size)
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise ValueError("it is not a file that sj.save wrote, or its first bytes were altered")
    if len(header) < _HEADER.size:
        raise ValueError(f"it is truncated: it has only {len(header)} bytes")
    _, version, text_bytes, data_bytes = _HEADER.unpack(header)
    if version > VERSION:
        raise ValueError(f"it has the newer format version {version}, and this stagejit reads up to {VERSION}")
    if version == 0:
        raise ValueError("it was altered: there is no format version 0")
    total = _HEADER.size + text_bytes + data_bytes + _CHECKSUM_BYTES
    if text_bytes > MOST_DESCRIPTION_BYTES:
        raise ValueError(f"it is oversized: its description takes {text_bytes} bytes, over {MOST_DESCRIPTION_BYTES}")
    if total > max_bytes:
        raise ValueError(f"it is oversized: it declares {total} bytes, and max_bytes is {max_bytes}")
    rest = memoryview(_read(file, total - _HEADER.size))
    if _HEADER.size + len(rest) < total:
        raise ValueError(f"it is truncated: it has {_HEADER.size + len(rest)} of {total} bytes")
    if file.read(1):
        raise ValueError(f"it is oversized: it goes on after the {total} bytes that it declares")
    checksum = hashlib.sha256(header)
    checksum.update(rest[:-_CHECKSUM_BYTES])
    if checksum.digest() != rest[-_CHECKSUM_BYTES:]:
        raise ValueError("it was altered: the checksum does not match")
    try:
        description = json.loads(str(rest[:text_bytes], "ascii"))
    except RecursionError:
        raise ValueError("its description nests too deeply") from None
    except ValueError as error:
        raise ValueError(f"its description is not JSON: {error}") from None
    return description, rest[text_bytes:-_CHECKSUM_BYTES]


def write_atomically(path: str, content: bytes) -> None:
    """Replaces the file in one step, so a reader finds either the old one or the new, even if this process dies."""
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"{path} is not a regular file, so it can't be replaced")
    temporary = os.path.join(os.path.dirname(path), f".stagejit-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                os.chmod(temporary, stat.S_IMODE(os.stat(path).st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(temporary)
