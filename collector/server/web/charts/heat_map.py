"""Workers by steps: how much longer each took than its peers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collector.analysis.diagnosis.steps.arrays import Values, low_medians, means, medians
from collector.analysis.diagnosis.steps.table import StepTable
from collector.server.web.charts.thinning import Groups, listed
from collector.server.web.labels import distinct_labels

_COLUMNS = 120
_LABEL_WIDTH = 20


@dataclass(frozen=True)
class HeatMap:
    """`percent` has a row for each of `workers`: its excess as a part of the step. `stages` is empty without any."""

    workers: Sequence[str]
    stages: Sequence[int]
    groups: Groups
    percent: Values

    @classmethod
    def of(cls, table: StepTable, times_ns: Values) -> "HeatMap":
        """Against the median of a worker's own stage. Where a stage has a single worker, against that of all."""
        usual_ns = table.among_peers(times_ns, lambda rows: low_medians(rows, axis=0))
        stages = np.zeros(len(table.workers), np.intp)
        for stage, members in enumerate(table.peers.sets):
            stages[members] = stage
            if len(members) == 1:
                usual_ns[members] = low_medians(times_ns, axis=0)
        excess = (times_ns - usual_ns) / np.maximum(medians(table.step_ns, axis=0), 1)
        groups = Groups.of(table.first_step, table.last_step, _COLUMNS)
        has_stages = len(table.peers.sets) > 1
        return cls(
            table.workers, stages.tolist() if has_stages else [], groups, 100 * groups.means(excess, table.steps)
        )

    def slowest_first(self) -> list[str]:
        mean_percent = np.nan_to_num(means(self.percent, axis=1), nan=-np.inf)
        return [self.workers[place] for place in np.argsort(-mean_percent, kind="stable")]

    def chart(self, shown: Sequence[str]) -> dict[str, Any] | None:
        """These workers by stage, and within a stage in the given order. None if nothing is known of them."""
        places = {name: place for place, name in enumerate(self.workers)}
        rows = [places[name] for name in shown]
        if self.stages:
            rows.sort(key=lambda row: self.stages[row])
        percent = self.percent[rows]
        if np.isnan(percent).all():
            return None
        labels = distinct_labels(shown, _LABEL_WIDTH)
        return {
            "workers": [self.workers[row] for row in rows],
            "labels": [labels[self.workers[row]] for row in rows],
            "stages": [self.stages[row] for row in rows] if self.stages else [],
            "first": self.groups.first,
            "last": self.groups.last,
            "percent": listed(percent, 1),
        }
