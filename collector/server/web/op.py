"""One op, or all ops of one type: history, spread across workers, shapes and stacks."""

from collections import Counter, defaultdict
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.analysis.diagnosis.op_types import line_of
from collector.model.errors import InputError, NotFoundError
from collector.model.ops import Op
from collector.model.profile import Profile, Worker
from collector.model.selection import selects_steps
from collector.model.text import natural_order
from collector.model.tiers import Tier
from collector.model.totals import Totals, contains
from collector.model.units import safe
from collector.server.engine import Engine
from collector.server.web import step_charts
from collector.server.web.address import Address, key_of
from collector.server.web.table import arrange

Ids = NDArray[np.uint64]


class Site(NamedTuple):
    """One of the ops that the page adds up; they differ in scope, name or stack."""

    op: Op
    path: str
    line: str
    self_ns: int
    runs: int


async def page(engine: Engine, address: Address) -> dict[str, Any]:
    if bool(address.get("type")) == bool(address.get("op")):
        raise InputError("the address must name either a type or an op; choose one under Top ops in the overview")
    selector = address.selector()
    needs = Tier.HISTORY | Tier.BY_WORKER | Tier.SHAPES
    if selector.workers or selector.devices:
        needs |= Tier.EVENTS
    return await engine.compute(address.run, selector, needs, partial(_describe, address))


def _describe(address: Address, profile: Profile) -> dict[str, Any]:
    by = "type" if address.get("type") else "op"
    totals = profile.totals()
    ops = {op_id: profile.op(op_id) for op_id in {*profile.ops, *totals.op_ids.tolist()}}
    names = {op_id: op.type_or_name if by == "type" else op.path for op_id, op in ops.items()}
    ids = np.array(sorted(op_id for op_id, name in names.items() if key_of(name) == address.get(by)), np.uint64)
    if not len(ids):
        raise NotFoundError(f"the run has no {'op type' if by == 'type' else 'op'} {address.get(by)!r}")
    own = _only(totals, ids)
    columns = own.op_ids.tolist(), own["self_ns"].tolist(), own["count"].tolist()
    sites = [
        Site(ops[op_id], ops[op_id].path, line_of(ops[op_id]), self_ns, runs)
        for op_id, self_ns, runs in zip(*columns, strict=True)
    ]
    history = step_charts.op_history(_windows(profile, ids))
    return {
        "by": by,
        "title": names[int(ids[0])],
        "op": ops[int(ids[0])],
        "totals": {name: own.sum(name) for name in ("self_ns", "total_ns", "count")},
        "share": own.sum("self_ns") / (totals.sum("self_ns") or 1),
        "coverage": profile.coverage(),
        "history": history,
        "history_coverage": step_charts.covering(history["first"], history["last"]),
        "spread": _spread(profile, ids, by_steps=selects_steps(address.selector())),
        "table": arrange(sites, address, ("-self_ns", "runs", "path"), text=("path", "line"), size=10),
    }


def _only(totals: Totals, ids: Ids) -> Totals:
    return totals.take(contains(ids, totals.op_ids))


def _self_ns(totals: Totals, ids: Ids) -> int:
    return int(totals["self_ns"][contains(ids, totals.op_ids)].sum(dtype=np.float64))


def _windows(profile: Profile, ids: Ids) -> list[tuple[int, int, int, int]]:
    """The op history is a sum over all workers and devices, so a narrower selection has only the retained events."""
    if profile.op_history:
        return [(w.first_step, w.last_step, _self_ns(w.totals, ids), w.worker_steps) for w in profile.op_history]
    self_ns: Counter[int] = Counter()
    worker_steps = defaultdict(set)
    for one in profile.events:
        if step := one.batch.step:
            self_ns[step.number] += int(one.batch.column("self_ns")[contains(ids, one.batch.op_id)].sum())
            worker_steps[step.number].add((one.worker, one.stream, step.ordinal))
    return [(number, number, self_ns[number], len(worker_steps[number])) for number in sorted(worker_steps)]


def _spread(profile: Profile, ids: Ids, *, by_steps: bool) -> dict[str, Any]:
    """Each worker's self time in a profiled step. The totals of a range of steps are those of its retained events."""
    retained = Counter(worker for worker, _, _ in {(e.worker, e.stream, e.batch.step) for e in profile.events})

    def per_step(name: str, worker: Worker) -> float:
        steps = retained[name] if by_steps else worker.counts.profiled
        return sum(_self_ns(totals, ids) for totals in worker.totals.values()) / max(steps, 1)

    names = sorted((name for name, worker in profile.workers.items() if worker.totals), key=natural_order)
    times = [per_step(name, profile.workers[name]) for name in names]
    return {
        "workers": [safe(name) for name in names],
        "ns": times,
        "median_ns": median(times) if times else 0,
        "slowest": max(zip(times, names, strict=True), default=(0, "")),
    }
