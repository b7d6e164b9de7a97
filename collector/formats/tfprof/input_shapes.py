"""The input shapes of the nodes of one step. A `RunMetadata` has those of outputs, and its labels name the inputs."""

from functools import lru_cache

from collector.model.tracing.ops import Shape
from collector.model.tracing.shapes import shapes_text
from collector.proto.v1.step_stats_pb2 import RunMetadata


class InputShapes:
    def __init__(self, run_metadata: RunMetadata) -> None:
        self._inputs: dict[str, tuple[tuple[str, int], ...]] = {}
        self._outputs: dict[tuple[str, int], tuple[int, ...]] = {}
        for device in run_metadata.step_stats.dev_stats:
            for stats in device.node_stats[:]:  # a slice is a plain list, which is far quicker to walk
                name = stats.node_name
                if inputs := _inputs_in(stats.timeline_label):
                    self._inputs[name] = inputs
                for output in stats.output[:]:
                    sizes = [dim.size for dim in output.tensor_description.shape.dim[:]]
                    self._outputs[name, output.slot] = tuple(sizes) or (1,)  # as tfprof has a scalar

    def text_of(self, node: str) -> str:
        """For the column `shapes`. An input whose producer did not run in the step is left out."""
        return _text(tuple(map(self._outputs.get, self._inputs.get(node, ()))))


@lru_cache(maxsize=4096)
def _text(inputs: tuple[tuple[int, ...] | None, ...]) -> str:
    return shapes_text([Shape(slot, dims) for slot, dims in enumerate(inputs) if dims])


@lru_cache(maxsize=16384)
def _inputs_in(label: str) -> tuple[tuple[str, int], ...]:
    """The producer and its output for each input of `name = OpType(a, b:1)`."""
    listed = label.partition(" = ")[2].partition("(")[2].partition(")")[0]
    inputs = []
    for spelled in filter(None, listed.split(", ")):
        producer, _, slot = spelled.partition(":")
        inputs.append((producer, int(slot) if slot.isdecimal() and len(slot) < 10 else 0))
    return tuple(inputs)
