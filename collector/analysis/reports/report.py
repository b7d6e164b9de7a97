"""The cycle report of a profile: each op's time beside the roofline of the cores that ran it."""

from collections import defaultdict
from collections.abc import Sequence

from collector.analysis.reports import accelerators
from collector.analysis.reports.accelerators import Figure
from collector.analysis.reports.cycle_report import MIN_CLOCK_RATE_GHZ, format_profile
from collector.analysis.reports.op_cost import OpCost, total_of
from collector.model.errors import InputError
from collector.model.ops import Kind
from collector.model.profile import Core, Profile
from collector.model.recording import is_accelerator
from collector.model.totals import Totals, merge_totals
from collector.proto.v1.reports_pb2 import GetReportRequest, GetReportResponse, Rates, ReportRow, ReportSection

_LEAST_RATES = {"clock_ghz": MIN_CLOCK_RATE_GHZ, "peak_flops_per_second": 1, "peak_bytes_per_second": 1}
_UNITS = {"clock_ghz": "GHz", "peak_flops_per_second": "flops a second", "peak_bytes_per_second": "bytes a second"}
_MAX_RATE = 1e30
_MAX_UINT64 = 2**64 - 1


def report(profile: Profile, request: GetReportRequest) -> GetReportResponse:
    """A section for each sort of core, since cycles and rooflines of different hardware do not add up."""
    given = _given_rates(request)
    cores = [core for core in profile.cores() if len(core.totals)]
    has_accelerators = any(is_accelerator(core.device) for core in cores)
    sorts = defaultdict(list)
    for core in cores:
        host = not is_accelerator(core.device)
        rates = _own_rates(core) | ({} if host and has_accelerators else given)
        sorts[host, core.spec.model, tuple(sorted(rates.items()))].append(core)

    response = GetReportResponse(coverage=profile.coverage())
    for (_, model, figures), members in sorted(sorts.items(), key=lambda sort: sort[0]):
        section = response.sections.add(name=model or _devices(members), cores=len(members))
        for field, figure in figures:
            setattr(section.rates, field, figure.value)
            section.sources[field] = figure.source
        section.rows.extend(_rows(profile, merge_totals(core.totals for core in members), section.rates))
        if quicker := sum(0 < row.self_ns < row.optimal_ns for row in section.rows):
            response.coverage.notes.append(
                f"On {section.name}, {quicker:,} of the ops beat their optimal time: they worked from a cache, "
                "or a peak is too low."
            )
    if not cores:
        response.coverage.notes.append("No op has been recorded in this selection.")
    if any(_MAX_UINT64 in (row.count, row.self_ns) for section in response.sections for row in section.rows):
        response.coverage.notes.append("A count or a time is too large for 64 bits and stays at the largest value.")
    return response


def roofline(flops: float | None, bytes_accessed: float | None, rates: Rates) -> tuple[float | None, str]:
    """The fewest seconds that the work can take, and whether "compute" or "memory" sets them.

    With only one side known that side's time is still a lower limit, but nothing says which side binds.
    """
    seconds = {}
    if bytes_accessed is not None and rates.peak_bytes_per_second:
        seconds["memory"] = bytes_accessed / rates.peak_bytes_per_second
    if flops is not None and rates.peak_flops_per_second:
        seconds["compute"] = flops / rates.peak_flops_per_second
    if not any(seconds.values()):
        return None, ""
    bound = max(seconds, key=seconds.__getitem__)
    return seconds[bound], bound if len(seconds) == 2 else ""


def path_of(row: ReportRow) -> str:
    return f"{row.scope}/{row.name}" if row.scope else row.name


def format_section(section: ReportSection, *, limit: int = 0, width: int = 0) -> str:
    """The section in the layout of XLA's profile; see `format_profile`."""
    ops = []
    for row in section.rows:
        known = {field.name: value for field, value in row.ListFields()}
        ops.append(
            OpCost(
                path_of(row),
                (row.scope or row.name) if row.name == row.type else path_of(row),
                row.type,
                row.self_ns / 1e9,
                round(row.cycles) if "cycles" in known else None,
                known.get("flops"),
                known.get("transcendentals"),
                known.get("bytes_accessed"),
                row.optimal_ns / 1e9 if "optimal_ns" in known else None,
                row.bound,
            )
        )
    total_ns = sum(row.self_ns for row in section.rows)
    cycles = round(total_ns * section.rates.clock_ghz) if section.rates.clock_ghz else None
    name = section.name if section.cores == 1 else f"{section.name}, {section.cores} cores"
    return format_profile(name, total_of(ops, total_ns / 1e9, cycles), ops, limit=limit, width=width)


def _given_rates(request: GetReportRequest) -> dict[str, Figure]:
    rates = dict(accelerators.by_name(request.accelerator).rates) if request.accelerator else {}
    for field, value in request.rates.ListFields():
        if not _LEAST_RATES[field.name] <= value <= _MAX_RATE:
            allowed = f"from {_LEAST_RATES[field.name]} to {_MAX_RATE}"
            raise InputError(f"no core runs at {value:g} {_UNITS[field.name]}; give a rate {allowed}")
        rates[field.name] = Figure(value, "as given")
    return rates


def _own_rates(core: Core) -> dict[str, Figure]:
    entry = accelerators.by_model(core.spec.model)
    rates = dict(entry.rates) if entry else {}
    for field, least in _LEAST_RATES.items():
        if least <= (value := getattr(core.spec, field)) <= _MAX_RATE:
            rates[field] = Figure(value, "stated by the core")
    return rates


def _devices(cores: Sequence[Core]) -> str:
    devices = sorted({core.device for core in cores})
    return ", ".join(devices) if len(devices) <= 2 else f"{devices[0]} to {devices[-1]}"


def _rows(profile: Profile, totals: Totals, rates: Rates) -> list[ReportRow]:
    """Ops that differ only in their stacks share a row, unless different things are known of them."""
    sums: dict[tuple[str, str, str, tuple[str, ...]], dict[str, float]] = defaultdict(lambda: defaultdict(int))
    names = ("count", "self_ns", "flops", "xprof/flops_v2", "bytes_accessed")
    for op_id, count, self_ns, flops, flops_v2, size in zip(
        totals.op_ids.tolist(), *(totals[name].tolist() for name in names), strict=True
    ):
        op = profile.op(op_id)
        costs = {
            "flops": max(flops, flops_v2) or op.flops * count,
            "transcendentals": op.transcendentals * count,
            "bytes_accessed": size or op.bytes_accessed * count,
            "optimal_ns": op.optimal_ns * count,
        }
        costs = {name: value for name, value in costs.items() if value}
        # Elsewhere 0 means unknown; but a copy computes nothing, and XLA counts an op's flops along with its bytes.
        if "bytes_accessed" in costs and (op.kind is Kind.COPY or op.xprof_row):
            costs.setdefault("flops", 0)
        row_sums = sums["/".join(op.scope), op.name, op.type_or_name, tuple(sorted(costs))]
        for name, value in (costs | {"count": count, "self_ns": self_ns}).items():
            row_sums[name] += value

    rows = []
    for (scope, name, op_type, known), row_sums in sums.items():
        row = ReportRow(scope=scope, name=name, type=op_type)
        row.count, row.self_ns = (min(int(row_sums[field]), _MAX_UINT64) for field in ("count", "self_ns"))
        for field in known:
            setattr(row, field, float(row_sums[field]))
        if rates.clock_ghz:
            row.cycles = round(row.self_ns * rates.clock_ghz, 0)
        seconds, row.bound = roofline(row_sums.get("flops"), row_sums.get("bytes_accessed"), rates)
        if seconds is not None:
            row.optimal_ns = seconds * 1e9
        rows.append(row)
    return sorted(rows, key=lambda row: (-row.self_ns, row.scope, row.name, row.type))
