from dataclasses import replace

import pytest

from collector.model.errors import InputError
from collector.proto.v1.query_pb2 import TopRequest
from collector.queries.top import TOP
from tests.analysis.device_time.made_up import call, kernel, launched, profile_from
from tests.daemons import run_cli
from tests.formats.trace_files import step
from tests.queries.asking import ask

PROFILE = profile_from(
    step(1, 50, 5000),
    *launched("gemm", at=100, runs=(110, 1000)),
    *launched("reduce", at=200, runs=(1000, 1100)),
    *launched("gemm", at=300, runs=(1100, 1400), by="aten::bmm"),
    *(kernel("from before", 60, 40), call("cudaDeviceSynchronize", 400, 1000)),
)
ON_DEVICE = {"gemm": 1190, "reduce": 100, "from before": 40}
ON_HOST = {"cudaDeviceSynchronize": 1000, "cudaLaunchKernel": 15, "aten::mm": 10, "aten::bmm": 5}


def times(answer):
    return {row.name: row.self_ns / 1000 for row in answer.rows}


def test_the_sides_are_apart_and_the_rows_keep_both():
    response = ask(TOP, PROFILE)
    assert (times(response.device), times(response.host), times(response)) == (ON_DEVICE, ON_HOST, ON_DEVICE | ON_HOST)
    assert response.device.rows[0].share == 1190 / 1330
    assert times(ask(TOP, PROFILE, side=TopRequest.SIDE_HOST)) == ON_HOST


def test_the_sides_stay_apart_in_steps_whose_events_are_gone():
    response = ask(TOP, replace(PROFILE, events=()), selector={"first_step": 1})
    assert (times(response.device), times(response.host)) == (ON_DEVICE, ON_HOST)


def test_device_time_by_the_op_that_launched_it():
    assert times(ask(TOP, PROFILE, by=TopRequest.BY_LAUNCHER)) == {"aten::mm": 990, "aten::bmm": 300, "from before": 40}
    with pytest.raises(InputError, match="only device time"):
        ask(TOP, PROFILE, by=TopRequest.BY_LAUNCHER, side=TopRequest.SIDE_HOST)


def test_the_table_of_a_gpu_trace_has_the_device_first(traces):
    device, host = run_cli("top", "--from", traces / "pytorch/mi300_resnet.json.gz").stdout.split("\n\n")
    assert device.startswith("On devices")
    assert "hipDeviceSynchronize" in host.splitlines()[2]
    assert "Synchronize" not in device
