"""Each fault of a public bug report, through the command that a user would run."""

import json

import pytest

CASES = [
    "command_buffer",
    "custom_allreduce",
    "dataloader_gpu",
    "deepep_dispatch",
    "mtia_events",
    "rocm_dur_overflow",
    "rounds_without_steps",
    "runmeta_relative_gpu_clock",
    "same_rank_replicas",
    "sglang_merged",
    "xpu_runtime",
]


@pytest.mark.parametrize("case", CASES)
def test_a_reported_fault_gets_the_right_answer(traces, cli, case):
    right = json.loads((traces / "expected/reported" / f"{case}.json").read_text())
    [path] = (traces / "reported").glob(f"{case}*")
    rows = json.loads(cli(*right["command"], "--from", path, "--format", "json").stdout)
    for wanted in right["rows"]:
        assert any(wanted.items() <= row.items() for row in rows), (wanted, rows)
