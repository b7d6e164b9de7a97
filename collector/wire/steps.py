"""The ends of steps on the wire: as single records, or with their vitals as columns."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields

from collector.model.errors import InputError
from collector.model.events import StepId
from collector.model.recording import Step
from collector.model.vitals import Summary, summary_of
from collector.proto.v1 import batch_pb2 as pb

_OPTIONAL = {
    field.name: field.default
    for field in fields(Step)
    if field.name in ("cleanup_ns", "expected_events", "status_code", "status_message", "profiled", "overhead_ns")
}
_STEPS_AT_ONCE = 128  # with the most vitals and the longest values, that is a third of a batch


def encode_record(step: Step) -> pb.StepRecord:
    """Without its vitals."""
    return pb.StepRecord(
        step=pb.StepId(index=step.id.ordinal, number=step.id.number),
        start_ns=step.start_ns,
        finish_ns=step.finish_ns,
        **{name: getattr(step, name) for name in _OPTIONAL},
    )


def decode_record(record: pb.StepRecord) -> Step:
    return Step(
        id=StepId(record.step.index, record.step.number),
        start_ns=record.start_ns,
        finish_ns=record.finish_ns,
        cleanup_ns=record.cleanup_ns,
        expected_events=record.expected_events,
        status_code=record.status_code,
        status_message=record.status_message,
        profiled=record.profiled,
        overhead_ns=record.overhead_ns,
    )


def encode_columns(steps: Sequence[Step], summaries: Mapping[str, Summary]) -> Iterator[pb.StepColumns]:
    """Steps that have the same vitals share a message. The last step is always in the last message."""
    by_names: dict[tuple[str, ...], list[Step]] = defaultdict(list)
    for step in steps:
        alike = by_names.pop(tuple(step.vitals), [])
        alike.append(step)
        by_names[tuple(step.vitals)] = alike
    for names, alike in by_names.items():
        for first in range(0, len(alike), _STEPS_AT_ONCE):
            yield _columns(alike[first : first + _STEPS_AT_ONCE], names, summaries)


def decode_columns(message: pb.StepColumns) -> tuple[list[Step], dict[str, Summary]]:
    """The steps, and how their sender sums up each vital."""
    count, names, values = len(message.index), message.vital_names[:], message.vital_values[:]
    optional = {name: column for name in _OPTIONAL if (column := getattr(message, name)[:])}
    columns = (message.number, message.start_ns, message.duration_ns, *optional.values())
    if any(len(column) != count for column in columns):
        raise InputError("the columns of the steps must be of equal length")
    if len(values) != count * len(names) or len(message.vital_summaries) != len(names):
        raise InputError(f"{len(names)} vitals of {count} steps need {count * len(names)} values, and a summary each")
    try:
        summaries = dict(zip(names, map(_SUMMARIES.__getitem__, message.vital_summaries[:]), strict=True))
    except KeyError as error:
        raise InputError(f"a vital has the unknown summary {error}") from None
    if len(summaries) < len(names):
        raise InputError("a vital is named twice in one message")

    rows = zip(message.index[:], message.number[:], message.start_ns[:], message.duration_ns[:], strict=True)
    steps = [
        Step(
            id=StepId(index, number),
            start_ns=start_ns,
            finish_ns=start_ns + duration_ns,
            vitals=dict(zip(names, values[row::count], strict=True)),
            **{name: column[row] for name, column in optional.items()},
        )
        for row, (index, number, start_ns, duration_ns) in enumerate(rows)
    ]
    return steps, summaries


_SUMMARIES = {int(summary): summary for summary in Summary}


def _columns(steps: Sequence[Step], names: Sequence[str], summaries: Mapping[str, Summary]) -> pb.StepColumns:
    message = pb.StepColumns(
        index=[step.id.ordinal for step in steps],
        number=[step.id.number for step in steps],
        start_ns=[step.start_ns for step in steps],
        duration_ns=[step.finish_ns - step.start_ns for step in steps],
        vital_names=names,
        vital_summaries=[pb.VitalSummary.ValueType(summaries.get(name, summary_of(name))) for name in names],
        vital_values=[step.vitals[name] for name in names for step in steps],
    )
    for name, default in _OPTIONAL.items():
        column = [getattr(step, name) for step in steps]
        if any(value != default for value in column):
            getattr(message, name).extend(column)
    return message
