"""HolisticTraceAnalysis leaves out a trace's last step, and shortens each event to whole microseconds."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from collector.queries.breakdown import BREAKDOWN
from collector.queries.collectives import COLLECTIVES
from collector.queries.critical_path import CRITICAL_PATH
from tests.formats.trace_files import read
from tests.queries.asking import ask

pytestmark = pytest.mark.interop


@pytest.fixture
def both(traces, outside, tmp_path):
    """Gives our profile of a trace, and the other program's answers."""

    def load(name, *questions):
        path = Path(shutil.copy(traces / f"pytorch/{name}.json.gz", tmp_path))
        command = [outside("hta"), Path(__file__).with_name("ask_hta.py"), tmp_path, *questions]
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        return read(path)[0], json.loads(printed.splitlines()[-1])

    return load


def test_on_one_stream_the_host_s_reasons_add_up_to_its_host_wait(both):
    profile, theirs = both("h100_bert", "idle")
    (row,) = ask(BREAKDOWN, profile).rows
    host_ns = row.idle_input_ns + row.idle_python_ns + row.idle_launch_ns + row.idle_sync_ns
    assert host_ns / 1000 == pytest.approx(theirs["idle"]["host_wait"], abs=61)  # there are 61 device ops


def test_collectives_and_the_critical_path_agree(both):
    profile, theirs = both("a100_nccl", "collectives", "critical_path")
    rows = ask(COLLECTIVES, profile, selector={"last_step": 5}).rows
    assert sum(row.time_ns for row in rows) / 1000 == pytest.approx(theirs["collectives"], abs=14)

    path = ask(CRITICAL_PATH, profile, selector={"last_step": 4})
    assert [side for side, time in theirs["critical_path"]["bound_by"].items() if time] == ["cpu_bound"]
    assert path.device_ns < path.step_ns / 1000
    ours = {row.name: row.time_ns / 1000 for row in path.rows}
    for name in ("aten::cudnn_batch_norm", "aten::cudnn_convolution", "aten::slice"):
        assert ours[name] == pytest.approx(theirs["critical_path"]["s_name"][name], rel=0.1)
