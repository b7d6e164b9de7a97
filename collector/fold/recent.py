"""What the fold hands on to the tiers on disk. It keeps whole arrays, and works out only what the budgets will keep."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from collector.fold.step_buffer import Origin, StepBuffer
from collector.model.history.op_windows import OpWindow
from collector.model.history.sample_rows import SampleRows
from collector.model.history.steps import worker_key
from collector.model.profile import WorkerEvents
from collector.model.tracing.totals import TotalsRows, merge_totals
from collector.model.watching.stacks import StackSamples
from collector.wire.event_groups import EventGroup

_ALL = 2**62
_MOST_WAITING_SAMPLES = 1024  # messages; as Python's objects they take many times the room


class StepTotals(NamedTuple):
    """Op totals with a row for each of `numbers`. `opens_step` says which are the first of their worker's step."""

    numbers: Sequence[int]
    opens_step: Sequence[bool]
    arrival_ns: int
    totals: TotalsRows


class Recent:
    """One run's additions since they were last taken."""

    def __init__(self) -> None:
        self.steps = StepBuffer()
        self._totals: list[StepTotals] = []
        self._events: list[tuple[Origin, Sequence[EventGroup]]] = []
        self._samples: list[SampleRows] = []
        self._waiting_samples: list[tuple[int, int, StackSamples]] = []

    def add_op_totals(self, totals: StepTotals) -> None:
        self._totals.append(totals)

    def add_events(self, origin: Origin, groups: Sequence[EventGroup]) -> None:
        """All groups of one batch."""
        self._events.append((origin, groups))

    def add_samples(self, origin: Origin, samples: StackSamples) -> None:
        self._waiting_samples.append((worker_key(origin.worker), origin.arrival_ns, samples))
        if len(self._waiting_samples) >= _MOST_WAITING_SAMPLES:
            self.samples()

    def samples(self) -> list[SampleRows]:
        if self._waiting_samples:
            self._samples.append(SampleRows.of(self._waiting_samples))
            self._waiting_samples = []
        return self._samples

    def events(self, newest_steps: int = _ALL) -> list[WorkerEvents]:
        """In order of arrival: those of each worker's newest steps, and those outside every step."""
        kept_steps: dict[str, set[tuple[int, int]]] = defaultdict(set)
        newest_first = []
        for origin, groups in reversed(self._events):
            steps = kept_steps[origin.worker]
            indexes = {index for group in groups for index in group.indexes}
            for index in sorted(indexes, reverse=True):
                if len(steps) >= newest_steps:
                    break
                steps.add((origin.stream, index))

            kept = {index for index in indexes if (origin.stream, index) in steps}
            members = [
                group.member(place)
                for group in groups
                for place in range(len(group))
                if not group.indexes or group.indexes[place] in kept
            ]
            members.sort(key=lambda batch: batch.step.ordinal if batch.step else -1)
            newest_first += [WorkerEvents(origin.worker, origin.stream, batch) for batch in reversed(members)]
        return newest_first[::-1]

    def windows(self, singles: int = _ALL) -> list[OpWindow]:
        """The newest step numbers stay single. The rest fall into at most half as many windows, as in the archive."""
        arrivals_ns: dict[int, int] = {}
        for part in self._totals:
            arrivals_ns |= dict.fromkeys(part.numbers, part.arrival_ns)
        numbers_by_window = _plan_windows(arrivals_ns, singles)
        window_of = {number: window for window, numbers in enumerate(numbers_by_window) for number in numbers}

        sums = defaultdict(list)
        worker_steps: dict[int, int] = defaultdict(int)
        for part in self._totals:
            rows_by_window = defaultdict(list)
            for row, number in enumerate(part.numbers):
                rows_by_window[window_of[number]].append(row)
            for window, rows in rows_by_window.items():
                sums[window].append(part.totals.summed(rows))
                worker_steps[window] += sum(map(part.opens_step.__getitem__, rows))

        return [
            OpWindow(
                first_step=min(numbers),
                last_step=max(numbers),
                worker_steps=worker_steps[window],
                arrival_ns=max(map(arrivals_ns.__getitem__, numbers)),
                totals=merge_totals(sums[window]),
                steps=len(numbers),
            )
            for window, numbers in enumerate(numbers_by_window)
        ]


def _plan_windows(arrivals_ns: Mapping[int, int], singles: int) -> list[list[int]]:
    """The step numbers of each window. Windows are aligned to a power of two, so that wider ones hold them whole."""
    oldest_first = sorted(sorted(arrivals_ns), key=arrivals_ns.__getitem__)
    old = oldest_first[:-singles]
    alone = oldest_first[-singles:]

    shift = 0
    starts = set(old)
    while len(starts) > max(singles // 2, 1):
        shift += 1
        starts = {start >> 1 for start in starts}

    windows = defaultdict(list)
    for number in old:
        windows[number >> shift].append(number)
    return [*windows.values(), *([number] for number in alone)]
