"""Walks the host threads of a trace: what runs inside what, and so each op's self time, scope, stack and kind."""

from array import array
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.formats.kineto.costs.cost import Cost
from collector.formats.kineto.costs.formulas import cost_of, is_matrix_op
from collector.formats.kineto.tensors import Inputs
from collector.formats.kineto.trace import Role, Trace
from collector.model.tracing.collectives import is_collective_kernel, is_host_collective, only_queues_collective
from collector.model.tracing.ops import Kind

MAX_DEPTH = 500  # of a stack or a scope; what nests deeper counts at this depth
_ROWS_AT_ONCE = 1 << 15
_MODULE_PREFIX = "nn.Module: "
_INHERITED = (Kind.INPUT, Kind.COLLECTIVE)  # by the ops inside
# Looking up a member of an enum is slow for code that runs once for each event.
_ANNOTATION, _RUNTIME_CALL, _RUNTIME = int(Role.ANNOTATION), int(Role.RUNTIME_CALL), Kind.RUNTIME


# What makes an op: the paths of its scope and stack, the number of its name, and its kind.
Site = tuple[int, int, int, Kind]


class Paths:
    """Sequences of names, each known by a number, so that the walk never builds or hashes a long one. 0 is empty."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, str], int] = {}
        self._nodes = [(0, "", 0)]  # parent, last name, length
        self._grafts: dict[tuple[int, int, int], int] = {}

    def extend(self, path: int, name: str) -> int:
        number = self._numbers.get((path, name))
        if number is None:
            length = self._nodes[path][2]
            if length >= MAX_DEPTH:
                return path
            number = self._numbers[path, name] = len(self._nodes)
            self._nodes.append((path, name, length + 1))
        return number

    def graft(self, path: int, old_root: int, new_root: int) -> int:
        """`path`, with `new_root` in place of its beginning `old_root`."""
        key = path, old_root, new_root
        if key not in self._grafts:
            self._grafts[key] = reduce(self.extend, self.names(path)[self._nodes[old_root][2] :], new_root)
        return self._grafts[key]

    def names(self, path: int) -> tuple[str, ...]:
        names = []
        while path:
            path, name, _ = self._nodes[path]
            names.append(name)
        return tuple(reversed(names))


def kind_of(role: int, name: str) -> Kind:
    if role == Role.KERNEL:
        return Kind.COLLECTIVE if is_collective_kernel(name) else Kind.COMPUTE
    if role == Role.TRANSFER:
        return Kind.COPY
    if role == Role.RUNTIME_CALL or only_queues_collective(name):
        return Kind.RUNTIME
    if is_host_collective(name):
        return Kind.COLLECTIVE
    return Kind.INPUT if name.startswith("enumerate(DataLoader)#") else Kind.COMPUTE


class _Frame(NamedTuple):
    end_ns: int
    stack: int
    modules: int


_Place = tuple[int, int]  # the paths of a scope and of a stack
_NO_PLACE = (0, 0)


class _Backward(NamedTuple):
    """A backward op: its sequence number, the scope and stack of its forward op, and the frame that it began in."""

    sequence: int
    place: _Place
    frame: _Frame


# An op that has begun: its end and row, and what it hands down to the ops inside it. That is the path of annotations,
# the backward op, the innermost operator unless an annotation is further in, the kind, and the innermost costed row.
# A plain tuple, since making a named one for each event takes a quarter of the walk.
_Running = tuple[int, int, int, _Backward | None, str, Kind, int]

_NEVER = 2**64
_NO_FRAME = _Frame(_NEVER, 0, 0)
_NO_OP: _Running = (_NEVER, -1, 0, None, "", Kind.COMPUTE, -1)


class Nesting:
    """The result of the walk. The arrays have an entry for each row of the trace, and -1 stands for none.

    `site` numbers the keys of `sites`. `costed` is the row of the innermost op with a cost that is or holds the event,
    and `costs` has those costs by row, less those of ops that only wrap a matrix op. `wrappers` are the rows of those
    whose work another op inside them may have done. `holder` is the innermost op around an op or an allocation, and
    for a runtime call the innermost operator or annotation. `stack` is the path of a frame's stack.
    """

    def __init__(self, trace: Trace) -> None:
        self.paths = Paths()
        self.sites: dict[Site, int] = {}
        self.costs: dict[int, Cost] = {}
        self.wrappers: set[int] = set()
        self.self_ns = array("q", trace.duration_ns)
        self.site, self.costed, self.holder, self.stack = (array("i", [-1]) * len(trace) for _ in range(4))
        self._trace = trace
        self._names = list(trace.names)
        self._kinds = [kind_of(Role.OPERATOR, name) for name in self._names]
        self._known_costs: dict[tuple[int, Inputs], Cost | None] = {}
        # Places of forward ops by sequence number. Those that run again inside a backward op, for activation
        # checkpointing, may be numbered by another thread's counter.
        self._forward: dict[int, _Place] = {}
        self._recomputed: dict[int, _Place] = {}
        self._walk()

    def _walk(self) -> None:
        # Frames and ops nest apart: an annotation begins in the frame of `__enter__` and ends in that of `__exit__`.
        threads = [([_NO_FRAME], [_NO_OP]) for _ in self._trace.threads]
        frame_role, memory_role = int(Role.FRAME), int(Role.MEMORY)
        for row, role, name, thread, start_ns, end_ns in _host_events(self._trace):
            frames, ops = threads[thread]
            while frames[-1].end_ns <= start_ns:
                frames.pop()
            while ops[-1][0] <= start_ns:
                ops.pop()
            parent = ops[-1]
            parent_end_ns, parent_row = parent[0], parent[1]
            if role == frame_role:
                self._enter_frame(row, frames, self._names[name], end_ns)
            elif role == memory_role:
                self.holder[row] = parent_row
            else:
                if parent_row >= 0:
                    self.self_ns[parent_row] -= (end_ns if end_ns < parent_end_ns else parent_end_ns) - start_ns
                depth = -1
                while frames[depth].end_ns < end_ns:
                    depth -= 1
                ops.append(self._enter_op(row, role, name, end_ns, parent, frames[depth]))

    def _enter_frame(self, row: int, frames: list[_Frame], name: str, end_ns: int) -> None:
        if name.startswith("<built-in ") or len(frames) > 2 * MAX_DEPTH:  # a built-in is no line of code
            return
        _, stack, modules = frames[-1]
        if name.startswith(_MODULE_PREFIX):
            modules = self.paths.extend(modules, name.removeprefix(_MODULE_PREFIX))
        else:
            stack = self.paths.extend(stack, name)
        self.stack[row] = stack
        frames.append(_Frame(end_ns, stack, modules))

    def _enter_op(self, row: int, role: int, name: int, end_ns: int, parent: _Running, frame: _Frame) -> _Running:
        _, parent_row, annotations, backward, operator, kind, costed = parent
        place = self._place_in(backward, frame) if backward else (frame.modules or annotations, frame.stack)
        if role == _RUNTIME_CALL:
            scope = self.paths.extend(place[0], operator) if operator else place[0]
            site = scope, place[1], name, _RUNTIME
            in_call = parent_row >= 0 and self._trace.role[parent_row] == _RUNTIME_CALL
            self.holder[row] = self.holder[parent_row] if in_call else parent_row
        else:
            self.holder[row] = parent_row
            if self._trace.link[row] >= 0:
                place, backward = self._follow_sequence(row, place, backward, frame)
            if self._kinds[name] or kind not in _INHERITED:
                kind = self._kinds[name]
            site = place[0], place[1], name, kind
            if role == _ANNOTATION:
                annotations, operator = self.paths.extend(annotations, self._names[name]), ""
            else:
                operator = self._names[name]
                inputs = self._trace.inputs[row]
                if inputs is not None and (cost := self._cost(name, inputs)):
                    self._add_cost(row, cost, around=costed)
                    costed = row
        number = self.sites.get(site)
        self.site[row] = self.sites.setdefault(site, len(self.sites)) if number is None else number
        self.costed[row] = costed
        return end_ns, row, annotations, backward, operator, kind, costed

    def _follow_sequence(
        self, row: int, place: _Place, backward: _Backward | None, frame: _Frame
    ) -> tuple[_Place, _Backward | None]:
        """Notes the place of a forward op. A backward op takes that place, and hands it down to the ops inside it."""
        sequence = self._trace.link[row]
        if not self._trace.backward[row]:
            # Several ops show the next number; the last of them is the one that takes it.
            places = self._recomputed if backward else self._forward
            places[sequence] = place
            return place, backward
        if backward and backward.sequence == sequence:
            return place, backward

        recomputed = self._recomputed.get(sequence) if backward else None
        forward = recomputed or self._forward.get(sequence)
        if forward is None or forward == _NO_PLACE:
            return place, backward
        return forward, _Backward(sequence, forward, frame)

    def _add_cost(self, row: int, cost: Cost, around: int) -> None:
        """`around` is the innermost costed op around this one. `mean` wraps a `sum`, but a sum not its `fill_`."""
        self.costs[row] = cost
        if around not in self.costs:
            return
        if is_matrix_op(self._names[self._trace.name[row]]):
            del self.costs[around]
        elif not is_matrix_op(self._names[self._trace.name[around]]) and 2 * cost.nbytes >= self.costs[around].nbytes:
            self.wrappers.add(around)

    def _place_in(self, backward: _Backward, frame: _Frame) -> _Place:
        """Python code that runs inside a backward op continues the forward op's stack, and may enter modules."""
        if frame is backward.frame:
            return backward.place
        scope, stack = backward.place
        stack = self.paths.graft(frame.stack, backward.frame.stack, stack)
        return (scope if frame.modules == backward.frame.modules else frame.modules), stack

    def _cost(self, name: int, inputs: Inputs) -> Cost | None:
        if (name, inputs) not in self._known_costs:
            self._known_costs[name, inputs] = cost_of(self._names[name], inputs)
        return self._known_costs[name, inputs]


def _host_events(trace: Trace) -> Iterator[tuple[int, int, int, int, int, int]]:
    """Row, role, name, thread, start and end of the host's timed events, each before those inside it."""
    role, name, thread = np.asarray(trace.role), np.asarray(trace.name), np.asarray(trace.thread)
    start, duration = np.asarray(trace.start_ns), np.asarray(trace.duration_ns)
    on_host = (role <= Role.RUNTIME_CALL) | (role == Role.FRAME) | (role == Role.MEMORY)
    order: NDArray[Any] = np.flatnonzero(on_host & (duration >= 0))
    order = order[np.lexsort((role[order] != Role.FRAME, -duration[order], start[order]))]
    for first in range(0, len(order), _ROWS_AT_ONCE):
        rows = order[first : first + _ROWS_AT_ONCE]
        columns = (rows, role[rows], name[rows], thread[rows], start[rows], start[rows] + duration[rows])
        yield from zip(*(column.tolist() for column in columns), strict=True)
