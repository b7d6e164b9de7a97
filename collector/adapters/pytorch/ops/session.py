"""One session of torch's profiler, from its start to a `Recording`."""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler import record_function

from collector.adapters.pytorch import private
from collector.adapters.pytorch.hooks.wrapping import instances
from collector.adapters.pytorch.ops.calls import CallLog
from collector.adapters.pytorch.ops.reading import read_step
from collector.model.recording import Recording

_MARK = "recorded by opcollector"


def silence_kineto() -> None:
    """Kineto prints two lines for each session. It reads this variable once, at the first session of the process."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")


class Session:
    """Records the calling thread, and the threads to which torch hands its work, until that thread calls `stop`.

    `check` is called on that thread now and then, and may stop the session.
    """

    def __init__(self, check: Callable[[], None], *, kernels: bool) -> None:
        self.running = False  # and so neither starting nor stopping
        self.has_kernels = kernels
        self.stopped = threading.Event()
        self._result: Any = None
        self._thread = str(threading.get_native_id())
        self._calls = CallLog(check)
        self._end_ns = 0

    def start(self) -> None:
        private.start_profiler(kernels=self.has_kernels)
        self._calls.start()
        self.running = True

    def stop(self) -> bool:
        """Returns whether the session saw all that the thread did. Call it again if it, or `start`, is interrupted."""
        was_running, self.running = self.running, False
        self._calls.stop()
        if private.profiler_is_on():
            self._end_annotations(was_running)
            _mark_compiled_calls()
            self._end_ns = time.time_ns()
            self._result = private.stop_profiler()
        self.stopped.set()
        return was_running

    def mute(self) -> None:
        """Records nothing more in a forked child. To stop would call into CUDA, which such a child must not."""
        self._calls.stop()
        private.set_recording(False)

    def save(self) -> Callable[[], Recording]:
        """Exports a stopped session, and returns what reads it as one step, on any thread.

        The export holds the GIL throughout, so on another thread it would stall the next step for just as long.
        """
        result, self._result = self._result, None
        with tempfile.TemporaryDirectory(prefix="opcollector-") as folder:
            path = Path(folder, "step.json")
            result.save(str(path))
            exported = path.read_bytes()
        sightings, waits = self._calls.sightings, self._calls.waits
        return lambda: read_step(exported, self._thread, sightings, waits, self._end_ns)

    def _end_annotations(self, knows_all: bool) -> None:
        """Ends those `record_function` blocks that are still open.

        A block keeps a pointer into its session's memory, and writes through it if it ends during a later session.
        """
        blocks = self._calls.annotations if knows_all else instances(record_function)
        for block in reversed(blocks):
            if getattr(block, "record", None) is not None and block.run_callbacks_on_exit:
                private.end_annotation(block.record)


def is_within_recorded_region() -> bool:
    """Whether a compiled region that an earlier session saw begin is still running, so that no session may start.

    That happens where the optimizer steps within a compiled function. The region's record is like a block's, but it is
    opened in C++ and cannot be ended early.
    """
    return any(_MARK in frame.f_locals for frame in private.compiled_calls())


def _mark_compiled_calls() -> None:
    for frame in private.compiled_calls():
        frame.f_locals[_MARK] = True  # lasts exactly as long as the call


def wait_for_gpus() -> None:
    """Waits for the kernels of each GPU that this process uses. Asking any other would make a context on it."""
    for gpu in range(torch.cuda.device_count()):
        if private.has_context(gpu):
            torch.cuda.synchronize(gpu)
