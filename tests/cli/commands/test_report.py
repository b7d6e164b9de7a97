import json

import pytest

from collector import Client


def test_a_live_run_and_its_files_give_the_rooflines_figures(traces, shared_daemon, run, cli):
    shared_daemon.cli("send", traces / "op_metrics", "--run", run)
    flags = ["--clock-ghz", 2, "--peak-tflops", 100, "--peak-gbps", 5000]
    rows = shared_daemon.json("report", run, *flags)
    assert rows == json.loads(cli("report", "--from", traces / "op_metrics", *flags, "--format", "json").stdout)

    expected = json.loads((traces / "expected/xplane/mi300_conv_8gpu.json").read_text())["ops"]
    assert {row["name"] for row in rows} == expected.keys() - {"IDLE"}
    for row in rows:
        op = expected[row["name"]]
        assert row["cycles"] == op["self_time_ps"] * 2 // 1000
        assert row["optimal_ns"] == round(max(op["flops"] / 100e3, op["bytes_accessed"] / 5000))
        assert row["bound"] == ("compute" if row["name"] == "cudnn-conv.1" else "memory")


def test_a_known_gpu_has_cycles_and_sources_and_its_host_has_neither(traces, cli):
    text = cli("report", "--from", traces / "pytorch/h100_bert.json.gz", env={"COLUMNS": "120"}).stdout
    _, gpu, host = text.split("Execution profile for ")
    assert "clock: 1.98 GHz (github.com/jax-ml" in gpu
    assert " cycles (" in gpu and "memory-bound" in gpu
    assert " cycles (" not in host and "clock: unknown" in host
    assert max(map(len, text.splitlines())) <= 120


def test_names_stay_text(shared_daemon, run):
    with Client(shared_daemon.address, run=run, worker="w") as client:
        with client.step(), client.op("=cmd\x1b[2J"):
            pass
        assert client.flush(timeout=60)
    assert r"=cmd\x1b[2J" in shared_daemon.cli("report", run).stdout
    assert shared_daemon.cli("report", run, "--format", "csv").stdout.splitlines()[1].startswith(r"'=cmd\x1b[2J,")


@pytest.mark.parametrize(("flag", "value"), [("--clock-ghz", "0"), ("--accelerator", "abacus")])
def test_impossible_hardware_is_refused_in_one_line(flag, value, traces, cli):
    done = cli("report", "--from", traces / "op_metrics", flag, value, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert value in done.stderr
