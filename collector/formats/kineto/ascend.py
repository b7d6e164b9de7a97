"""Adds to a trace what Ascend's `trace_view.json` has beside Kineto's operators: its devices and its runtime."""

import os
import re
from collections import Counter
from pathlib import Path

from collector.formats.chrome.events import BAD_NUMBER, integer, nanoseconds
from collector.formats.chrome.other_events import Id, OtherEvents, Slice
from collector.formats.kineto.trace import Trace
from collector.model.tracing.ops import Kind

_TASKS = "Ascend Hardware"
_COMMUNICATION = ("HCCL", "Communication")  # the older name and the newer
_RUNTIME = "CANN"
_SUMMARY = "Overlap Analysis"  # repeats the tasks as stretches of computing, communication and idling
_QUEUE_CATEGORIES = ("enqueue", "dequeue")

_COLLECTIVE = re.compile(r"hcom_[A-Za-z0-9]+", re.IGNORECASE)  # what follows is a counter
_COLLECTIVE_TASKS = ("HCCL", "COMMUNICATION")
_COPY_TASK = re.compile(r"DMA|MEMCPY|MEMSET", re.IGNORECASE)
_SIGNAL_TASK = re.compile(r"WAIT|RECORD|NOTIFY|WRITE_VALUE|PROFILING|PLACE_HOLDER", re.IGNORECASE)
_DEVICE_LABEL = re.compile(r"NPU\W*([0-9]{1,4})")
_FOLDER = re.compile(r"(.+?)(?:_[0-9]{14,})?_ascend_(?:pt|ms)")
_RANK_FILE = re.compile(r"profiler_info_([0-9]{1,7})\.json")


def is_ascend(others: OtherEvents) -> bool:
    return _TASKS in others.process_names.values() or _RUNTIME in others.process_names.values()


def worker_of(path: Path) -> tuple[str, int | None] | None:
    """The worker and its rank, which only the profiler's folder tells: `WORKER_TIME_ascend_pt/OUTPUT/FILE`."""
    folder = Path(os.path.abspath(path)).parent.parent
    named = _FOLDER.fullmatch(folder.name)
    if not named:
        return None
    for beside in sorted(folder.iterdir()):
        if rank := _RANK_FILE.fullmatch(beside.name):
            return f"rank-{int(rank[1])}", int(rank[1])
    return named[1], None


def add_ascend_events(trace: Trace, others: OtherEvents) -> Counter[str]:
    """Returns how many events were left out, by category."""
    correlations = _add_launches(trace, others)
    on_communication = [one for one in others.slices if others.process_of(one) in _COMMUNICATION]
    has_collectives = any(_COLLECTIVE.match(one.name) for one in on_communication)

    left_out: Counter[str] = Counter()
    for one in others.slices:
        process, task_type = others.process_of(one), str(one.args.task_type or "")
        collective = _COLLECTIVE.match(one.name)
        correlation = correlations.get((one.pid, one.tid, one.start_ns), 0)
        if process == _SUMMARY or (process == _TASKS and collective and has_collectives):
            continue
        if process == _RUNTIME or one.category in _QUEUE_CATEGORIES:
            trace.add("privateuse1_runtime", one.name, str(one.tid), one.start_ns, one.duration_ns)
        elif (collective and process in (_TASKS, *_COMMUNICATION)) or task_type.upper() in _COLLECTIVE_TASKS:
            trace.stated_kinds[len(trace)] = Kind.COLLECTIVE
            _add_task(trace, others, one, "kernel", collective[0] if collective else one.name, correlation)
        elif process == _TASKS and _SIGNAL_TASK.search(task_type):
            left_out[task_type] += 1  # a stream that waits for another does no work
        elif process == _TASKS:
            category = "gpu_memcpy" if _COPY_TASK.search(task_type) else "kernel"
            _add_task(trace, others, one, category, one.name, correlation)
        else:
            left_out[one.category or process] += 1
    return left_out


def _add_task(trace: Trace, others: OtherEvents, task: Slice, category: str, name: str, correlation: int) -> None:
    device = _device_number(others, task.pid)
    trace.device_types[device] = "npu"
    stream = others.thread_of(task).removeprefix("Stream ")
    trace.add(category, name, stream, task.start_ns, task.duration_ns, device, correlation)


def _device_number(others: OtherEvents, pid: Id) -> int:
    """Where no label has it, it is the low five bits of a made-up process id, which has the real one above ten bits."""
    if label := _DEVICE_LABEL.search(others.process_labels.get(pid, "")):
        return int(label[1])
    return pid % 32 if isinstance(pid, int) and pid >= 1024 else 0


def _add_launches(trace: Trace, others: OtherEvents) -> dict[tuple[Id, Id, int], int]:
    """An arrow leads from an operator's start to each of its tasks. It becomes a launch that takes no time.

    Returns the correlation id of each task, by its process, stream and start.
    """
    sources = {str(flow.id): flow for flow in others.launch_flows if flow.ph == "s"}
    correlations: dict[tuple[Id, Id, int], int] = {}
    for target in others.launch_flows:
        source = sources.get(str(target.id))
        if target.ph != "f" or source is None:
            continue
        try:
            launch_ns, task_ns, thread = nanoseconds(source.ts), nanoseconds(target.ts), str(integer(source.tid))
        except BAD_NUMBER:
            continue  # the task still counts, without its operator
        correlation = len(trace) + 1
        correlations[target.pid, target.tid, task_ns] = correlation
        trace.add("privateuse1_runtime", "torch_to_npu", thread, launch_ns, 0, correlation=correlation)
    return correlations
