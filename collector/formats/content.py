"""A file's content, plain or gzipped, with its hash and a limit on its size."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from collector.model.errors import InputError, LimitError

M = TypeVar("M", bound=Message)

_GZIP_MAGIC = b"\x1f\x8b"
_LIMIT_VARIABLE = "OPCOLLECTOR_MAX_FILE_BYTES"
_DEFAULT_LIMIT = 8 << 30


def size_limit() -> int:
    """The most bytes that a file may hold, before and after gunzip."""
    setting = os.environ.get(_LIMIT_VARIABLE, "").strip() or str(_DEFAULT_LIMIT)
    if not re.fullmatch(r"[1-9][0-9]{0,18}", setting):
        raise InputError(f"{_LIMIT_VARIABLE} is {setting[:40]!r}; give a whole number of bytes, such as 20000000000")
    return int(setting)


class Content(io.RawIOBase):
    """The decompressed bytes, read once from start to end."""

    def __init__(self, file: io.BufferedReader, max_bytes: int, progress: Callable[[float], None]) -> None:
        self._file = file
        self._source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        self._max_bytes = max_bytes
        self._progress = progress
        self._hash = sha256()
        self._size = 0
        self._size_on_disk = os.fstat(file.fileno()).st_size  # 0 for a pipe

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._source.readinto(buffer)
        self._size += count
        _check_size(self._size, self._max_bytes)
        self._hash.update(memoryview(buffer)[:count])
        if self._size_on_disk and self._file.seekable():
            self._progress(self._file.tell() / self._size_on_disk)
        return count

    def peek(self, size: int) -> bytes:
        """The first bytes, or some of them, which are then read again."""
        return self._source.peek(size)[:size]

    def text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BufferedReader(self), encoding="utf-8-sig", errors="replace")

    def parse(self, message_type: type[M]) -> M:
        try:
            return message_type.FromString(self.readall())
        except DecodeError:
            name = message_type.__name__
            raise InputError(f"is no {name}, or is cut short; copy it again, or give its --type") from None

    def digest(self) -> bytes:
        """Of what has been read."""
        return self._hash.digest()


@contextmanager
def open_content(path: Path, max_bytes: int, progress: Callable[[float], None]) -> Iterator[Content]:
    """The bytes, not the name, say whether a file is gzipped. `progress` is told what share has been read.

    Failures become InputErrors, which do not name the file.
    """
    try:
        _check_size(path.stat().st_size, max_bytes)
        with path.open("rb") as file:
            yield Content(file, max_bytes, progress)
    except EOFError:
        raise InputError("ends in the middle of the compressed data; was the job killed while writing it?") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"its gzip data is damaged ({error}); copy it again") from None
    except OSError as error:
        raise InputError(f"{error.strerror}; check the path") from None


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise LimitError(f"holds more than {max_bytes} bytes, the limit for a file; raise {_LIMIT_VARIABLE}")
