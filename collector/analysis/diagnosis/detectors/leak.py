"""Memory that keeps growing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from collector.analysis.diagnosis.causes.wording import names_of
from collector.analysis.diagnosis.changes.trends import BLOCKS, block_medians, block_sizes, fit_ramp, rises_steadily
from collector.analysis.diagnosis.findings import Cause, Evidence, Finding, FindingKind, NotJudged, Verdict
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import Mask, Values, median, running_medians
from collector.analysis.diagnosis.steps.table import StepTable
from collector.model.units import duration, size

_LEAST_BLOCK = 5
_MIN_STEPS = BLOCKS * _LEAST_BLOCK
_MIN_GROWTH_BYTES = 16 * 2**20
_MIN_GROWTH = 0.02  # of the memory in use
_LATE_GROWTH = 0.7  # of the earlier growth; a cache that fills up grows ever less
_MOST_NS_PER_BYTE = 5  # to get fresh memory from the kernel and fill it, in a virtual machine too
_SAME_STEP = 5
_CAUSES_OF_FILLING = (Cause.OP, Cause.PYTHON, Cause.UNKNOWN)


@dataclass(frozen=True, slots=True)
class _Memory:
    name: str
    vital: str
    limit_vital: str
    advice: str


_MEMORIES = (
    _Memory(
        "Resident memory",
        "rss_bytes",
        "memory_limit_bytes",
        "Look for a list, dict or cache that gains an entry in each step; tracemalloc shows where it is allocated.",
    ),
    _Memory(
        "Device memory in tensors",
        "device_allocated_bytes",
        "device_limit_bytes",
        "Look for tensors that outlive their step, such as a loss that is kept without .item() or .detach().",
    ),
)


def find_leaks(job: Job, earlier: Sequence[Finding]) -> Verdict:
    findings = []
    most_steps = 0
    for memory in _MEMORIES:
        table = _since_last_start(job.table)
        table = table.where_known(table.vital(memory.vital))
        most_steps = max(most_steps, len(table))
        if finding := _leak(table, memory):
            findings.append(finding)

    if findings or most_steps >= _MIN_STEPS:
        return Verdict(findings)
    reason = f"too few steps to tell a trend: it takes {_MIN_STEPS}, not {most_steps}"
    return Verdict(
        not_judged=[NotJudged(FindingKind.LEAK, reason if most_steps else "no step has a figure for memory")]
    )


def with_their_stragglers(job: Job, findings: Sequence[Finding]) -> list[Finding]:
    """A worker that is slow only because it fills fresh memory has one fault. Its leak gets the straggler's line."""
    leak = next((one for one in findings if one.kind is FindingKind.LEAK and one.evidence.vital == "rss_bytes"), None)
    if leak is None:
        return list(findings)
    straggler = next((one for one in findings if _is_cost_of(job, leak, one)), None)
    if straggler is None:
        return list(findings)

    where = f", at {straggler.line}" if straggler.line else ""
    cost = f"Filling that memory takes {duration(straggler.evidence.excess_ns)} a step{where}."
    joined = replace(leak, sentence=f"{leak.sentence} {cost}", line=straggler.line)
    return [joined if one is leak else one for one in findings if one is not straggler]


def _is_cost_of(job: Job, leak: Finding, other: Finding) -> bool:
    if other.kind is not FindingKind.STRAGGLER or other.cause not in _CAUSES_OF_FILLING:
        return False
    if other.workers != leak.workers or other.since_step is None or leak.since_step is None:
        return False
    steps = max(int(job.table.last_step[-1]) - leak.since_step, 1)
    bytes_per_step = (leak.evidence.value - leak.evidence.usual) / steps
    is_no_older = other.since_step >= leak.since_step - _SAME_STEP
    return is_no_older and other.evidence.excess_ns <= _MOST_NS_PER_BYTE * bytes_per_step


def _since_last_start(table: StepTable) -> StepTable:
    """A restart frees all memory."""
    is_first = table.laid_out(table.rows["index"]) == 0
    starts = np.flatnonzero(2 * is_first.sum(axis=0) > len(table.workers))
    return table.take(slice(int(starts[-1]), None)) if len(starts) else table


def _leak(table: StepTable, memory: _Memory) -> Finding | None:
    used = table.vital(memory.vital)
    middles = (table.first_step + table.last_step) / 2
    per_step = np.zeros(len(table.workers))  # growth in bytes, where a worker leaks
    columns = np.zeros(len(table.workers), np.intp)  # the latest in which that was seen
    for block in block_sizes(len(table), _LEAST_BLOCK):
        latest = slice(-BLOCKS * block, None)
        blocks, positions = block_medians(used[:, latest], block), block_medians(middles[latest], block)
        grows = _keeps_growing(blocks, positions)
        per_step[grows] = _slopes(blocks, positions, BLOCKS // 2, BLOCKS - 1)[grows]
        columns[grows] = BLOCKS * block
    if not per_step.any():
        return None

    worst = int(per_step.argmax())
    start = _start_of_growth(used[worst], middles, int(columns[worst]))
    since = int(table.first_step[start])
    known = used[worst, start:][~np.isnan(used[worst, start:])]
    names = [table.workers[worker] for worker in np.flatnonzero(per_step).tolist()]
    is_all = len(names) == len(table.workers) > 1
    sentence = (
        f"{memory.name} of {'every worker' if is_all else names_of(names)} has grown by "
        f"{'up to ' if len(names) > 1 else ''}{size(per_step[worst])} a step since step {since:,}, "
        f"from {size(known[0])} to {size(known[-1])}."
    )

    limit = median(table.vital(memory.limit_vital)[worst, -_MIN_STEPS:])
    if limit > known[-1]:
        steps_left = (limit - known[-1]) / per_step[worst]
        time_left_ns = steps_left * median(table.run_ns[-_MIN_STEPS:])
        sentence += f" At that pace it reaches the limit of {size(limit)} in {duration(time_left_ns)}."
    return Finding(
        kind=FindingKind.LEAK,
        cause=Cause.UNKNOWN,
        sentence=sentence,
        advice=memory.advice,
        workers=() if is_all else tuple(names),
        since_step=since,
        evidence=Evidence(memory.vital, float(known[-1]), float(known[0])),
    )


def _keeps_growing(blocks: Values, positions: Values) -> Mask:
    growth = blocks[:, -1] - blocks[:, 0]
    is_large = growth >= np.maximum(_MIN_GROWTH_BYTES, _MIN_GROWTH * blocks[:, 0])
    early = _slopes(blocks, positions, 0, BLOCKS // 2)
    late = _slopes(blocks, positions, BLOCKS // 2, BLOCKS - 1)
    grows: Mask = is_large & rises_steadily(blocks) & (late >= _LATE_GROWTH * early) & (late > 0)
    return grows


def _slopes(blocks: Values, positions: Values, first: int, last: int) -> Values:
    slopes: Values = (blocks[:, last] - blocks[:, first]) / max(positions[last] - positions[first], 1)
    return slopes


def _start_of_growth(used: Values, positions: Values, columns: int) -> int:
    """The growth was seen in the latest `columns`, and may have begun a little before them."""
    first = max(len(used) - 2 * columns, 0)
    return first + fit_ramp(running_medians(used[first:], 3), positions[first:]).start
