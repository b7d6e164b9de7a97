"""Real clusters, as processes, and workers that keep a ledger; for tests and benchmarks."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

from collector.client.query import QueryClient
from collector.client.transport.connection import CollectorError, Credentials
from collector.client.worker import Client
from collector.demo.nats_servers import running_nats
from collector.store.jetstream.connection import as_storage_error, connect, with_retries
from tests import recordings
from tests.daemons import Daemon, wait_until


class Cluster:
    def __init__(self, folder, servers, flags, stack):
        self.folder, self.servers, self.flags, self._stack = folder, servers, flags, stack
        self.urls = ",".join(server.url for server in servers)
        self.collectors = []

    def collector(self, shard, *flags, env=None):
        """One more, with a disk of its own, not yet started."""
        data_dir = self.folder / f"collector-{len(self.collectors)}"
        daemon = Daemon(data_dir, "--nats", self.urls, *self.flags, *flags, "--shard", shard, env=env)
        self._stack.callback(lambda: daemon.process and daemon.kill())
        self.collectors.append(daemon)
        return daemon

    def start(self, count, *flags, env=None):
        return start_together([self.collector(f"{index}/{count}", *flags, env=env) for index in range(count)])

    def stream_info(self, name):
        async def ask():
            async with connect(self.urls) as client:

                async def attempt():
                    with as_storage_error("ask"):
                        return await client.jetstream().stream_info(name)

                return await with_retries(attempt)

        return asyncio.run(ask())


@contextmanager
def running_cluster(folder, *flags, servers=1, config="", jetstream=""):
    """NATS alone at first. The flags are for all collectors."""
    with running_nats(folder, servers, config, jetstream) as started, ExitStack() as stack:
        yield Cluster(folder, started, flags, stack)


def start_together(daemons):
    for daemon in daemons:
        daemon.spawn()
    return [serving(daemon) for daemon in daemons]


def serving(daemon):
    """Waits for one that was spawned."""
    wait_until(lambda: daemon.events("serving") or daemon.process.poll() is not None, 180)
    assert daemon.process.poll() is None, daemon.log()
    daemon.address, daemon.http = (daemon.events("serving")[0][key] for key in ("grpc", "http"))
    return daemon


def queries(daemon, credentials=None):
    return QueryClient(daemon.address, credentials=credentials or Credentials())


def whole(ask):
    """The first answer from which no part of the cluster is missing."""

    def attempt():
        try:
            answer = ask()
        except CollectorError:
            return None
        return None if answer.coverage.partial else [answer]

    return wait_until(attempt, what="a whole answer")[0]


class Fleet:
    """Workers that report steps through real clients until `finish`, each to one of the addresses."""

    def __init__(self, run, addresses, workers=8):
        self.run, self.steps, self.ledger = run, 0, Counter()
        self._clients = {
            f"rank-{rank}": Client(
                addresses[rank % len(addresses)], run=run, worker=f"rank-{rank}", credentials=Credentials()
            )
            for rank in range(workers)
        }
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._work)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        for client in self._clients.values():
            client.close()

    def advance(self, steps=10):
        goal = self.steps + steps
        wait_until(lambda: self.steps >= goal)

    def flush(self):
        assert all(client.flush(timeout=120) for client in self._clients.values())

    def finish(self):
        """Returns each worker's count of events and their time, all acknowledged."""
        self._stop.set()
        self._thread.join()
        self.flush()
        assert not any(client.dropped_steps for client in self._clients.values())
        return {worker: (2 * self.steps, time_ns) for worker, time_ns in self.ledger.items()}

    def _work(self):
        while not self._stop.wait(0.05):
            for rank, (worker, client) in enumerate(self._clients.items()):
                durations = {recordings.MATMUL: 1000 + 37 * self.steps + rank, recordings.RELU: 1 + rank}
                now_ns = time.time_ns()
                client.report_step(self.steps, now_ns, now_ns + 10**6, recording=recordings.steps([0], durations))
                self.ledger[worker] += sum(durations.values())
            self.steps += 1
