"""One stream's way to the daemon: inbox, packer, outbox, sender, and the two threads that drive them."""

import threading
import time
from collections import deque
from collections.abc import Callable

from collector.client import process_events
from collector.client.notices import warn_once
from collector.client.transport.connection import Credentials
from collector.client.transport.definitions import Definitions
from collector.client.transport.entries import Deferred, Entry, TimedOp
from collector.client.transport.outbox import Outbox
from collector.client.transport.packer import Packer
from collector.client.transport.sender import Sender
from collector.model.run_settings import RunSettings
from collector.proto.v1.batch_pb2 import Batch

_TICK_SECONDS = 0.5
_ENTRY_BYTES = 256  # about what a raw entry takes
_FRAME_BYTES = 96  # and each frame of its stack
_MAX_DEFERRED = 8  # each may hold a whole trace
_GRACE_SECONDS = 1.0


class Uplink:
    """Callers append to `inbox` without a lock, and call `relieve` when it is longer than `inbox_limit`.

    The threads start with the first such call, so that a forked child that records nothing has none.
    """

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        run: str,
        worker: str,
        buffer_bytes: int,
        on_settings: Callable[[RunSettings], None],
    ) -> None:
        self.inbox: deque[Entry] = deque()
        self.inbox_limit = -1
        self.outbox = Outbox(run, worker, buffer_bytes)
        definitions = Definitions()
        self._packer = Packer(self.outbox, definitions)
        ping = Batch(run=run, worker=worker).SerializeToString()
        self._sender = Sender(address, credentials, ping, self.outbox, definitions, on_settings)
        self._address, self._max_entries = address, buffer_bytes // _ENTRY_BYTES
        self._max_frames = buffer_bytes // _FRAME_BYTES
        self._deferred = self._frames = 0
        self._packing = threading.RLock()
        self._lifecycle = threading.RLock()
        self._wake = threading.Event()
        self._flushes: deque[threading.Event] = deque()
        self._thread: threading.Thread | None = None
        self._closing = self._closed = False

    def add(self, entry: Entry) -> None:
        self.inbox.append(entry)
        if type(entry) is TimedOp:
            self._frames += len(entry.stack)
        elif type(entry) is Deferred:
            self._deferred += 1
        if len(self.inbox) > self.inbox_limit or self._deferred > _MAX_DEFERRED or self._frames > self._max_frames:
            self.relieve()

    def relieve(self) -> None:
        """A caller that outruns the packer does that work itself. It waits for the CPU then, never for the daemon."""
        if self._closed:
            self.inbox.clear()
        elif self._thread is None:
            self.start()
        else:
            self.outbox.fill_batches()
            self._pack()

    def start(self) -> None:
        with self._lifecycle:
            if self._thread is not None or self._closed:
                return
            thread = threading.Thread(target=self._run, name="opcollector-packer", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                self.abandon()
                warn_once("thread", f"this process is not profiled: {error}")
                return
            self._thread = thread
            self._sender.start()
            self.inbox_limit = self._max_entries
        process_events.cover_multiprocessing_exit()

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        if self._thread is None:
            return not (self._closed and self.inbox)
        if self._closed:
            return self.outbox.wait_until_sent(0)
        packed = threading.Event()
        self._flushes.append(packed)
        self._wake.set()
        self._sender.hurry()
        return packed.wait(timeout) and self.outbox.wait_until_sent(max(deadline - time.monotonic(), 0))

    def close(self, timeout: float) -> None:
        if self._thread is not None and not self._closed:
            self._closing = True
            # A job that runs without a daemon should not be held up at its end.
            deadline = time.monotonic() + timeout
            if not self.flush(min(timeout, _GRACE_SECONDS)) and not self._sender.never_reached:
                self.flush(max(deadline - time.monotonic(), 0))
            if self.inbox or not self.outbox.is_empty():
                cause = f"connection {self._address}" if self._sender.never_reached else "unsent"
                warn_once(cause, f"closing with data that the daemon at {self._address} has not acknowledged")
        with self._lifecycle:
            self.abandon()
            self._sender.stop(_GRACE_SECONDS)
        self._wake.set()
        if self._thread:
            self._thread.join(_GRACE_SECONDS)

    def pause(self) -> None:
        """Disconnects for a fork. With a call in progress, gRPC prints to stderr, and aborts a child that uses it."""
        self._lifecycle.acquire()
        self._sender.stop(_GRACE_SECONDS)

    def resume(self) -> None:
        try:
            if self._thread is not None and not self._closed:
                self._sender.start()
        finally:
            self._lifecycle.release()

    def abandon(self) -> None:
        """Ignores all further entries. Takes no lock, since after a fork their holders are gone."""
        self._closed, self.inbox_limit = True, -1

    def _run(self) -> None:
        self._sender.tried.wait(_GRACE_SECONDS)  # what is packed depends on the run's settings
        while not self._closed:
            self._wake.wait(_TICK_SECONDS)
            self._wake.clear()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            with self._packing:
                self._pack()
                self._packer.release(everything=bool(flushes))
                if self._sender.connected:  # this is not worth holding up a flush for
                    self._packer.report_idle(closing=self._closing and bool(flushes))
            self.outbox.wake()
            for packed in flushes:
                packed.set()

    def _pack(self) -> None:
        with self._packing:
            self._deferred = self._frames = 0
            for _ in range(len(self.inbox)):
                try:
                    entry = self.inbox.popleft()
                except IndexError:  # closed meanwhile
                    return
                self._packer.add(entry)
