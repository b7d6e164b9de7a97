"""What every RPC passes through: the check of its right, and errors turned into status codes."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

import grpc
import structlog
from google.protobuf.message import DecodeError

from collector.model.errors import InputError
from collector.server.access import Access, Right
from collector.server.errors import EXPECTED, statuses
from collector.server.rpc.services import RIGHTS

log = structlog.get_logger()

# Any one of the rights will do. A service that is not listed needs the right to administer.
_RIGHTS = {
    **{service: {right} for service, right in RIGHTS.items()},
    "grpc.reflection.v1alpha.ServerReflection": set(Right),
    "grpc.reflection.v1.ServerReflection": set(Right),
}
_OPEN = ("grpc.health.v1.Health", "opcollector.v1.Peer")  # the latter demands the cluster's own token
_MAX_DETAILS = 2000  # a status travels in a header, and clients refuse large ones


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access) -> None:
        self._access = access
        self._handlers: dict[str, Any] = {}

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method: str = handler_call_details.method
        service = method.strip("/").partition("/")[0]
        if service in _OPEN:
            return await continuation(handler_call_details)
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        rights = self._access.rights(authorization)
        needed = _RIGHTS.get(service, {Right.ADMIN})
        if not rights:
            cause = "does not know this token; check" if authorization else "needs a token; set"
            return _refusing(grpc.StatusCode.UNAUTHENTICATED, f"the daemon {cause} OPCOLLECTOR_TOKEN")
        if not rights & needed:
            return _refusing(grpc.StatusCode.PERMISSION_DENIED, f"the token lacks the {next(iter(needed)).value} right")
        if method not in self._handlers:
            handler = await continuation(handler_call_details)
            if handler is None:
                return None  # gRPC answers UNIMPLEMENTED
            self._handlers[method] = _with_statuses(handler, method)
        return self._handlers[method]


def _refusing(code: grpc.StatusCode, details: str) -> Any:
    async def refuse(requests: Any, context: Any) -> None:
        await context.abort(code, details)

    return grpc.stream_stream_rpc_method_handler(refuse)  # this kind reads no request before it runs


def _with_statuses(handler: Any, method: str) -> Any:
    """The same handler, whose errors become status codes."""
    takes = "stream" if handler.request_streaming else "unary"
    gives = "stream" if handler.response_streaming else "unary"
    kind = f"{takes}_{gives}"  # the handler's field that holds its function
    behaviour: Callable[..., Any] = getattr(handler, kind)

    def parsed(request: Any) -> Any:
        """gRPC itself would answer UNKNOWN to a single request that does not parse."""
        try:
            return request if handler.request_streaming else handler.request_deserializer(request)
        except DecodeError as error:
            raise InputError(f"the request does not parse: {error}") from None

    async def abort(context: Any, error: Exception) -> None:
        if isinstance(error, grpc.aio.AbortError):
            raise error
        if isinstance(error, EXPECTED):
            code, _ = statuses(error)
            await context.abort(code, str(error)[:_MAX_DETAILS])
        if not context.done():
            log.error("a call failed", method=method, exc_info=error)
            await context.abort(grpc.StatusCode.INTERNAL, "the daemon failed at this call; its log has the cause")

    async def reply(request: Any, context: Any) -> Any:
        try:
            return await behaviour(parsed(request), context)
        except Exception as error:
            await abort(context, error)

    async def replies(request: Any, context: Any) -> None:
        try:
            async with aclosing(behaviour(parsed(request), context)) as responses:
                async for response in responses:
                    await context.write(response)
        except (grpc.aio.InternalError, asyncio.InvalidStateError):
            pass  # the caller has gone
        except Exception as error:
            await abort(context, error)

    return handler._replace(
        request_deserializer=handler.request_deserializer if handler.request_streaming else None,
        **{kind: replies if handler.response_streaming else reply},
    )
