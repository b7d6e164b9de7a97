"""Each group's collective counters, from the entries of torch's flight recorders.

The recorders' own `pg_status` will not do: it counts sends and receives too, which differ between a group's members.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from collector.model.watching.pulses import GroupProgress
from collector.model.watching.worker_info import ProcessGroup

Entry = Mapping[str, Any]

_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")  # as in "nccl:recv 1<-0", with ranks within the group


def progress_by_group(groups: Sequence[ProcessGroup], recorders: Sequence[Sequence[Entry]]) -> dict[str, GroupProgress]:
    """A recorder keeps its latest entries, oldest first. A group that may have dropped out of them is left out."""
    entries_of = defaultdict(list)
    for entries in recorders:
        for entry in entries:
            entries_of[entry["process_group"][0]].append(entry)

    oldest = [entries[0] for entries in recorders if entries]
    has_all = bool(oldest) and all(entry["record_id"] == 0 for entry in oldest)
    return {
        group.name: _progress(group, entries_of[group.name]) for group in groups if has_all or entries_of[group.name]
    }


def _progress(group: ProcessGroup, entries: Sequence[Entry]) -> GroupProgress:
    enqueued = max((entry["collective_seq_id"] for entry in entries), default=0)
    unfinished = [entry for entry in entries if not entry["retired"] and entry["state"] != "completed"]
    if not unfinished:
        return GroupProgress(group.name, enqueued, enqueued)

    collectives = [entry for entry in unfinished if not entry["is_p2p"]]
    completed = collectives[0]["collective_seq_id"] - 1 if collectives else enqueued
    pending = unfinished[0]["profiling_name"].partition(":")[2]
    transfer = _TRANSFER.match(pending)
    if transfer is None:
        return GroupProgress(group.name, enqueued, completed, pending)
    peer = int(transfer[2])
    return GroupProgress(group.name, enqueued, completed, transfer[1], group.ranks[peer : peer + 1])
