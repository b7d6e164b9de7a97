"""What a question needs of a run. A daemon loads no more than that, and a cluster gathers no more."""

from enum import Flag


class Tier(Flag):
    """Every profile has the run's ops, its workers with their step counts, and the sum of their totals.

    The collectors of a cluster send these numbers to each other, so a member keeps its number.
    """

    SUMS = 0
    """Nothing beyond that. A cluster may add the totals up, and give them to any one of their workers."""
    CORES = 1
    """The totals of each worker and device. Those of old steps may still come from the op history, as one worker."""
    STEPS = 2
    """`Profile.steps`: a row for each worker and step, or for each window of old steps."""
    OP_HISTORY = 4
    """`Profile.op_history`: each op's totals over all workers, by step or by window of old steps."""
    EVENTS = 8
    """`Profile.events`: the single events of the retained steps."""
    STACKS = 16
    """`Profile.stack_history`: the stack samples of each worker, by window of steps."""

    BY_WORKER = 32
    """As CORES, but never from the op history: the totals rather cover fewer steps than mix the workers."""
    INSIDE = 64
    """A window of old steps that reaches past the selected range is left out, where it would count as a whole."""
    SHAPES = 128
    """An op that has run with several input shapes gets those of the selection, from its retained events."""
    NO_OPS = 256
    """The answer has no op figures, so a range of steps needs no events, and covers all steps that have a row."""

    HISTORY = STEPS | OP_HISTORY
    STORED = STEPS | OP_HISTORY | EVENTS | STACKS
    """The tiers that a daemon keeps on disk."""
    ALL = CORES | STORED
