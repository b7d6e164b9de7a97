"""A partition's history and retained events on their way from one collector's disk to another's."""

import asyncio
import gzip
import secrets
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any

from collector.store.errors import DamagedError, StorageError
from collector.store.files import atomic_file
from collector.store.jetstream.objects import Objects


async def upload(objects: Objects, partition: int, archive: Path, position: int) -> None:
    """Stores a closed archive that reaches up to a position."""
    try:
        with tempfile.TemporaryFile(dir=archive.parent) as packed:
            await asyncio.to_thread(_compress, archive, packed)
            await objects.put(f"archive.{partition}.{position}.{secrets.token_hex(8)}", packed)
    except OSError as error:
        raise StorageError(f"cannot pack {archive}: {error.strerror}") from None


async def download(objects: Objects, partition: int, archive: Path, newer_than: int) -> None:
    """Replaces a closed archive with the newest upload, if that reaches beyond a position. Removes all uploads."""
    names = await objects.names(f"archive.{partition}.")
    newest = max(names, key=_position_of, default=None)
    if newest and _position_of(newest) > newer_than:
        try:
            with tempfile.TemporaryFile(dir=archive.parent) as packed:
                await objects.get(newest, packed)
                await asyncio.to_thread(_decompress, packed, archive)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise DamagedError(f"the object {newest} in NATS is damaged") from None
        except OSError as error:
            raise StorageError(f"cannot write {archive}: {error.strerror}") from None
    for name in names:
        await objects.remove(name)


def remove_archive(archive: Path) -> None:
    for path in archive.parent.glob(archive.name + "*"):  # with SQLite's own files
        path.unlink()


def _position_of(name: str) -> int:
    _kind, _partition, position, _random = name.split(".")
    return int(position)


def _compress(archive: Path, packed: Any) -> None:
    with archive.open("rb") as source, gzip.GzipFile("", "wb", compresslevel=1, fileobj=packed) as out:
        shutil.copyfileobj(source, out)
    packed.seek(0)


def _decompress(packed: Any, archive: Path) -> None:
    packed.seek(0)
    remove_archive(archive)
    with gzip.GzipFile("", "rb", fileobj=packed) as source, atomic_file(archive) as out:
        shutil.copyfileobj(source, out)
