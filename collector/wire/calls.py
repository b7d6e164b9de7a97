"""The unary calls `RecordOneOp` and `StepDone`, in the terms of the model."""

from collector.model.recording import Step
from collector.model.tracing.events import StepId
from collector.model.tracing.ops import Op
from collector.proto.v1.ingest_pb2 import RecordOneOpRequest, StepDoneRequest
from collector.wire.node_stats import NodeEvent, node_event, node_op


def one_op(call: RecordOneOpRequest) -> tuple[Op, NodeEvent]:
    op = node_op(call.stats.node_name, call.op_type, call.is_copy)
    return op, node_event(op.id, call.stats, call.label, call.details)


def step_done(call: StepDoneRequest, step: StepId) -> Step:
    return Step(
        step,
        call.start_time * 1000,
        call.finish_time * 1000,
        call.cleanup_time * 1000,
        call.total_runops,
        call.final_status.code,
        call.final_status.message,
        vitals=dict(sorted(call.vitals.items())),
    )
