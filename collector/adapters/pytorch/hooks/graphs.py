"""Knows when a CUDA graph is being captured.

An event that is recorded then would become part of the graph, and a query from any thread may end the capture with
an error. Asking CUDA itself could make a context on a GPU that the job does not use.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from collector.adapters.pytorch.hooks.wrapping import Finish, shielded, wrap

_LOCK_TIMEOUT_S = 5.0

_capturing: set[int] = set()  # the ids of graphs
_asking = threading.Lock()


def install() -> None:
    wrap("torch.cuda:CUDAGraph.capture_begin", _capture_begins, part="device time")
    wrap("torch.cuda:CUDAGraph.capture_end", _capture_ends, part="device time")
    os.register_at_fork(after_in_child=_start_over)


def is_capturing() -> bool:
    return bool(_capturing)


@contextmanager
def unless_capturing() -> Iterator[bool]:
    """Gives whether another thread may ask the GPU something. No capture begins within the block."""
    with _asking:
        yield not _capturing


def _capture_begins(graph: Any, *_args: Any, **_kwargs: Any) -> Finish:
    _capturing.add(id(graph))
    if _asking.acquire(timeout=_LOCK_TIMEOUT_S):
        _asking.release()
    return shielded(_forget_if_failed, id(graph))


def _forget_if_failed(graph_id: int, error: BaseException | None) -> None:
    if error is not None:
        _capturing.discard(graph_id)


def _capture_ends(graph: Any) -> Finish:
    return shielded(lambda _error: _capturing.discard(id(graph)))


def _start_over() -> None:
    global _asking
    _asking = threading.Lock()
