"""The input shapes of an op that runs with several. Its definition has one set, and each event has its own as text."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from collector.model.tracing.events import EventBatch
from collector.model.tracing.ops import Op, Shape
from collector.model.tracing.totals import contains

_ONE_SHAPE = re.compile(r"([0-9]{1,9}):((?:-?[0-9]{1,18}x?)*)")
_SIZE = re.compile(r"-?[0-9]{1,18}")


def shapes_text(shapes: Sequence[Shape]) -> str:
    """For the column `shapes`, such as "0:32x64,1:64x10"."""
    return ",".join(f"{shape.slot}:{'x'.join(map(str, shape.dims))}" for shape in shapes)


def with_shapes_of(ops: Mapping[int, Op], events: Iterable[EventBatch]) -> Mapping[int, Op]:
    """Gives each op whose shapes vary those with which it spent the most time in these events, or else none."""
    varying = np.array(sorted(op_id for op_id, op in ops.items() if op.shapes_vary), np.uint64)
    if not len(varying):
        return ops

    time_ns: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for batch in events:
        op_ids, texts, durations = batch.op_id, batch.words("shapes"), batch.column("duration_ns")
        for row in np.flatnonzero(contains(varying, op_ids)).tolist():
            time_ns[int(op_ids[row])][texts[row]] += int(durations[row])

    changed = {}
    for op_id in varying.tolist():
        text = max(time_ns[op_id], key=time_ns[op_id].__getitem__, default="")
        changed[op_id] = replace(ops[op_id], input_shapes=_parse(text))
    return {**ops, **changed}


def _parse(text: str) -> tuple[Shape, ...]:
    return tuple(Shape(int(slot), tuple(map(int, _SIZE.findall(dims)))) for slot, dims in _ONE_SHAPE.findall(text))
