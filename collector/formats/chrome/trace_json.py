"""The text of a Chrome trace, written piece by piece."""

import json
from collections.abc import Iterable, Iterator

_CHUNK_BYTES = 256 * 1024


def document(events: Iterable[str], base_ns: int = 0) -> Iterator[bytes]:
    """A trace of `events`, each a JSON object whose times count from `base_ns`."""
    pending = [f'{{"displayTimeUnit":"ns","baseTimeNanoseconds":{base_ns},"traceEvents":[']
    size, separator = 0, "\n"
    for event in events:
        pending += separator, event
        size, separator = size + len(event), ",\n"
        if size >= _CHUNK_BYTES:
            yield "".join(pending).encode()
            pending, size = [], 0
    yield "".join([*pending, "\n]}\n"]).encode()


def micros(ns: int) -> str:
    """Exact, where a float would round. `ns` is not negative."""
    return f"{ns // 1000}.{ns % 1000:03d}"


def span(name: str, category: str, pid: int, tid: int, start_ns: int, duration_ns: int, args: object) -> str:
    return (
        f'{{"ph":"X","name":{json.dumps(name)},"cat":"{category}","pid":{pid},"tid":{tid},'
        f'"ts":{micros(start_ns)},"dur":{micros(duration_ns)},"args":{json.dumps(args)}}}'
    )


def title(name: str, pid: int, tid: int | None = None) -> str:
    """Names a process, or one of its threads."""
    what = "process_name" if tid is None else "thread_name"
    return json.dumps({"ph": "M", "name": what, "pid": pid, "tid": tid or 0, "args": {"name": name}})
