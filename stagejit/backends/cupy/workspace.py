"""The scratch memory that all stages share. Work on one stream runs in order, so each thread and stream needs one."""

import threading
from typing import Any
from weakref import WeakKeyDictionary

from stagejit.backends.cupy.loop_kernel import FLAG
from stagejit.backends.cupy.runtime import cupy

HEADER_BYTES = 256  # the start of a workspace holds the failure flag
_MOST_KEPT_BYTES = 1 << 30  # a larger workspace goes back to CuPy's pool after each call
_MOST_KEPT_STREAMS = 4


class Workspace:
    def __init__(self, key: tuple[int, int], nbytes: int) -> None:
        self.key, self.nbytes = key, nbytes
        # CuPy's pool hands a freed block only to later work on the same stream, so it may be dropped while in use.
        self.memory = cupy.cuda.alloc(nbytes)
        self.flag = cupy.ndarray((), FLAG, self.memory)
        self.memory.memset_async(0, FLAG.itemsize)
        self.bindings: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # each plan's state for this workspace


class _Idle(threading.local):
    def __init__(self) -> None:
        self.workspaces: dict[tuple[int, int], Workspace] = {}


_idle = _Idle()


def take_workspace(device: int, nbytes: int) -> Workspace:
    """A workspace for the current stream of `device`.

    One that is never given back, as after an error, is simply freed.
    """
    key = device, cupy.cuda.get_current_stream().ptr
    if nbytes > _MOST_KEPT_BYTES:
        return Workspace(key, nbytes)
    found = _idle.workspaces.pop(key, None)
    return found if found and found.nbytes >= nbytes else Workspace(key, 1 << (nbytes - 1).bit_length())


def give_back(workspace: Workspace) -> None:
    """Keeps a workspace for reuse. Its failure flag must be clear."""
    if workspace.nbytes <= _MOST_KEPT_BYTES:
        idle = _idle.workspaces
        idle[workspace.key] = workspace
        if len(idle) > _MOST_KEPT_STREAMS:
            del idle[next(iter(idle))]
