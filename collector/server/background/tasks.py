"""Background tasks with explicit lifetimes. One that fails takes the daemon down, rather than leave it half alive."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any


class Tasks:
    def __init__(self) -> None:
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    @asynccontextmanager
    async def running(self, work: Coroutine[Any, Any, None]) -> AsyncIterator[asyncio.Task[None]]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._note_failure)
        try:
            yield task
        finally:
            while not task.done():  # before Python 3.12, `wait_for` can swallow a cancellation
                task.cancel()
                await asyncio.wait([task], timeout=1)

    async def unless_failed(self, work: Coroutine[Any, Any, object]) -> None:
        """Waits for some work, or raises the error of a background task."""
        task = asyncio.create_task(work)
        try:
            either: list[asyncio.Future[Any]] = [task, self._failure]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if self._failure.done():
                raise self._failure.result()
            task.result()
        finally:
            task.cancel()

    def _note_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_result(error)
