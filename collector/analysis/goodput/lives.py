"""A run's steps across restarts: numbers that no longer repeat, and the steps that a restart has undone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from collector.model.history.steps import StepRows, merge_steps

NUMBER_BITS = 40
"""A renumbered step has its own number in so many low bits."""

_NUMBER_MASK = 2**NUMBER_BITS - 1


@dataclass(frozen=True, slots=True)
class Timeline:
    """One worker's time, on its own clock. `undone` are ranges of renumbered steps, with both ends."""

    wall_ns: int
    steps_ns: int
    startup_ns: int
    restarts: int
    undone: tuple[tuple[int, int], ...]


def renumbered(rows: StepRows) -> StepRows:
    """Whenever a worker's step number fails to rise, the high bits of all its later numbers go up by one.

    They are counted back from the latest step, since history has summed up the oldest and no longer tells those apart.
    """
    rows = rows[np.lexsort((rows["start_ns"], rows["index"] >= 0, rows["worker"]))]
    worker, step, is_single = rows["worker"], rows["step"], rows["index"] >= 0
    continues_worker = np.r_[False, worker[1:] == worker[:-1]]
    starts_over = continues_worker & np.r_[False, is_single[:-1] & (step[1:] <= step[:-1])]
    if not starts_over.any():
        return merge_steps([rows.with_columns(step=step & _NUMBER_MASK, last_step=rows["last_step"] & _NUMBER_MASK)])

    so_far = np.cumsum(starts_over)
    last_of_worker = np.flatnonzero(np.r_[~continues_worker[1:], True])
    still_to_come = so_far[last_of_worker][np.cumsum(~continues_worker) - 1] - so_far
    high_bits = (still_to_come.max() - still_to_come) << NUMBER_BITS
    numbers = {name: high_bits | (rows[name] & _NUMBER_MASK) for name in ("step", "last_step")}
    return merge_steps([rows.with_columns(**numbers)])


def own_numbers(steps: NDArray[np.int64]) -> NDArray[np.int64]:
    numbers: NDArray[np.int64] = steps & _NUMBER_MASK
    return numbers


def longest_timeline(rows: StepRows, gaps_ns: NDArray[np.float64]) -> Timeline:
    """That of the worker that was there for longest. `rows` are renumbered, and ordered by worker and step."""
    startup_ns = np.nan_to_num(rows.vital("startup_ns"))
    lead_ns = np.where(startup_ns > 0, startup_ns, np.nan_to_num(rows.vital("between_ns")))
    began_ns = rows["start_ns"] - lead_ns.astype(np.int64)
    firsts = np.flatnonzero(np.r_[True, rows["worker"][1:] != rows["worker"][:-1]])
    spans_ns = np.maximum.reduceat(rows["finish_ns"], firsts) - np.minimum.reduceat(began_ns, firsts)

    longest = int(spans_ns.argmax())
    chosen = slice(firsts[longest], firsts[longest + 1] if longest + 1 < len(firsts) else None)
    own = rows[chosen]
    startups = own.vitals.get("startup_ns")
    streams = np.unique(own["stream"][own["index"] >= 0])
    return Timeline(
        wall_ns=int(spans_ns[longest]),
        steps_ns=int(own["duration_ns"].sum() + gaps_ns[chosen] @ own["finished"]),
        startup_ns=int(startups.values.sum()) if startups else 0,
        restarts=max(len(streams), int(startups.steps.sum()) if startups else 0, 1) - 1,
        undone=_undone(own[own["index"] >= 0], rows),
    )


def _undone(own: StepRows, everyone: StepRows) -> tuple[tuple[int, int], ...]:
    """`own` are one worker's single steps. A number that starts over within one process undoes nothing."""
    step = own["step"]
    checkpoints = everyone["last_step"][everyone.vital("checkpoint_ns") > 0]
    starts_over = (own["stream"][1:] != own["stream"][:-1]) & (np.diff(step >> NUMBER_BITS) > 0)

    undone = []
    for place in np.flatnonzero(starts_over).tolist():
        last = int(step[place])
        high_bits = last & ~_NUMBER_MASK
        resumed_at = int(step[place + 1]) & _NUMBER_MASK
        first = high_bits | resumed_at
        saved = checkpoints[(checkpoints >= high_bits) & (checkpoints <= last)]
        if resumed_at <= 1 and len(saved):  # it counts from the start again, though it has loaded its last checkpoint
            first = int(saved.max()) + 1
        undone.append((first, last))
    return tuple(undone)
