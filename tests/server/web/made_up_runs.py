"""Synchronous runs whose every figure is known, sent through the daemon's real door."""

import itertools

import numpy as np

from collector.client.transport.upload import Uploader
from collector.model.events import EventBatch, StepId
from collector.model.ops import Frame, Kind, Op, Shape
from collector.model.recording import CoreSpec, Recording, Step
from collector.wire.batches import cut

MS = 10**6
SCRIPT = "<script>alert(1)</script><img src=x onerror=alert(2)><a href='/'>&amp;\"</a>"


def op(name, scope, line, **metadata):
    stack = (Frame("train.py", 7, "main"), Frame("nets/model.py", line, scope))
    return Op(name, name, ("model", scope), stack, **metadata)


MATMUL = op("matmul", "encoder", 21, flops=4 * 10**11, bytes_accessed=10**9, input_shapes=(Shape(0, (64, 512)),))
RELU = op("relu", "encoder", 22, flops=10**8, bytes_accessed=10**9)
ALL_REDUCE = op("all_reduce", "sync", 40, kind=Kind.COLLECTIVE)
USUAL_MS = {MATMUL: 60, RELU: 30}


def send(daemon, run, workers, steps, *, ops_ms=USUAL_MS, slow=None, since=0, noise=0.0, every=1):
    """From step `since` on, the first op takes twice its time on the worker `slow`. The others wait in a collective."""
    ops = [*ops_ms, ALL_REDUCE]
    times = np.tile(np.array([*ops_ms.values(), 10.0]) * MS, (len(workers), len(steps), 1))
    times *= 1 + noise * np.random.default_rng(0).standard_normal(times.shape)
    if slow:
        times[workers.index(slow), np.array(steps) >= since, 0] *= 2
    times = times.astype(np.int64)
    times[..., -1] += times.sum(axis=2).max(axis=0) - times.sum(axis=2)

    def batches(place, worker):
        events, records = [], []
        starts = (steps[0] + 1) * 10**9 + np.r_[0, times[place].sum(axis=1).cumsum()[:-1]]
        for number, own, start_ns in zip(steps, times[place], starts.tolist(), strict=True):
            step, profiled = StepId(number, number), number % every == 0
            if profiled:
                events.append(EventBatch.of("gpu:0", step, [one.id for one in ops], start_ns + own.cumsum() - own, own))
            records.append(Step(step, start_ns, start_ns + int(own.sum()), profiled=profiled))
        recording = Recording(
            worker, () if place else ops, [CoreSpec("gpu:0", "NVIDIA H100 80GB HBM3")], events, records
        )
        return cut(recording, run, stream=place + 1, first_number=steps[0] * 100)

    with Uploader(daemon.address) as uploader:
        for _ in uploader.upload(itertools.chain.from_iterable(itertools.starmap(batches, enumerate(workers)))):
            pass


def ranks(count):
    return [f"rank-{rank}" for rank in range(count)]
