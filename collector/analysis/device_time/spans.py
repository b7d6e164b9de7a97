"""Which stretches of time a worker's retained events cover."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from collector.model.history.steps import worker_key
from collector.model.profile import Profile, WorkerEvents
from collector.model.tracing.events import EventBatch
from collector.model.tracing.intervals import Rows, Times
from collector.proto.v1.query_pb2 import Coverage


class StepSpans:
    """The starts and ends of steps, by their records."""

    def __init__(self, profile: Profile) -> None:
        self._steps = profile.steps
        self._owners = np.ascontiguousarray(profile.steps["worker"])

    def of(self, events: Sequence[WorkerEvents]) -> tuple[Times, Times]:
        """Of the steps of these events, which are of one stream."""
        key = np.uint64(worker_key(events[0].worker))
        own = slice(np.searchsorted(self._owners, key), np.searchsorted(self._owners, key, "right"))
        steps = self._steps
        indexes = [one.batch.step.ordinal for one in events if one.batch.step]
        is_wanted = (steps["stream"][own] == events[0].stream) & np.isin(steps["index"][own], indexes)
        is_wanted &= steps["finished"][own] > 0
        return steps["start_ns"][own][is_wanted], steps["finish_ns"][own][is_wanted]


def by_worker(events: Iterable[WorkerEvents]) -> Iterator[tuple[str, list[WorkerEvents]]]:
    """All of a worker's events must come together."""
    for worker, own in groupby(events, lambda one: one.worker):
        yield worker, list(own)


def by_stream(events: Iterable[WorkerEvents]) -> list[list[WorkerEvents]]:
    """Each life of a worker has a clock of its own."""
    streams = defaultdict(list)
    for one in events:
        streams[one.stream].append(one)
    return list(streams.values())


def by_stretch(events: Sequence[WorkerEvents]) -> list[list[WorkerEvents]]:
    """One stream's events, by run of consecutive steps. Between two runs nobody looked.

    Events outside every step belong to the run if there is only one.
    """
    ordinals = sorted({one.batch.step.ordinal for one in events if one.batch.step})
    run_of = {ordinal: ordinal - place for place, ordinal in enumerate(ordinals)}
    if len(set(run_of.values())) <= 1:
        return [list(events)]
    runs = defaultdict(list)
    for one in events:
        if one.batch.step:
            runs[run_of[one.batch.step.ordinal]].append(one)
    return list(runs.values())


def times_of(batches: Sequence[EventBatch]) -> tuple[Times, Times]:
    """The starts and ends of all events."""
    starts = np.concatenate([batch.packed["start_ns"] for batch in batches], dtype=np.int64, casting="unsafe")
    ends = np.concatenate([batch.packed["duration_ns"] for batch in batches], dtype=np.int64, casting="unsafe")
    first = 0
    for batch in batches:
        end = first + len(batch)
        starts[first:end] += batch.base_ns
        first = end
    ends += starts
    return starts, ends


def lane_numbers(batches: Sequence[EventBatch]) -> Rows:
    """For each event, a number that stands for its device and lane."""
    numbers: dict[tuple[str, str], int] = {}
    parts = []
    for batch in batches:
        own = [numbers.setdefault((batch.device, lane), len(numbers)) for lane in batch.lanes or ("",)]
        parts.append(np.array(own)[batch.column("lane")])
    return np.concatenate(parts)


def stretch_spans(events: Sequence[WorkerEvents], starts: Times, ends: Times) -> tuple[Times, Times]:
    """The first start and last end of each of `by_stretch`. `starts` and `ends` are those of `times_of`."""
    firsts = np.cumsum([0, *(len(one.batch) for one in events[:-1])])
    earliest = dict(zip(map(id, events), np.minimum.reduceat(starts, firsts).tolist(), strict=True))
    latest = dict(zip(map(id, events), np.maximum.reduceat(ends, firsts).tolist(), strict=True))
    stretches = by_stretch(events)
    span_starts = [min(earliest[id(one)] for one in stretch) for stretch in stretches]
    span_ends = [max(latest[id(one)] for one in stretch) for stretch in stretches]
    return np.array(span_starts, np.int64), np.array(span_ends, np.int64)


def step_numbers(events: Iterable[WorkerEvents]) -> set[int]:
    return {one.batch.step.number for one in events if one.batch.step}


def coverage_of_events(profile: Profile, numbers: set[int]) -> Coverage:
    """For an answer that rests on the events of these steps alone."""
    coverage = profile.coverage()
    if numbers:
        coverage.first_step, coverage.last_step = min(numbers), max(numbers)
        coverage.steps = coverage.profiled_steps = len(numbers)
    return coverage
