"""What a trace says beside its events: its base time, its devices, and who recorded it."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from collector.formats.bad_times import LATEST_NS
from collector.formats.chrome.events import BAD_NUMBER, integer
from collector.model.errors import InputError
from collector.model.watching.worker_info import ProcessGroup, WorkerInfo

_MAX_RANKS = 1 << 20
_RANK = re.compile(r"[0-9]{1,7}")


class _Device(msgspec.Struct):
    id: Any = None
    name: str | None = None


class _Group(msgspec.Struct):
    pg_name: Any = None
    pg_desc: Any = None
    pg_size: Any = None
    ranks: Any = None


class _Job(msgspec.Struct):
    rank: Any = None
    world_size: Any = None
    pg_config: list[_Group] | dict[str, Any] | None = None  # some versions of 2023 wrote a dict, which has no ranks


class Header(msgspec.Struct):
    base_time: Any = msgspec.field(name="baseTimeNanoseconds", default=None)
    job: _Job | None = msgspec.field(name="distributedInfo", default=None)
    devices: list[_Device] | None = msgspec.field(name="deviceProperties", default=None)
    host_name: Any = None

    def base_ns(self) -> int:
        base_ns = _whole_number(self.base_time, 0)
        if not 0 <= base_ns < LATEST_NS:
            raise InputError(f"has the base time {base_ns}, which is out of range; export the trace again")
        return base_ns

    def rank(self) -> int | None:
        rank = _whole_number(self.job.rank, -1) if self.job else -1
        return rank if rank >= 0 else None

    def device_models(self) -> dict[int, str]:
        return {_whole_number(device.id, 0): device.name for device in self.devices or () if device.name}

    def worker_info(self, groups_in_events: Iterable[ProcessGroup], pipelines: Iterable[str] = ()) -> WorkerInfo:
        """The header lists whole groups, so it counts before what the collectives say."""
        groups = {group.name: group for group in groups_in_events}
        for group in self._groups():
            if group.ranks or group.name not in groups:
                groups[group.name] = group
        for name in pipelines:
            marked = f"{groups[name].description} [pipeline]"
            groups[name] = ProcessGroup(name, marked, groups[name].ranks)
        return WorkerInfo(host=str(self.host_name or ""), rank=self.rank(), groups=tuple(groups.values()))

    def _groups(self) -> Iterable[ProcessGroup]:
        if not self.job or not isinstance(self.job.pg_config, list):
            return
        world_size = _whole_number(self.job.world_size, 0)
        for listed in self.job.pg_config:
            if listed.pg_name is None:
                continue
            group = process_group(listed.pg_name, listed.pg_desc, listed.ranks)
            # The default group may list no ranks, since it has all.
            if not group.ranks and _whole_number(listed.pg_size, -1) == world_size <= _MAX_RANKS:
                group = ProcessGroup(group.name, group.description, tuple(range(world_size)))
            yield group


def process_group(name: object, description: object, ranks: object) -> ProcessGroup:
    """`ranks` is a list, or the text of one. Where they cannot be known, the group has none."""
    return ProcessGroup(str(name), str(description or ""), _ranks(str(ranks or "")))


def _ranks(text: str) -> tuple[int, ...]:
    """torch shortens a long list to `[0, 8, 16, ..., 504]`. Evenly spaced ranks can be restored from that."""
    before, dots, after = text.partition("...")
    listed = tuple(int(rank) for rank in _RANK.findall(before))
    if not dots:
        return listed
    last = _RANK.search(after)
    if not last or len(listed) < 2 or listed[1] <= listed[0] or int(last[0]) > _MAX_RANKS:
        return ()
    restored = tuple(range(listed[0], int(last[0]) + 1, listed[1] - listed[0]))
    fits = restored[: len(listed)] == listed and restored[-1] == int(last[0])
    return restored if fits else ()


def _whole_number(value: Any, absent: int) -> int:
    try:
        return integer(value, absent)
    except BAD_NUMBER:
        raise InputError("has a base time, rank or device id that is not a whole number in range") from None
