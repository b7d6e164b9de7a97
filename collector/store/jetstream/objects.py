"""Files in JetStream's object store."""

import asyncio
import base64
import io
import json
from contextlib import suppress
from datetime import datetime, timedelta, timezone

from nats.aio.client import Client
from nats.js.api import ObjectMeta, ObjectMetaOptions
from nats.js.errors import NotFoundError

from collector.store.errors import DamagedError
from collector.store.jetstream.connection import TIMEOUT_SECONDS, as_storage_error, ensure_stream

_BUCKET = "opcollector"
# The store is one stream. An object is a message of metadata, whose subject holds its name in base64, and its chunks.
_STREAM = f"OBJ_{_BUCKET}"
_METADATA_PREFIX = f"$O.{_BUCKET}.M."
_CHUNKS_PREFIX = f"$O.{_BUCKET}.C."
_CHUNK_BYTES = 512 * 1024
_ABANDONED_AFTER = timedelta(hours=1)


class Objects:
    """Names are used once, so that no write can replace what another collector relies on."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._js = client.jetstream(timeout=TIMEOUT_SECONDS)

    async def create(self) -> None:
        await ensure_stream(self._client, _STREAM, lambda count: self._js.create_object_store(_BUCKET, replicas=count))

    async def put(self, name: str, source: io.BufferedIOBase) -> None:
        with as_storage_error(f"store {name}"):
            store = await self._js.object_store(_BUCKET)
            await store.put(name, source, ObjectMeta(options=ObjectMetaOptions(max_chunk_size=_CHUNK_BYTES)))

    async def get(self, name: str, out: io.BufferedIOBase) -> None:
        """Raises DamagedError if any of it is missing. The content must carry its own checksum.

        The store's own `get` needs a consumer, which NATS may try to place on a server that is down.
        """
        with as_storage_error(f"fetch {name}"):
            store = await self._js.object_store(_BUCKET)
            try:
                info = await store.get_info(name)
                after = 0
                for _ in range(info.chunks or 0):
                    chunk = await self._js.get_msg(_STREAM, after + 1, _CHUNKS_PREFIX + info.nuid, next=True)
                    await asyncio.to_thread(out.write, chunk.data or b"")
                    after = chunk.seq or 0
            except NotFoundError:
                raise DamagedError(f"the object {name} in NATS is missing or incomplete") from None

    async def names(self, prefix: str = "") -> list[str]:
        names = []
        for subject in await self._subjects(_METADATA_PREFIX):
            name = base64.urlsafe_b64decode(subject.removeprefix(_METADATA_PREFIX)).decode()
            if name.startswith(prefix):
                names.append(name)
        return names

    async def remove(self, name: str) -> None:
        """The store's own `delete` would leave a marker for every name there ever was."""
        metadata_subject = _METADATA_PREFIX + base64.urlsafe_b64encode(name.encode()).decode()
        with as_storage_error(f"remove {name}"), suppress(NotFoundError):
            await self._js.purge_stream(_STREAM, subject=await self._chunks_subject(metadata_subject))
            await self._js.purge_stream(_STREAM, subject=metadata_subject)

    async def remove_abandoned(self) -> None:
        """Removes old chunks without metadata, which a collector leaves if it is killed during an upload."""
        chunks_subjects = set(await self._subjects(_CHUNKS_PREFIX))
        metadata_subjects = await self._subjects(_METADATA_PREFIX)
        with as_storage_error("remove abandoned uploads"), suppress(NotFoundError):  # the store has changed meanwhile
            in_use = {await self._chunks_subject(subject) for subject in metadata_subjects}
            for subject in chunks_subjects - in_use:
                last_chunk = await self._js.get_last_msg(_STREAM, subject)
                if last_chunk.time and datetime.now(timezone.utc) - last_chunk.time > _ABANDONED_AFTER:
                    await self._js.purge_stream(_STREAM, subject=subject)

    async def _subjects(self, prefix: str) -> list[str]:
        with as_storage_error("list the objects"):
            info = await self._js.stream_info(_STREAM, subjects_filter=prefix + ">")
        return list(info.state.subjects or ())

    async def _chunks_subject(self, metadata_subject: str) -> str:
        message = await self._js.get_last_msg(_STREAM, metadata_subject)
        metadata = json.loads(message.data or b"")
        return _CHUNKS_PREFIX + str(metadata["nuid"])
