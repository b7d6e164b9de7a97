"""A running daemon's backup, as a stream of chunks."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import closing
from pathlib import Path

from collector.model.errors import InputError
from collector.proto.v1.query_pb2 import Chunk
from collector.server.backend import LocalBackend
from collector.server.engine import Engine, in_thread
from collector.store.backup import backup_pieces
from collector.store.checkpoints import Checkpoint
from collector.store.directory import DataDirectory
from collector.store.files import UNFINISHED
from collector.store.packing import Packed


async def stream_backup(engine: Engine) -> AsyncIterator[Chunk]:
    if not isinstance(engine.backend, LocalBackend):
        raise InputError("a cluster keeps its data in NATS; back up its JetStream streams instead")
    directory = DataDirectory(engine.settings.data_dir)
    (follower,) = engine.backend.followers
    with tempfile.NamedTemporaryFile(prefix=".", suffix=UNFINISHED, dir=directory.checkpoints) as history:
        # Nothing is awaited between these lines, so the state and the history are of one position.
        archived = follower.archive_changes(even_none=True)
        position = follower.position
        checkpoint = Packed(Checkpoint(position, follower.fold.settled()))
        copied = follower.thread.submit(follower.archive.copy_to, Path(history.name))

        await asyncio.gather(asyncio.wrap_future(archived), asyncio.wrap_future(copied))
        with closing(backup_pieces(directory, position, checkpoint, Path(history.name))) as pieces:
            while (piece := await in_thread(lambda: next(pieces, None))) is not None:
                yield Chunk(data=piece)
