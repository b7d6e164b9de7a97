"""Finds the trace files under some paths. Protobuf files do not say what they are, so their names decide."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from collector.model.errors import InputError
from collector.model.text import natural_order

# By type, and tried in this order on the name without `.gz`. What a pattern matches is no part of the file's stem.
_NAMES = {
    "xplane": r"\.xplane\.pb$",
    "profile": r"\.profile\.pb$",
    "op-metrics": r"\.op_metrics\.pb$",
    "pytorch": r"((\.[0-9]{9,})?\.pt)?(\.trace)?\.json$",  # TensorBoard's handler puts the time after the worker
    "run-metadata": r"^(?=run_meta)",
    "graph": r"^(?=graph\.pb(txt)?$)",
    "op-log": r"^(?=op_log|tfprof_log)",
}
FILE_TYPES = tuple(_NAMES)
_DESCRIPTIONS = ("graph", "op-log")  # they describe the ops of the RunMetadata beside them


@dataclass(frozen=True, slots=True)
class TraceFile:
    """`named` says that the user gave this very path, rather than a folder above it."""

    path: Path
    type: str
    named: bool

    @property
    def stem(self) -> str:
        """The name without the suffixes that tell the type."""
        name = _plain_name(self.path)
        return re.sub(_NAMES[self.type], "", name, flags=re.IGNORECASE) or name


def find_files(paths: Sequence[Path], file_type: str | None, note: Callable[[str], None]) -> list[TraceFile]:
    """The files to read, each once, with a `note` on those that are skipped. Folders are searched to any depth.

    `file_type` overrides every name, except that a graph or an op log in a folder stays one.
    """
    if file_type is not None and file_type not in FILE_TYPES:
        raise InputError(f"there is no file type {file_type!r}; use one of {', '.join(FILE_TYPES)}")
    found: dict[str, TraceFile] = {}
    for path in paths:
        try:
            for file in _in_folder(path, file_type, note) if path.is_dir() else _with_descriptions(path, file_type):
                found.setdefault(os.path.realpath(file.path), file)
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}; check the path") from None
    files = list(found.values())
    originals = {(file.type, file.path.parent, file.stem): file for file in files}
    kept = []
    for file in files:
        repeated = {"op-metrics": "profile", "pytorch": "xplane"}.get(file.type, "")
        if original := originals.get((repeated, file.path.parent, file.stem)):
            alone = "; name it alone for the totals of the run's whole life" if repeated == "profile" else ""
            note(f"skipped {file.path}, which repeats {original.path.name}{alone}")
        else:
            kept.append(file)
    # Of a step that is in several snapshots the first copy counts, and the newest snapshot has the most of it.
    snapshots = sorted((file for file in kept if file.type == "profile"), key=lambda file: file.path.name, reverse=True)
    return [file for file in kept if file.type != "profile"] + snapshots


def _with_descriptions(path: Path, file_type: str | None) -> Iterator[TraceFile]:
    path.stat()
    own_type = file_type or _type_by_name(path)
    if own_type is None and _plain_name(path).lower().endswith((".pb", ".pbtxt")):
        raise InputError(f"{path}: its name does not say what it is; give --type, one of {', '.join(FILE_TYPES)}")
    if own_type == "run-metadata":
        for beside in sorted(path.parent.iterdir()):
            if beside != path and (other := _type_by_name(beside)) in _DESCRIPTIONS and beside.is_file():
                yield TraceFile(beside, other, named=False)
    yield TraceFile(path, own_type or "pytorch", named=True)  # JSON does say what it is


def _in_folder(folder: Path, file_type: str | None, note: Callable[[str], None]) -> Iterator[TraceFile]:
    def fail(error: OSError) -> None:
        raise error

    others = []
    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names, key=natural_order) if not name.startswith(".")):
            by_name = _type_by_name(path)
            own_type = by_name if by_name in _DESCRIPTIONS else file_type or by_name
            if own_type and path.is_file():
                yield TraceFile(path, own_type, named=False)
            else:
                others.append(path.name)
    if others:
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        note(f"skipped {', '.join(others[:3])}{more} in {folder}: not named like a trace")


def _type_by_name(path: Path) -> str | None:
    name = _plain_name(path)
    return next((kind for kind, pattern in _NAMES.items() if re.search(pattern, name, re.IGNORECASE)), None)


def _plain_name(path: Path) -> str:
    return path.stem if path.suffix.lower() == ".gz" else path.name
