"""Narrowing a profile to some workers, devices and steps."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from collector.model.errors import InputError, NotFoundError
from collector.model.profile import Profile, StepCounts, Worker, WorkerEvents
from collector.model.ranges import Ranges
from collector.model.steps import OpWindow, StepRows, worker_key
from collector.model.tiers import Tier
from collector.model.totals import Totals, merge_totals
from collector.proto.v1.query_pb2 import Coverage, Selector

ALL = "(all)"
"""The worker and device of totals that come from the op history, which does not tell workers apart."""

_LAST_STEP = 2**63 - 1


def selects_steps(selector: Selector) -> bool:
    """If so, `select` needs a profile with its history and events."""
    return any(field.name in ("first_step", "last_step", "since_seconds") for field, _ in selector.ListFields())


def tiers_to_load(selector: Selector, needs: Tier) -> Tier:
    """What a question needs, and what `select` needs to apply the selector."""
    return needs | Tier.HISTORY | Tier.EVENTS if selects_steps(selector) else needs


def step_range(selector: Selector) -> tuple[int, int]:
    last = selector.last_step if selector.HasField("last_step") else _LAST_STEP
    if selector.first_step > last:
        raise InputError(f"the step range {selector.first_step}:{last} ends before it starts")
    return min(selector.first_step, _LAST_STEP), min(last, _LAST_STEP)


def matching(names: Collection[str], patterns: Sequence[str], what: str, *, must_match: bool = True) -> set[str]:
    """The names that the patterns pick; all of them without a pattern."""
    picked = set() if patterns else set(names)
    for pattern in patterns:
        # Brackets are common in names, so only * and ? are special.
        glob = pattern.replace("[", "[[]").lower()
        found = [pattern] if pattern in names else [name for name in names if fnmatchcase(name.lower(), glob)]
        if must_match and not found:
            some = ", ".join(sorted(names)[:8]) + (", ..." if len(names) > 8 else "")
            raise NotFoundError(f"no {what} matches {pattern!r}; there are: {some or 'none'}")
        picked.update(found)
    return picked


def select(profile: Profile, selector: Selector, now_ns: int, needs: Tier = Tier.SUMS) -> Profile:
    """Applies a selector; `now_ns` anchors `since_seconds`.

    Totals for a range of steps come from the retained events where those reach. Beyond them they come from the op
    history, as one worker `ALL`, unless that will not do: with `Tier.BY_WORKER`, or a worker or device selected. A note
    says so whenever the totals cover other steps than were asked for. Step rows cover the whole range in any case.

    A window of old steps that reaches past the range counts as a whole; with `Tier.INSIDE`, not at all.
    """
    if selector.workers:
        profile = _of_workers(profile, matching(profile.workers, selector.workers, "worker"))
    devices = matching({core.device for core in profile.cores()}, selector.devices, "device")
    if selects_steps(selector):
        profile = _of_steps(profile, selector, now_ns, needs)
    return _of_devices(profile, devices) if selector.devices else profile


def _of_workers(profile: Profile, names: set[str]) -> Profile:
    if len(names) == len(profile.workers):
        return profile
    keys = np.array([worker_key(name) for name in names], np.uint64)
    return replace(
        profile,
        workers={name: profile.workers[name] for name in names},
        steps=profile.steps[np.isin(profile.steps["worker"], keys)],
        op_history=(),
        events=tuple(events for events in profile.events if events.worker in names),
    )


def _of_devices(profile: Profile, devices: set[str]) -> Profile:
    workers = {
        name: replace(worker, totals={device: worker.totals[device] for device in devices & worker.totals.keys()})
        for name, worker in profile.workers.items()
    }
    events = tuple(events for events in profile.events if events.batch.device in devices)
    return replace(profile, workers=workers, op_history=(), events=events)


def _of_steps(profile: Profile, selector: Selector, now_ns: int, needs: Tier) -> Profile:
    by_worker = Tier.BY_WORKER in needs or bool(selector.devices)
    inside = Tier.INSIDE in needs
    first, last = step_range(selector)
    since_ns = 0
    if selector.HasField("since_seconds"):
        if not 0 <= selector.since_seconds < math.inf:
            raise InputError(f"since_seconds must be finite and not negative, not {selector.since_seconds}")
        since_ns = max(now_ns - int(min(selector.since_seconds, 1e10) * 1e9), 0)

    def selected(low: Any, high: Any, arrival_ns: Any) -> Any:
        """Of one window or of columns."""
        low, high = (high, low) if inside else (low, high)
        return (high >= first) & (low <= last) & (arrival_ns >= since_ns)

    rows = profile.steps[selected(*(profile.steps[name] for name in ("step", "last_step", "arrival_ns")))]
    windows = tuple(one for one in profile.op_history if selected(one.first_step, one.last_step, one.arrival_ns))
    profiled = rows[rows["events"] > 0]
    wanted = set(zip(*(profiled[name].tolist() for name in ("worker", "stream", "index")), strict=True))
    events = tuple(one for one in profile.events if _row_key(one) in wanted)

    counts = _counts(rows, profile, last)
    numbers = kept = _numbers(zip(rows["step"].tolist(), rows["last_step"].tolist(), strict=True), profile)
    notes = []
    totals = _totals_of(events)
    if not len(rows):
        windowed = inside and profile.step_numbers.within(first, last).edges
        cause = "old steps are kept in wider windows" if windowed else f"the run has {describe(profile.step_numbers)}"
        notes.append(f"no step matches the selector; {cause}")
    elif sum(len(one.batch) for one in events) < profiled["events"].sum():
        if windows and not by_worker:
            totals = {ALL: {ALL: _per_step(windows)}}
            of_windows = _numbers(((window.first_step, window.last_step) for window in windows), profile)
            numbers |= of_windows
            if sum(window.totals.sum("count") for window in windows) < profiled["events"].sum():
                notes.append(f"old steps are kept in windows, so op figures cover only {describe(of_windows)}")
            notes.append("op figures cannot be split by worker, since the events of these steps are not all retained")
        else:
            numbers = _numbers(((one.batch.step.number,) * 2 for one in events if one.batch.step), profile)
            some = f"op figures cover only {describe(numbers)}: events of earlier steps are not retained"
            notes.append(some if numbers.edges else "there are no op figures: events of these steps are not retained")
    if len(rows) and not since_ns and kept.size < profile.step_numbers.within(first, last).size:
        notes.append(f"of the steps asked for, there are records of {kept.size}, within {describe(kept)}")
    if numbers.size > numbers.within(first, last).size:
        notes.append(f"old steps are kept in windows, so this covers {describe(numbers)}")
    if any(core.totals.scalars for core in profile.cores()):
        notes.append("OpMetricsDbs that were handed in belong to no step, and are left out")
    workers = {
        name: Worker(counts.get(name, StepCounts()), totals.get(name, {}), profile.workers.get(name, Worker()).specs)
        for name in {*counts, *totals}
    }
    part = replace(profile, workers=workers, step_numbers=numbers, steps=rows, op_history=windows, events=events)
    return part.noting(*notes)


def coverage_of_steps(profile: Profile, held: Collection[int]) -> Coverage:
    """For a file made of a profile's events, which holds only these steps."""
    numbers = _numbers(((number, number) for number in held), profile)
    retained = {events.batch.step.number for events in profile.events if events.batch.step}
    if len(retained - set(held)):
        profile = profile.noting(f"this holds {describe(numbers)}: more do not fit within snapshot_bytes")
    elif any(worker.counts.profiled > len(retained) for worker in profile.workers.values()):
        profile = profile.noting(f"this holds {describe(numbers)}: the events of other steps are not retained")
    return replace(profile, step_numbers=numbers).coverage()


def describe(numbers: Ranges) -> str:
    if not numbers.edges:
        return "no steps"
    first, last = numbers.edges[0], numbers.edges[-1] - 1
    return f"step {first}" if first == last else f"steps {first} to {last}"


def _row_key(events: WorkerEvents) -> tuple[int, int, int] | None:
    return events.batch.step and (worker_key(events.worker), events.stream, events.batch.step.ordinal)


def _numbers(spans: Iterable[tuple[int, int]], profile: Profile) -> Ranges:
    """The run's step numbers within some spans."""
    covered = Ranges()
    for span in sorted(set(spans)):
        covered.add(*span)
    parts = [profile.step_numbers.within(*span) for span in covered.spans()]
    return Ranges([edge for part in parts for edge in part.edges], gaps=sum(part.gaps for part in parts))


def _totals_of(events: Iterable[WorkerEvents]) -> dict[str, dict[str, Totals]]:
    """By worker and device."""
    by_core: dict[tuple[str, str], dict[object, list[Totals]]] = defaultdict(lambda: defaultdict(list))
    for one in events:
        by_core[one.worker, one.batch.device][_row_key(one)].append(Totals.of_events(one.batch))

    totals: dict[str, dict[str, Totals]] = defaultdict(dict)
    for (worker, device), by_step in by_core.items():
        totals[worker][device] = merge_totals(_at_most_steps(merge_totals(parts), 1) for parts in by_step.values())
    return totals


def _at_most_steps(totals: Totals, steps: int) -> Totals:
    """Each part of a step counts that step for its ops, so a sum of the parts counts it too often."""
    return replace(totals, columns={**totals.columns, "steps": np.minimum(totals["steps"], steps)})


def _per_step(windows: Iterable[OpWindow]) -> Totals:
    """The sum of windows, in which a step counts once for an op however many workers ran it."""
    return merge_totals(_at_most_steps(window.totals, window.steps) for window in windows)


def _counts(rows: StepRows, profile: Profile, last: int) -> dict[str, StepCounts]:
    """As of step `last`. Rows are ordered by worker."""
    names, counts = profile.worker_names(), {}
    keys, starts = np.unique(rows["worker"], return_index=True)
    for key, own in zip(keys.tolist(), np.split(rows, starts[1:]), strict=False):
        lifetime = profile.workers[names[key]].counts
        counts[names[key]] = replace(
            lifetime if lifetime.last_step <= last else replace(lifetime, last_step=last, waiting_since_ns=0),
            finished=int(own["finished"].sum()),
            profiled=int((own["profiled"] * np.maximum(own["finished"], 1)).sum()),
            failed=int(own["failed"].sum()),
            incomplete=int((own["events"] < own["expected_events"]).sum()),
            duration_ns=int(own["duration_ns"].sum()),
            profiled_ns=int((own["duration_ns"] * own["profiled"]).sum()),
        )
    return counts
