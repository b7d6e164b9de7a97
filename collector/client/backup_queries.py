"""The query client's call for a backup."""

from typing import BinaryIO

from collector.client.transport.connection import Connection
from collector.proto.v1.backup_pb2 import BackupRequest
from collector.proto.v1.backup_pb2_grpc import BackupsStub


class BackupQueries(Connection):
    def backup(self, out: BinaryIO) -> None:
        """Writes a ZIP file of all the daemon's data, for `opcollector restore`."""
        self._download(BackupsStub(self._channel).Backup, BackupRequest(), out)
