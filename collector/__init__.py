"""opcollector: an always-on, op-level profiler for ML jobs.

The names below are the public Python API. They load on first use, so that a worker imports nothing but grpcio,
protobuf, numpy and the standard library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collector.adapters.jax.adapter import JaxAdapter as JaxAdapter
    from collector.adapters.keras_callback import KerasCallback as KerasCallback
    from collector.adapters.pytorch.adapter import TorchAdapter as TorchAdapter
    from collector.adapters.tensorflow.session_hook import SessionHook as SessionHook
    from collector.analysis.reports.cycle_report import HumanReadableProfileBuilder as HumanReadableProfileBuilder
    from collector.client.query import QueryClient as QueryClient
    from collector.client.transport.connection import CollectorError as CollectorError
    from collector.client.transport.connection import Credentials as Credentials
    from collector.client.worker import Client as Client
    from collector.model.errors import InputError as InputError
    from collector.model.tfprof.options import Options as Options
    from collector.model.xprof.combiner import OpMetricsDbCombiner as OpMetricsDbCombiner
    from collector.profiler import Profiler as Profiler
    from collector.proto.v1.op_metrics_pb2 import OpMetrics as OpMetrics
    from collector.proto.v1.op_metrics_pb2 import OpMetricsDb as OpMetricsDb
    from collector.proto.v1.query_pb2 import Selector as Selector
    from collector.proto.v1.step_stats_pb2 import NodeExecStats as NodeExecStats
    from collector.proto.v1.step_stats_pb2 import RunMetadata as RunMetadata

_HOMES = {
    "Client": "client.worker",
    "CollectorError": "client.transport.connection",
    "Credentials": "client.transport.connection",
    "HumanReadableProfileBuilder": "analysis.reports.cycle_report",
    "InputError": "model.errors",
    "JaxAdapter": "adapters.jax.adapter",
    "KerasCallback": "adapters.keras_callback",
    "NodeExecStats": "proto.v1.step_stats_pb2",
    "OpMetrics": "proto.v1.op_metrics_pb2",
    "OpMetricsDb": "proto.v1.op_metrics_pb2",
    "OpMetricsDbCombiner": "model.xprof.combiner",
    "Options": "model.tfprof.options",
    "Profiler": "profiler",
    "QueryClient": "client.query",
    "RunMetadata": "proto.v1.step_stats_pb2",
    "Selector": "proto.v1.query_pb2",
    "SessionHook": "adapters.tensorflow.session_hook",
    "TorchAdapter": "adapters.pytorch.adapter",
}
_NEED_A_FRAMEWORK = ("JaxAdapter", "KerasCallback", "SessionHook", "TorchAdapter")

__all__ = [name for name in _HOMES if name not in _NEED_A_FRAMEWORK]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'collector' has no attribute {name!r}")
    return getattr(import_module(f"collector.{_HOMES[name]}"), name)
