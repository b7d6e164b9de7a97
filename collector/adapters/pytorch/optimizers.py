"""Which calls of `Optimizer.step` end a step of the run."""

import functools
import sys
import weakref
from collections import Counter
from types import FrameType
from typing import Any

from torch.optim import Optimizer

PATIENCE = 8  # how often another optimizer may step in a row before it takes the lead

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


class LeadOptimizer:
    """The first optimizer that steps leads: each of its calls ends a step, and those of the others lie within one.

    One that was made since the lead's last call takes over at once, as in a sweep or a round of federated learning.
    Only counts decide, never time or garbage collection, so that all ranks number their steps alike.
    """

    def __init__(self) -> None:
        self._lead: weakref.ref[Optimizer] | None = None
        self._others: Counter[weakref.ref[Optimizer]] = Counter()  # their calls since the lead's last
        self._newcomers = _new_optimizers()

    def ends_step(self, optimizer: Optimizer) -> bool:
        """Call from a hook at the end of `optimizer.step`."""
        if _inside_another_step():
            return False
        if self._lead is None or self._lead() is not optimizer:
            caller = weakref.ref(optimizer)
            self._others[caller] += 1
            if self._lead is not None and self._others[caller] <= PATIENCE and optimizer not in self._newcomers:
                return False
            self._lead = caller
        self._others.clear()
        self._newcomers.clear()
        return True


@functools.cache
def _new_optimizers() -> weakref.WeakSet[Optimizer]:
    """A set to which every optimizer is added as it is made, from now on."""
    made: weakref.WeakSet[Optimizer] = weakref.WeakSet()
    construct = Optimizer.__init__

    @functools.wraps(construct)
    def construct_and_note(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        made.add(self)

    Optimizer.__init__ = construct_and_note
    return made


def _inside_another_step() -> bool:
    """Wrappers such as ZeRO's call another optimizer's `step`, and a subclass may call that of its base."""
    steps = 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        steps += frame.f_code is _STEP_WRAPPER
        frame = frame.f_back
    return steps > 1
