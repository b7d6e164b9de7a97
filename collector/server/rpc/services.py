"""Every RPC but those of Ingest and Peer: a handler for each type of request, and the right that a service needs."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from collector.proto.v1.backup_pb2 import BackupRequest
from collector.queries.catalog import QUESTIONS, find_query
from collector.queries.exports import EXPORTS, OP_METRICS
from collector.queries.rpc import Rpc, rpc_of
from collector.server.access import Right
from collector.server.background.snapshotter import Snapshotter
from collector.server.engine import Engine
from collector.server.rpc.backup import stream_backup
from collector.server.rpc.chunks import stream_export
from collector.server.rpc.runs import RunCalls

Handler = Callable[[Any], Any]
"""Takes a request. Returns an awaitable response or, for an RPC that streams, an asynchronous generator."""

INGEST = "opcollector.v1.Ingest"

_QUERIES = [*map(find_query, QUESTIONS), OP_METRICS]

RIGHTS = {
    INGEST: Right.WRITE,
    **{rpc_of(query.request).service: Right.READ for query in _QUERIES},
    # Last, so that a question which is put into one of these cannot open it to readers.
    "opcollector.v1.Admin": Right.ADMIN,
    "opcollector.v1.Backups": Right.ADMIN,
    "opcollector.v1.Sampling": Right.ADMIN,
}
"""Every public service. Reflection and the health checks list these."""


def add_to(server: grpc.aio.Server, engine: Engine, snapshotter: Snapshotter) -> None:
    by_service: dict[str, dict[str, Any]] = defaultdict(dict)
    for request, handler in _handlers(engine, snapshotter).items():
        rpc = rpc_of(request)
        by_service[rpc.service][rpc.method] = _grpc_handler(rpc, handler)
    for service, methods in by_service.items():
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])


def _handlers(engine: Engine, snapshotter: Snapshotter) -> Mapping[type[Message], Handler]:
    handlers = RunCalls(engine, snapshotter).handlers()
    handlers[BackupRequest] = lambda request: stream_backup(engine)
    for query in _QUERIES:
        handlers[query.request] = partial(engine.ask, query)
    for export in EXPORTS.values():
        if rpc_of(export.request).streams:
            handlers[export.request] = partial(stream_export, engine, export)
    return handlers


def _grpc_handler(rpc: Rpc, handler: Handler) -> Any:
    """The interceptor awaits what the handler returns, or writes what it yields."""
    make = grpc.unary_stream_rpc_method_handler if rpc.streams else grpc.unary_unary_rpc_method_handler
    return make(
        lambda request, context: handler(request),
        request_deserializer=rpc.request.FromString,
        response_serializer=rpc.response.SerializeToString,
    )
