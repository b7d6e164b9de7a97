"""A dump, as a pickle or as JSON, becomes the pulse that its rank would have sent."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import msgspec

from collector.formats.content import Content
from collector.formats.file_types import TraceFile
from collector.formats.flight_recorder.plain_pickle import MAX_DEPTH, load_plain
from collector.formats.parts import NotATraceError, Part
from collector.model.errors import InputError, LimitError
from collector.model.recording import Recording
from collector.model.tracing.ops import Frame
from collector.model.watching.pulses import GroupProgress, Pulse, ThreadStack
from collector.model.watching.worker_info import ProcessGroup, WorkerInfo, shared_group

MAX_DUMP_BYTES = 64 * 2**20

_PICKLE_START = b"\x80"
_JSON_KEYS = re.compile(rb'"(collective_seq_id|last_enqueued_collective)"\s*:|"pg_config"\s*:\s*\{')
_PICKLE_KEYS = re.compile(rb"pg_config|pg_status|collective_seq_id")
_RANK = re.compile(r"([0-9]{1,9})(\.[a-z]+)?$", re.IGNORECASE)
_RANKS = re.compile(r"\[?[0-9,\s]*\]?")
_OTHER_END = re.compile(r"(?:->|<-)([0-9]{1,9})$")  # as in `nccl:send 0->3`, by rank within the group
_MAX_FRAMES = 50
_MAX_TEXT = 256

_Counter = Annotated[int, msgspec.Meta(ge=-1, le=2**62)]


class _Frame(msgspec.Struct):
    name: str = ""
    filename: str = ""
    line: Annotated[int, msgspec.Meta(ge=-1, le=2**31)] = 0


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]
    pg_id: int | None = None
    collective_seq_id: _Counter = 0
    p2p_seq_id: _Counter = 0
    is_p2p: bool = False
    profiling_name: str = ""
    state: str = ""
    retired: bool = False
    frames: list[_Frame] = []

    @property
    def is_pending(self) -> bool:
        """gloo leaves the state at `scheduled`, and only retires an entry."""
        return self.state != "completed" and not self.retired


class _Config(msgspec.Struct):
    desc: str = ""
    ranks: str | list[int] = ""


class _Status(msgspec.Struct):
    last_enqueued_collective: _Counter = 0
    last_completed_collective: _Counter = 0


class _Dump(msgspec.Struct):
    pg_config: dict[str, _Config] | None = None
    pg_status: dict[str, _Status] = {}
    entries: list[_Entry] = []


def is_dump(head: bytes) -> bool:
    """Whether a file that starts so is a dump, whatever its name."""
    if head.startswith(_PICKLE_START):
        return _PICKLE_KEYS.search(head) is not None
    return _JSON_KEYS.search(head) is not None and b'"traceEvents"' not in head


def read_dump(file: TraceFile, content: Content) -> list[Part]:
    dump = _parse(content)
    named = _RANK.search(file.stem)
    if named is None:
        raise InputError("is a flight recorder's dump, but its name does not end in its rank, as `_dump_3` does")
    rank = int(named[1])

    groups = {
        name: shared_group(ProcessGroup(name, config.desc, _ranks_of(config)))
        for name, config in (dump.pg_config or {}).items()
        if name  # gloo lists one group, without a name or ranks
    }
    for entry in dump.entries:
        name, description = entry.process_group
        groups.setdefault(name, ProcessGroup(name, description))

    pulse = Pulse(overdue=True, threads=_threads(dump.entries), groups=_progress(dump, groups))
    info = WorkerInfo(rank=rank, groups=tuple(groups.values()))
    return [Part(Recording(f"rank-{rank}", pulse=pulse, info=info), content.digest())]


def _parse(content: Content) -> _Dump:
    data = bytearray(content.read(4096) or b"")
    is_pickle = data.startswith(_PICKLE_START)
    if not data:
        raise NotATraceError("is empty; was the job killed while writing it?")
    if not is_pickle and not is_dump(bytes(data)):
        raise NotATraceError("is not a flight recorder's dump")
    while chunk := content.read(2**20):
        data += chunk
        if len(data) > MAX_DUMP_BYTES:
            raise LimitError(f"holds more than {MAX_DUMP_BYTES} bytes, the limit for a flight recorder's dump")

    try:
        if is_pickle:
            value = load_plain(bytes(data))
            if not isinstance(value, dict):
                raise NotATraceError("is a pickle, but not a flight recorder's dump")
            dump = msgspec.convert(value, _Dump, strict=False)
        else:
            dump = msgspec.json.decode(data.decode("utf-8-sig", "replace"), type=_Dump, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"is not as PyTorch 2.4 and later write a flight recorder's dump: {error}") from None
    except msgspec.DecodeError as error:
        raise InputError(f"is damaged or cut short ({error}); was the job killed while writing it?") from None
    except RecursionError:
        raise LimitError(f"is nested more than {MAX_DEPTH} deep, which no flight recorder's dump is") from None
    if dump.pg_config is None and not dump.entries:
        raise NotATraceError("is not a flight recorder's dump")
    return dump


def _ranks_of(config: _Config) -> tuple[int, ...]:
    text = str(config.ranks)
    if len(text) > 2**20 or not _RANKS.fullmatch(text) or re.search(r"[0-9]{10}", text):
        raise InputError(f"lists a group's ranks as {text[:40]!r}, and not as numbers such as [0, 1]")
    return tuple(int(rank) for rank in re.findall(r"[0-9]+", text))


def _threads(entries: Sequence[_Entry]) -> tuple[ThreadStack, ...]:
    """A dump has no stack of the present. That of the oldest pending collective says where the rank waits."""
    oldest = next((entry for entry in entries if entry.is_pending), None)
    if oldest is None or not oldest.frames:
        return ()
    frames = [
        Frame(frame.filename[-_MAX_TEXT:], max(frame.line, 0), frame.name[:_MAX_TEXT])
        for frame in reversed(oldest.frames[:_MAX_FRAMES])
    ]
    return (ThreadStack("main", runs_steps=True, frames=tuple(frames)),)


def _progress(dump: _Dump, groups: dict[str, ProcessGroup]) -> tuple[GroupProgress, ...]:
    by_group: defaultdict[str, list[_Entry]] = defaultdict(list)
    for entry in dump.entries:
        by_group[entry.process_group[0]].append(entry)
    progress = {name: _progress_by_entries(groups[name], entries) for name, entries in by_group.items()}

    for local_id, name in _names_by_local_id(dump).items():
        if name not in progress and local_id in dump.pg_status:
            progress[name] = _progress_by_status(name, dump.pg_status[local_id])
    return tuple(progress.values())


def _progress_by_entries(group: ProcessGroup, entries: Sequence[_Entry]) -> GroupProgress:
    """Sends and receives are numbered apart from collectives, and each pair of ranks has a different count of them."""
    enqueued = max(0, *(entry.collective_seq_id for entry in entries))
    oldest = next((entry for entry in entries if entry.is_pending), None)
    if oldest is None:
        return GroupProgress(group.name, enqueued, enqueued)

    operation = oldest.profiling_name.rpartition(":")[2].partition(" ")[0].lstrip("_")[:_MAX_TEXT]
    if not oldest.is_p2p:
        return GroupProgress(group.name, enqueued, max(oldest.collective_seq_id - 1, 0), operation)

    other_ends = (_OTHER_END.search(entry.profiling_name) for entry in entries if entry.is_p2p and entry.is_pending)
    places = {int(other_end[1]) for other_end in other_ends if other_end}
    peers = [group.ranks[place] for place in sorted(places) if place < len(group.ranks)]
    return GroupProgress(group.name, enqueued, enqueued, operation or "recv", tuple(peers))


def _progress_by_status(name: str, status: _Status) -> GroupProgress:
    return GroupProgress(name, max(status.last_enqueued_collective, 0), max(status.last_completed_collective, 0))


def _names_by_local_id(dump: _Dump) -> dict[str, str]:
    """`pg_status` goes by ids that differ from rank to rank, and only an entry pairs one with a group's name.

    Both count up as groups are made. So where the two tables are equally long, they pair up in order.
    """
    known = {str(entry.pg_id): entry.process_group[0] for entry in dump.entries}
    local_ids, names = list(dump.pg_status), list(dump.pg_config or ())
    are_numbers = all(re.fullmatch(r"[0-9]{1,9}", key) for key in (*local_ids, *names))
    if len(local_ids) != len(names) or not are_numbers:
        return known
    in_order = dict(zip(sorted(local_ids, key=int), sorted(names, key=int), strict=True))
    return in_order if known.items() <= in_order.items() else known
