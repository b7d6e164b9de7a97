"""The addresses of the pages, and what all their replies have in common."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from aiohttp import web

from collector.model.errors import NotFoundError
from collector.server.engine import Engine
from collector.server.errors import EXPECTED, statuses
from collector.server.web import diff, downloads, flame, op, overview, roofline, workers
from collector.server.web.address import Address
from collector.server.web.rendering import render
from collector.wire.validation import check_run_name

Page = Callable[[Engine, Address], Awaitable[dict[str, Any]]]

_PAGES: dict[str, tuple[str, Page]] = {
    "/runs/{run}": ("overview", overview.page),
    "/runs/{run}/workers": ("workers", workers.page),
    "/runs/{run}/op": ("op", op.page),
    "/runs/{run}/flame": ("flame", flame.page),
    "/runs/{run}/roofline": ("roofline", roofline.page),
    "/runs/{run}/diff": ("diff", diff.page),
    "/runs/{run}/downloads": ("downloads", downloads.page),
}

# Plotly styles its charts inline, and draws a heat map as a data: image.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "private, no-cache",
}


def add_to(app: web.Application, engine: Engine) -> None:
    app.router.add_get("/", partial(_show, engine, "runs", None))
    for path, (name, page) in _PAGES.items():
        app.router.add_get(path, partial(_show, engine, name, page))
    app.router.add_get("/runs/{run}/downloads/{kind}", partial(_download, engine), allow_head=False)
    for file in (*Path(__file__).with_name("static").iterdir(), *_plotly()):
        app.router.add_get(f"/static/{file.name}", partial(_send, file))


def _plotly() -> list[Path]:
    """Only its script is needed, so the package is found but never imported."""
    spec = find_spec("plotly")
    return [Path(spec.origin).with_name("package_data") / "plotly.min.js"] if spec and spec.origin else []


async def _send(file: Path, request: web.Request) -> web.FileResponse:
    return web.FileResponse(file, headers=_HEADERS)


async def _show(engine: Engine, name: str, page: Page | None, request: web.Request) -> web.Response:
    address = _address(request)
    context: dict[str, Any] = {"address": address, "name": name, "summary": None}
    try:
        if address.run:
            check_run_name(address.run)
        context["listing"] = listing = await engine.list_runs()
        context["summary"] = next((run for run in listing.runs if run.name == address.run), None)
        if address.run and not context["summary"] and not listing.notes:
            raise NotFoundError(f"there is no run {address.run!r}; this page shows it as soon as its data arrives")
        return await _reply(name, context | (await page(engine, address) if page else {}))
    except EXPECTED as error:
        return await _refuse(error, context)


async def _download(engine: Engine, request: web.Request) -> web.StreamResponse:
    address = _address(request)
    try:
        return await downloads.send(engine, address, request, _HEADERS)
    except EXPECTED as error:
        return await _refuse(error, {"address": address, "name": "downloads", "summary": None})


def _address(request: web.Request) -> Address:
    table_only = request.headers.get("Opcollector-Part") == "table"
    return Address(request.rel_url.raw_path, request.query, request.match_info.get("run", ""), table_only)


async def _refuse(error: Exception, context: dict[str, Any]) -> web.Response:
    return await _reply("error", context | {"message": str(error)}, statuses(error)[1])


async def _reply(template: str, context: dict[str, Any], status: int = 200) -> web.Response:
    text = await asyncio.to_thread(render, template, context)
    headers = _HEADERS | {"Vary": "Opcollector-Part"}
    response = web.Response(text=text, status=status, content_type="text/html", headers=headers)
    response.enable_compression()
    return response
