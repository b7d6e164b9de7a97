"""Where a thread was while it ran plain Python, so that a device's idle time can be put down to a line."""

from collections.abc import Callable

import numpy as np

from collector.formats.kineto.nesting import Nesting
from collector.formats.kineto.trace import Role, Trace
from collector.model.tracing.intervals import NONE, Innermost, Rows

_SHORTEST_PAUSE_NS = 20_000  # between two ops; the line of a shorter pause is taken to be that of the next op


def python_lines(trace: Trace, nesting: Nesting, line_of_stack: Callable[[int], str]) -> dict[int, str]:
    """By the row of an op that follows a pause: the line in which its thread spent the most of that pause."""
    role, thread, stack = np.asarray(trace.role), np.asarray(trace.thread), np.asarray(nesting.stack)
    start_ns = np.asarray(trace.start_ns)
    end_ns = start_ns + np.asarray(trace.duration_ns)
    is_frame = stack > 0
    is_op = np.isin(role, (Role.OPERATOR, Role.RUNTIME_CALL)) & (end_ns >= start_ns)

    lines: dict[int, str] = {}
    for own in np.unique(thread[is_frame]).tolist():
        frames = np.flatnonzero(is_frame & (thread == own))
        ops = np.flatnonzero(is_op & (thread == own))
        ops = ops[np.lexsort((-end_ns[ops], start_ns[ops]))]
        pause_start_ns = np.maximum.accumulate(np.r_[start_ns[frames].min(), end_ns[ops]])[:-1]
        is_long = start_ns[ops] - pause_start_ns >= _SHORTEST_PAUSE_NS
        ops, pause_start_ns = ops[is_long], pause_start_ns[is_long]

        pieces = Innermost(frames, start_ns[frames], end_ns[frames]).cut(pause_start_ns, start_ns[ops])
        in_frame = pieces.row != NONE
        stacks, stack_of_piece = np.unique(stack[pieces.row[in_frame]], return_inverse=True)
        texts, line_of = np.unique([line_of_stack(one) for one in stacks.tolist()], return_inverse=True)
        longest = _heaviest(pieces.interval[in_frame], line_of[stack_of_piece], pieces.length_ns[in_frame])
        lines.update({int(ops[pause]): str(texts[line]) for pause, line in longest.items()})
    return lines


def _heaviest(group: Rows, member: Rows, weight: np.ndarray) -> dict[int, int]:
    """For each group, the member whose weights have the largest sum."""
    members = int(member.max(initial=0)) + 1
    pairs, pair = np.unique(group * members + member, return_inverse=True)
    by_weight = pairs[np.argsort(np.bincount(pair, weight), kind="stable")]
    return dict(divmod(one, members) for one in by_weight.tolist())
