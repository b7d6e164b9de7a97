"""`TorchAdapter`: reports every step of a PyTorch job with its vitals, and the ops of those that the run samples."""

import atexit
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from typing import Any, ClassVar

import torch

from collector.adapters.pytorch import private
from collector.adapters.pytorch.device import Device
from collector.adapters.pytorch.hooks import install, loaders, modules, trainers, watch
from collector.adapters.pytorch.hooks.optimizers import LeadOptimizer
from collector.adapters.pytorch.hooks.wrapping import Finish, shielded
from collector.adapters.pytorch.ops.kernels import KernelTracing
from collector.adapters.pytorch.ops.recorder import may_switch, recorder
from collector.adapters.pytorch.ops.tracer import TorchTracer
from collector.adapters.pytorch.peers import Peers
from collector.adapters.sampled_steps import SampledSteps
from collector.client.worker import Client
from collector.model.errors import InputError
from collector.model.watching.worker_info import WorkerInfo


class Mode(Enum):
    """What makes a step."""

    OPTIMIZERS = auto()
    MODEL_CALLS = auto()
    BLOCKS = auto()
    CLOSED = auto()


class TorchAdapter:
    """Follows this process from now on: each `optimizer.step()` ends a step, until `step` is first used.

    `first_step` numbers the first step, for a job that resumes from a checkpoint. A process has one adapter, so a new
    one closes the one before. Closing, which also happens at exit, leaves the client open.
    """

    _latest: ClassVar["TorchAdapter | None"] = None

    def __init__(self, client: Client, *, first_step: int = 0) -> None:
        if first_step < 0:
            raise InputError(f"first_step is {first_step}; use 0 or more")
        self._attach(client, Mode.OPTIMIZERS, first_step)
        self.work_begins()

    def _attach(self, client: Client, mode: Mode, first_step: int) -> None:
        if TorchAdapter._latest is not None:
            TorchAdapter._latest.close()
        TorchAdapter._latest = self
        install.install()

        self._client = client
        self._mode = mode
        self._next_number = first_step
        self._numbering = threading.Lock()
        self._lead = LeadOptimizer()
        self._recorder = recorder()
        self._kernels = KernelTracing(client, torch.version.cuda)
        self._peers = Peers()
        self._implicit: SampledSteps | None = None  # the step that the next optimizer ends
        self._spare: list[SampledSteps] = []  # one for each step that has been open at the same time
        self._in_model_call = threading.Lock()
        self._earlier_error = getattr(sys, "last_value", None)

        device = Device(client.meter, client.monitor.warn, client.monitor.watch_devices)
        self._watch = watch.Watch(self, client.meter, device)
        watch.current = self._watch
        watch.attach = None
        loaders.sample_at(client.monitor.loader_address)
        client.monitor.add_describer(self._peers.describe)
        client.monitor.add_describer(_add_lost_parts)
        client.monitor.add_progress(self._peers.progress)
        atexit.register(self._close_at_exit)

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
        if self._mode is Mode.CLOSED:
            yield
            return
        self._mode = Mode.BLOCKS
        self._leave_implicit(None)
        step = self._begin(self._take_number(number))
        try:
            yield
        except BaseException as error:
            self._end(step, error)
            raise
        self._end(step, None)

    def close(self) -> None:
        """Stops following. What ran since the last `optimizer.step()` is no step, and is not reported."""
        self._close(None)

    # What the hooks call.

    @property
    def follows_optimizers(self) -> bool:
        return self._mode is Mode.OPTIMIZERS

    def work_begins(self) -> None:
        if self._implicit is None and self._mode is Mode.OPTIMIZERS:
            counted = trainers.global_step()
            if counted is not None:
                self._next_number = counted
            self._implicit = self._begin(self._next_number)

    def model_called(self) -> Finish | None:
        if self._mode is not Mode.MODEL_CALLS:
            if self._watch.is_on_steps_thread():
                self.work_begins()
            return None
        # Vitals belong to one step at a time, so a call that overlaps another is no step.
        if not self._in_model_call.acquire(blocking=False):
            return None
        try:
            return shielded(self._end_model_call, self._begin(self._take_number(None)))
        except BaseException:
            self._in_model_call.release()
            raise

    def optimizer_made(self) -> None:
        """Changes nothing here, since the script has chosen what a step is."""

    def resume_at(self, number: int) -> None:
        """Changes nothing here, since the script has chosen `first_step`."""

    def optimizer_stepped(self, optimizer: Any) -> None:
        step = self._implicit
        if step is None or not may_switch() or not self._lead.ends_step(optimizer):
            return
        counted = trainers.global_step()
        if counted is not None:
            self._renumber(counted)
        # After Ctrl-C in these lines, the job's next work begins the next step.
        self._implicit = None
        self._next_number += 1
        self._end(step, None)
        self._implicit = self._begin(self._next_number)

    def _end_model_call(self, step: SampledSteps, error: BaseException | None) -> None:
        try:
            self._end(step, error)
        finally:
            self._in_model_call.release()

    def _take_number(self, number: int | None) -> int:
        with self._numbering:
            taken = self._next_number if number is None else int(number)
            self._next_number = taken + 1
        return taken

    def _renumber(self, number: int) -> None:
        self._next_number = number
        if self._implicit is not None:
            self._implicit.renumber(number)

    def _begin(self, number: int) -> SampledSteps:
        try:
            step = self._spare.pop()
        except IndexError:
            tracer = TorchTracer(self._client, self._recorder, self._kernels, self._watch.device)
            step = SampledSteps(self._client, tracer)
        self._watch.thread = threading.get_ident()
        self._refresh_peers()
        try:
            step.begin(number)
        except BaseException:  # Ctrl-C, or another signal's handler
            self._recorder.stop_here()
            raise
        self._watch.device.begin_step()
        return step

    def _end(self, step: SampledSteps, error: BaseException | None) -> None:
        try:
            self._watch.end_step()
            modules.forget_open_calls()
            self._watch.device.end_step()
            step.end(error)
        except BaseException:
            self._recorder.stop_here()
            raise
        self._kernels.step_ended()
        self._spare.append(step)

    def _refresh_peers(self) -> None:
        if self._peers.refresh():
            self._watch.time_every_step()

    def _leave_implicit(self, error: BaseException | None) -> None:
        with self._numbering:
            step, self._implicit = self._implicit, None
        if step is None:
            return
        if error is None:
            step.abandon()
        else:
            self._end(step, error)

    def _close(self, error: BaseException | None) -> None:
        if self._mode is Mode.CLOSED:
            return
        self._mode = Mode.CLOSED
        atexit.unregister(self._close_at_exit)
        self._refresh_peers()
        self._peers.close()
        self._leave_implicit(error)
        self._recorder.stop_here()
        self._watch.end_step()
        self._watch.device.read_finished()
        watch.current = None
        loaders.sample_at("")

    def _close_at_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # set when an exception ends the script
        self._close(None if error is self._earlier_error else error)


def _add_lost_parts(info: WorkerInfo) -> WorkerInfo:
    return replace(info, warnings=tuple(dict.fromkeys((*info.warnings, *private.lost.values()))))
