"""The selected workers among all, for the charts that compare them with the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from collector.analysis.diagnosis.steps.arrays import Mask
from collector.analysis.diagnosis.steps.peers import Peers
from collector.analysis.diagnosis.steps.table import StepTable
from collector.model.profile import Profile
from collector.model.selection import matching

PEERS = ("same-stage", "other-stages")
"""With whom the selected workers are compared. An address has room for only some workers of a large stage."""


@dataclass(frozen=True)
class SelectedRows:
    """A table of all workers' steps. `mask` says which of its rows are selected."""

    table: StepTable
    mask: Mask

    @classmethod
    def of(cls, profile: Profile, patterns: Sequence[str]) -> "SelectedRows":
        """A worker with no step in a range is not in the profile. The other panels refuse one that the run lacks."""
        table = StepTable.of(profile)
        names = matching(table.workers, patterns, "worker", must_match=False)
        return cls(table, np.array([name in names for name in table.workers], bool))

    def workers(self) -> list[str]:
        return [name for name, selected in zip(self.table.workers, self.mask, strict=True) if selected]


def peers_among(peers: Peers, selected: Mask, which: str) -> Mask:
    """`which` is one of `PEERS`. Where the selection holds whole stages, it is always the other stages."""
    in_same_stage = np.zeros_like(selected)
    for members in peers.sets:
        in_same_stage[members] = selected[members].any()
    others = in_same_stage & ~selected
    return others if which == "same-stage" and others.any() else ~in_same_stage
