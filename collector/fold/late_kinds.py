"""Corrects the step history for ops whose kind became known, or changed, after their events were folded."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from collector.model.history.op_vitals import DEVICE, PREFIX, exposed_ns, names_for, op_vital
from collector.model.history.steps import StepRows, worker_key
from collector.model.history.vital_columns import VitalColumn
from collector.model.profile import Profile, WorkerEvents
from collector.model.ranges import Ranges
from collector.model.tracing.events import EventBatch
from collector.model.tracing.ops import Kind, Op
from collector.model.tracing.totals import Totals
from collector.model.watching.vitals import Summary

_NOTE = "ops changed their kind after some steps' events were gone, so those steps are not judged by their ops"
_UNDEFINED = len(Kind)


def rows_to_recompute(rows: StepRows, outdated: Ranges) -> NDArray[np.bool_]:
    """The rows that were folded with outdated kinds, and those of format 1 that lack a device's wait."""
    return _is_outdated(rows, outdated) | _lacks_wait(rows)


def with_present_kinds(profile: Profile, outdated: Ranges, retained: Callable[[], Iterable[WorkerEvents]]) -> Profile:
    """Works those rows' op vitals out again from their events. Without all its events an outdated row has none."""
    rows = profile.steps
    places = np.flatnonzero(rows_to_recompute(rows, outdated))
    if not len(places):
        return profile

    by_step = defaultdict(list)
    for events in retained():
        if events.batch.step:
            by_step[worker_key(events.worker), events.stream, events.batch.step.ordinal].append(events.batch)
    whole = {
        place: by_step[key]
        for place, key in zip(places.tolist(), rows[places].step_keys(), strict=True)
        if sum(map(len, by_step[key])) == rows["events"][place]
    }

    is_outdated = _is_outdated(rows, outdated)
    stays = ~is_outdated
    stays[list(whole)] = False
    vitals = {
        name: column.where(stays, VitalColumn.unknown(Summary.SUM, len(rows))) if name.startswith(PREFIX) else column
        for name, column in rows.vitals.items()
    }
    for place, batches in whole.items():
        for batch in batches:
            for name, time_ns in zip(names_for(batch.device), _times_ns(batch, profile.ops), strict=True):
                if name not in vitals:
                    vitals[name] = VitalColumn.unknown(Summary.SUM, len(rows))
                vitals[name].values[place] += time_ns
                vitals[name].steps[place] = 1

    profile = replace(profile, steps=replace(rows, vitals=vitals))
    is_outdated[list(whole)] = False
    return profile.noting(_NOTE) if is_outdated.any() else profile


def _is_outdated(rows: StepRows, outdated: Ranges) -> NDArray[np.bool_]:
    overlaps = np.zeros(len(rows), bool)
    for first, last in outdated.spans():
        overlaps |= (rows["first_version"] <= last) & (rows["last_version"] >= first)
    return overlaps & (rows["events"] > 0)


def _lacks_wait(rows: StepRows) -> NDArray[np.bool_]:
    return (rows.vital(op_vital(DEVICE, Kind.COLLECTIVE)) > 0) & np.isnan(rows.vital(op_vital(DEVICE, "wait")))


def _times_ns(batch: EventBatch, ops: Mapping[int, Op]) -> list[int]:
    kinds = np.array([ops[op_id].kind if op_id in ops else _UNDEFINED for op_id in batch.op_ids.tolist()], np.int64)
    by_kind = np.bincount(kinds, Totals.of_events(batch)["self_ns"].astype(np.float64), _UNDEFINED + 1)
    return [*(int(time_ns) for time_ns in by_kind[:_UNDEFINED].clip(max=2**52)), exposed_ns(batch, kinds)]
