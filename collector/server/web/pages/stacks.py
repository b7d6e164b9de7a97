"""The stack samples as a flame graph, alone or against the peers or the steps before."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.analysis.diagnosis.steps.peers import peers_of
from collector.model.history.sample_rows import SampleRows
from collector.model.history.steps import worker_key
from collector.model.profile import Profile
from collector.model.ranges import Ranges
from collector.model.selection import matching, select
from collector.model.tiers import Tier
from collector.model.tracing.ops import Frame
from collector.model.watching.lines import line_of
from collector.model.watching.stacks import SampleSource
from collector.proto.v1.query_pb2 import Coverage, Selector
from collector.server import clock
from collector.server.engine import in_thread
from collector.server.web.absence import NO_SAMPLES, STEPS_ONLY
from collector.server.web.address import Address
from collector.server.web.answers import Answers
from collector.server.web.charts.flame import Layout, Tree, check_focus, frame_labels
from collector.server.web.step_selection import PEERS, peers_among
from collector.server.web.table import arrange

_SOURCES = {"steps": SampleSource.STEPS, "loader": SampleSource.LOADER}


@dataclass(frozen=True)
class Samples:
    """The time by stack in one step of one worker. `total_ns` is the sum over all those steps and workers."""

    per_step_ns: dict[tuple[Frame, ...], float]
    total_ns: int
    workers: int
    coverage: Coverage


class Line(NamedTuple):
    line: str
    time_ns: float
    share: float
    reference_ns: float
    change_ns: float


async def page(answers: Answers, address: Address) -> dict[str, Any]:
    against = address.choice("against", ("none", "peers", "before"))
    source = address.choice("source", tuple(_SOURCES))
    selector = address.selector().SerializeToString()
    which_peers = address.choice("peers", PEERS)
    needs = STEPS_ONLY | Tier.STACKS
    by_source = await answers.compute(_samples, address.run, Selector(), needs, selector, which_peers)
    selected = by_source[source]["selected"]
    reference = by_source[source].get(against)
    if reference and not reference.per_step_ns:
        reference = None

    layout = await in_thread(lambda: _lay_out(selected, reference, address.get("focus")))
    check_focus(address.get("focus"), [layout])
    lines = await in_thread(lambda: _lines(selected, reference))
    sorts = ("-change_ns" if reference else "-time_ns", *Line._fields)
    return {
        "against": against,
        "source": source,
        "has_loaders": bool(by_source["loader"]["selected"].per_step_ns),
        "selected": selected,
        "reference": reference,
        "layout": layout,
        "no_samples": NO_SAMPLES,
        "table": arrange(lines, address, sorts, text=("line",), size=15),
    }


def _samples(profile: Profile, serialized_selector: bytes, which_peers: str) -> dict[str, dict[str, Samples]]:
    """By source, and then "selected", "peers" and "before"."""
    selector = Selector.FromString(serialized_selector)
    names = sorted(profile.workers)
    own = matching(names, selector.workers, "worker")
    is_own = np.array([name in own for name in names], bool)
    is_peer = peers_among(peers_of([profile.workers[name].info for name in names]), is_own, which_peers)
    keys = np.array([worker_key(name) for name in names], np.uint64)

    selector.ClearField("workers")
    in_steps = select(profile, selector, clock.now_ns(), STEPS_ONLY).stack_history
    by_source = {}
    for name, source in _SOURCES.items():
        selected = _rows_of(in_steps, source, keys[is_own])
        peers = _rows_of(in_steps, source, keys[is_peer])
        of_all_steps = _rows_of(profile.stack_history, source, keys[is_own])
        first_step = selected.first_step.min() if len(selected) else 0
        before = of_all_steps.take(of_all_steps.last_step < first_step)
        sets = {"selected": selected, "peers": peers, "before": before}
        by_source[name] = {label: _per_step(profile, rows) for label, rows in sets.items()}
    return by_source


def _rows_of(rows: SampleRows, source: SampleSource, worker_keys: NDArray[np.uint64]) -> SampleRows:
    return rows.take((rows.source == source) & np.isin(rows.worker, worker_keys))


def _per_step(profile: Profile, rows: SampleRows) -> Samples:
    steps_by_worker: dict[int, Ranges] = defaultdict(Ranges)
    windows = zip(rows.worker.tolist(), rows.first_step.tolist(), rows.last_step.tolist(), strict=True)
    for worker, first, last in sorted(set(windows)):
        steps_by_worker[worker].add(first, last)
    spans = [span for steps in steps_by_worker.values() for span in steps.spans()]
    worker_steps = sum(profile.step_numbers.within(*span).size for span in spans)

    stack_ids, place = np.unique(rows.stack, return_inverse=True)
    times_ns = np.bincount(place, rows.weight_ns, len(stack_ids)) / max(worker_steps, 1)
    per_step_ns: dict[tuple[Frame, ...], float] = defaultdict(float)
    for stack_id, time_ns in zip(stack_ids.tolist(), times_ns.tolist(), strict=True):
        per_step_ns[profile.stack(stack_id)] += time_ns

    coverage = Coverage(partial=profile.partial, notes=profile.notes)
    if len(rows):
        coverage.first_step, coverage.last_step = int(rows.first_step.min()), int(rows.last_step.max())
        coverage.steps = coverage.last_step - coverage.first_step + 1
    return Samples(dict(per_step_ns), int(rows.weight_ns.sum()), len(steps_by_worker), coverage)


def _lay_out(selected: Samples, reference: Samples | None, focus: str) -> Layout | None:
    tree = Tree()
    for frames, time_ns in selected.per_step_ns.items():
        tree.add(frame_labels(frames), time_ns)
    if reference:
        for frames, time_ns in reference.per_step_ns.items():
            tree.add(frame_labels(frames), 0, time_ns)
    return tree.lay_out(focus)


def _lines(selected: Samples, reference: Samples | None) -> list[Line]:
    """They include what only the reference has, which the graph cannot show."""
    own_ns = _by_line(selected)
    reference_ns = _by_line(reference) if reference else Counter()
    whole_ns = own_ns.total() or 1
    return [
        Line(line, own_ns[line], own_ns[line] / whole_ns, reference_ns[line], own_ns[line] - reference_ns[line])
        for line in sorted({*own_ns, *reference_ns})
    ]


def _by_line(samples: Samples) -> Counter[str]:
    by_line: Counter[str] = Counter()
    for frames, time_ns in samples.per_step_ns.items():
        by_line[line_of(frames) or str(frames[-1])] += round(time_ns)
    return by_line
