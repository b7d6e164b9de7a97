import gzip
import json
from itertools import islice

import pytest

from collector.client.query import QueryClient
from collector.client.transport.upload import Uploader
from collector.formats.files import FileReader
from collector.wire.batches import cut
from tests.formats.trace_files import op, small_trace, trace_text

PYTORCH = [
    *("a100_nccl.json.gz", "cpu_with_stacks.json.gz", "h100_bert.json.gz", "mi300_resnet.json.gz"),
    *("mi300_vllm_graph.json.gz", "old_categories.json.gz", "two_ranks", "v100_large.json.gz"),
]


def counts(daemon, run):
    with QueryClient(daemon.address) as client:
        return {row.name: row.count for row in client.top(run, limit=0).rows}


def summaries(daemon):
    with QueryClient(daemon.address) as client:
        return {summary.name: summary for summary in client.list_runs().runs}


@pytest.mark.parametrize("name", PYTORCH)
def test_real_trace_gives_its_exact_totals_through_the_daemon_and_without(traces, shared_daemon, cli, run, name):
    path = traces / "pytorch" / name
    expected = json.loads((traces / "expected/pytorch" / f"{name.partition('.')[0]}.json").read_text())
    shared_daemon.cli("send", path, "--run", run)
    with QueryClient(shared_daemon.address) as client:
        sent = client.top(run, limit=0).rows
    read = json.loads(cli("top", "--from", path, "--limit", 0, "--format", "json").stdout)
    keys = ("count", "total_ns", "self_ns")
    assert {row.name: {key: getattr(row, key) for key in keys} for row in sent} == expected["types"]
    assert {row["name"]: {key: row[key] for key in keys} for row in read} == expected["types"]
    summary = summaries(shared_daemon)[run]
    assert all(getattr(summary, key) == expected[key] for key in ("workers", "steps", "events")), summary


def test_a_file_sent_twice_counts_once_and_send_says_so(shared_daemon, run, tmp_path):
    (tmp_path / "a.json").write_text(small_trace(rank=0))
    assert "a.json: sent (worker rank-0, 2 steps, 4 events" in shared_daemon.cli("send", tmp_path, "--run", run).stdout
    (tmp_path / "a.json").unlink()
    (tmp_path / "a-renamed.json.gz").write_bytes(gzip.compress(small_trace(rank=0).encode()))
    (tmp_path / "b.json").write_text(small_trace(rank=1))
    again, new = shared_daemon.cli("send", tmp_path, "--run", run).stdout.splitlines()
    assert "a-renamed.json.gz: already there" in again and "b.json: sent (" in new
    assert counts(shared_daemon, run) == {"aten::linear": 4, "aten::addmm": 4}


def test_an_interrupted_send_can_be_run_again(shared_daemon, run, tmp_path):
    names = [f"{index}{'x' * 20_000}" for index in range(40)]  # several batches' worth
    (tmp_path / "t.json").write_text(trace_text([op(name, 1 + 10 * index, 5) for index, name in enumerate(names)]))
    [(_, [part])] = FileReader([tmp_path], worker="w", note=print).read()
    with Uploader(shared_daemon.address) as uploader:
        assert len(list(uploader.upload(islice(cut(part.recording, run, part.stream(run)), 2)))) == 2
    assert (
        "sent what was missing (worker w" in shared_daemon.cli("send", tmp_path, "--run", run, "--worker", "w").stdout
    )
    assert counts(shared_daemon, run) == dict.fromkeys(names, 1)


@pytest.mark.parametrize(("name", "content"), [("z.json", small_trace()[:-200]), ("z.xplane.pb", "a letter")], ids=len)
def test_one_bad_file_stores_nothing_of_any(shared_daemon, run, tmp_path, name, content):
    (tmp_path / "a.json").write_text(small_trace())
    (tmp_path / name).write_text(content)
    done = shared_daemon.cli("send", tmp_path, "--run", run, check=False)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "") and line.startswith(f"error: {tmp_path / name}: ")
    assert run not in summaries(shared_daemon)


def test_a_refusal_names_the_file_and_a_stopped_daemon_its_address(start_daemon, tmp_path):
    daemon, path = start_daemon("--max-name-length", 100), tmp_path / "t.json"
    path.write_text(trace_text([op("x" * 101, 1, 5)]))
    refused = daemon.cli("send", path, "--run", "r", check=False)
    assert refused.returncode == 1 and "t.json: the daemon refused" in refused.stderr
    assert "max_name_length" in refused.stderr
    daemon.kill()
    absent = daemon.cli("send", path, "--run", "r", check=False)
    assert absent.returncode == 1 and f"no daemon answers at {daemon.address}" in absent.stderr


def test_a_bad_run_name_is_refused(shared_daemon, tmp_path):
    done = shared_daemon.cli("send", tmp_path, "--run", "../up", check=False)
    assert done.returncode == 1 and "run name '../up'" in done.stderr
