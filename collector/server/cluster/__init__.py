"""Several collectors on one NATS JetStream. This file is all of it that a single daemon imports."""

import re
from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from collector.model.errors import InputError
from collector.server.background.tasks import Tasks
from collector.server.settings import Settings
from collector.store.directory import DataDirectory
from collector.store.snapshots import SnapshotFiles

if TYPE_CHECKING:
    from collector.server.cluster.member import Member


_CLUSTER_SETTINGS = ("shard", "advertise", "nats_credentials", "nats_ca", "tls_peer_ca")
_SHARD = re.compile(r"(?P<index>[0-9]{1,9})/(?P<count>[0-9]{1,9})")


def check_settings(settings: Settings) -> None:
    """Raises InputError for cluster settings that cannot work."""
    if not settings.nats:
        for name in _CLUSTER_SETTINGS:
            if getattr(settings, name):
                raise InputError(f"--{name.replace('_', '-')} is for a collector in a cluster; give --nats too")
        return
    if not (find_spec("nats") and find_spec("nkeys")):
        raise InputError("--nats needs the cluster extra; install it in a checkout with: pip install '.[cluster]'")
    share_of(settings)


def share_of(settings: Settings) -> range:
    """The partitions that `--shard` stands for."""
    match = _SHARD.fullmatch(settings.shard or "0/1")
    if not match or int(match["index"]) >= int(match["count"]):
        raise InputError(f"--shard cannot be {settings.shard!r}: expected I/N with I from 0 to N-1, such as 0/2")
    index = int(match["index"])
    count = int(match["count"])
    if count > settings.nats_partitions:
        raise InputError(f"--shard {settings.shard}: N can be at most --nats-partitions, {settings.nats_partitions}")
    return range(index, settings.nats_partitions, count)


def join(
    directory: DataDirectory, files: SnapshotFiles, settings: Settings, tasks: Tasks
) -> AbstractAsyncContextManager["Member"]:
    """Claims this collector's partitions and recovers their state."""
    from collector.server.cluster.member import open_member

    return open_member(directory, files, settings, tasks)
