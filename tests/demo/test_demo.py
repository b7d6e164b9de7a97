import json
import re
import signal
import subprocess

import psutil

from collector.demo import job
from tests.daemons import COMMAND, environment, wait_until


def start(tmp_path, *flags):
    out = (tmp_path / "out").open("w")
    variables = environment({"TMPDIR": str(tmp_path), "OPCOLLECTOR_MAX_RUNS": "meant for another daemon"})
    with out:
        return subprocess.Popen([*COMMAND, "demo", *flags], stdout=out, stderr=subprocess.STDOUT, env=variables)


def printed(demo, tmp_path, pattern):
    def search():
        text = (tmp_path / "out").read_text()
        assert demo.poll() is None, text
        return re.search(pattern, text)

    return wait_until(search, timeout=400)


def stop(demo, how):
    children = psutil.Process(demo.pid).children(recursive=True)
    demo.send_signal(how)
    status = demo.wait(120)
    wait_until(lambda: all(not one.is_running() or one.status() == psutil.STATUS_ZOMBIE for one in children))
    return status


def test_the_demo_trains_and_finds_its_slow_worker_with_no_op_recorded(tmp_path, cli):
    demo = start(tmp_path, "--stay")
    try:
        server = printed(demo, tmp_path, r"query with --server (\S+)\. ")[1]
        (run,) = json.loads(cli("runs", "--server", server, "--format", "json").stdout)
    finally:
        status = stop(demo, signal.SIGINT)
    text = (tmp_path / "out").read_text()
    assert status == 0, text
    assert (run["workers"], run["steps"], run["ops"], run["state"]) == (job.WORKERS, job.STEPS, 0, "finished")
    first_loss, last_loss = map(float, re.search(r"fell from (\S+) to (\S+)\.", text).groups())
    assert last_loss < first_loss / 2
    assert re.findall(r"^\$ opcollector (\w+)", text, re.MULTILINE) == ["diagnose", "goodput"]
    assert 'opcollector_step_duration_seconds_count{run="demo"}' in text
    ((worker, since_step, function),) = re.findall(r"Found: (\S+), since step (\d+), because of (\w+)", text)
    assert (worker, function) == (f"rank-{job.SLOW_RANK}", "fetch")
    assert abs(int(since_step) - job.SLOW_FROM_STEP) <= 5


def test_a_demo_that_is_stopped_early_leaves_no_process(tmp_path):
    demo = start(tmp_path)
    try:
        printed(demo, tmp_path, "workers train")
        wait_until(lambda: len(psutil.Process(demo.pid).children()) > job.WORKERS + 1)
    finally:
        stop(demo, signal.SIGTERM)
    assert "Traceback" not in (tmp_path / "out").read_text()
