"""Entries as bytes, for the rescue file. `marshal` is several times quicker than the alternatives."""

import marshal
import operator
from dataclasses import fields
from typing import Any

from collector.client.transport.entries import Deferred, Entry, SavedCode, Status, StepEntry, TimedOp, plain_frames
from collector.model.recording import Step
from collector.model.tracing.events import StepId

_NODE, _TIMED, _STEP = range(3)
_step_fields = operator.attrgetter(*(field.name for field in fields(Step) if field.name != "id"))


def dump(entry: Entry) -> bytes | None:
    """None for what is not worth saving, or cannot be. Of a deferred recording only the step's record is saved."""
    try:
        if isinstance(entry, Step):
            return marshal.dumps((_STEP, tuple(entry.id), _step_fields(entry)))
        if isinstance(entry, TimedOp):
            rest = (*entry[1:5], plain_frames(entry.stack), *entry[6:])
            return marshal.dumps((_TIMED, entry.step and tuple(entry.step), rest))
        if isinstance(entry, Deferred):
            return dump(entry.record) if entry.record else None
        if isinstance(entry, Status):
            return None
        return marshal.dumps((_NODE, tuple(entry[0]), entry[1:]))
    except ValueError:  # a value of a type that marshal does not know
        return None


def load(data: bytes) -> Entry | StepEntry:
    """`data` is from `dump`, or is a `StepEntry` as marshal writes it."""
    saved = marshal.loads(data)
    if len(saved) != 3:
        step_entry: StepEntry = saved
        return step_entry
    kind, step_fields, rest = saved
    step: Any = step_fields and StepId(*step_fields)
    if kind == _STEP:
        return Step(step, *rest)
    if kind == _NODE:
        return (step, *rest)
    timed = TimedOp(step, *rest)
    frames: Any = timed.stack
    stack = [(SavedCode(file, function, first_line), line) for file, line, function, first_line in reversed(frames)]
    return timed._replace(stack=tuple(stack))
