"""Turns a trace into ops, steps and events: a kernel belongs to the op, stack and step that launched it."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collector.formats.kineto.costs import does_the_work
from collector.formats.kineto.memory import MemoryUse
from collector.formats.kineto.nesting import Nesting, kind_of
from collector.formats.kineto.trace import HOST, STEP_PREFIX, Inputs, Role, Trace
from collector.formats.step_markers import by_step_and_core, marked_steps, step_at
from collector.model.collectives import launches_collectives
from collector.model.events import EventBatch
from collector.model.ops import Frame, Kind, Op, Shape
from collector.model.recording import CoreSpec, Recording, Step

_FRAME = re.compile(r"(.*?)\((-?\d{1,9})\): (.*)", re.DOTALL)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_STEP_NUMBER = re.compile(r"[0-9]{1,18}")
_DTYPES = {"double": "float64", "float": "float32", "c10::Half": "float16", "signed char": "int8"}
_MAX_SHAPES = 64


def attribute(trace: Trace) -> Recording:
    """The trace as a recording with no worker's name. Without step markers it is one step, numbered 0."""
    return _Attribution(trace).recording()


class _Attribution:
    """Arrays have an entry for each row of the trace, and `_rows` are those that are timed ops."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._names = list(trace.names)
        self._role, self._name, self._link = np.asarray(trace.role), np.asarray(trace.name), np.asarray(trace.link)
        self._start, self._duration = np.asarray(trace.start_ns), np.asarray(trace.duration_ns)
        self._rows = np.flatnonzero((self._role <= Role.TRANSFER) & (self._duration >= 0))
        self._nesting = Nesting(trace)
        self._site, self._costed = np.asarray(self._nesting.site), np.asarray(self._nesting.costed)
        self._issued = self._start.copy()  # for a device op, when it was launched
        self._flow = np.zeros(len(trace), np.int32)
        self._flops, self._nbytes = np.zeros(len(trace), np.int64), np.array(trace.nbytes)
        self._inputs: dict[int, Inputs] = {}  # by site
        self._follow_launches()
        self._hand_out_costs()

    def recording(self) -> Recording:
        rows, trace = self._rows, self._trace
        if not len(rows):
            return Recording(steps=self._marked_steps())
        ops = self._ops()
        op_ids = np.array([op.id for op in ops], np.uint64)
        steps = self._marked_steps()
        if steps:
            step = step_at(steps, self._issued[rows])
        else:
            steps = marked_steps([(int(self._start[rows].min()), int((self._start + self._duration)[rows].max()), 0)])
            step = np.zeros(len(rows), np.intp)
        memory, threads = MemoryUse(trace, np.asarray(self._nesting.holder)), list(trace.threads)
        batches, cores = [], {}
        for step_id, gpu, members in by_step_and_core(steps, step, np.asarray(trace.device)[rows], self._start[rows]):
            some = rows[members]
            cores[gpu] = CoreSpec(trace.device_name(gpu), trace.gpu_names.get(gpu, ""))
            lanes = np.asarray(trace.thread)[some].tolist()
            lane_names = {lane: f"{'thread' if gpu == HOST else 'stream'} {threads[lane]}" for lane in set(lanes)}
            moment = self._start[some] + self._duration[some] if gpu == HOST else self._issued[some]
            columns: dict[str, Any] = {
                "lane": [lane_names[lane] for lane in lanes],
                "self_ns": np.asarray(self._nesting.self_ns)[some],
                "flow": self._flow[some],
                "flops": self._flops[some],
                "bytes_accessed": self._nbytes[some],
                **memory.columns(some, gpu, moment),
            }
            ids = op_ids[self._site[some]]
            batches.append(
                EventBatch.of(cores[gpu].device, step_id, ids, self._start[some], self._duration[some], **columns)
            )
        distinct: dict[int, Op] = {}
        for op in ops:
            distinct[op.id] = op.merge(distinct.get(op.id, op))
        return Recording(ops=list(distinct.values()), cores=list(cores.values()), events=batches, steps=steps)

    def _follow_launches(self) -> None:
        """Give each device op its launch's place, time and cost, and a flow that the two share."""
        rows = self._rows
        on_device = rows[self._role[rows] >= Role.KERNEL]
        launches = rows[(self._role[rows] == Role.RUNTIME_CALL) & (self._link[rows] >= 0)]
        launches = launches[np.argsort(self._link[launches], kind="stable")]
        place = np.full(len(on_device), -1)
        launcher = np.full(len(on_device), -1)
        if len(launches):
            found = np.minimum(np.searchsorted(self._link[launches], self._link[on_device]), len(launches) - 1)
            matched = self._link[launches[found]] == self._link[on_device]
            launched, launch = on_device[matched], launches[found[matched]]
            self._issued[launched], self._costed[launched] = self._start[launch], self._costed[launch]
            self._flow[launched] = self._flow[launch] = found[matched] + 1
            place[matched] = self._site[launch]
            launcher[matched] = np.asarray(self._nesting.holder)[launch]
        kinds = self._device_kinds(on_device, launcher)
        # One number for the launch's site, the name and the kind, so that only distinct ones are looked at.
        keys = ((place + 1) * len(self._names) + self._name[on_device]) * len(Kind) + kinds
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        sites, launch_sites, numbers = self._nesting.sites, list(self._nesting.sites), []
        for first in firsts.tolist():
            launch_site = place[first]
            scope, stack = launch_sites[launch_site][:2] if launch_site >= 0 else (0, 0)
            site = scope, stack, self._trace.name[on_device[first]], Kind(kinds[first])
            numbers.append(sites.setdefault(site, len(sites)))
        self._site[on_device] = np.array(numbers, np.int32)[inverse]

    def _device_kinds(self, rows: NDArray[np.intp], launcher: NDArray[np.int64]) -> NDArray[np.int64]:
        """What the trace states counts first, then the op that launched a kernel (a row, or -1), then its name."""
        names, name_of_row = np.unique(self._name[rows], return_inverse=True)
        by_name = np.array([kind_of(Role.KERNEL, self._names[name]) for name in names.tolist()], np.int64)
        kinds = by_name[name_of_row]

        is_collective_op = np.array([launches_collectives(name) for name in self._names], bool)
        kinds[(launcher >= 0) & is_collective_op[self._name[launcher]]] = Kind.COLLECTIVE
        kinds[self._role[rows] == Role.TRANSFER] = Kind.COPY

        stated = np.full(len(self._trace), -1, np.int8)
        stated[list(self._trace.stated_kinds)] = list(self._trace.stated_kinds.values())
        return np.where(stated[rows] >= 0, stated[rows], kinds)

    def _hand_out_costs(self) -> None:
        """Put each cost where the time is, so that rates mean something and nothing counts twice.

        That is on the op's kernels, in proportion to their durations. With none it is on the op itself, or on the
        backend inside it with the most self time, such as `aten::mkldnn_convolution`.
        """
        if not self._nesting.costs:
            return
        rows = self._rows[self._costed[self._rows] >= 0]
        backend = np.array([does_the_work(name) for name in self._names])
        kinds = np.array([kind for *_, kind in self._nesting.sites])
        is_kernel = (self._role[rows] == Role.KERNEL) & (kinds[self._site[rows]] == Kind.COMPUTE)
        rows = rows[is_kernel | ((self._role[rows] == Role.OPERATOR) & backend[self._name[rows]])]
        inside = defaultdict(list)
        for row, costed in zip(rows.tolist(), self._costed[rows].tolist(), strict=True):
            inside[costed].append(row)
        self_ns, role = self._nesting.self_ns, self._trace.role
        for costed, cost in self._nesting.costs.items():
            workers = [row for row in inside[costed] if role[row] == Role.KERNEL]
            workers = workers or [max(inside[costed], key=self_ns.__getitem__)]
            flops, nbytes, time_left = *cost, sum(self_ns[row] + 1 for row in workers)
            for row in workers:
                share = self_ns[row] + 1  # never 0
                own_flops, own_bytes = flops * share // time_left, nbytes * share // time_left
                self._flops[row], self._nbytes[row] = own_flops, own_bytes
                flops, nbytes, time_left = flops - own_flops, nbytes - own_bytes, time_left - share
                if role[row] == Role.KERNEL and (inputs := self._trace.inputs[costed]):
                    self._inputs.setdefault(self._nesting.site[row], inputs)

    def _ops(self) -> list[Op]:
        """One for each site, with the shapes of its first event."""
        _, firsts = np.unique(self._site[self._rows], return_index=True)
        paths, ops = self._nesting.paths, []
        stacks: dict[int, tuple[Frame, ...]] = {}
        for (site, number), row in zip(self._nesting.sites.items(), self._rows[firsts].tolist(), strict=True):
            scope, stack, name_number, kind = site
            if stack not in stacks:
                stacks[stack] = tuple(map(_frame, paths.names(stack)))
            name, inputs = self._names[name_number], self._inputs.get(number) or self._trace.inputs[row]
            shapes, dtype = (_shapes(inputs), _dtype(inputs)) if inputs else ((), "")
            ops.append(Op(name, name, paths.names(scope), stacks[stack], kind=kind, input_shapes=shapes, dtype=dtype))
        return ops

    def _marked_steps(self) -> list[Step]:
        rows: NDArray[np.intp] = np.flatnonzero((self._role == Role.STEP) & (self._duration >= 0))
        markers = []
        for position, row in enumerate(rows.tolist()):
            number = _STEP_NUMBER.match(self._names[self._trace.name[row]], len(STEP_PREFIX))
            start_ns = self._trace.start_ns[row]
            markers.append((start_ns, start_ns + self._trace.duration_ns[row], int(number[0]) if number else position))
        return marked_steps(markers)


@lru_cache(maxsize=8192)
def _frame(name: str) -> Frame:
    """Kineto writes `file(line): function`, with the line of the `def`. Addresses differ between workers."""
    name = _ADDRESS.sub("", name)
    if parts := _FRAME.fullmatch(name):
        line = max(int(parts[2]), 0)
        return Frame(parts[1], line, parts[3], line)
    return Frame("", 0, name)


def _shapes(inputs: Inputs) -> tuple[Shape, ...]:
    """Of the arguments that are single tensors with at least one dimension."""
    return tuple(
        Shape(slot, tuple(dims))
        for slot, dims in enumerate(inputs.dims[:_MAX_SHAPES])
        if isinstance(dims, list | tuple)
        and 0 < len(dims) <= _MAX_SHAPES
        and all(type(size) is int and -1 <= size < 2**63 for size in dims)
    )


def _dtype(inputs: Inputs) -> str:
    """The first argument's element type, if it is one that accelerators state a peak rate for."""
    name = str(inputs.types[0]) if inputs.types else ""
    return name[5:].lower() if name.startswith(("c10::BFloat", "c10::Float")) else _DTYPES.get(name, "")
