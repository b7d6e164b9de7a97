"""Sends batches that already exist, as those of files do. Unlike a worker's, they are never dropped or retried."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from collector.client.transport.connection import Connection
from collector.model.errors import InputError
from collector.proto.v1.batch_pb2 import Batch
from collector.proto.v1.ingest_pb2 import Ack
from collector.proto.v1.ingest_pb2_grpc import IngestStub


class Uploader(Connection):
    def upload(self, batches: Iterable[Batch], timeout: float | None = None) -> Iterator[Ack]:
        """Yields the ack of each batch, in order. Raises CollectorError if the daemon is or goes away."""
        call = IngestStub(self._channel).Stream(iter(batches), timeout=timeout)
        try:
            with self._explained():
                yield from call
        finally:
            call.cancel()

    def check(self) -> None:
        """Raises CollectorError unless a daemon answers and lets us write. Stores nothing."""
        for _ in self.upload([]):
            pass


class Spool:
    """Batches that wait on disk, so that any number of files can be checked before the first is sent."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._sizes: list[int] = []

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, batch: Batch) -> None:
        try:
            self._sizes.append(self._file.write(batch.SerializeToString()))
            self._file.flush()
        except OSError as error:
            raise InputError(f"cannot write to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR") from None

    def __iter__(self) -> Iterator[Batch]:
        self._file.seek(0)
        return (Batch.FromString(self._file.read(size)) for size in self._sizes)


@contextmanager
def open_spool() -> Iterator[Spool]:
    with tempfile.TemporaryFile() as file:
        yield Spool(file)
