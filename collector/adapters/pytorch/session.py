"""One session of torch's profiler, from its start to a `Recording`."""

import gc
import os
import tempfile
import threading
from collections.abc import Callable
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._C import _autograd as native
from torch.autograd.profiler import profile, record_function

from collector.adapters.pytorch.calls import CallLog
from collector.formats.kineto.attribution import attribute
from collector.formats.kineto.parsing import parse_trace
from collector.formats.kineto.trace import Role
from collector.model.recording import Recording


def silence_kineto() -> None:
    """Kineto prints two lines for each session. It reads this variable once, at the first session of the process."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def may_switch() -> bool:
    """Whether a session may start or stop here.

    A backward pass restores the thread's profiler state when it ends, and capturing a CUDA graph forbids waiting for
    the GPU.
    """
    if torch._C._current_graph_task_id() != -1:
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class Session:
    """Records the calling thread, and the threads to which torch hands its work, until that thread calls `stop`.

    It calls the functions beneath `torch.profiler`, so the script and compiled code do not see that a profiler runs.
    `check` is called on that thread now and then, and may stop the session.
    """

    def __init__(self, check: Callable[[], None]) -> None:
        self.running = False  # and so neither starting nor stopping
        self._result: Any = None
        self._thread = str(threading.get_native_id())
        self._calls = CallLog(check)
        on_gpu = torch.cuda.is_initialized() and native.ProfilerActivity.CUDA in native._supported_activities()
        if on_gpu:
            _keep_cupti_attached()
        settings = profile(use_kineto=True, use_device="cuda" if on_gpu else None, record_shapes=True)
        self._settings = settings.config(), settings.kineto_activities

    def start(self) -> None:
        wait_for_gpus()  # or the step would begin with kernels of the one before
        # Both calls from C, so that Ctrl-C cannot fall between them and leave Kineto prepared.
        list(map(methodcaller("__call__", *self._settings), (native._prepare_profiler, native._enable_profiler)))
        self._calls.start()
        self.running = True

    def stop(self) -> bool:
        """Returns whether the session saw all that the thread did. Call it again if it, or `start`, is interrupted."""
        was_running, self.running = self.running, False
        whole = self._calls.stop() and was_running
        if torch.autograd._profiler_enabled():
            _end_annotations(self._calls.annotations if whole else instances(record_function))
            self._result = native._disable_profiler()
        return whole

    def mute(self) -> None:
        """Records nothing more in a forked child. To stop would call into CUDA, which such a child must not."""
        self._calls.stop()
        torch.autograd._enable_record_function(False)

    def read(self) -> Recording:
        """What a stopped session recorded, as one step.

        It goes through the exported file. That costs little more than asking each event for its fields, holds what
        those lack (the names of GPUs, the sizes of copies), and is the very input of recorded traces.
        """
        with tempfile.TemporaryDirectory(prefix="opcollector-") as folder:
            path = Path(folder, "step.json")
            self._result.save(str(path))
            self._result = None
            with path.open(encoding="utf-8", errors="replace") as text:
                trace, _ = parse_trace(text)
        # A user's profiler marks its steps even while it waits for its turn.
        np.asarray(trace.duration_ns)[np.asarray(trace.role) == Role.STEP] = -1
        self._calls.add_frames(trace, self._thread)
        return attribute(trace)


def instances(kind: type) -> list[Any]:
    """All objects of a class. It walks the whole heap."""
    return [found for found in gc.get_referrers(kind) if type(found) is kind]


def wait_for_gpus() -> None:
    """Waits for the kernels of each GPU that this process uses. Asking any other would make a context on it."""
    if torch.cuda.is_initialized():
        for gpu in range(torch.cuda.device_count()):
            if torch._C._cuda_hasPrimaryContext(gpu):
                torch.cuda.synchronize(gpu)


def _keep_cupti_attached() -> None:
    """Before CUDA 12.6, attaching CUPTI again crashes a process with CUDA graphs; `torch.profiler` does this too."""
    if torch.version.cuda and tuple(map(int, torch.version.cuda.split(".")[:2])) < (12, 6):
        os.environ.setdefault("DISABLE_CUPTI_LAZY_REINIT", "1")
        os.environ.setdefault("TEARDOWN_CUPTI", "0")


def _end_annotations(blocks: list[Any]) -> None:
    """Ends those `record_function` blocks that are still open, such as the optimizer's own. For others it does nothing.

    A block keeps a pointer into its session's memory, and writes through it if it ends during a later session.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        for block in reversed(blocks):
            if getattr(block, "record", None) is not None and block.run_callbacks_on_exit:
                torch.ops.profiler._record_function_exit._RecordFunction(block.record)
