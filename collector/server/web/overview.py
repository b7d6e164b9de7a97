"""A run's first page: the findings, step times, the heat map, the breakdown and the top ops."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from collector.analysis.diagnosis.step_times import StepTimes
from collector.model.history.steps import worker_key
from collector.model.profile import Profile
from collector.model.text import natural_order
from collector.model.tiers import Tier
from collector.model.units import safe
from collector.proto.v1.diagnosis_pb2 import Regression, RegressionsRequest, WorkerScore
from collector.proto.v1.query_pb2 import TopRequest
from collector.queries.regressions import REGRESSIONS
from collector.queries.top import TOP
from collector.server.engine import Engine, in_thread
from collector.server.web import step_charts
from collector.server.web.address import Address
from collector.server.web.table import arrange
from collector.server.web.workers import breakdown_of, scores_of

_STRAGGLERS = 6
_REGRESSIONS = 5
_HEAT_MAP_ROWS = 24
_BREAKDOWN_WORKERS = 8


class Finding(NamedTuple):
    """`links` pairs texts with addresses."""

    label: str
    sentence: str
    links: list[tuple[str, str]]


async def page(engine: Engine, address: Address) -> dict[str, Any]:
    run, selector = address.run, address.selector()
    context = await _top_ops(engine, address)
    if address.table_only:
        return context
    scores = await scores_of(engine, address)
    regressed = await engine.ask(REGRESSIONS, RegressionsRequest(run=run, selector=selector))
    ranked = scores.workers
    slow, worse = [row for row in ranked if row.straggler], regressed.regressions[:_REGRESSIONS]
    peers = [row.worker for row in ranked if not row.straggler]
    typical = peers[len(peers) // 2] if peers else ""
    marks = [(row.since_step, row.worker) for row in slow[:_STRAGGLERS] if row.HasField("since_step")]
    marks += [(row.since_step, row.name if row.kind else "step time") for row in worse]
    names = [row.worker for row in ranked]
    shown = sorted(names, key=natural_order)
    if len(names) > _BREAKDOWN_WORKERS:
        shown = [name for name in names if name != typical][: _BREAKDOWN_WORKERS - 1]
        shown.append(typical or names[-1])
    return context | {
        **await engine.compute(run, selector, Tier.STEPS, partial(_charts, address, names)),
        "findings": [_of_straggler(address, row, typical) for row in slow[:_STRAGGLERS]]
        + [_of_regression(address, row) for row in worse],
        "more_stragglers": len(slow[_STRAGGLERS:]),
        "more_regressions": len(regressed.regressions) - len(worse),
        "scores": scores,
        "regressed": regressed,
        "marks": [(step, safe(name)) for step, name in marks],
        "workers": len(names),
        "slow": {row.worker for row in slow},
        "breakdown_workers": shown,
        "breakdown": await breakdown_of(engine, address, shown),
    }


def _of_straggler(address: Address, row: WorkerScore, peer: str) -> Finding:
    links = [(row.op, address.to_op("type", row.op))] if row.op else []
    if row.cause == "silent":
        return Finding("Silent", row.sentence, [("Its steps", address.to(worker=row.worker))])
    if peer:
        steps = f"{row.since_step}:{_last_step(address)}"
        compare = address.to_diff(before_worker=peer, before_steps=steps, after_worker=row.worker, after_steps=steps)
        links.append((f"Compare with {peer}", compare))
    return Finding("Straggler", _without_folders(row), links)


def _of_regression(address: Address, row: Regression) -> Finding:
    links = [(row.name, address.to_op("type", row.name))] if row.kind else []
    compare = address.to_diff(
        before_worker=address.all("worker"),
        before_steps=f"{address.selector().first_step or ''}:{max(row.since_step - 1, 0)}",
        after_worker=address.all("worker"),
        after_steps=f"{row.since_step}:{_last_step(address)}",
    )
    return Finding("Regression", _without_folders(row), [*links, ("Compare before and after", compare)])


def _without_folders(row: WorkerScore | Regression) -> str:
    """A file's name is enough in a sentence; the op's page has the whole stack."""
    return row.sentence.replace(row.line, row.line.rpartition("/")[2])


def _last_step(address: Address) -> str:
    return str(address.selector().last_step or "")


async def _top_ops(engine: Engine, address: Address) -> dict[str, Any]:
    by = address.choice("by", ("type", "op"))
    grouping = TopRequest.BY_OP if by == "op" else TopRequest.BY_TYPE
    answer = await engine.ask(TOP, TopRequest(run=address.run, selector=address.selector(), by=grouping))
    sorts = ("-self_ns", "share", "total_ns", "count", "name", "kind")
    return {
        "by": by,
        "table": await in_thread(lambda: arrange(answer.rows, address, sorts, text=("name", "type", "kind"), size=20)),
        "largest_share": answer.rows[0].share if answer.rows else 0,
        "ops_coverage": answer.coverage,
    }


def _charts(address: Address, ranked: Sequence[str], profile: Profile) -> dict[str, Any]:
    times = StepTimes.of(profile.steps)
    measure = address.choice("heat", ("own", "step") if times.has_events.any() else ("step", "own"))
    if len(ranked) <= _HEAT_MAP_ROWS or address.choice("rows", ("slowest", "all")) == "all":
        rows = sorted(ranked, key=natural_order)
    else:
        rows = list(ranked[:_HEAT_MAP_ROWS])
    coverage = step_charts.covering(profile.steps["step"], profile.steps["last_step"])
    coverage.partial = profile.partial
    if not times.single.all():
        coverage.notes.append("the oldest steps are kept in windows, and each is drawn as one mean at its first step")
    return {
        "step_time": step_charts.step_time(times),
        "steps_coverage": coverage,
        "measure": measure,
        "heat_map": step_charts.heat_map(times, measure == "own", {worker_key(name): name for name in rows}),
        "heat_map_rows": _HEAT_MAP_ROWS,
    }
