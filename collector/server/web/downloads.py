"""Files for other viewers: the same that `opcollector export` writes."""

from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any, BinaryIO, NamedTuple

from aiohttp import web

from collector.formats.chrome.timeline import write_timeline
from collector.formats.tfprof.snapshot import write_snapshot
from collector.model.errors import InputError, NotFoundError
from collector.model.profile import Profile
from collector.model.selection import coverage_of_steps
from collector.model.xprof import op_metrics
from collector.proto.v1.query_pb2 import Coverage
from collector.server.engine import Engine
from collector.server.rpc.chunks import stream_file
from collector.server.rpc.reports_service import write_pprof
from collector.server.web.address import Address


class Format(NamedTuple):
    suffix: str
    write: Callable[[Profile, BinaryIO], object]
    needs_events: bool


async def page(engine: Engine, address: Address) -> dict[str, Any]:
    return {
        "coverage": await engine.ask(address.run, address.selector(), Profile.coverage, by_worker=True, summed=True)
    }


async def send(
    engine: Engine, address: Address, request: web.Request, headers: Mapping[str, str]
) -> web.StreamResponse:
    """The file is whole before the reply starts, so a refusal is never a cut-off file. Its name says what it covers."""
    kind, formats = request.match_info["kind"], _formats(engine.settings.snapshot_bytes)
    if kind not in formats:
        raise NotFoundError(f"there is no download {kind!r}; there are: {', '.join(formats)}")
    suffix, write, retained = formats[kind]
    response = web.StreamResponse(headers={**headers, "Content-Type": "application/octet-stream"})
    file = stream_file(engine, address.run, address.selector(), write, events=retained, history=retained)
    with suppress(ConnectionError):  # the reader gave up
        async with aclosing(file) as chunks:  # type: ignore[type-var]
            async for chunk in chunks:
                if not response.prepared:
                    covered = chunk.coverage
                    steps = f".steps-{covered.first_step}-{covered.last_step}" if covered.steps else ""
                    name = f"{address.run}{steps}{'.partial' * covered.partial}.{suffix}"
                    response.headers["Content-Disposition"] = f'attachment; filename="{name}"'
                    await response.prepare(request)
                await response.write(chunk.data)
    return response


def _formats(snapshot_bytes: int) -> dict[str, Format]:
    def snapshot(profile: Profile, out: BinaryIO) -> Coverage:
        if not profile.events:
            raise InputError("the selection has no retained events for a profile")
        return coverage_of_steps(profile, write_snapshot(profile, out, budget_bytes=snapshot_bytes))

    def totals(profile: Profile, out: BinaryIO) -> None:
        out.write(op_metrics.export(profile)[0].SerializeToString())

    return {
        "profile": Format("profile.pb", snapshot, True),
        "op-metrics": Format("op_metrics.pb", totals, False),
        "pprof": Format("pprof.pb.gz", write_pprof, False),
        "timeline": Format("timeline.json", write_timeline, True),
    }
