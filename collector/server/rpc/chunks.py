"""Files of any size as streams of chunks."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable
from typing import BinaryIO

from collector.model.profile import Profile
from collector.proto.v1.query_pb2 import Chunk, Coverage, Selector
from collector.server.engine import Engine
from collector.store.errors import StorageError

_CHUNK_BYTES = 2**20


async def stream_file(
    engine: Engine,
    run: str,
    selector: Selector | None,
    write: Callable[[Profile, BinaryIO], object],
    *,
    events: bool = True,
    history: bool = False,
    by_worker: bool = True,
) -> AsyncIterator[Chunk]:
    """What `write` writes of a run. It may return a Coverage, in place of the profile's.

    The file is made first and sent afterwards, so that a slow reader holds neither a query's place nor its profile.
    """
    with tempfile.SpooledTemporaryFile(8 * _CHUNK_BYTES, dir=str(engine.settings.data_dir)) as spool:
        out: BinaryIO = spool  # type: ignore[assignment]

        def make(profile: Profile) -> Coverage:
            try:
                covered = write(profile, out)
            except OSError as error:
                raise StorageError(f"the daemon cannot write a temporary file: {error.strerror}") from None
            return covered if isinstance(covered, Coverage) else profile.coverage()

        coverage = await engine.ask(run, selector, make, history=history, events=events, by_worker=by_worker)
        out.seek(0)
        async for chunk in read_chunks(out, coverage):
            yield chunk


async def read_chunks(file: BinaryIO, coverage: Coverage | None = None) -> AsyncIterator[Chunk]:
    yield Chunk(data=await asyncio.to_thread(file.read, _CHUNK_BYTES), coverage=coverage)
    while data := await asyncio.to_thread(file.read, _CHUNK_BYTES):
        yield Chunk(data=data)
