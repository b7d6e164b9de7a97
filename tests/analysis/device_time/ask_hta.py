"""Run with HolisticTraceAnalysis: prints its answers for the first rank of a folder of traces, in microseconds."""

import json
import sys

from hta.trace_analysis import TraceAnalysis

folder, *questions = sys.argv[1:]
analysis = TraceAnalysis(trace_dir=folder)
rank = min(analysis.t.get_ranks())


def idle():
    table, _ = analysis.get_idle_time_breakdown(ranks=[rank], visualize=False)
    return table.groupby("idle_category").idle_time.sum().to_dict()


def critical_path():
    """Of the first step."""
    graph, found = analysis.critical_path_analysis(rank=rank, annotation="ProfilerStep", instance_id=0)
    assert found
    table = graph.get_critical_path_breakdown()
    return {key: table.groupby(key).duration.sum().to_dict() for key in ("bound_by", "s_name")}


def collectives():
    table, _ = analysis.get_gpu_kernel_breakdown(visualize=False)
    return float(table[table.kernel_type.str.contains("COMMUNICATION")]["sum"].sum())


print(json.dumps({question: globals()[question]() for question in questions}))
