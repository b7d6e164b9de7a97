"""Why a slow worker is slow: an op, waiting for input, or time outside any op."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.analysis.diagnosis.op_types import OpTypes
from collector.analysis.diagnosis.peer_scores import Slowness
from collector.analysis.diagnosis.shifts import Values
from collector.model.ops import Kind
from collector.model.profile import Profile, WorkerEvents
from collector.model.recording import is_accelerator

_MAX_STEPS = 16  # of a worker's events; more would hardly change a median


class Cause(NamedTuple):
    name: str
    excess_ns: float
    op: str = ""
    op_excess_ns: float = 0
    line: str = ""


class Causes:
    """Compares the ops of slow workers with those of some typical peers."""

    def __init__(self, profile: Profile, peers: Sequence[str]) -> None:
        self._profile, self._peers, self._types = profile, peers, OpTypes(profile)
        self._events: dict[str, dict[int, list[WorkerEvents]]] = defaultdict(dict)  # by worker and step number
        for one in profile.events:
            if one.batch.step:
                self._events[one.worker].setdefault(one.batch.step.number, []).append(one)
        self._known: dict[tuple[str, int | None], Values] = {}
        self._collectives = np.array([key for key, op in profile.ops.items() if op.kind == Kind.COLLECTIVE], np.uint64)
        waiting = [Kind.COLLECTIVE, Kind.INPUT]
        if any(is_accelerator(device) for name in peers for device in profile.workers[name].totals):
            waiting.append(Kind.RUNTIME)
        self._working = ~np.isin(self._types.kinds, waiting)

    def of(self, worker: str, excess_ns: float, slowness: Slowness) -> Cause:
        by_op, counted_twice_ns = self._excess_by_op(worker, slowness)
        if counted_twice_ns < excess_ns:
            excess_ns -= counted_twice_ns
        by_type = self._types.by_type(by_op)
        # Peers may wait inside an annotation, which then hides the slow op in the sum over all ops.
        ops_ns = max(slowness.ops_ns, float(by_type[self._working].max(initial=0)))
        parts = {"outside_ops": excess_ns - ops_ns - slowness.input_ns, "op": ops_ns, "input": slowness.input_ns}
        name = max(parts, key=parts.__getitem__)
        suspects = np.where(self._working if name == "op" else self._types.kinds == Kind.INPUT, by_type, 0)
        if name == "outside_ops" or suspects.max(initial=0) <= 0:
            return Cause(name, excess_ns)
        op_type = int(suspects.argmax())
        return Cause(name, excess_ns, self._types.names[op_type], suspects[op_type], self._types.line(op_type, by_op))

    def _excess_by_op(self, worker: str, slowness: Slowness) -> tuple[Values, float]:
        """Per step, from the retained events of the slow steps where there are any, and else from the totals.

        The history sums up collectives, so a peer that waits in two at once seems to wait twice as long. The second
        figure is how much of the excess is due to that, as far as events tell.
        """
        peers = [peer for peer in self._peers if self._events[peer]]
        steps = sorted(step for step in self._events[worker] if step >= slowness.since_step)[-_MAX_STEPS:]
        if peers and steps:
            usual = np.median([self._typical(peer, sorted(self._events[peer])[-len(steps) :]) for peer in peers], 0)
            excess = self._typical(worker, steps) - usual
            return excess[:-1], -excess[-1]
        # The totals spread the excess over the whole run, though only the slow steps have it.
        excess = self._lifetime(worker) - np.median([self._lifetime(peer) for peer in self._peers], axis=0)
        return excess * max(self._profile.workers[worker].counts.profiled / slowness.steps, 1), 0

    def _typical(self, worker: str, steps: Sequence[int]) -> Values:
        """The mean of a worker's steps without the slowest and fastest fifth, so that one pause blames no op."""
        cut = len(steps) // 5
        ordered = np.sort([self._step(worker, step) for step in steps], axis=0)
        typical: Values = ordered[cut : len(steps) - cut].mean(axis=0)
        return typical

    def _step(self, worker: str, step: int) -> Values:
        """Self time by op, and as a last entry the time by which collectives overlap each other."""
        if (worker, step) not in self._known:
            parts = self._events[worker][step]
            stream = max(parts, key=lambda one: one.batch.base_ns).stream  # the later, if the step ran twice
            batches = [one.batch for one in parts if one.stream == stream]
            ids = np.concatenate([batch.op_id for batch in batches])
            starts, self_ns = (np.concatenate([b.column(name) for b in batches]) for name in ("start_ns", "self_ns"))
            collective = np.isin(ids, self._collectives)
            overlap_ns = _overlap(starts[collective], self_ns[collective])
            self._known[worker, step] = np.r_[self._types.by_op(ids, self_ns), overlap_ns]
        return self._known[worker, step]

    def _lifetime(self, name: str) -> Values:
        if (name, None) not in self._known:
            worker = self._profile.workers[name]
            by_op = sum(map(self._types.of_totals, worker.totals.values()), np.zeros(len(self._profile.ops)))
            self._known[name, None] = by_op / max(worker.counts.profiled, 1)
        return self._known[name, None]


def _overlap(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> int:
    """The sum of some intervals less their union."""
    order = np.argsort(starts)
    starts, ends = starts[order], (starts + lengths)[order]
    return int(np.maximum(np.minimum(np.maximum.accumulate(ends)[:-1], ends[1:]) - starts[1:], 0).sum())
