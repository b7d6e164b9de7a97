"""Each op's figures as tfprof reports them, worked out from totals so that the cost does not grow with the steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from collector.model.profile import Core, Profile
from collector.model.recording import is_accelerator
from collector.model.tfprof.rules import tfprof_ops
from collector.model.tracing.ops import Op
from collector.model.tracing.totals import Totals, merge_totals


class Figures(NamedTuple):
    """Named as the fields of tfprof's `GraphNodeProto`."""

    definition_count: int = 0
    run_count: int = 0
    exec_micros: int = 0
    accelerator_exec_micros: int = 0
    cpu_exec_micros: int = 0
    requested_bytes: int = 0
    peak_bytes: int = 0
    residual_bytes: int = 0
    output_bytes: int = 0
    parameters: int = 0
    float_ops: int = 0


FIELDS = Figures._fields
ZERO = Figures()
DEFINED = Figures(definition_count=1)


def add_up(parts: Sequence[Figures]) -> Figures:
    """Sums each figure over the parts, of which there is at least one."""
    if len(parts) == 1:
        return parts[0]
    columns = zip(*parts, strict=True)
    return Figures._make(map(sum, columns))


class OpFigures(NamedTuple):
    """One op, or several of one name that a view does not tell apart. `op` describes the first."""

    name: str
    op: Op
    ids: tuple[int, ...]
    types: frozenset[str]  # all that `account_type_regexes` can select it by
    devices: frozenset[str]
    figures: Figures
    steps: int = 0  # in how many it ran


class _Sums(NamedTuple):
    """Of one op on one side: the hosts or the accelerators."""

    runs: int = 0
    micros: int = 0
    self_ns: int = 0
    flops: int = 0
    requested_bytes: int = 0
    peak_bytes: int = 0
    residual_bytes: int = 0
    output_bytes: int = 0

    @property
    def time_us(self) -> int:
        """The microseconds that TensorFlow stated, or else the self time, rounded."""
        return self.micros or (self.self_ns + 500) // 1000


_IDLE = _Sums()
_COLUMNS_OF_SUMS = ("count", *_Sums._fields[1:])  # in `Totals`, where the runs are called count
_MAX_RANK = 254  # TensorFlow's; the product of a longer list could take very long


def op_figures(profile: Profile, step: Profile | None = None) -> list[OpFigures]:
    """In name order: each op's sums over all cores, divided by the number of steps in which it ran.

    With `step`, a selection of one step of the profile, the figures are that step's.
    """
    host_devices = _devices(profile, accelerator=False)
    accelerator_devices = _devices(profile, accelerator=True)
    measured = profile if step is None else step
    host_sums = _sums(measured, accelerator=False)
    accelerator_sums = _sums(measured, accelerator=True)
    steps_by_op = _steps_ran(measured)

    found = []
    for op_id, op in tfprof_ops(profile, {*host_devices, *accelerator_devices}).items():
        devices = frozenset(host_devices.get(op_id) or accelerator_devices.get(op_id) or ())
        steps = steps_by_op.get(op_id, 0)
        if devices:
            figures = _average(op, host_sums.get(op_id, _IDLE), accelerator_sums.get(op_id, _IDLE), steps or 1)
        else:  # with nothing measured, tfprof reports what one execution would cost
            figures = Figures(definition_count=1, parameters=_parameters(op), float_ops=op.flops)
        types = devices | {op.type, *op.extra_types}
        found.append(OpFigures(op.path, op, (op_id,), types, devices, figures, steps))
    return sorted(found, key=lambda one: (one.name, one.ids))


def joined(ops: Iterable[OpFigures], key: Callable[[OpFigures], Hashable] = lambda one: one.name) -> list[OpFigures]:
    """Makes one of all the ops that have the same key. Outside TensorFlow a name recurs, once for each stack."""
    groups = defaultdict(list)
    for one in ops:
        groups[key(one)].append(one)
    return [group[0] if len(group) == 1 else _join(group) for group in groups.values()]


def _join(group: Sequence[OpFigures]) -> OpFigures:
    return group[0]._replace(
        ids=tuple(op_id for one in group for op_id in one.ids),
        types=frozenset().union(*(one.types for one in group)),
        devices=frozenset().union(*(one.devices for one in group)),
        figures=add_up([one.figures for one in group])._replace(definition_count=1),
    )


def _average(op: Op, host: _Sums, accelerator: _Sums, steps: int) -> Figures:
    # An op with both sides launched its own kernels, and they are not further runs of it.
    runs = (host.runs or accelerator.runs) // steps
    measured_flops = (host.flops + accelerator.flops) // steps
    return Figures(
        definition_count=1,
        run_count=runs,
        exec_micros=(host.time_us + accelerator.time_us) // steps,
        accelerator_exec_micros=accelerator.time_us // steps,
        cpu_exec_micros=host.time_us // steps,
        requested_bytes=(host.requested_bytes + accelerator.requested_bytes) // steps,
        peak_bytes=(host.peak_bytes + accelerator.peak_bytes) // steps,
        residual_bytes=(host.residual_bytes + accelerator.residual_bytes) // steps,
        output_bytes=(host.output_bytes + accelerator.output_bytes) // steps,
        parameters=_parameters(op),
        float_ops=measured_flops or op.flops * runs,
    )


def _parameters(op: Op) -> int:
    """The elements of a variable. A negative size in its shape stands for an unknown one."""
    is_known = 0 < len(op.shape) <= _MAX_RANK and min(op.shape) >= 0
    return math.prod(op.shape) if is_known else 0


def _cores(profile: Profile, *, accelerator: bool) -> list[Core]:
    return [core for core in profile.cores() if is_accelerator(core.device) == accelerator]


def _sums(profile: Profile, *, accelerator: bool) -> dict[int, _Sums]:
    totals = merge_totals(core.totals for core in _cores(profile, accelerator=accelerator))
    columns = [map(int, totals[name].tolist()) for name in _COLUMNS_OF_SUMS]
    rows = map(_Sums, *columns)
    return dict(zip(totals.op_ids.tolist(), rows, strict=True))


def _devices(profile: Profile, *, accelerator: bool) -> dict[int, list[str]]:
    """Where each op ran, in lower case as tfprof has it."""
    ids_by_device = defaultdict(list)
    for core in _cores(profile, accelerator=accelerator):
        ids_by_device[core.device.lower()].append(core.totals.op_ids)
    devices = defaultdict(list)
    for device, ids in ids_by_device.items():
        for op_id in np.unique(np.concatenate(ids)).tolist():
            devices[op_id].append(device)
    return devices


def _steps_ran(profile: Profile) -> dict[int, int]:
    """Cores take the same steps side by side, so an op's steps are those of the core that ran it in the most."""
    parts = [core.totals for core in profile.cores()]
    op_ids = merge_totals(Totals(part.op_ids) for part in parts).op_ids
    steps = np.zeros(len(op_ids), np.int64)
    for part in parts:
        ran_every_op = len(part) == len(op_ids)
        rows = slice(None) if ran_every_op else np.searchsorted(op_ids, part.op_ids)
        steps[rows] = np.maximum(steps[rows], part["steps"])
    return dict(zip(op_ids.tolist(), steps.tolist(), strict=True))
