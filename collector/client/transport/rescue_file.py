"""A memory-mapped copy of what a stream has yet to deliver, which outlives a process that is killed.

The file has a header and two logs: entries that are in no batch yet, and batches that have no ack yet. Its owner holds
a lock on it, which the system releases however the process ends. So no signal handler is needed.
"""

import marshal
import mmap
import os
import secrets
import shutil
import stat
import struct
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_HEADER_BYTES = 4096
_HALF_BYTES = 2**20
_FILE_BYTES = _HEADER_BYTES + 4 * _HALF_BYTES
_SWITCH_AFTER_BYTES = 32_768  # a log that keeps up uses the same few pages again and again
_SHARED_MEMORY = Path("/dev/shm")
_SPARE_SHARED_BYTES = 2**30  # a container's small /dev/shm is left to its data loaders
_KEEP_SECONDS = 24 * 3600
_KEPT_FILES = 16
_KEEP_SURPLUS_SECONDS = 600

_NUMBER = struct.Struct("<Q")
_RECORD = struct.Struct("<BII")  # whether it is live, its payload's length, and that payload's CRC
_END = bytes(_RECORD.size)


Ticket = tuple[int, int]
"""A record's generation and offset. Each use of a half of a log has a generation of its own."""


class _Log:
    """Two halves. Records are appended to one, and the other is reused once its records are done with, or room is out.

    Nothing here waits for a lock, so a signal handler may interrupt any of it.
    """

    def __init__(self, memory: mmap.mmap, start: int) -> None:
        self._memory = memory
        self._starts = (start, start + _HALF_BYTES)
        self._live: tuple[set[int], set[int]] = (set(), set())
        self._appending = threading.Lock()
        self._generation = max(self._generation_of(half) for half in (0, 1))
        self._end = self._starts[self._generation % 2] + _NUMBER.size
        self._look_again_at = 0  # up to this offset there is room, and no reason to change halves
        self.is_complete = True
        """No record has been refused, or overwritten while it was live."""

    def append(self, payload: bytes, *, live: bool = True) -> Ticket | None:
        size = _RECORD.size + len(payload)
        if size + 2 * _RECORD.size > _HALF_BYTES or not self._appending.acquire(blocking=False):
            self.is_complete = False
            return None
        try:
            if self._end + size > self._look_again_at:
                self._make_room(size)
            offset = self._end
            # What was there may look like a record, so the head, which makes this one count, is written last.
            self._memory[offset + _RECORD.size : offset + size + len(_END)] = payload + _END
            _RECORD.pack_into(self._memory, offset, live, len(payload), zlib.crc32(payload))
            self._live[self._generation % 2].add(offset)
            self._end = offset + size
            return self._generation, offset
        finally:
            self._appending.release()

    def mark(self, ticket: Ticket, *, live: bool) -> None:
        generation, offset = ticket
        if generation >= self._generation - 1:
            self._memory[offset] = live
            if not live:
                self._live[generation % 2].discard(offset)

    def recover(self) -> list[tuple[Ticket, bytes]]:
        """The live records of a file that another process wrote, oldest first. Call it before `append`."""
        found = []
        for generation in range(max(self._generation - 1, 0), self._generation + 1):
            start = self._starts[generation % 2]
            offset = start + _NUMBER.size
            while offset + _RECORD.size <= start + _HALF_BYTES:
                live, length, checksum = _RECORD.unpack_from(self._memory, offset)
                payload = self._memory[offset + _RECORD.size : offset + _RECORD.size + min(length, _HALF_BYTES)]
                if not length or zlib.crc32(payload) != checksum:
                    break
                if live:
                    found.append(((generation, offset), payload))
                    self._live[generation % 2].add(offset)
                offset += _RECORD.size + length
            self._end = offset
        return found

    def _make_room(self, size: int) -> None:
        half = self._generation % 2
        other = 1 - half
        used = self._end - self._starts[half]
        fits = used + size + len(_END) <= _HALF_BYTES
        if fits and (used < _SWITCH_AFTER_BYTES or self._live[other]):
            self._look_again_at = min(self._end + _SWITCH_AFTER_BYTES, self._starts[half] + _HALF_BYTES - len(_END))
            return
        self._look_again_at = 0
        if self._live[other]:
            self.is_complete = False
            self._live[other].clear()
        self._generation += 1
        self._end = self._starts[other] + _NUMBER.size
        self._memory[self._end : self._end + len(_END)] = _END
        _NUMBER.pack_into(self._memory, self._starts[other], self._generation)

    def _generation_of(self, half: int) -> int:
        return int(_NUMBER.unpack_from(self._memory, self._starts[half])[0])


class RescueFile:
    """An entry is in the file until it is in a batch, and a batch until it has its ack. Neither is ever there twice."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self._memory = mmap.mmap(descriptor, _FILE_BYTES)  # it has a descriptor of its own, which keeps the lock
        self.entries = _Log(self._memory, _HEADER_BYTES)
        self.batches = _Log(self._memory, _HEADER_BYTES + 2 * _HALF_BYTES)
        self._batch_tickets: dict[int, Ticket] = {}

    @classmethod
    def create(cls, address: str, run: str, worker: str, stream: int) -> "RescueFile | None":
        """None where no folder has room, or the system has no such files."""
        if not hasattr(os, "posix_fallocate"):
            return None
        for folder in _folders(writing=True):
            path = folder / f"{_prefix(address, run)}{secrets.token_hex(8)}"
            draft = path.with_name(f"new-{path.name}")  # nobody may take it for an orphan before it is locked
            try:
                with open(draft, "xb+", buffering=0) as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.posix_fallocate(file.fileno(), 0, _FILE_BYTES)  # a page that finds no room would be a SIGBUS
                    file.write(_NUMBER.pack(0) + marshal.dumps((worker, stream)))
                    draft.rename(path)
                    return cls(path, file.fileno())
            except (OSError, ValueError):
                with suppress(OSError):
                    draft.unlink()
        return None

    @classmethod
    def adopt(cls, path: Path) -> "RescueFile | None":
        """Takes over a file whose owner has ended. None if it lives, or another process was quicker."""
        try:
            with open(path, "rb+", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return cls(path, file.fileno()) if path.exists() else None
        except (OSError, ValueError):
            return None

    @property
    def owner(self) -> tuple[str, int]:
        """The worker and its stream."""
        worker, stream = marshal.loads(self._memory[_NUMBER.size : _HEADER_BYTES])
        return worker, stream

    @property
    def last_number(self) -> int:
        """That of the stream's latest batch."""
        return int(_NUMBER.unpack_from(self._memory, 0)[0])

    def save_batch(self, number: int, data: bytes, entries: Iterable[Ticket]) -> None:
        """The batch replaces its entries. An end in the middle of that loses them, and never counts them twice."""
        _NUMBER.pack_into(self._memory, 0, number)
        ticket = self.batches.append(_NUMBER.pack(number) + data, live=False)
        self.forget_entries(entries)
        if ticket is not None:
            self.batches.mark(ticket, live=True)
            self._batch_tickets[number] = ticket

    def forget_entries(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            self.entries.mark(ticket, live=False)

    def forget_batch(self, number: int) -> None:
        if (ticket := self._batch_tickets.pop(number, None)) is not None:
            self.batches.mark(ticket, live=False)

    def recover_batches(self) -> dict[int, bytes]:
        batches = {}
        for ticket, payload in self.batches.recover():
            (number,) = _NUMBER.unpack_from(payload)
            self._batch_tickets[number] = ticket
            batches[number] = payload[_NUMBER.size :]
        return batches

    def release(self) -> None:
        """Leaves the file to others. Its logs raise ValueError from then on."""
        with suppress(OSError, BufferError):
            self._memory.close()

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()
        self.release()


def has_owner(path: Path) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def find_orphans(address: str, run: str) -> list[Path]:
    """The files that ended processes of this run have left, oldest first."""
    changed = {}
    for path in _files(_prefix(address, run)):
        with suppress(OSError):
            if not has_owner(path):
                changed[path] = path.stat().st_mtime
    return sorted(changed, key=changed.__getitem__)


def remove_old_orphans() -> None:
    """Of any run. Nobody has come for them, and where many jobs are killed they would fill the memory."""
    ages = {}
    for path in _files(""):
        with suppress(OSError):
            if not has_owner(path):
                ages[path] = time.time() - path.stat().st_mtime
    for place, path in enumerate(sorted(ages, key=ages.__getitem__)):
        keep_seconds = _KEEP_SECONDS if place < _KEPT_FILES else _KEEP_SURPLUS_SECONDS
        if ages[path] > keep_seconds:
            with suppress(OSError):
                path.unlink()


def _files(prefix: str) -> Iterator[Path]:
    for folder in _folders(writing=False):
        with suppress(OSError):
            yield from (folder / name for name in os.listdir(folder) if name.startswith(prefix))


def _prefix(address: str, run: str) -> str:
    return blake2b(f"{address}/{run}".encode(errors="replace"), digest_size=12).hexdigest() + "-"


def _folders(*, writing: bool) -> Iterator[Path]:
    """Only folders that are this user's alone, since what lies in them is trusted."""
    if not hasattr(os, "getuid"):
        return
    for parent in _parents(writing=writing):
        folder = parent / f"opcollector-{os.getuid()}"
        try:
            if writing:
                folder.mkdir(mode=0o700, exist_ok=True)
            status = folder.lstat()
        except OSError:
            continue
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            yield folder


def _parents(*, writing: bool) -> Iterator[Path]:
    """Memory comes first, since a write to a mapped file on disk may have to wait for the disk."""
    if chosen := os.environ.get("OPCOLLECTOR_RESCUE_DIR"):
        yield Path(chosen)
        return
    with suppress(OSError):
        if not writing or shutil.disk_usage(_SHARED_MEMORY).free > _SPARE_SHARED_BYTES:
            yield _SHARED_MEMORY
    yield Path(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp")  # `gettempdir` would fix the job's choice
