"""What one worker recorded: the common currency of readers, adapters, the client and the fold."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from collector.model.tracing.events import EventBatch, StepId
from collector.model.tracing.ops import Op
from collector.model.watching.pulses import Pulse
from collector.model.watching.stacks import StackNode, StackSamples
from collector.model.watching.vitals import Summary
from collector.model.watching.worker_info import WorkerInfo
from collector.proto.v1.op_metrics_pb2 import OpMetricsDb

_ACCELERATOR = re.compile(r"stream:|/memcpy|^(?!cpu:|host:|device:)[a-z]+:\d+$", re.IGNORECASE)


def is_accelerator(device: str) -> bool:
    """Whether a device's events are kernels, as on `gpu:0` and on TensorFlow's `/device:GPU:0/stream:all`.

    TensorFlow's plain `/device:GPU:0` holds the host's side of GPU ops, so it is not one.
    """
    return _ACCELERATOR.search(device) is not None


@dataclass(frozen=True, slots=True)
class CoreSpec:
    """What is known about one device; unknown values are empty or 0."""

    device: str
    model: str = ""
    clock_ghz: float = 0.0
    peak_flops_per_second: float = 0.0
    peak_bytes_per_second: float = 0.0

    def merge(self, other: "CoreSpec") -> "CoreSpec":
        """Of two known values the smaller stays, so that the order of merging does not matter."""
        known = {}
        for name in self.__dataclass_fields__:
            mine, theirs = getattr(self, name), getattr(other, name)
            known[name] = min(mine, theirs) if mine and theirs else mine or theirs
        return CoreSpec(**known)


@dataclass(frozen=True, slots=True)
class Step:
    """The end of a step. See `StepRecord` and `StepColumns` in batch.proto."""

    id: StepId
    start_ns: int
    finish_ns: int
    cleanup_ns: int = 0
    expected_events: int = 0
    status_code: int = 0
    status_message: str = ""
    profiled: bool = False
    overhead_ns: int = 0
    vitals: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Recording:
    """Any part of what one stream has to say.

    `op_metrics` pairs a device with its database. `summaries` says how the sender sums up the vitals of its steps;
    a name that is missing there goes by `summary_of`.
    """

    worker: str = ""
    ops: Sequence[Op] = ()
    cores: Sequence[CoreSpec] = ()
    events: Sequence[EventBatch] = ()
    steps: Sequence[Step] = ()
    op_metrics: Sequence[tuple[str, OpMetricsDb]] = ()
    summaries: Mapping[str, Summary] = field(default_factory=dict)
    stack_nodes: Sequence[StackNode] = ()
    stack_samples: Sequence[StackSamples] = ()
    pulse: Pulse | None = None
    info: WorkerInfo | None = None
