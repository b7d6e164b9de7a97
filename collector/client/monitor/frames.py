"""Reads other threads' Python stacks. It needs only the standard library, since loader processes import it."""

import gc
import operator
import sys
import threading
from types import CodeType, FrameType

RawFrame = tuple[CodeType, int]
"""Code, and the offset of the instruction that runs. Unlike a frame, it keeps none of the job's variables alive."""

PlainFrame = tuple[str, int, str, int]
"""File, line, function, and the line of the `def`."""

MAX_DEPTH = 256
_MAX_TEXT_LENGTH = 1024


def stack_of(thread_id: int | None) -> list[RawFrame]:
    """Outermost frame first, and at most the innermost `MAX_DEPTH`. Empty if the thread has ended."""
    return _walk(_current_frames().get(thread_id or 0))


def all_stacks() -> dict[int, list[RawFrame]]:
    return {thread_id: _walk(frame) for thread_id, frame in _current_frames().items()}


def plain_frame(code: CodeType, offset: int) -> PlainFrame:
    line = code.co_firstlineno
    for start, _, line_there in code.co_lines():
        if start > offset:
            break
        line = line_there or line  # a jump may have no line of its own
    # A lambda may outlive the call that made it, and then only its qualified name tells which function holds it.
    name = getattr(code, "co_qualname", code.co_name) if code.co_name == "<lambda>" else code.co_name
    return sendable(code.co_filename), line, sendable(name), code.co_firstlineno


def sendable(text: str) -> str:
    """Valid UTF-8 within the daemon's limit. A path keeps its end."""
    return text[-_MAX_TEXT_LENGTH:].encode(errors="replace").decode()


def _walk(frame: FrameType | None) -> list[RawFrame]:
    stack = []
    for _ in range(MAX_DEPTH):
        if frame is None:
            break
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    stack.reverse()
    return stack


def _current_frames() -> dict[int, FrameType]:
    frames: dict[int, FrameType]
    if sys.version_info[:2] == (3, 11) and gc.isenabled():
        # Python 3.11 can deadlock if it collects garbage within this call (CPython issue 106883). `map` makes the
        # three calls with no bytecode between them, so no other thread ever sees the collector switched off.
        calls = (gc.disable, sys._current_frames, gc.enable)
        _, frames, _ = map(operator.methodcaller("__call__"), calls)
    else:
        frames = sys._current_frames()
    # The caller's own entry is this frame, which holds `frames`. That cycle would keep the job's frames alive.
    frames.pop(threading.get_ident(), None)
    return frames
