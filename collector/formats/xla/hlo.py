"""The instructions of an XLA program: their scopes in the framework, their Python stacks, and their costs."""

import re
from typing import NamedTuple

from collector.formats.xla.hlo_costs import Cost, cost_of
from collector.model.tracing.ops import Frame
from collector.proto.v1.hlo_pb2 import HloInstructionProto, HloProto

_MAX_FRAMES = 500  # also ends a cycle of parents


class Origin(NamedTuple):
    op_name: str
    stack: tuple[Frame, ...]


class Program:
    """Raises protobuf's DecodeError if the bytes are not an `HloProto`."""

    def __init__(self, data: bytes) -> None:
        module = HloProto.FromString(data).hlo_module
        self._index = module.stack_frame_index
        self._computations = {computation.id: computation for computation in module.computations}
        self._instructions = {
            instruction.name: (instruction, computation.id)
            for computation in module.computations
            for instruction in computation.instructions
        }
        self._by_id: dict[int, dict[int, HloInstructionProto]] = {}  # by computation, then by instruction
        self._by_kernel: dict[str, str] = {}

    def instruction_of(self, kernel: str) -> str | None:
        """XLA names a kernel that it generates after its instruction: `fusion_3` is that of `fusion.3`."""
        if not self._by_kernel:
            self._by_kernel = {re.sub(r"\W", "_", name): name for name in self._instructions}
        return self._by_kernel.get(kernel)

    def opcode(self, instruction: str) -> str:
        return self._instruction(instruction).opcode

    def cost(self, name: str) -> Cost:
        """Of one execution. It is 0 where the program does not say."""
        if name not in self._instructions:
            return Cost()
        instruction, computation_id = self._instructions[name]
        if computation_id not in self._by_id:
            self._by_id[computation_id] = {one.id: one for one in self._computations[computation_id].instructions}
        return cost_of(instruction, self._by_id[computation_id], self._computations)

    def origin(self, instruction: str) -> Origin:
        """Empty where the program does not say."""
        metadata = self._instruction(instruction).metadata
        stack = self._stack(metadata.stack_frame_id)
        if not stack and metadata.source_file:
            stack = (Frame(metadata.source_file, max(metadata.source_line, 0), ""),)
        return Origin(metadata.op_name, stack)

    def _instruction(self, name: str) -> HloInstructionProto:
        return self._instructions[name][0] if name in self._instructions else HloInstructionProto()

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
