"""Each op's rate beside what its hardware could do."""

from typing import Any, NamedTuple

from collector.analysis.reports.accelerators import ACCELERATORS
from collector.analysis.reports.report import path_of
from collector.model.units import safe
from collector.proto.v1.reports_pb2 import GetReportRequest, GetReportResponse, ReportRow, ReportSection
from collector.queries.report import REPORT
from collector.server.engine import Engine, in_thread
from collector.server.web.address import Address
from collector.server.web.table import arrange

_POINTS = 400


class Row(NamedTuple):
    """`of_peak` is the roofline's time as a share of the real time. An unknown figure is None."""

    name: str
    self_ns: int
    flops_per_second: float | None
    bytes_per_second: float | None
    intensity: float | None
    of_peak: float | None
    bound: str


async def page(engine: Engine, address: Address) -> dict[str, Any]:
    request = GetReportRequest(run=address.run, selector=address.selector(), accelerator=address.get("accelerator"))
    answer = await engine.ask(REPORT, request)
    return await in_thread(lambda: _describe(address, answer))


def _describe(address: Address, answer: GetReportResponse) -> dict[str, Any]:
    sections = answer.sections or [ReportSection()]
    place = int(address.choice("cores", [str(place) for place in range(len(sections))]))
    section = sections[place]
    rows = [_row(row) for row in section.rows if row.self_ns]
    points = [row for row in rows if row.intensity][:_POINTS]
    whole_ns = sum(row.self_ns for row in rows) or 1
    sorts = ("-self_ns", *Row._fields)
    return {
        "coverage": answer.coverage,
        "sections": answer.sections,
        "place": place,
        "section": section,
        "accelerators": [entry.name for entry in ACCELERATORS],
        "table": arrange(rows, address, sorts, text=("name", "bound"), size=20),
        "plotted_share": sum(row.self_ns for row in points) / whole_ns,
        "roofline": {
            "peak_flops": section.rates.peak_flops_per_second,
            "peak_bytes": section.rates.peak_bytes_per_second,
            "ops": [
                row._asdict()
                | {
                    "name": safe(row.name[-200:]),
                    "share": row.self_ns / whole_ns,
                    "link": address.to_op("op", row.name),
                }
                for row in points
            ],
        },
    }


def _row(row: ReportRow) -> Row:
    seconds = row.self_ns / 1e9
    return Row(
        path_of(row),
        row.self_ns,
        row.flops / seconds or None,
        row.bytes_accessed / seconds or None,
        row.flops / row.bytes_accessed if row.flops and row.bytes_accessed else None,
        row.optimal_ns / row.self_ns or None,
        row.bound,
    )
