"""Makes a run of many workers from the recording of a few.

The real ranks stay. Each further rank copies a real one of its stage that is not singled out by the fault, but takes
each step's work from another step nearby, so that it has noise of its own. The slowest rank then sets each step's
length, and all others wait for it.
"""

from dataclasses import replace

import numpy as np

from benchmarks.faults.cases import Case
from benchmarks.faults.recording import Recorded
from benchmarks.faults.scoring import WARM_UP_STEPS
from collector.model.history.sample_rows import join_samples
from collector.model.history.steps import StepRows, merge_steps, worker_key
from collector.model.history.vital_columns import VitalColumn
from collector.model.profile import Profile
from collector.model.watching.vitals import Summary
from collector.model.watching.worker_info import ProcessGroup

_NEARBY_STEPS = 10
_SPECIAL_VITALS = ("unwatched", "evaluation_ns", "checkpoint_ns")


def scaled(recording: Recorded, ranks: int, rng: np.random.Generator) -> Recorded:
    case, profile = recording.case, recording.profile
    originals, moved_to = _originals(case, ranks)
    rows = profile.steps

    # Row numbers, by rank and step.
    real_rows = np.array([_rows_of(rows, rank, case.steps) for rank in range(case.ranks)])
    same_step = real_rows[originals]
    nearby_steps = _nearby_steps(case, rows, real_rows, ranks, rng)
    nearby_steps[list(moved_to.values())] = np.arange(case.steps)
    nearby_step = np.take_along_axis(same_step, nearby_steps, axis=1)

    between_ns = np.nan_to_num(rows.vital("between_ns")).astype(np.int64)
    whole_ns = rows["duration_ns"] + between_ns
    own_ns = whole_ns - np.nan_to_num(rows.vital("wait_ns")).astype(np.int64)
    delay_ns = np.maximum(own_ns[nearby_step].max(axis=0) - own_ns[real_rows].max(axis=0), 0)
    new_whole_ns = np.maximum(whole_ns[same_step] + delay_ns, own_ns[nearby_step])

    vitals = {
        name: column.take((nearby_step if column.summary is Summary.SUM else same_step).ravel())
        for name, column in rows.vitals.items()
    }
    vitals["wait_ns"] = VitalColumn.of(Summary.SUM, (new_whole_ns - own_ns[nearby_step]).ravel())
    duration_ns = (new_whole_ns - between_ns[nearby_step]).ravel()
    finish_ns = (rows["finish_ns"][same_step] + np.cumsum(delay_ns)).ravel()
    keys = np.array([worker_key(f"rank-{rank}") for rank in range(ranks)], np.uint64)
    steps = replace(rows[same_step.ravel()], vitals=vitals).with_columns(
        worker=keys.repeat(case.steps), duration_ns=duration_ns, start_ns=finish_ns - duration_ns, finish_ns=finish_ns
    )

    at_fault = [rank for rank, original in enumerate(originals) if original in case.at]
    return Recorded(
        replace(case, ranks=ranks, at=tuple(at_fault)),
        (np.array(recording.ends_ns) + np.cumsum(delay_ns)).tolist(),
        replace(_with_copies(profile, case, originals), steps=merge_steps([steps])),
    )


def _stages(case: Case) -> int:
    return 2 if case.style == "pipeline" else 1


def _originals(case: Case, ranks: int) -> tuple[list[int], dict[int, int]]:
    """The real rank behind each new one, and the new number of each real rank."""
    originals, moved_to = [], {}
    for stage in np.arange(case.ranks).reshape(_stages(case), -1).tolist():
        moved_to |= {rank: len(originals) + place for place, rank in enumerate(stage)}
        copied = [rank for rank in stage if case.where != "one" or rank not in case.at]
        # Rank 0 also logs and saves, which only one worker does.
        copied = [rank for rank in copied if rank != 0] or copied
        copies = ranks // _stages(case) - len(stage)
        originals += stage + [copied[number % len(copied)] for number in range(copies)]
    return originals, moved_to


def _rows_of(rows: StepRows, rank: int, steps: int) -> np.ndarray:
    found = np.flatnonzero((rows["worker"] == worker_key(f"rank-{rank}")) & (rows["finished"] > 0))
    found = found[np.argsort(rows["step"][found])]
    if rows["step"][found].tolist() != list(range(steps)):
        raise ValueError(f"the recording lacks steps of rank {rank}")
    return found


def _nearby_steps(case: Case, rows: StepRows, real_rows: np.ndarray, ranks: int, rng) -> np.ndarray:
    """For each rank and step, a step that is like it. A special step, such as a profiled one, is like no other."""
    steps = np.arange(case.steps)
    special_rows = np.any([rows["profiled"] > 0, *(rows.vital(name) > 0 for name in _SPECIAL_VITALS)], axis=0)
    is_special = special_rows[real_rows].any(axis=0) | (steps < WARM_UP_STEPS)
    has_fault = (case.first <= steps) & (steps <= case.last)

    drawn = np.clip(steps + rng.integers(-_NEARBY_STEPS, _NEARBY_STEPS + 1, (ranks, case.steps)), 0, case.steps - 1)
    is_alike = ~is_special & ~is_special[drawn] & (has_fault == has_fault[drawn])
    return np.where(is_alike, drawn, steps)


def _with_copies(profile: Profile, case: Case, originals: list[int]) -> Profile:
    """Each rank gets the stack samples and the events of its original."""
    groups = _groups(case, len(originals))
    workers, samples, events = {}, [], []
    for rank, original in enumerate(originals):
        name, original_name = f"rank-{rank}", f"rank-{original}"
        worker = profile.workers[original_name]
        workers[name] = replace(worker, info=replace(worker.info, rank=rank, groups=groups[rank]))

        own = profile.stack_history.take(profile.stack_history.worker == worker_key(original_name))
        samples.append(replace(own, worker=np.full(len(own), worker_key(name), np.uint64)))
        events += [replace(one, worker=name) for one in profile.events if one.worker == original_name]
    return replace(profile, workers=workers, stack_history=join_samples(samples), events=tuple(events))


def _groups(case: Case, ranks: int) -> list[tuple[ProcessGroup, ...]]:
    """By rank."""
    mesh = np.arange(ranks).reshape(_stages(case), -1)
    groups = [ProcessGroup(f"dp{place}", " [data]", tuple(row)) for place, row in enumerate(mesh.tolist())]
    if case.style == "pipeline":
        groups += [ProcessGroup(f"pp{place}", " [pipeline]", tuple(row)) for place, row in enumerate(mesh.T.tolist())]

    by_rank: list[tuple[ProcessGroup, ...]] = [()] * ranks
    for group in groups:
        for rank in group.ranks:
            by_rank[rank] += (group,)
    return by_rank
