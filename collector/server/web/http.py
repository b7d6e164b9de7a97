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
            if not access.answers_to(request.host):
                raise web.HTTPForbidden(text="without tokens, TLS or --insecure, use localhost or 127.0.0.1\n")
            rights = access.rights(request.headers.get("Authorization", ""))
            if not rights:
                challenge = {"WWW-Authenticate": 'Basic realm="opcollector"'}
                raise web.HTTPUnauthorized(text="a token is needed, as bearer or as password\n", headers=challenge)
            if Right.READ not in rights:
                raise web.HTTPForbidden(text="the token lacks the read right\n")
        try:
            return await handler(request)
        except EXPECTED as error:
            return web.Response(status=statuses(error)[1], text=f"{error}\n")

    async def scrape(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        async with scraping:
            await metrics.read()
            body = await asyncio.to_thread(encode, engine.registry)
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def alive(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        return web.Response(status=503 if engine.unready_reason else 200, text=f"{engine.unready_reason or 'ok'}\n")

    app = web.Application(middlewares=[guard])
    app.add_routes([web.get("/metrics", scrape), web.get("/healthz", alive), web.get("/readyz", ready)])
    routes.add_to(app, engine)
    return app
