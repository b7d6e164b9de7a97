"""Where the time went, by op type, by op or by worker."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from collector.model.errors import InputError
from collector.model.profile import Profile
from collector.proto.v1.query_pb2 import TopRequest, TopResponse

_LARGEST = 2**64 - 1


@dataclass(slots=True)
class _Row:
    name: str
    count: int
    total_ns: int
    self_ns: int
    type: str = ""
    kind: str = ""


def top(profile: Profile, request: TopRequest) -> TopResponse:
    if request.by not in TopRequest.By.values():
        raise InputError(f"cannot group by {request.by}")
    parts = _by_core(profile) if request.by == TopRequest.BY_WORKER else _by_op(profile, request.by)
    rows = sorted(_add_up_by_name(parts), key=lambda row: (-row.self_ns, row.name))
    if any(max(row.count, row.total_ns, row.self_ns) > _LARGEST for row in rows):
        profile = profile.noting("some figures outgrow 64 bits, and are shown as the largest that fits")

    whole_ns = sum(row.self_ns for row in rows)
    response = TopResponse(coverage=profile.coverage(), total_rows=len(rows))
    for row in rows[: request.limit or None]:
        response.rows.add(
            name=row.name,
            type=row.type,
            kind=row.kind,
            count=min(row.count, _LARGEST),
            total_ns=min(row.total_ns, _LARGEST),
            self_ns=min(row.self_ns, _LARGEST),
            share=row.self_ns / (whole_ns or 1),
        )
    return response


def _add_up_by_name(parts: Iterable[_Row]) -> list[_Row]:
    """A row takes its type and kind from its largest part."""
    rows: dict[str, _Row] = {}
    for part in sorted(parts, key=lambda part: -part.self_ns):
        if row := rows.get(part.name):
            row.count += part.count
            row.total_ns += part.total_ns
            row.self_ns += part.self_ns
        else:
            rows[part.name] = part
    return list(rows.values())


def _by_core(profile: Profile) -> Iterator[_Row]:
    for core in profile.cores():
        totals = core.totals
        yield _Row(core.worker, totals.sum("count"), totals.sum("total_ns"), totals.sum("self_ns"))


def _by_op(profile: Profile, by: int) -> Iterator[_Row]:
    totals = profile.totals()
    columns = [totals[name].tolist() for name in ("count", "total_ns", "self_ns")]
    for op_id, count, total_ns, self_ns in zip(totals.op_ids.tolist(), *columns, strict=True):
        op = profile.op(op_id)
        name = op.path if by == TopRequest.BY_OP else op.type_or_name
        yield _Row(name, count, total_ns, self_ns, type=op.type_or_name, kind=op.kind.label)
