"""What a detector is given."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property

from collector.analysis.diagnosis.steps.pace import Pace
from collector.analysis.diagnosis.steps.table import StepTable
from collector.model.profile import Profile, WorkerEvents
from collector.model.settings.patience import Patience
from collector.model.settings.run_settings import RunSettings


@dataclass(frozen=True)
class Job:
    """The selected steps of all workers of a run."""

    profile: Profile
    """It has the steps, the op history and the stack samples. Ask `events_of` for events."""
    now_ns: int | None = None
    """The daemon's clock. None for files, whose times of arrival mean nothing."""
    settings: RunSettings | None = None
    load_events: Callable[[Collection[str]], tuple[WorkerEvents, ...]] | None = None
    """Without it, the events are those of the profile."""
    patience: Patience = field(default_factory=Patience)

    @cached_property
    def table(self) -> StepTable:
        return StepTable.of(self.profile)

    @cached_property
    def own_times(self) -> StepTable:
        """The steps in which workers can be compared."""
        return self.table.with_own_times()

    @cached_property
    def pace(self) -> Pace:
        return Pace.of(self.table.alike())

    def events_of(self, workers: Collection[str]) -> tuple[WorkerEvents, ...]:
        """The retained events of a few workers. A daemon reads them from disk."""
        if self.load_events:
            return self.load_events(workers)
        return tuple(events for events in self.profile.events if events.worker in workers)
