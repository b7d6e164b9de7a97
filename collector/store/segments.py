"""The journal's files. A segment is named for the position of its first entry, and holds entries one after another:

    8 bytes   the position
    4 bytes   the number of records
    4 bytes   the length of the body
    4 bytes   CRC-32 of those 16 bytes and the body
    body      the length of each record in 4 bytes, and then the records

Nothing is ever overwritten. After a restart or a failed write a new segment begins, and whatever the one before holds
from that position on does not count. A kill can leave half an entry at the end, which looks like damage. So a file
beside the segments, the mark, holds the last position that was committed.
"""

import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

from collector.store.errors import DamagedError, StorageError
from collector.store.files import sync_folder

_HEADER = struct.Struct("<QII")
_CHECKSUM_BYTES = 4
_MARK = struct.Struct("<QQ")  # the position, and its complement as a check
_ALL_BITS = 2**64 - 1
_SEGMENT_BYTES = 64 * 2**20
_sync_data = getattr(os, "fdatasync", os.fsync)


class Entry(NamedTuple):
    position: int
    records: Sequence[bytes]


class SegmentWriter:
    """Blocking, and for one thread at a time. It writes nothing before the first entry, so it opens on a full disk."""

    def __init__(self, folder: Path, end: int) -> None:
        self._folder = folder
        self._end = end
        self._segment: BinaryIO | None = None
        self._mark: int | None = None

    def write(self, entry: Entry) -> None:
        """Returns once the entry is durable. After a StorageError it may be on the disk or not."""
        try:
            segment = self._segment or self._begin_segment(entry.position)
            segment.writelines(entry_parts(entry))
            segment.flush()
            _sync_data(segment.fileno())
        except OSError as error:
            self.end_segment()
            raise StorageError(f"cannot write the journal in {self._folder}: {error.strerror}") from None
        self._end = entry.position
        with suppress(OSError):
            self._write_mark(entry.position)
        if segment.tell() >= _SEGMENT_BYTES:
            self.end_segment()

    def cut(self, through: int) -> None:
        """Removes the segments that hold nothing after a position."""
        self.end_segment()  # so that the next cut can remove it
        try:
            for path, _, last in _segments(self._folder):
                if min(last, self._end) <= through:
                    path.unlink()
        except OSError as error:
            raise StorageError(f"cannot cut the journal in {self._folder}: {error.strerror}") from None

    def end_segment(self) -> None:
        if self._segment:
            with suppress(OSError):  # what a failed write has left in the buffer
                self._segment.close()
        self._segment = None

    def close(self) -> None:
        self.end_segment()
        if self._mark is not None:
            os.close(self._mark)

    def _begin_segment(self, position: int) -> BinaryIO:
        self._segment = segment_path(self._folder, position).open("wb", buffering=2**16)
        sync_folder(self._folder)
        return self._segment

    def _write_mark(self, position: int) -> None:
        if self._mark is None:
            self._mark = os.open(self._folder / "mark", os.O_WRONLY | os.O_CREAT, 0o644)
        os.pwrite(self._mark, _MARK.pack(position, position ^ _ALL_BITS), 0)


def segment_path(folder: Path, first_position: int) -> Path:
    return folder / f"{first_position:020}.segment"


def entry_parts(entry: Entry) -> list[bytes]:
    lengths = struct.pack(f"<{len(entry.records)}I", *map(len, entry.records))
    body = [lengths, *entry.records]
    header = _HEADER.pack(entry.position, len(entry.records), sum(map(len, body)))
    checksum = zlib.crc32(header)
    for part in body:
        checksum = zlib.crc32(part, checksum)
    return [header, checksum.to_bytes(_CHECKSUM_BYTES, "little"), *body]


def stored_entries(folder: Path, after: int) -> Iterator[Entry]:
    """Those that follow a position without a gap, up to the first that is not whole."""
    for path, first, last in _segments(folder):
        if last <= after:
            continue
        if first > after + 1:
            return
        with suppress(FileNotFoundError), path.open("rb") as segment:  # a cut may have removed it
            while after < last and (entry := _read_entry(segment, after + 1)):
                yield entry
                after = entry.position


def verified_end(folder: Path, after: int) -> int:
    """Checks the entries that follow a position, and returns the last position. Raises DamagedError."""
    end = after
    for entry in stored_entries(folder, after):
        end = entry.position
    begun_after = max((segment.first - 1 for segment in _segments(folder)), default=0)
    committed = max(marked_position(folder), begun_after)
    if committed > end:
        raise damaged(folder, f"entry {end + 1} of {committed} is missing or fails its checksum")
    for segment in _segments(folder)[-1:]:  # a kill may have come between a write and its sync
        with segment.path.open("rb") as file:
            _sync_data(file.fileno())
    return end


def marked_position(folder: Path) -> int:
    """0 if the mark is missing, or is damaged itself."""
    path = folder / "mark"
    mark = path.read_bytes() if path.exists() else b""
    if len(mark) != _MARK.size:
        return 0
    position, complement = _MARK.unpack(mark)
    return int(position) if position ^ complement == _ALL_BITS else 0


def damaged(folder: Path, cause: str) -> DamagedError:
    return DamagedError(
        f"{folder} is damaged: {cause}; restore a backup, or move the files in that folder elsewhere "
        "to give up what came after the last checkpoint"
    )


class _Segment(NamedTuple):
    """`last` is the highest position that counts in it: the one before the next segment's first."""

    path: Path
    first: int
    last: int


def _segments(folder: Path) -> list[_Segment]:
    paths = sorted(path for path in folder.glob("*.segment") if path.stem.isdecimal())
    firsts = [int(path.stem) for path in paths]
    spans = pairwise([*firsts, _ALL_BITS])
    return [_Segment(path, first, next_first - 1) for path, (first, next_first) in zip(paths, spans, strict=True)]


def _read_entry(segment: BinaryIO, wanted: int) -> Entry | None:
    """Passes over earlier entries. None if the wanted one is not there, or not whole."""
    while True:
        header = segment.read(_HEADER.size)
        if len(header) < _HEADER.size:
            return None
        position, count, body_bytes = _HEADER.unpack(header)
        if position >= wanted:
            break
        segment.seek(_CHECKSUM_BYTES + body_bytes, os.SEEK_CUR)

    if position != wanted or body_bytes > os.fstat(segment.fileno()).st_size:
        return None
    checksum = segment.read(_CHECKSUM_BYTES)
    body = segment.read(body_bytes)
    if zlib.crc32(body, zlib.crc32(header)).to_bytes(_CHECKSUM_BYTES, "little") != checksum:
        return None
    lengths = struct.unpack_from(f"<{count}I", body)
    edges = accumulate(lengths, initial=4 * count)
    return Entry(position, [body[start:stop] for start, stop in pairwise(edges)])
