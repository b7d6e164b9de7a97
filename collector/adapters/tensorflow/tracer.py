"""TensorFlow 2's profiler, for one step at a time."""

import importlib
import inspect
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from collector.client.tensorflow.messages import TRANSFERS, without_types
from collector.client.worker import Client
from collector.formats.xla.xplane import read_xspace
from collector.model.recording import Recording

_OWN_OPS = frozenset({"SyncDevice"})  # what `settle` runs


class TensorFlowTracer:
    """`step_function` gives the Python function that runs a step. The graphs behind it supply flops and stacks."""

    def __init__(self, client: Client, step_function: Callable[[], Any]) -> None:
        self._client = client
        self._step_function = step_function
        self._described: set[Any] = set()

    def start(self) -> None:
        for graph in _graphs(self._step_function()):
            if graph not in self._described:
                self._described.add(graph)
                self._client.add_graph(op_log=op_log_of(graph))
        self._folder = tempfile.TemporaryDirectory(prefix="opcollector-")  # the trace can be had only as a file
        try:
            tf.profiler.experimental.start(self._folder.name)
        except BaseException:
            self._folder.cleanup()
            raise

    def settle(self) -> None:
        tf.test.experimental.sync_devices()

    def stop(self) -> Callable[[], Recording]:
        with self._folder as folder:
            tf.profiler.experimental.stop()
            data = next(Path(folder).rglob("*.xplane.pb")).read_bytes()

        def read() -> Recording:
            unwanted = _OWN_OPS if self._client.should_collect_rpcs() else _OWN_OPS | TRANSFERS
            return without_types(read_xspace(data, one_step=True), unwanted)

        return read


def op_log_of(graph: Any, run_metadata: Any = None, feeds: Mapping[Any, Any] | None = None) -> Any:
    """The flops and stacks of a graph's nodes. A traced step and its feeds supply the shapes left open."""
    flops = None
    if run_metadata is not None:
        # TensorFlow writes the step's shapes into the graph, which would then refuse a batch of another size.
        with tf.Graph().as_default() as copy:
            tf.import_graph_def(graph.as_graph_def(), name="")
        for fed, value in (feeds or {}).items():
            if isinstance(fed, str | tf.Tensor):
                copy.get_tensor_by_name(graph.as_graph_element(fed).name).set_shape(np.shape(value))
        flops = _describe(copy, run_meta=run_metadata, add_trace=False, add_trainable_var=False)
    quiet = tf.compat.v1.RunMetadata()  # without one, it prints how many shapes are open
    return _describe(graph, flops, run_meta=quiet, add_trainable_var=not graph.building_function)


def _describe(*arguments: Any, **options: Any) -> Any:
    logger = importlib.import_module("tensorflow.python.profiler.tfprof_logger")
    deprecation = importlib.import_module("tensorflow.python.util.deprecation")
    with deprecation.silence():  # its flop formulas warn of each other
        return logger.merge_default_with_oplog(*arguments, **options)


def _graphs(function: Any, depth: int = 3) -> Iterator[Any]:
    """The graphs of the `tf.function`s that a function is or closes over. Keras keeps its own in a closure."""
    if hasattr(function, "_list_all_concrete_functions"):
        yield from (concrete.graph for concrete in function._list_all_concrete_functions())
    elif depth and inspect.isfunction(function):
        for inner in inspect.getclosurevars(function).nonlocals.values():
            yield from _graphs(inner, depth - 1)
