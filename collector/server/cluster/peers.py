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

_FIRST_CHUNK_SECONDS = 5  # a peer sends an empty chunk before it starts to work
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
        self._roster = roster
        self._tls = _tls(settings)

    def holders(self) -> dict[Holder, list[int]]:
        """Each holder's partitions. Those that nobody has claimed are under the empty holder."""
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
                await asyncio.wait_for(call.read(), _FIRST_CHUNK_SECONDS)
                while chunk := await call.read():
                    yield chunk.data
            except asyncio.TimeoutError:
                raise AwayError(holder, f"at {holder.address} does not answer in time") from None
            except grpc.aio.AioRpcError as error:
                raise _error_of_call(holder, error) from None


def _error_of_call(holder: Holder, error: grpc.aio.AioRpcError) -> Exception:
    """A fault of the question is passed on as such. Anything else means that the peer is away."""
    details = error.details() or error.code().name
    if error.code() in _PASSED_ON:
        return _PASSED_ON[error.code()](details)
    if "refused" in details.lower():
        return AwayError(holder, f"at {holder.address} does not answer")
    return AwayError(holder, f"at {holder.address} fails: {details[:300]}")


def _tls(settings: Settings) -> grpc.ChannelCredentials | None:
    """A collector that serves TLS expects it of its peers, and shows them its own certificate."""
    if settings.tls_cert and settings.tls_key:
        trusted = [settings.tls_peer_ca] if settings.tls_peer_ca else [settings.tls_client_ca, settings.tls_cert]
        return grpc.ssl_channel_credentials(
            root_certificates=b"\n".join(_pem(path) for path in trusted if path),
            private_key=settings.tls_key.read_bytes(),
            certificate_chain=settings.tls_cert.read_bytes(),
        )
    if settings.tls_peer_ca:
        return grpc.ssl_channel_credentials(root_certificates=_pem(settings.tls_peer_ca))
    return None


def _pem(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if b"BEGIN CERTIFICATE" not in data:
        raise InputError(f"{path} is not a PEM certificate")
    return data
