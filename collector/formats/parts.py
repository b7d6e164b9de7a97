"""What a reader makes of a file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.formats.file_types import TraceFile
from collector.model.errors import InputError
from collector.model.recording import Recording
from collector.wire.limits import MAX_LABEL_LENGTH


class NotATraceError(InputError):
    """A file that is something else altogether, rather than a damaged trace. In a folder it is only skipped."""


class Origin(NamedTuple):
    """Names some data whenever it is read: the worker that its file states, and a hash of its content."""

    worker: str
    identity: bytes

    def stream(self, run: str = "") -> int:
        """A stream id that is the same whenever this is sent to the run, and never 0."""
        named = repr((run, self.worker)).encode() + self.identity
        return int.from_bytes(blake2b(named, digest_size=8).digest(), "little") or 1


@dataclass(frozen=True, slots=True)
class Capture:
    """Says that a part is one session of a profiler, and holds what is needed to place it among the others.

    `marked`: it has step markers. `merged`: it was put together from other traces. `converted`: it is a view of
    data that usually has a file of its own. `pid` is 0 where the process is unknown. `fingerprints` has a hash of each
    event's times.
    """

    marked: bool
    merged: bool = False
    converted: bool = False
    pid: int = 0
    fingerprints: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))


@dataclass(frozen=True, slots=True)
class Part:
    """What a file holds for one stream. Parts with the same worker and `identity` hold the same data.

    `warnings` continue a line that begins with the file's name. `stated_worker` is set where the worker had to be
    renamed.
    """

    recording: Recording
    identity: bytes
    warnings: Sequence[str] = ()
    capture: Capture | None = None
    stated_worker: str = ""

    @property
    def origin(self) -> Origin:
        return Origin(self.stated_worker or self.recording.worker, self.identity)

    def stream(self, run: str = "") -> int:
        return self.origin.stream(run)


def worker_name(name: str) -> str:
    """A file's name may hold bytes that are no text, and may be too long."""
    return name.encode(errors="replace").decode()[:MAX_LABEL_LENGTH]


def folder_name(file: TraceFile) -> str:
    return worker_name(os.path.basename(os.path.dirname(os.path.abspath(file.path))) or file.stem)
