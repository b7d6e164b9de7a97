"""Combining `OpMetricsDb`s by XProf's rules, in which the order of the sources decides the metadata."""

import warnings
from collections.abc import Iterable
from typing import Any

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import DecodeError, Message

from collector.model.errors import InputError
from collector.proto.v1.op_metrics_pb2 import OpMetrics, OpMetricsDb

ROW_METADATA = (
    "long_name",
    "fingerprint",
    "category",
    "provenance",
    "deduplicated_name",
    "core_type",
    "computation_primitive_size",
)
ROW_METADATA_MESSAGES = ("layout", "children", "source_info")
ROW_FLAGS = ("is_eager", "autotuned")
ROW_INTEGER_SUMS = (
    "occurrences",
    "time_ps",
    "self_time_ps",
    "normalized_time_ps",
    "flops",
    "model_flops",
    "bytes_accessed",
    "dma_stall_ps",
)
ROW_FLOAT_SUMS = ("flops_v2", "model_flops_v2", "estimated_flops", "estimated_bytes_accessed")
DB_SUMS = (
    "total_host_infeed_enq_duration_ps",
    "total_host_infeed_enq_start_timestamp_ps_diff",
    "total_time_ps",
    "total_op_time_ps",
    "normalized_total_op_time_ps",
    "idle_time_ps",
    "busy_time_ps",
    "idle_time_high_confidence_ps",
    "busy_time_high_confidence_ps",
)
PRECISION_SUMS = ("compute_16bit_ps", "compute_32bit_ps")


def largest(field: str) -> int:
    """The largest value that an integer field of these messages holds."""
    return 2**32 - 1 if field in ("occurrences", "num_cores") else 2**64 - 1


class OpMetricsDbCombiner:
    """Adds databases, one after the other, into `db`.

    A sum too large for its field stays at the field's largest value and gives a `RuntimeWarning`.
    While the combiner is in use, nothing else may add or remove rows of `db`.
    """

    def __init__(self, db: OpMetricsDb | None = None) -> None:
        """Combines into `db`, on top of what it holds, or else into a new database."""
        if db is not None and not isinstance(db, OpMetricsDb):
            raise InputError("the destination is not a collector.OpMetricsDb; start empty and combine() it instead")
        self.db = OpMetricsDb() if db is None else db
        self._rows = {(row.hlo_module_id, row.name): row for row in self.db.metrics_db}

    def combine(self, source: Message, update_num_cores: bool = True) -> None:
        """Adds `source`, our `OpMetricsDb` or XProf's. Turn `update_num_cores` off for more data of the same core."""
        source = as_op_metrics_db(source)
        _add(source, self.db, DB_SUMS)
        self.db.precision_stats.SetInParent()
        _add(source.precision_stats, self.db.precision_stats, PRECISION_SUMS)
        for row in source.metrics_db:
            key = (row.hlo_module_id, row.name)
            if key not in self._rows:
                self._rows[key] = self.db.metrics_db.add(hlo_module_id=row.hlo_module_id, name=row.name)
            self.copy_metadata(row, self._rows[key])
            self.combine_row(row, self._rows[key], update_num_cores)

    @staticmethod
    def copy_metadata(source: OpMetrics, destination: OpMetrics) -> None:
        """Gives `destination` each piece of metadata that it lacks. Children are copied whole, never merged."""
        for field in ROW_METADATA:
            if not getattr(destination, field):
                setattr(destination, field, getattr(source, field))
        if source.HasField("stable_op_id") and not destination.HasField("stable_op_id"):
            destination.stable_op_id = source.stable_op_id
        for part in ROW_METADATA_MESSAGES:
            if source.HasField(part) and not destination.HasField(part):  # type: ignore[arg-type]
                # Through bytes, so that either row may be of XProf's class.
                getattr(destination, part).SetInParent()
                getattr(destination, part).MergeFromString(getattr(source, part).SerializeToString())

    @staticmethod
    def combine_row(source: OpMetrics, destination: OpMetrics, update_num_cores: bool = True) -> None:
        """Adds the figures of `source` to `destination`, whose metadata stays as it is."""
        if destination.occurrences == 0 or source.min_time_ps < destination.min_time_ps:
            destination.min_time_ps = source.min_time_ps
        _add(source, destination, ROW_INTEGER_SUMS)
        if update_num_cores:
            _add(source, destination, ["num_cores"])
        for field in ROW_FLOAT_SUMS:
            setattr(destination, field, getattr(destination, field) + getattr(source, field))
        if source.HasField("vdd_energy_j"):
            destination.vdd_energy_j += source.vdd_energy_j
        for field in ROW_FLAGS:
            if getattr(source, field):
                setattr(destination, field, True)
        OpMetricsDbCombiner.combine_memory_breakdown(
            source.memory_accessed_breakdown, destination.memory_accessed_breakdown
        )

    @staticmethod
    def combine_memory_breakdown(
        source: Iterable[OpMetrics.MemoryAccessed],
        destination: "RepeatedCompositeFieldContainer[OpMetrics.MemoryAccessed]",
    ) -> None:
        """Adds each entry's bytes to the entry of `destination` with the same memory space and direction."""
        entries = {(entry.memory_space, entry.operation_type): entry for entry in destination}
        for entry in source:
            key = (entry.memory_space, entry.operation_type)
            if key not in entries:
                entries[key] = destination.add(memory_space=entry.memory_space, operation_type=entry.operation_type)
            _add(entry, entries[key], ["bytes_accessed"])


def as_op_metrics_db(db: Message) -> OpMetricsDb:
    """`db` as our class: itself, or a copy of XProf's message of that name."""
    if isinstance(db, OpMetricsDb):
        return db
    if not isinstance(db, Message) or db.DESCRIPTOR.name != "OpMetricsDb":
        raise InputError(f"expected an OpMetricsDb, ours or XProf's, but got {type(db).__name__}")
    try:
        return OpMetricsDb.FromString(db.SerializeToString())
    except DecodeError as error:
        raise InputError(f"the OpMetricsDb does not have XProf's layout: {error}") from None


def _add(source: Message, destination: Message, fields: Iterable[str]) -> None:
    for field in fields:
        total = getattr(destination, field) + getattr(source, field)
        if total > largest(field):
            total = largest(field)
            warnings.warn(f"the sum of {field} is too large for the field and stays at {total}", RuntimeWarning, 3)
        setattr(destination, field, total)


def merge_metadata(left: bytes, right: bytes) -> bytes:
    """Joins two serialized rows of metadata in a way that does not depend on their order: the smaller value stays."""
    if left == right:
        return left
    values: dict[str, list[Any]] = {}
    for row in (left, right):
        for field, value in OpMetrics.FromString(row).ListFields():
            values.setdefault(field.name, []).append(value)
    smallest = {
        name: min(given, key=lambda value: value.SerializeToString() if isinstance(value, Message) else value)
        for name, given in values.items()
    }
    return OpMetrics(**smallest).SerializeToString()
