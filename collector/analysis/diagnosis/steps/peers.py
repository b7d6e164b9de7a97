"""Which workers do the same work, going by their process groups."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from collector.analysis.diagnosis.steps.arrays import Places
from collector.model.watching.worker_info import ProcessGroup, WorkerInfo

# Beside our own marks, these are the names that Megatron and torch's device mesh give.
_PIPELINE = re.compile(r" ?\[pipeline\]$|^PIPELINE_MODEL_PARALLEL_GROUP$|^mesh_pp$")
_DATA = re.compile(r" ?\[data\]$|^DATA_PARALLEL_GROUP|^mesh_dp")


@dataclass(frozen=True, slots=True, eq=False)
class Peers:
    """Each worker is in exactly one of `sets`, by its place in a list. In a pipeline the sets are its stages."""

    sets: tuple[Places, ...]
    in_pipeline: bool = False

    def set_of(self, worker: int) -> Places:
        return next(members for members in self.sets if worker in members)


def peers_of(infos: Sequence[WorkerInfo]) -> Peers:
    """Peers share a data-parallel group, or a position in their pipelines. With no such group, all are peers."""
    roles = [_roles(info) for info in infos]
    in_pipeline = any(_is_pipeline(group) for info in infos for group in info.groups)
    holders: dict[Hashable, list[int]] = defaultdict(list)
    for worker, own_roles in enumerate(roles):
        for role in own_roles:
            holders[role].append(worker)

    labels = np.arange(len(infos))
    for workers in holders.values():
        joined = np.isin(labels, labels[workers])
        labels[joined] = labels[joined].min()
    sets = tuple(np.flatnonzero(labels == label) for label in np.unique(labels))
    return Peers(sets, in_pipeline and len(sets) > 1)


def _roles(info: WorkerInfo) -> list[Hashable]:
    """Workers that have a role in common are peers."""
    replicas = [group for group in info.groups if _DATA.search(group.description) and len(group.ranks) > 1]
    roles: list[Hashable] = [("replica", group.ranks[0], group.ranks[-1], len(group.ranks)) for group in replicas]

    # A pipeline may send through a wider group, such as that of all workers, whose order then says nothing.
    pipelines = [group for group in info.groups if _is_pipeline(group) and info.rank in group.ranks]
    pipelines = [group for group in pipelines if not any(set(one.ranks) <= set(group.ranks) for one in replicas)]
    if pipelines:
        longest = max(pipelines, key=lambda group: len(group.ranks))
        roles.append(("stage", longest.ranks.index(info.rank)))
    return roles or ["no role"]


def _is_pipeline(group: ProcessGroup) -> bool:
    return len(group.ranks) > 1 and _PIPELINE.search(group.description) is not None
