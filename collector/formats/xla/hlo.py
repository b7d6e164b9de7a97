"""Where the instructions of an XLA program came from: the framework's scopes and the Python stack."""

from typing import NamedTuple

from collector.model.ops import Frame
from collector.proto.v1.hlo_pb2 import HloProto, OpMetadata

_MAX_FRAMES = 500  # also ends a cycle of parents


class Origin(NamedTuple):
    op_name: str
    stack: tuple[Frame, ...]


class Program:
    """Raises protobuf's DecodeError if the bytes are not an `HloProto`."""

    def __init__(self, data: bytes) -> None:
        module = HloProto.FromString(data).hlo_module
        self._index = module.stack_frame_index
        self._metadata = {
            instruction.name: instruction.metadata
            for computation in module.computations
            for instruction in computation.instructions
        }

    def origin(self, instruction: str) -> Origin:
        """Empty where the program does not say."""
        metadata = self._metadata.get(instruction) or OpMetadata()
        stack = self._stack(metadata.stack_frame_id)
        if not stack and metadata.source_file:
            stack = (Frame(metadata.source_file, max(metadata.source_line, 0), ""),)
        return Origin(metadata.op_name, stack)

    def _stack(self, frame_id: int) -> tuple[Frame, ...]:
        index = self._index
        frames: list[Frame] = []
        try:
            while frame_id > 0 and len(frames) < _MAX_FRAMES:
                frame = index.stack_frames[frame_id - 1]
                place = index.file_locations[frame.file_location_id - 1]
                file = index.file_names[place.file_name_id - 1]
                function = index.function_names[place.function_name_id - 1]
                frames.append(Frame(file, max(place.line, 0), function))
                frame_id = frame.parent_frame_id
        except IndexError:
            return ()
        return tuple(reversed(frames))
