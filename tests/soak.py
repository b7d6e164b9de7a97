"""`make soak`: workers keep a ledger while the daemon is killed and their connections fail. Totals must equal it.

The seed fixes the data and the order and delays of the faults; where each lands in the daemon's work is up to the
machine. Usage: python -m tests.soak [KILLS [SEED]]
"""

import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc

from collector import Client, QueryClient, Selector
from collector.client.transport.connection import open_channel
from collector.model.ops import Op
from collector.proto.v1.ingest_pb2 import RecordOneOpRequest
from collector.proto.v1.ingest_pb2_grpc import IngestStub
from collector.proto.v1.tfprof_pb2 import ProfileProto
from tests.daemons import Daemon
from tests.proxy import Proxy
from tests.recordings import steps

OPS = [Op(f"op{i}", f"op{i}") for i in range(200)]
BUSY_DAEMON = (
    "--checkpoint-interval",
    0.02,
    "--snapshot-interval",
    0.05,
    "--retained-steps",
    4,
    "--history-rows",
    2000,
)
MOST_STEPS = 200_000
PATIENCE = 240


def streaming_worker(address, name, rng, stop):
    ledger = Counter()
    with Client(address, run="soak", worker=name, buffer_bytes=2**30) as client:
        for step in range(MOST_STEPS):
            durations = {op: rng.randrange(1, 10**6) for op in rng.sample(OPS, 40)}
            client.report_step(step, 0, 10**9, recording=steps([step], durations))
            for op, duration_ns in durations.items():
                ledger.update({(op.name, "count"): 1, (op.name, "ns"): duration_ns})
            if stop.wait(0.02):
                break
        assert client.flush(PATIENCE)
    return ledger


def unary_worker(address, name, rng, stop):
    ledger = Counter()
    with open_channel(address) as channel:
        for number in range(MOST_STEPS):
            stats = {"node_name": "unary", "op_end_rel_nanos": rng.randrange(1, 10**6)}
            place = {
                "step": {"index": number // 10, "number": number // 10},
                "sequence": {"stream": 1, "number": number},
            }
            call = RecordOneOpRequest(run="soak", worker=name, device="cpu:0", stats=stats, **place)
            deadline = time.monotonic() + PATIENCE
            while True:
                try:
                    IngestStub(channel).RecordOneOp(call, timeout=1, wait_for_ready=True)
                    break
                except grpc.RpcError:
                    assert time.monotonic() < deadline
                    time.sleep(0.02)
            ledger.update({("unary", "count"): 1, ("unary", "ns"): call.stats.op_end_rel_nanos})
            if stop.wait(0.005):
                break
    return ledger


def inflict(daemon, proxy, kills, rng):
    """Returns how many kills hit each phase."""
    hits, startup = Counter(), 1.0
    for kill in range(kills):
        if daemon.process.poll() is None:
            fault = rng.choice([proxy.cut, proxy.stall, proxy.resume, proxy.resume])
            time.sleep(rng.uniform(0, 0.6))
            fault()
            time.sleep(rng.uniform(0, 0.3))
            proxy.resume()
            # Writing a file takes a moment only, so half of the kills look out for one.
            target, deadline = rng.choice(["checkpoints", "snapshots/soak", None, None]), time.monotonic() + 1
            while target and time.monotonic() < deadline and not any((daemon.data_dir / target).glob(".*")):
                pass
            daemon.kill()
            unfinished = [name for name in ("checkpoints", "snapshots") if any((daemon.data_dir / name).rglob(".*"))]
            hits.update(unfinished or ["ingest"])
        else:
            daemon.spawn()
            time.sleep(startup * rng.uniform(0.8, 1))  # recovery is the last part of start-up
            assert daemon.process.poll() is None, daemon.log()
            daemon.kill()
            hits["start-up"] += 1
        if rng.random() < 0.75 or kill == kills - 1:
            began = time.monotonic()
            daemon.start()
            startup = time.monotonic() - began
    return hits


def soak(data_dir, kills, seed):
    stop = threading.Event()
    with Daemon(data_dir, *BUSY_DAEMON) as daemon, Proxy(daemon.address) as proxy, ThreadPoolExecutor() as pool:
        workers = [
            pool.submit(work, proxy.address, f"w{index}", random.Random(f"{seed}/{index}"), stop)
            for index, work in enumerate([streaming_worker, streaming_worker, streaming_worker, unary_worker])
        ]
        try:
            hits = inflict(daemon, proxy, kills, random.Random(seed))
        finally:
            stop.set()
        ledger = sum((worker.result() for worker in workers), Counter())
        daemon.kill()
        daemon.start()
        with QueryClient(daemon.address) as query:
            for selector in (Selector(), Selector(first_step=0)):  # the totals, then the history
                rows = query.top("soak", selector=selector).rows
                found = {(row.name, "count"): row.count for row in rows} | {
                    (row.name, "ns"): row.self_ns for row in rows
                }
                assert found == ledger, f"the daemon differs from the ledger, with the selector {{{selector}}}"
        events = sum(value for (_, unit), value in ledger.items() if unit == "count")
        assert daemon.metric("opcollector_op_executions_total") == events
        daemon.stop()
        for path in daemon.data_dir.glob("snapshots/soak/*.profile.pb"):
            assert ProfileProto.FromString(path.read_bytes()).steps
    return events, hits


if __name__ == "__main__":
    kills, seed = (int(value) for value in [*sys.argv[1:], *["200", "1"][len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as folder:
        events, hits = soak(folder, kills, seed)
    print(f"{events:,} events equal the ledger after {kills} kills; they hit: {dict(hits)}")
