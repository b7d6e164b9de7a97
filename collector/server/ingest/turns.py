"""Shares the fold among runs.

The fold takes batches in the journal's order, so a run waits for all that was let in before it. Each run may therefore
have only a little work on its way, and all runs together only a few heavy batches.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from weakref import WeakValueDictionary

from collector.proto.v1.batch_pb2 import Batch

HEAVY_US = 10_000
"""A batch of more work than this would hold up the event loop noticeably."""

_WORK_OF_A_RUN_US = 60_000
_HEAVY_WORK_US = 3 * _WORK_OF_A_RUN_US


def work_us(batch: Batch, size_bytes: int) -> int:
    """Roughly what a batch costs to decode and fold, in microseconds."""
    messages = len(batch.events) + len(batch.steps) + len(batch.step_columns) + len(batch.stack_samples)
    definitions = len(batch.ops) + len(batch.stack_nodes)
    steps_in_columns = sum(len(columns.index) for columns in batch.step_columns)
    return 100 + 10 * messages + 20 * definitions + 3 * steps_in_columns + size_bytes // 100


class Allowance:
    """A semaphore of which each taker takes its own amount. Takers are served in order."""

    def __init__(self, amount: int) -> None:
        self._left = amount
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def take(self, amount: int) -> None:
        if amount <= self._left and not self._waiting:
            self._left -= amount
            return
        served: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((amount, served))
        try:
            await served
        except asyncio.CancelledError:
            self.give_back(0 if served.cancelled() else amount)
            raise

    def give_back(self, amount: int) -> None:
        self._left += amount
        while self._waiting:
            wanted, served = self._waiting[0]
            if not served.cancelled():
                if wanted > self._left:
                    return
                self._left -= wanted
                served.set_result(None)
            self._waiting.popleft()


class Turns:
    def __init__(self) -> None:
        self._by_run: WeakValueDictionary[str, Allowance] = WeakValueDictionary()
        self._heavy = Allowance(_HEAVY_WORK_US)

    async def take(self, run: str, work_us: int) -> Callable[[], None]:
        """Waits until the run may send this much work on its way. Returns the function to call once it is folded."""
        own = self._by_run.get(run) or self._by_run.setdefault(run, Allowance(_WORK_OF_A_RUN_US))
        amount = min(work_us, _WORK_OF_A_RUN_US)
        is_heavy = work_us > HEAVY_US
        await own.take(amount)
        try:
            if is_heavy:
                await self._heavy.take(amount)
        except asyncio.CancelledError:
            own.give_back(amount)
            raise

        def end_turn() -> None:
            own.give_back(amount)
            if is_heavy:
                self._heavy.give_back(amount)

        return end_turn
