"""Deleting runs that have sent nothing for a long time."""

import asyncio
from contextlib import suppress

import structlog

from collector.model.errors import NotFoundError
from collector.proto.v1.journal_pb2 import Deletion
from collector.server import clock
from collector.server.background.snapshotter import Snapshotter
from collector.server.engine import Engine
from collector.server.errors import UnavailableError

log = structlog.get_logger()

_STEADY_SECONDS = 3600


async def expire_runs(engine: Engine, snapshotter: Snapshotter) -> None:
    """Goes by when data arrived, so that an imported trace from long ago is not expired on sight.

    The clock may be wrong when the daemon starts, so nothing expires until it has run steadily for a while.
    """
    while seconds := engine.settings.retention_days * 86400:
        await asyncio.sleep(min(seconds / 4, 60))
        if clock.CLOCK.steady_ns < min(seconds, _STEADY_SECONDS) * 1e9:
            continue
        cutoff_ns = clock.now_ns() - int(seconds * 1e9)
        idle_runs = [name for name, run in engine.runs.items() if run.changed_ns <= cutoff_ns]
        for name in idle_runs:
            with suppress(UnavailableError, NotFoundError):  # or deleted meanwhile
                await snapshotter.delete(Deletion(run=name, unless_seen_after_ns=cutoff_ns))
                log.info("expired a run", run=name)
