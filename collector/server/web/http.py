"""The HTTP port: metrics, health, and the check of rights for all that is served there."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import choose_encoder

from collector.server.access import Access, Right
from collector.server.engine import Engine
from collector.server.errors import EXPECTED, statuses
from collector.server.web import routes
from collector.server.web.metrics import Metrics

_OPEN = ("/healthz", "/readyz")


def make_app(engine: Engine, metrics: Metrics, access: Access) -> web.Application:
    scraping = asyncio.Lock()

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in _OPEN:
            _check_access(access, request)
        try:
            return await handler(request)
        except EXPECTED as error:
            return web.Response(status=statuses(error).http, text=f"{error}\n")

    async def scrape(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        async with scraping:
            await metrics.read()
            body = await asyncio.to_thread(encode, engine.registry)
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def alive(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        if engine.unready_reason:
            return web.Response(status=503, text=f"{engine.unready_reason}\n")
        return web.Response(text="ok\n")

    app = web.Application(middlewares=[guard])
    app.add_routes([web.get("/metrics", scrape), web.get("/healthz", alive), web.get("/readyz", ready)])
    routes.add_to(app, engine, engine.settings.http_prefix)
    return app


def _check_access(access: Access, request: web.Request) -> None:
    if not access.answers_to(request.host):
        raise web.HTTPForbidden(text="without tokens, TLS or --insecure, use localhost or 127.0.0.1\n")
    authorization = request.headers.get("Authorization", "")
    rights = access.rights(authorization)
    if not rights:
        raise _ask_for_login("opcollector", "a token is needed, as bearer or as password")
    if Right.READ in rights:
        return
    # After a 403 a browser would send the same login for ever, and never ask for another.
    if authorization.lower().startswith("basic ") and request.path != "/metrics":
        reason = "that token may only write; log in with a read token"
        raise _ask_for_login(f"opcollector: {reason}", reason)
    raise web.HTTPForbidden(text="the token lacks the read right\n")


def _ask_for_login(realm: str, reason: str) -> web.HTTPUnauthorized:
    return web.HTTPUnauthorized(text=f"{reason}\n", headers={"WWW-Authenticate": f'Basic realm="{realm}"'})
