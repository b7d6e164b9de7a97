"""Joining a cluster and leaving it."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import grpc
import structlog
from msgspec.structs import replace

from collector.model.errors import InputError
from collector.proto.v1.peer_pb2 import PeerRelease, PeerRequest
from collector.proto.v1.peer_pb2_grpc import add_PeerServicer_to_server
from collector.server.background.snapshotter import Snapshotter
from collector.server.background.tasks import Tasks
from collector.server.cluster import share_of
from collector.server.cluster.backend import ClusterBackend
from collector.server.cluster.partition import Dependencies
from collector.server.cluster.peer_service import PeerService
from collector.server.cluster.peers import AwayError, Peers
from collector.server.cluster.shard import Shard
from collector.server.cluster.snapshots import ClusterSnapshotter
from collector.server.engine import Engine
from collector.server.settings import Settings
from collector.store.directory import DataDirectory
from collector.store.errors import StorageError
from collector.store.jetstream.connection import all_of, connect, patiently
from collector.store.jetstream.journal import NatsJournal, open_nats_journal
from collector.store.jetstream.objects import Objects
from collector.store.jetstream.roster import Holder, Roster, Table
from collector.store.snapshots import SnapshotFiles

log = structlog.get_logger()

_HANDOVER_SECONDS = 60


class Member:
    """What the daemon needs of a collector's place in a cluster."""

    def __init__(self, backend: ClusterBackend, files: SnapshotFiles) -> None:
        self.backend, self._files = backend, files

    def snapshotter(self, engine: Engine) -> Snapshotter:
        return ClusterSnapshotter(engine, self._files, self.backend)

    def add_to(self, server: grpc.aio.Server, snapshotter: Snapshotter) -> None:
        assert isinstance(snapshotter, ClusterSnapshotter)
        add_PeerServicer_to_server(PeerService(self.backend.shard, snapshotter), server)

    async def advertise(self, port: int) -> None:
        """Tells the peers where this collector serves, now that it does."""
        dependencies = self.backend.shard.dependencies
        host = dependencies.settings.listen.rpartition(":")[0]
        address = (
            dependencies.settings.advertise or f"{socket.gethostname() if host in ('0.0.0.0', '[::]') else host}:{port}"
        )

        def enter(table: Table) -> None:
            for assignment in table.assignments:
                if assignment.holder.id == dependencies.holder:
                    assignment.holder = replace(assignment.holder, address=address)

        await patiently(lambda: dependencies.roster.change(enter))
        log.info("joined the cluster", advertised=address, partitions=sorted(self.backend.shard.followers))


@asynccontextmanager
async def open_member(
    directory: DataDirectory, files: SnapshotFiles, settings: Settings, tasks: Tasks
) -> AsyncIterator[Member]:
    if any(directory.journal.glob("*")):
        raise InputError(f"{directory.root} holds a single daemon's data, which a cluster cannot take; use another")
    folder, share = directory.root / "partitions", share_of(settings)
    folder.mkdir(exist_ok=True)
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(
            connect(settings.nats or "", settings.nats_credentials, settings.nats_ca)
        )
        roster, objects = Roster(client), Objects(client)
        peers = Peers(roster, settings)
        journals = [
            await stack.enter_async_context(open_nats_journal(client, number))
            for number in range(settings.nats_partitions)
        ]
        await _find_or_found(roster, objects, journals)
        holder = Holder(secrets.token_hex(8), settings.shard or "0/1")
        thread = stack.enter_context(ThreadPoolExecutor(1, "archive"))
        dependencies = Dependencies(holder.id, roster, objects, journals, folder, thread, files.remove, settings, tasks)
        await _claim(roster, peers, holder, share)
        for path in folder.iterdir():  # archives of partitions that others hold now, and unfinished files
            if not path.name.startswith(tuple(dependencies.archive_path(number).name for number in share)):
                path.unlink()
        shard = Shard(dependencies, client)
        await stack.enter_async_context(shard.holding(share))
        backend = ClusterBackend(shard, peers)
        await stack.enter_async_context(tasks.running(backend.keep_surveying()))
        await stack.enter_async_context(tasks.running(_tidy(objects)))
        yield Member(backend, files)


async def _find_or_found(roster: Roster, objects: Objects, journals: Sequence[NatsJournal]) -> None:
    """The roster comes last, so once there is one, a missing stream is lost data and is not made anew."""
    await patiently(roster.refresh)
    if not roster.table.assignments:
        await all_of([patiently(objects.create), *(patiently(journal.create) for journal in journals)])
        await patiently(lambda: roster.create(len(journals)))
    if (partitions := len(roster.table.assignments)) != len(journals):
        raise InputError(f"the cluster has {partitions} partitions, for good; pass --nats-partitions {partitions}")


async def _claim(roster: Roster, peers: Peers, holder: Holder, share: range) -> None:
    """Takes the partitions at once. An earlier holder that still runs is asked to hand over their history."""
    earlier = {held: numbers for held, own in peers.holders().items() if (numbers := [n for n in own if n in share])}

    def claim(table: Table) -> None:
        for number in share:
            table.assignments[number].holder = holder

    async def ask_to_release(held: Holder, numbers: list[int]) -> None:
        with suppress(AwayError, asyncio.TimeoutError):
            await asyncio.wait_for(peers.ask(held, numbers, PeerRequest(release=PeerRelease())), _HANDOVER_SECONDS)

    await patiently(lambda: roster.change(claim))
    await all_of([ask_to_release(*held) for held in earlier.items()])


async def _tidy(objects: Objects) -> None:
    while True:
        with suppress(StorageError):
            await objects.remove_abandoned()
        await asyncio.sleep(3600)
