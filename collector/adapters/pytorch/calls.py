"""The Python calls of a profiled step, which give its ops their stacks and modules.

Torch has a tracer for this (`with_stack`), but it follows every thread and cannot be bounded: stopping it takes about
a kilobyte and several microseconds for each call, so one second of plain Python in a step costs gigabytes. This log
takes 16 bytes for a call or a return, and hands on only the frames that hold an op, named as torch names them.
"""

import os
import sys
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch._dynamo.eval_frame import skip_code
from torch.autograd.profiler import record_function

from collector.formats.kineto.trace import Role, Trace

_CHECK_EVERY = 256  # calls
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_ANNOTATION_ENTRY = record_function.__enter__.__code__
_OWN_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"


class CallLog:
    """Follows the thread that starts it, and calls `check` on that thread now and then.

    `annotations` are the `record_function` blocks that the thread entered meanwhile.
    """

    def __init__(self, check: Callable[[], None]) -> None:
        self.annotations: list[Any] = []
        self._entries: list[Any] = []  # the code or the module that was called, or None for a return
        self._times_ns = array("q")
        add_entry, add_time, add_annotation = self._entries.append, self._times_ns.append, self.annotations.append
        now_ns = time.time_ns  # the clock that Kineto converts its own to
        calls = 0

        def follow(frame: FrameType, event: str, _: object) -> None:
            nonlocal calls
            if event == "call":
                add_time(now_ns())
                code = frame.f_code
                add_entry(frame.f_locals["self"] if code is _MODULE_CALL else code)
                if code is _ANNOTATION_ENTRY:
                    add_annotation(frame.f_locals["self"])
                calls += 1
                if not calls % _CHECK_EVERY:
                    check()
            elif event == "return":
                add_entry(None)
                add_time(now_ns())

        skip_code(follow.__code__)  # or `torch.compile` would compile it
        self._follow = follow

    def start(self) -> None:
        frames = []
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        while frames:
            self._follow(frames.pop(), "call", None)
        sys.setprofile(self._follow)

    def stop(self) -> bool:
        """Returns whether the log is whole. It is not if cProfile or the like took the interpreter's hook."""
        if sys.getprofile() is not self._follow:
            return False
        sys.setprofile(None)
        return True

    def add_frames(self, trace: Trace, thread: str) -> None:
        """Adds the calls during which an op of `thread` began."""
        on_thread = np.asarray(trace.thread) == trace.threads.get(thread, -1)
        starts_ns = np.sort(np.asarray(trace.start_ns)[on_thread & (np.asarray(trace.role) <= Role.RUNTIME_CALL)])
        ops_before = np.searchsorted(starts_ns, self._times_ns).tolist()
        ops_before.append(len(starts_ns))
        times_ns = [*self._times_ns, time.time_ns()]
        modules = _module_names(self._entries)
        for call, end in self._spans():
            if ops_before[call] < ops_before[end]:
                entry = self._entries[call]
                name = _frame_name(entry) if type(entry) is CodeType else modules[id(entry)]
                if name:
                    trace.add("python_function", name, thread, times_ns[call], times_ns[end] - times_ns[call])

    def _spans(self) -> Iterator[tuple[int, int]]:
        """The positions of each call and its return. One that has not returned ends just past the log."""
        running = []
        for position, entry in enumerate(self._entries):
            if entry is not None:
                running.append(position)
            elif running:
                yield running.pop(), position
        for call in running:
            yield call, len(self._entries)


def _module_names(entries: list[Any]) -> dict[int, str]:
    """Modules of one class are numbered in the order of their first call."""
    names: dict[int, str] = {}
    seen: Counter[str] = Counter()
    for entry in entries:
        if entry is not None and type(entry) is not CodeType and id(entry) not in names:
            kind = type(entry).__name__
            names[id(entry)] = f"nn.Module: {kind}_{seen[kind]}"
            seen[kind] += 1
    return names


def _frame_name(code: CodeType) -> str:
    """Empty for the adapter's own code."""
    if code.co_filename.startswith(_OWN_FOLDER):
        return ""
    return f"{_short_path(code.co_filename)}({code.co_firstlineno}): {code.co_name}"


@lru_cache(maxsize=4096)
def _short_path(file: str) -> str:
    """Relative to its entry of `sys.path`, so that ops agree between machines that install to different places."""
    roots = (os.path.join(os.path.abspath(entry), "") for entry in sys.path)
    path = os.path.abspath(file) if file.endswith(".py") else file
    return min((path.removeprefix(root) for root in roots if path.startswith(root)), key=len, default=file)
