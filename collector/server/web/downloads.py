"""Files for other viewers: the same that `opcollector export` writes."""

from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, BinaryIO

from aiohttp import web

from collector.model.errors import InputError, NotFoundError
from collector.model.profile import Profile
from collector.model.tiers import Tier
from collector.proto.v1.query_pb2 import Coverage
from collector.queries.exports import EXPORTS, Export
from collector.queries.runner import Context
from collector.server.engine import Engine
from collector.server.rpc.chunks import stream_export
from collector.server.web.address import Address


async def page(engine: Engine, address: Address) -> dict[str, Any]:
    return {"coverage": await engine.compute(address.run, address.selector(), Tier.BY_WORKER, Profile.coverage)}


async def send(
    engine: Engine, address: Address, request: web.Request, headers: Mapping[str, str]
) -> web.StreamResponse:
    """The file is whole before the reply starts, so a refusal is never a cut-off file."""
    export = _export_named(request.match_info["kind"])
    file = stream_export(engine, export, export.request(run=address.run, selector=address.selector()))
    response = web.StreamResponse(headers={**headers, "Content-Type": "application/octet-stream"})
    with suppress(ConnectionError):  # the reader gave up
        async with aclosing(file) as chunks:
            async for chunk in chunks:
                if not response.prepared:
                    name = _file_name(address.run, chunk.coverage, export.suffix)
                    response.headers["Content-Disposition"] = f'attachment; filename="{name}"'
                    await response.prepare(request)
                await response.write(chunk.data)
    return response


def _export_named(kind: str) -> Export[Any]:
    if kind not in EXPORTS:
        raise NotFoundError(f"there is no download {kind!r}; there are: {', '.join(EXPORTS)}")
    export = EXPORTS[kind]

    def write_unless_empty(out: BinaryIO, profile: Profile, request: Any, context: Context) -> Coverage:
        """The command writes a profile with no step and a note, but a download has no place for a note."""
        if not profile.events:
            raise InputError("the selection has no retained events for a profile")
        return export.write(out, profile, request, context)

    return replace(export, write=write_unless_empty) if kind == "profile" else export


def _file_name(run: str, coverage: Coverage, suffix: str) -> str:
    """It says what the file covers."""
    parts = [run]
    if coverage.steps:
        parts.append(f"steps-{coverage.first_step}-{coverage.last_step}")
    if coverage.partial:
        parts.append("partial")
    return ".".join([*parts, suffix])
