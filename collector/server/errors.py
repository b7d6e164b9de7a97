"""The daemon's temporary refusals, and the gRPC and HTTP status of each kind of error."""

from typing import NamedTuple

from grpc import StatusCode

from collector.model.errors import InputError, LimitError, NotFoundError
from collector.store.errors import DamagedError, StorageError


class UnavailableError(Exception):
    """The daemon cannot take this now, and the caller should try again. The message starts with "the daemon"."""


class BusyError(Exception):
    """Too many queries are waiting."""


class Statuses(NamedTuple):
    grpc: StatusCode
    http: int


# The first kind that fits counts, so a subclass stands before its base.
_STATUSES: dict[type[Exception], Statuses] = {
    NotFoundError: Statuses(StatusCode.NOT_FOUND, 404),
    LimitError: Statuses(StatusCode.OUT_OF_RANGE, 400),
    InputError: Statuses(StatusCode.INVALID_ARGUMENT, 400),
    BusyError: Statuses(StatusCode.RESOURCE_EXHAUSTED, 429),
    UnavailableError: Statuses(StatusCode.UNAVAILABLE, 503),
    DamagedError: Statuses(StatusCode.DATA_LOSS, 500),
    StorageError: Statuses(StatusCode.INTERNAL, 500),
}

EXPECTED = tuple(_STATUSES)


def statuses(error: Exception) -> Statuses:
    """The gRPC and the HTTP status of one of the `EXPECTED` errors."""
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
