"""Finds the times that cannot be true, so that each costs one event and not the whole answer.

Also words the warnings on the events that a reader does not count.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from collector.wire.limits import MAX_DURATION_NS

Times = NDArray[np.int64]

LATEST_NS = 2**62  # so that a start plus a duration fits 64 bits
_GAP_NS = 3600 * 10**9  # no recording is silent for an hour
_OTHER_CLOCK_NS = 10**9  # a device's clock that is off by less than this is the host's, with some skew
_BRIEF_OVERLAP_NS = 10**6


def is_possible(start_ns: int, duration_ns: int) -> bool:
    return 0 <= start_ns < LATEST_NS and 0 <= duration_ns < MAX_DURATION_NS


def lost_warnings(count: int) -> list[str]:
    if not count:
        return []
    return [f"skipped {count:,} event{'s' * (count > 1)} whose timing is lost or impossible"]


def left_out_warnings(by_category: Counter[str]) -> list[str]:
    """Nothing with a duration is dropped in silence."""
    if not by_category.total():
        return []
    listed = [f"{count:,} of {category!r:.60}" for category, count in by_category.most_common(10)]
    if len(by_category) > len(listed):
        listed.append(f"those of {len(by_category) - len(listed)} more categories")
    total = by_category.total()
    return [f"left out {total:,} event{'s' * (total > 1)} that cannot be counted as ops: {', '.join(listed)}"]


def find_strays(start_ns: Times, duration_ns: Times) -> NDArray[np.bool_]:
    """Which events of one clock start or end, almost alone, over an hour away from all the others."""
    if len(start_ns) < 2:
        return np.zeros(len(start_ns), bool)
    end_ns = start_ns + duration_ns
    if int(end_ns.max()) - int(start_ns.min()) <= _GAP_NS:
        return np.zeros(len(start_ns), bool)

    moments = np.sort(np.concatenate([start_ns, end_ns]))
    after_gap = np.flatnonzero(moments[1:] > moments[:-1] + _GAP_NS) + 1
    cluster_starts = moments[np.r_[0, after_gap]]
    sizes = np.diff(np.r_[0, after_gap, len(moments)])
    is_small = (sizes <= max(2, len(moments) // 100)) & (sizes < sizes.max())

    def is_stray(times_ns: Times) -> NDArray[np.bool_]:
        return np.take(is_small, np.searchsorted(cluster_starts, times_ns, side="right") - 1)

    return np.logical_or(is_stray(start_ns), is_stray(end_ns))


def clock_shift(device_start_ns: Times, host_start_ns: int, host_end_ns: int) -> int:
    """What to add to a device's times so that it begins with the host. It is 0 unless its clock has another origin.

    A device may run far behind the host that feeds it, but never ahead.
    """
    first_ns, last_ns = int(device_start_ns.min()), int(device_start_ns.max())
    if last_ns < host_start_ns - _OTHER_CLOCK_NS or first_ns > host_end_ns + _GAP_NS:
        return host_start_ns - first_ns
    return 0


def other_clock_warning(device: str) -> str:
    return (
        f"the clock of {device} has another origin than the host's, so its events were moved there; "
        "their durations are as recorded"
    )


def find_early(start_ns: Times, launch_ns: Times) -> NDArray[np.bool_]:
    """Which kernels of one device start long before their launch, while most do not."""
    delay_ns = start_ns - launch_ns
    usual_ns = min(int(np.sort(delay_ns)[len(delay_ns) // 2]), 0) if len(delay_ns) else 0
    return delay_ns < usual_ns - _OTHER_CLOCK_NS


def overrun_warnings(kernels: Sequence[str]) -> list[str]:
    if not kernels:
        return []
    others = f" and {len(kernels) - 1} more" if len(kernels) > 1 else ""
    return [
        f"the duration of kernel {kernels[0]!r:.80}{others} overruns later kernels of the same stream, "
        "so it was cut where the next begins"
    ]


def cut_overruns(start_ns: Times, duration_ns: Times, launch: Times) -> Times:
    """The durations of one stream's kernels, which come in order of their starts, with the impossible ones cut.

    A stream runs one launch after another. So a kernel that outlasts the whole of the next launch's kernel, by more
    than a millisecond and by most of its own duration, had ended when that one began. The kernels of one launch, such
    as a graph's, may run side by side.
    """
    firsts = np.flatnonzero(launch[1:] != launch[:-1]) + 1  # of each launch but the first
    following = np.searchsorted(firsts, np.arange(len(start_ns)), side="right")
    kernels = np.flatnonzero(following < len(firsts))
    successors = firsts[following[kernels]]

    end_ns = start_ns + duration_ns
    overrun_ns = end_ns[kernels] - end_ns[successors]
    impossible = overrun_ns > np.maximum(_BRIEF_OVERLAP_NS, duration_ns[kernels] // 2)
    kernels, successors = kernels[impossible], successors[impossible]

    durations = duration_ns.copy()
    durations[kernels] = start_ns[successors] - start_ns[kernels]
    return durations
