"""Synchronous runs of any size, whose noise is resampled from the steps of a real job.

What the ranks of a recorded step have in common goes to all simulated workers alike, and each worker draws the rest
from any rank. Both are drawn in runs of consecutive steps, so that long tails and short bursts survive.
"""

import numpy as np

from collector.model.history.op_windows import OpWindow
from collector.model.history.steps import StepRows, worker_key
from collector.model.profile import Profile, StepCounts, Worker
from collector.model.ranges import Ranges
from collector.model.tracing.ops import Kind, Op
from collector.model.tracing.totals import Totals
from tests.analysis.diagnosis.noise import TYPES

WORK_NS, TRANSFER_NS = 95e6, 5e6
OP_SHARE = 0.05
BLOCK = 4

OPS = [Op(f"op-{number}", f"op-{number}") for number in range(TYPES)]
ALL_REDUCE = Op("all_reduce", "all_reduce", kind=Kind.COLLECTIVE)


def simulate(rng, recorded, workers, noise, *, steps=60, since=48, slow_worker=0.0, slow_op=0.0):
    """A run in which, from step `since` on, worker `w0` or one op type is slower by some fraction.

    `noise` is the standard deviation of a worker's work in a step, over its mean. Returns the profile and the name of
    the op type, which is made to hold `OP_SHARE` of a step without noise. It is drawn from the types that held at
    least half of that in the recording.
    """
    shares, shared, own = recorded
    target = int(rng.choice(np.flatnonzero(shares >= OP_SHARE / 2)))
    op_ns = OP_SHARE * (WORK_NS + TRANSFER_NS)
    base = shares / (1 - shares[target]) * (WORK_NS - op_ns)
    base[target] = op_ns

    def draw(*shape):
        starts = rng.integers(len(shared) - BLOCK + 1, size=(*shape, steps // BLOCK + 1, 1))
        return (starts + np.arange(BLOCK)).reshape(*shape, -1)[..., :steps]

    ranks = rng.integers(len(own), size=(workers, steps // BLOCK + 1)).repeat(BLOCK, axis=1)[:, :steps]
    deviations = shared[draw()] + own[ranks, draw(workers)]
    times = base * np.exp(_scale(deviations[:100], base, noise) * deviations)
    times[0, since:] *= 1 + slow_worker
    times[:, since:, target] *= 1 + slow_op
    return _profile(times), OPS[target].name


def _scale(deviations, base, noise):
    """The factor on the deviations that gives this run the noise asked for."""
    low, high = 0.0, 8.0
    for _ in range(14):
        scale = (low + high) / 2
        work = np.exp(scale * deviations) @ base
        low, high = (scale, high) if work.std() < noise * work.mean() else (low, scale)
    return scale


def _profile(times):
    """What the fold would make of these times by worker, step and op; folding them would take far longer."""
    workers, steps, _ = times.shape
    work = times.sum(axis=2)
    step_ns = work.max(axis=0) + TRANSFER_NS
    names = [f"w{number}" for number in range(workers)]
    keys = np.array([worker_key(name) for name in names], np.uint64)
    order = np.argsort(keys)
    columns = {
        "worker": keys[order, None],
        **dict.fromkeys(("index", "step", "last_step"), np.arange(steps)),
        **dict.fromkeys(("finished", "profiled", "events"), 1),
        "duration_ns": step_ns,
        "start_ns": np.cumsum(step_ns) - step_ns,
        "finish_ns": np.cumsum(step_ns),
    }
    waits = (step_ns - work[order]).ravel()
    rows = StepRows.of(
        {name: np.broadcast_to(values, work.shape).ravel() for name, values in columns.items()},
        {"ops_host_compute_ns": work[order].ravel(), "ops_host_collective_ns": waits, "ops_host_wait_ns": waits},
    )
    ops = [*OPS, ALL_REDUCE]
    ids = np.array([op.id for op in ops], np.uint64)
    by_id = np.argsort(ids)
    times = np.dstack([times, step_ns - work]).astype(np.int64)[..., by_id]
    sums, least, count = times.sum(axis=0), times.min(axis=0), np.full(len(ops), workers)
    columns = (
        {"count": count, "self_ns": a, "total_ns": a, "min_ps": 1000 * b} for a, b in zip(sums, least, strict=True)
    )
    windows = (OpWindow(step, step, workers, 0, Totals(ids[by_id], one)) for step, one in enumerate(columns))
    worker = Worker(StepCounts(finished=steps, profiled=steps, last_step=steps - 1))
    return Profile({op.id: op for op in ops}, dict.fromkeys(names, worker), Ranges([0, steps]), rows, tuple(windows))
