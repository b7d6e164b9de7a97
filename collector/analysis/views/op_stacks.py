"""The code view's figures by stack and worker: what a pprof profile holds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.analysis.views.code import stacks
from collector.analysis.views.figures import OpFigures, op_figures
from collector.model.errors import InputError
from collector.model.ops import Frame
from collector.model.profile import Profile, Worker
from collector.model.totals import contains, merge_totals

_Sample = tuple[tuple[Frame, ...], str, Sequence[int]]  # a stack, a worker, and a value for each of _MEASURED
_Table = NDArray[np.float64]  # a row for each op

NO_STACK_FRAME = "(no Python stack)"

_MEASURED = ("self_ns", "requested_bytes", "flops")


class _Placed(NamedTuple):
    op: OpFigures
    stack: tuple[Frame, ...]


def stack_samples(profile: Profile) -> tuple[Iterator[_Sample], list[str]]:
    """Samples of (stack, worker, [microseconds, requested bytes, flops]) for a step, and notes for the user.

    The op's type is the innermost frame. Ops without a stack hang under `NO_STACK_FRAME`, so the samples hold all the
    time; but where no op has one, scopes stand in for stacks.
    """
    ops = op_figures(profile)
    if not ops:
        causes = profile.notes or ["only profiled steps have any"]
        raise InputError("; ".join(["the selection has no ops for a pprof profile", *causes]))

    notes = []
    placed = [
        _Placed(one, _marked_as_gradient(stack) if is_gradient else stack) for one, stack, is_gradient in stacks(ops)
    ]
    if not placed:
        notes.append("No op has a Python stack, so scopes stand in for stacks.")
        placed = [_Placed(one, _scopes_as_frames(one)) for one in ops]

    with_stack = {one.ids for one, _ in placed}
    without_stack = [one for one in ops if one.ids not in with_stack]
    placed += [_Placed(one, (_named_frame(NO_STACK_FRAME),)) for one in without_stack]
    if micros := sum(one.figures.exec_micros for one in without_stack):
        share = micros / sum(one.figures.exec_micros for one in ops)
        notes.append(f"{share:.1%} of the time is in ops without a Python stack, under the frame {NO_STACK_FRAME}.")

    with_types = [_Placed(one, (*stack, _named_frame(one.op.type_or_name))) for one, stack in placed]
    return _by_worker(profile, with_types), notes


def _named_frame(name: str) -> Frame:
    return Frame(file="", line=0, function=name)


def _marked_as_gradient(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return tuple(frame._replace(function=f"{frame.function} (gradient)") for frame in stack)


def _scopes_as_frames(one: OpFigures) -> tuple[Frame, ...]:
    return tuple(_named_frame(scope) for scope in one.op.segments[:-1])


def _by_worker(profile: Profile, placed: Sequence[_Placed]) -> Iterator[_Sample]:
    """Shares out each op's figures by what each worker measured. Rounding the running sum keeps the totals exact."""
    ops = [one for one, _ in placed]
    op_ids = np.array([one.ids[0] for one in ops], np.uint64)
    figures = np.array(
        [(one.figures.exec_micros, one.figures.requested_bytes, one.figures.float_ops) for one in ops], float
    )
    workers = sorted(profile.workers.items())

    all_executions = np.zeros((len(ops), 1))
    all_measured = np.zeros_like(figures)
    for _, worker in workers:
        executions, measured = _executions_and_measured(worker, op_ids)
        all_executions += executions
        all_measured += measured
    # Where only the op's definition has a figure, executions decide the shares.
    was_measured = all_measured > 0
    whole_weight = np.where(was_measured, all_measured, all_executions)

    weight_so_far = np.zeros_like(figures)
    given = np.zeros_like(figures)
    for name, worker in workers:
        executions, measured = _executions_and_measured(worker, op_ids)
        weight_so_far += np.where(was_measured, measured, executions)
        share_so_far = np.divide(weight_so_far, whole_weight, out=np.zeros_like(figures), where=whole_weight > 0)
        due = np.rint(figures * share_so_far)
        yield from _samples(placed, name, due - given)
        given = due
    yield from _samples(placed, "", figures - given)  # the flops of a graph's ops that never ran


def _samples(placed: Sequence[_Placed], worker: str, values: _Table) -> Iterator[_Sample]:
    for row in np.flatnonzero(values.any(axis=1)).tolist():
        yield placed[row].stack, worker, [int(value) for value in values[row].tolist()]


def _executions_and_measured(worker: Worker, op_ids: NDArray[np.uint64]) -> tuple[_Table, _Table]:
    """A worker's sums for these ops: one column of executions, and a column for each of _MEASURED."""
    totals = merge_totals(worker.totals.values())
    ran = contains(totals.op_ids, op_ids)
    rows = np.searchsorted(totals.op_ids, op_ids[ran])
    executions = np.zeros((len(op_ids), 1))
    executions[ran, 0] = totals["count"][rows]
    measured = np.zeros((len(op_ids), len(_MEASURED)))
    for column, name in enumerate(_MEASURED):
        measured[ran, column] = totals[name][rows]
    return executions, measured
