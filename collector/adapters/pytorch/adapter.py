"""`TorchAdapter`: reports every step of a PyTorch job, and the ops of those that the run samples."""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from collector.adapters.pytorch.optimizers import LeadOptimizer
from collector.adapters.pytorch.recorder import recorder
from collector.adapters.pytorch.session import Session, may_switch, wait_for_gpus
from collector.client.notices import warn_once
from collector.client.spans import now_ns
from collector.client.worker import Client
from collector.model.errors import InputError

# A profiled step is abandoned once it has worked for this many times the step before, and at least this long.
_LIMIT_IN_STEPS, _LEAST_LIMIT_S = 10, 2.0


class _OpenStep(NamedTuple):
    number: int
    start_ns: int
    session: Session | None
    starting_ns: int  # what it took to start the session


class TorchAdapter:
    """Follows this process from now on: each `optimizer.step()` ends a step, until `step` is first used.

    `first_step` numbers the first step, for a job that resumes from a checkpoint. A process has one adapter, so a new
    one closes the one before. Closing, which also happens at exit, leaves the client open.
    """

    _latest: ClassVar["TorchAdapter | None"] = None

    def __init__(self, client: Client, *, first_step: int = 0) -> None:
        if first_step < 0:
            raise InputError(f"first_step is {first_step}; use 0 or more")
        if TorchAdapter._latest is not None:
            TorchAdapter._latest.close()
        TorchAdapter._latest = self
        self._client, self._recorder, self._lead = client, recorder(), LeadOptimizer()
        self._closed = False
        self._next_number, self._numbering = first_step, threading.Lock()
        self._last_ns = self._last_unprofiled_ns = 0  # durations of steps
        self._earlier_error = getattr(sys, "last_value", None)
        # A hook of all optimizers, since the script may make them later. `torch.compile` must not trace it.
        self._hook = register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer))
        atexit.register(self._close_at_exit)
        self._implicit: _OpenStep | None = self._begin(first_step)

    def __enter__(self) -> "TorchAdapter":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._close(None if isinstance(error, SystemExit) else error)

    @contextmanager
    def step(self, number: int | None = None) -> Iterator[None]:
        """Makes the block one step, numbered by default one above the last. An exception marks it as failed.

        Threads may be in steps at the same time; one of them at most is profiled.
        """
        if number is not None and number < 0:
            raise InputError(f"the step number {number} is negative")
        if self._closed:
            yield
            return
        with self._numbering:
            self._leave_optimizers(None)
            number = self._next_number if number is None else int(number)
            self._next_number = number + 1
        step = self._begin(number)
        try:
            yield
        except BaseException as error:
            self._end(step, error)
            raise
        self._end(step, None)

    def close(self) -> None:
        """Stops following. What ran since the last `optimizer.step()` is no step, and is not reported."""
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self._close_at_exit)
        self._leave_optimizers(error)
        self._recorder.stop_here()

    def _close_at_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # set when an exception ends the script
        self._close(None if error is self._earlier_error else error)

    def _leave_optimizers(self, error: BaseException | None) -> None:
        step, self._implicit = self._implicit, None
        if step is None:
            return
        self._hook.remove()
        if error is not None:
            self._end(step, error)
        elif step.session is not None:
            self._recorder.stop(step.session)

    def _after_optimizer(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        step = self._implicit
        if step is None or not may_switch() or not self._lead.ends_step(optimizer):
            return
        with self._numbering:
            number = self._next_number = self._next_number + 1
        try:
            self._end(step, None)
            self._implicit = self._begin(number)
        except BaseException:  # Ctrl-C, or another signal's handler. The script goes on or fails in the next step
            self._recorder.stop_here()
            self._implicit = _OpenStep(number, now_ns(), None, 0)
            raise

    def _begin(self, number: int) -> _OpenStep:
        if not self._client.should_profile(number):
            return _OpenStep(number, now_ns(), None, 0)
        before_ns, session = now_ns(), None
        try:
            session = self._recorder.start(max(_LEAST_LIMIT_S, _LIMIT_IN_STEPS * self._last_ns / 1e9))
        except BaseException as trouble:
            self._give_up_profile(trouble)
        start_ns = now_ns()
        return _OpenStep(number, start_ns, session, start_ns - before_ns)

    def _end(self, step: _OpenStep, error: BaseException | None) -> None:
        finish_ns, recording, overhead_ns = now_ns(), None, 0
        if step.session is None:
            self._last_unprofiled_ns = finish_ns - step.start_ns
        else:
            # Reading here, between two steps, keeps its cost out of both. In the background it would hold the GIL
            # for just as long, in the middle of the next step.
            try:
                try:
                    wait_for_gpus()
                finally:
                    finish_ns = now_ns()
                    whole = self._recorder.stop(step.session)
                recording = step.session.read() if whole else None
            except BaseException as trouble:
                self._give_up_profile(trouble)
            overhead_ns = self._overhead_ns(step, finish_ns)
        self._last_ns = finish_ns - step.start_ns
        self._client.report_step(
            step.number, step.start_ns, finish_ns, recording=recording, overhead_ns=overhead_ns, error=error
        )

    def _overhead_ns(self, step: _OpenStep, finish_ns: int) -> int:
        """The time before and after the step, and by how much it outlasted the last one that was not profiled."""
        around_ns = step.starting_ns + now_ns() - finish_ns
        excess_ns = finish_ns - step.start_ns - self._last_unprofiled_ns if self._last_unprofiled_ns else 0
        # Recording an op costs less than reading it, so any more than that is the step's own doing.
        return around_ns + min(max(excess_ns, 0), around_ns)

    def _give_up_profile(self, error: BaseException) -> None:
        """A full disk, or a torch that works differently, must not end the job. Ctrl-C passes through."""
        with suppress(Exception):
            self._recorder.stop_here()
        if not isinstance(error, Exception):
            raise error
        warn_once("torch", f"a step is reported without its ops: {type(error).__name__}: {error}")


def attach_unless_attached() -> None:
    """For `opcollector exec`, which passes its options in the environment."""
    if TorchAdapter._latest is not None:
        return
    # `torch.multiprocessing.spawn` sets no variable, and under Slurm all the processes of a node share one.
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    worker = os.environ.get("OPCOLLECTOR_WORKER") or (f"rank-{torch.distributed.get_rank()}" if distributed else None)
    profile_every = int(os.environ["OPCOLLECTOR_EXEC_PROFILE_EVERY"])
    TorchAdapter(Client(run=os.environ["OPCOLLECTOR_EXEC_RUN"], worker=worker, profile_every=profile_every))
