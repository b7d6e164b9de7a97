"""When kernels are traced, and when Kineto is told to detach CUPTI."""

import time
from types import SimpleNamespace

import pytest

from collector.adapters.pytorch.ops.kernels import KernelTracing
from collector.adapters.sampled_steps import NotTraced
from collector.model.recording import CoreSpec, Recording


class Worker:
    """A client whose run profiles steps 3 to 5."""

    def __init__(self, cuda, profile_every=0, **environment):
        self.profile_every, self.environment, self.warnings = profile_every, environment, []
        self.meter = SimpleNamespace(open_number=0)
        self.monitor = SimpleNamespace(warn=self.warnings.append)
        self.kernels = KernelTracing(self, cuda, environment)

    def should_profile(self, number):
        return number in (3, 4, 5)

    def trace(self, number):
        """Returns the variable that Kineto reads as the session stops."""
        self.meter.open_number = number
        assert self.kernels.may_trace()
        self.kernels.started()
        self.kernels.before_stop()
        self.kernels.step_ended()
        return self.environment.get("TEARDOWN_CUPTI")


def test_cupti_is_detached_after_the_last_of_a_row_of_steps():
    worker = Worker("12.6")
    assert [worker.trace(number) for number in (3, 4, 5)] == ["0", "0", "1"]


def test_no_session_starts_until_steps_and_time_have_passed_after_detaching(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    for steps, seconds, may_start in [(3, 0.5, False), (2, 60, False), (3, 1, True)]:
        worker = Worker("13.0")
        worker.trace(5)
        for _ in range(steps):
            worker.kernels.step_ended()
        clock[0] += seconds
        if may_start:
            assert worker.kernels.may_trace()
        else:
            with pytest.raises(NotTraced):
                worker.kernels.may_trace()


@pytest.mark.parametrize(
    ("cuda", "environment"),
    [("12.4", {}), (None, {}), ("12.8", {"TEARDOWN_CUPTI": "0"}), ("12.8", {"DISABLE_CUPTI_LAZY_REINIT": "1"})],
)
def test_where_detaching_is_unsafe_kernels_are_traced_only_on_request(cuda, environment):
    unasked = Worker(cuda, **environment)
    assert not unasked.kernels.may_trace()
    assert "OPCOLLECTOR_KERNELS=always" in unasked.warnings[0]
    assert Worker(cuda, OPCOLLECTOR_KERNELS="always", **environment).trace(5) == "0"
    assert Worker(cuda, profile_every=10, **environment).trace(5) == "0"


def test_kernels_can_be_switched_off():
    assert not Worker("12.8", profile_every=1, OPCOLLECTOR_KERNELS="never").kernels.may_trace()


def test_a_worker_whose_kernels_do_not_arrive_says_so_and_sends_no_ops():
    worker = Worker("12.8")
    whole = Recording(cores=[CoreSpec("cpu:0", ""), CoreSpec("gpu:0", "H100")])
    assert worker.kernels.checked(whole) is whole
    assert not worker.warnings
    for _ in range(3):
        assert worker.kernels.may_trace()
        assert not worker.kernels.checked(Recording(cores=[CoreSpec("cpu:0", "")])).cores
    assert "tracing kernels failed on this worker" in worker.warnings[0]
    with pytest.raises(NotTraced):
        worker.kernels.may_trace()
