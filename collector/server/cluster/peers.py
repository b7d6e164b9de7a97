"""Asking the other collectors."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

import grpc

from collector.client.transport.connection import CHANNEL_OPTIONS, Credentials
from collector.model.errors import InputError, NotFoundError
from collector.proto.v1.peer_pb2 import PeerRequest
from collector.proto.v1.peer_pb2_grpc import PeerStub
from collector.server.errors import UnavailableError
from collector.server.settings import Settings
from collector.store.jetstream.roster import Holder, Roster

_SIGN_OF_LIFE_SECONDS = 5
_ANSWER_SECONDS = 300
_PASSED_ON = {grpc.StatusCode.NOT_FOUND: NotFoundError, grpc.StatusCode.INVALID_ARGUMENT: InputError}


class AwayError(UnavailableError):
    """A peer gave no answer. `cause` says why, in words for a note."""

    def __init__(self, holder: Holder, cause: str) -> None:
        self.cause = f"shard {holder.shard} {cause}" if holder.id else "no collector has claimed them"
        super().__init__(f"the daemon needs a part of its cluster that is away: {self.cause}")


class Peers:
    """Each call has a connection of its own, so that a peer that is back counts at once."""

    def __init__(self, roster: Roster, settings: Settings) -> None:
        self._roster, self._tls = roster, _tls(settings)

    def holders(self) -> dict[Holder, list[int]]:
        """With their partitions. Those that nobody has claimed are under the empty holder."""
        holders = defaultdict(list)
        for number, assignment in enumerate(self._roster.table.assignments):
            holders[assignment.holder].append(number)
        return holders

    async def ask(self, holder: Holder, partitions: Sequence[int], question: PeerRequest) -> bytes:
        async with aclosing(self.stream(holder, partitions, question)) as chunks:
            return b"".join([chunk async for chunk in chunks])

    async def stream(
        self, holder: Holder, partitions: Sequence[int], question: PeerRequest
    ) -> AsyncGenerator[bytes, None]:
        if not holder.address:
            raise AwayError(holder, "is starting, or has stopped")
        request = PeerRequest(holder=holder.id, partitions=partitions)
        request.MergeFrom(question)
        if self._tls:
            channel = grpc.aio.secure_channel(holder.address, self._tls, CHANNEL_OPTIONS)
        else:
            channel = grpc.aio.insecure_channel(holder.address, CHANNEL_OPTIONS)
        async with channel:
            metadata = Credentials(self._roster.table.token).metadata()
            call: Any = PeerStub(channel).Ask(request, metadata=metadata, timeout=_ANSWER_SECONDS)
            try:
                await asyncio.wait_for(call.read(), _SIGN_OF_LIFE_SECONDS)
                while chunk := await call.read():
                    yield chunk.data
            except asyncio.TimeoutError:
                raise AwayError(holder, f"at {holder.address} does not answer in time") from None
            except grpc.aio.AioRpcError as error:
                details = error.details() or error.code().name
                if error.code() in _PASSED_ON:
                    raise _PASSED_ON[error.code()](details) from None
                cause = "does not answer" if "refused" in details.lower() else f"fails: {details[:300]}"
                raise AwayError(holder, f"at {holder.address} {cause}") from None


def _tls(settings: Settings) -> grpc.ChannelCredentials | None:
    """A collector that serves TLS expects it of its peers, and shows them its own certificate."""
    if not (settings.tls_cert and settings.tls_key):
        return grpc.ssl_channel_credentials(_pem(settings.tls_peer_ca)) if settings.tls_peer_ca else None
    trusted = [settings.tls_peer_ca] if settings.tls_peer_ca else [settings.tls_client_ca, settings.tls_cert]
    roots = b"\n".join(_pem(path) for path in trusted if path)
    return grpc.ssl_channel_credentials(roots, settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())


def _pem(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if b"BEGIN CERTIFICATE" not in data:
        raise InputError(f"{path} is not a PEM certificate")
    return data
