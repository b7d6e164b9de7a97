"""The code view's figures by stack and worker: what a pprof profile holds."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from collector.analysis.views.code import stacks
from collector.analysis.views.figures import OpFigures, op_figures
from collector.model.errors import InputError
from collector.model.ops import Frame
from collector.model.profile import Profile, Worker
from collector.model.totals import contains, merge_totals

_SUMS = ("count", "self_ns", "requested_bytes", "flops")
_Placed = list[tuple[OpFigures, tuple[Frame, ...]]]


def stack_samples(profile: Profile) -> tuple[Iterator[tuple[tuple[Frame, ...], str, Sequence[int]]], list[str]]:
    """Samples of (stack, worker, [microseconds, requested bytes, flops]) for a step, and notes for the user.

    The op's type is the innermost frame. The samples sum to the code view's totals, so ops without a stack are left
    out; but where no op has one, scopes stand in for stacks.
    """
    ops = op_figures(profile)
    if not ops:
        causes = profile.notes or ["only profiled steps have any"]
        raise InputError("; ".join(["the selection has no ops for a pprof profile", *causes]))
    notes = []
    placed = [
        (one, tuple(frame._replace(function=f"{frame.function} (gradient)") for frame in stack) if gradient else stack)
        for one, stack, gradient in stacks(ops)
    ]
    if not placed:
        notes.append("No op has a Python stack, so scopes stand in for stacks.")
        placed = [(one, tuple(Frame("", 0, segment) for segment in one.op.segments[:-1])) for one in ops]
    whole = sum(one.figures.exec_micros for one in ops)
    if missing := whole - sum(one.figures.exec_micros for one, _ in placed):
        notes.append(f"{missing / whole:.1%} of the time is in ops without a Python stack, which are left out.")
    placed = [(one, (*stack, Frame("", 0, one.op.type_or_name))) for one, stack in placed]
    return _by_worker(profile, placed), notes


def _by_worker(profile: Profile, placed: _Placed) -> Iterator[tuple[tuple[Frame, ...], str, Sequence[int]]]:
    """Shares out each op's figures by what each worker measured. Rounding the running sum keeps the totals exact."""
    op_ids = np.array([one.ids[0] for one, _ in placed], np.uint64)
    figures = np.array(
        [(one.figures.exec_micros, one.figures.requested_bytes, one.figures.float_ops) for one, _ in placed], float
    )
    workers = sorted(profile.workers.items())
    measured = sum((_sums(worker, op_ids) for _, worker in workers), np.zeros((len(op_ids), len(_SUMS))))

    def weights(sums: NDArray[np.float64]) -> NDArray[np.float64]:
        # Where only the op's definition has a figure, executions decide the shares.
        return np.where(measured[:, 1:] > 0, sums[:, 1:], sums[:, :1])

    whole = weights(measured)
    so_far, given = np.zeros_like(figures), np.zeros_like(figures)

    def samples(name: str, shares: NDArray[np.float64]) -> Iterator[tuple[tuple[Frame, ...], str, Sequence[int]]]:
        for row in np.flatnonzero(shares.any(axis=1)).tolist():
            yield placed[row][1], name, [int(share) for share in shares[row].tolist()]

    for name, worker in workers:
        so_far += weights(_sums(worker, op_ids))
        due = np.rint(figures * np.divide(so_far, whole, out=np.zeros_like(whole), where=whole > 0))
        yield from samples(name, due - given)
        given = due
    yield from samples("", figures - given)  # the flops of a graph's ops that never ran


def _sums(worker: Worker, op_ids: NDArray[np.uint64]) -> NDArray[np.float64]:
    totals = merge_totals(worker.totals.values())
    ran = contains(totals.op_ids, op_ids)
    rows = np.searchsorted(totals.op_ids, op_ids[ran])
    sums = np.zeros((len(op_ids), len(_SUMS)))
    for column, name in enumerate(_SUMS):
        sums[ran, column] = totals[name][rows]
    return sums
