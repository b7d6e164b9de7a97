"""Reads the Chrome trace that JAX and XProf make of an XSpace, such as `perfetto_trace.json.gz`."""

import re
from collections import defaultdict

import msgspec

from collector.formats.chrome.other_events import Id, OtherEvents
from collector.formats.xla.planes import Event, Line, Plane, Space, is_derived
from collector.formats.xla.xplane import Reading, read_space

_PLANE_NAME = re.compile(r"/host:CPU|/device:[A-Z]+:[0-9]+.*")  # a host's name may come before it
_EVENT_LIMIT = 1_000_000  # the converter keeps only the earliest events of a larger XSpace


def is_xla_trace(events: OtherEvents) -> bool:
    return any(_PLANE_NAME.search(name) for name in events.process_names.values())


def read_xla_trace(events: OtherEvents) -> Reading:
    """A process is a plane, a thread is a line, and an event's arguments are its stats."""
    threads: defaultdict[str, defaultdict[Id, list[Event]]] = defaultdict(lambda: defaultdict(list))
    thread_names = {}
    for one in events.slices:
        if is_derived(one.tid):
            continue
        stated = msgspec.structs.asdict(one.args).items()
        stats = {name: value for name, value in stated if isinstance(value, str | int)}
        process = events.process_of(one)
        name = _full_name(one.name, stats.get("long_name"))
        threads[process][one.tid].append(Event(name, stats, one.start_ns * 1000, one.duration_ns * 1000))
        thread_names[process, one.tid] = events.thread_of(one)

    planes = []
    for process, own in threads.items():
        named = _PLANE_NAME.search(process)
        lines = [Line(thread_names[process, thread], line) for thread, line in own.items()]
        planes.append(Plane(named[0] if named else process, {}, lines))
    reading = read_space(Space(planes))

    if 0.99 * _EVENT_LIMIT <= len(events.slices) <= _EVENT_LIMIT:
        cut = f"has about the {_EVENT_LIMIT:,} events at which XLA cuts a Chrome trace; give the .xplane.pb for all"
        return reading._replace(warnings=[cut, *reading.warnings])
    return reading


def _full_name(shown: str, long_name: object) -> str:
    """Where an event has a shorter name for display, its own is among the arguments."""
    return long_name if isinstance(long_name, str) and long_name else shown
