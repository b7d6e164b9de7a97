"""Keeps the daemon's clock with the wall clock, and the stored times with the daemon's clock."""

import asyncio
import time
from contextlib import suppress

import structlog

from collector.proto.v1.journal_pb2 import ClockChange, Record
from collector.server.backend import Backend
from collector.server.clock import CLOCK, TOLERANCE_NS, now_ns
from collector.server.ingest.follower import Follower
from collector.store.errors import StorageError

log = structlog.get_logger()

_INTERVAL_SECONDS = 1
_REPAIR_GAP_SECONDS = 60  # a peer whose clock stays ahead must not have the history rewritten without a pause
_LATEST_NS = 2**63 - 1


async def keep_time(backend: Backend) -> None:
    """Stored times can also lie ahead without a jump here: the clock of an earlier daemon, or of a peer, was wrong."""
    next_repair = time.monotonic()
    while True:
        if jump_ns := CLOCK.follow_wall_clock():
            log.warning("following a jump of the wall clock", seconds=round(jump_ns / 1e9))
            await asyncio.gather(*(_move_times(follower, jump_ns) for follower in backend.followers))
        elif time.monotonic() >= next_repair:
            for follower in backend.followers:
                changed_ns = (run.changed_ns for run in follower.fold.runs.values())
                ahead_ns = max([follower.fold.latest_ns, *changed_ns]) - now_ns()
                if ahead_ns > TOLERANCE_NS:
                    log.warning("moving back stored times that lie in the future", seconds=round(ahead_ns / 1e9))
                    await _move_times(follower, -ahead_ns)
                    next_repair = time.monotonic() + _REPAIR_GAP_SECONDS
        await asyncio.sleep(_INTERVAL_SECONDS)


async def _move_times(follower: Follower, by_ns: int) -> None:
    """Moves the times from before a jump, and none from after it."""
    margin_ns = TOLERANCE_NS // 2
    if by_ns > 0:
        change = ClockChange(first_ns=1, last_ns=now_ns() - margin_ns, by_ns=by_ns)
    else:
        change = ClockChange(first_ns=now_ns() + margin_ns, last_ns=_LATEST_NS, by_ns=by_ns)
    with suppress(StorageError):  # times that stay ahead are found again
        await follower.journal.append([Record(arrival_ns=now_ns(), clock=change).SerializeToString()])
