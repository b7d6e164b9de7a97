"""Reaching NATS, and its errors as ours."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import nats.errors
from nats.aio.client import Client
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError

from collector.model.errors import InputError
from collector.store.errors import DamagedError, StorageError

T = TypeVar("T")

TIMEOUT_SECONDS = 5
MAX_MESSAGE_BYTES = 768 * 1024

_CONNECT_SECONDS = 15
_ELECTION_SECONDS = 60
_RETRY_SECONDS = 0.3
_NOT_CLUSTERED = 10074  # JetStream's error code for several replicas on a single server


@asynccontextmanager
async def connect(urls: str, credentials: Path | None = None, ca_file: Path | None = None) -> AsyncIterator[Client]:
    """Waits a little for servers that are starting. Once connected, it reconnects for ever."""
    servers = [url.strip() for url in urls.split(",")]
    places = ", ".join(map(_host_and_port, servers))  # a URL may hold a password
    client = Client()
    last_error = Exception("no answer")
    refused = asyncio.Event()

    async def on_error(error: Exception) -> None:
        nonlocal last_error
        if not refused.is_set():  # or a broken pipe would hide the refusal that caused it
            last_error = error
        if "authorization" in str(error).lower() or isinstance(error, ssl.SSLCertVerificationError):
            refused.set()

    opening = client.connect(
        servers,
        name="opcollector",
        error_cb=on_error,
        max_reconnect_attempts=-1,
        reconnect_time_wait=1,
        ping_interval=TIMEOUT_SECONDS,
        pending_size=0,  # nothing waits for a reconnect, to be sent long after its caller was told that it failed
        user_credentials=_checked_credentials(credentials) if credentials else None,
        tls=_tls(ca_file) if ca_file else None,
    )
    connecting = asyncio.create_task(opening)
    refusal = asyncio.create_task(refused.wait())
    try:
        await asyncio.wait([connecting, refusal], timeout=_CONNECT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        failure = connecting.exception() if connecting.done() else last_error
        if failure is not None:
            check = "the credentials and --nats-ca" if refused.is_set() else "--nats, and that the servers run"
            raise StorageError(f"cannot connect to NATS at {places}: {_cause(failure)}; check {check}")
        if client.max_payload < MAX_MESSAGE_BYTES:
            raise StorageError(f"NATS at {places} takes messages of {client.max_payload} bytes; set max_payload: 1MB")
        yield client
    finally:
        refusal.cancel()
        await cancel_until_done(connecting)
        with suppress(OSError, asyncio.TimeoutError):
            await asyncio.wait_for(client.close(), TIMEOUT_SECONDS)


@contextmanager
def as_storage_error(doing: str) -> Iterator[None]:
    """Turns the errors of nats-py into a StorageError that says what could not be done."""
    try:
        yield
    except (nats.errors.Error, asyncio.TimeoutError, OSError) as error:
        raise StorageError(f"cannot {doing} in NATS: {_cause(error)}") from None


async def with_retries(attempt: Callable[[], Awaitable[T]], seconds: float = _ELECTION_SECONDS) -> T:
    """Tries again for as long as JetStream may need to elect its leaders."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await attempt()
        except StorageError as error:
            if isinstance(error, DamagedError) or time.monotonic() > deadline:
                raise
        await asyncio.sleep(_RETRY_SECONDS)


async def ensure_stream(client: Client, name: str, create: Callable[[int], Awaitable[object]]) -> None:
    """`create` takes the number of replicas: three, or one on a single server. An existing stream stays as it is."""
    with as_storage_error(f"create the stream {name}"):
        with suppress(NotFoundError):
            await client.jetstream(timeout=TIMEOUT_SECONDS).stream_info(name)
            return
        try:
            await create(3)
        except APIError as error:
            if error.err_code != _NOT_CLUSTERED:
                raise
            await create(1)


async def cancel_until_done(task: asyncio.Task[None]) -> None:
    """nats-py can swallow a cancellation, so one may not be enough."""
    while not task.done():
        task.cancel()
        await asyncio.wait([task], timeout=0.1)


async def all_of(work: Sequence[Awaitable[T]]) -> list[T]:
    """As `asyncio.gather`, but nothing is still running when it raises."""
    results = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


def _cause(error: BaseException) -> str:
    if isinstance(error, nats.errors.OutboundBufferLimitError):
        return "no server can be reached"
    if isinstance(error, APIError | NoStreamResponseError):
        return error.description or "JetStream does not answer; it is electing a leader, or is not turned on"
    if isinstance(error, asyncio.TimeoutError):
        return "no answer in time"
    return str(error).removeprefix("nats: ") or type(error).__name__


def _host_and_port(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"nats://{url}")
        # After one of / ? # in a password, a part of the password would pass for the host.
        whole_login = url.count("@") == parts.netloc.count("@")
        if parts.scheme in ("nats", "tls") and parts.hostname and whole_login:
            return f"{parts.hostname}:{parts.port or 4222}"
    raise InputError(
        "--nats takes URLs such as nats://HOST:4222 or tls://USER:PASSWORD@HOST:4222, separated by commas; "
        "a password or token in them can hold none of , / ? #"
    )


def _checked_credentials(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read --nats-credentials {path}: {error.strerror}") from None
    if b"BEGIN NATS USER JWT" not in data or b"BEGIN USER NKEY SEED" not in data:
        raise InputError(f"--nats-credentials {path} is not a .creds file, with a user's JWT and seed; nsc makes one")
    return str(path)


def _tls(ca_file: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"--nats-ca {ca_file} is not a PEM certificate: {error.strerror}") from None
