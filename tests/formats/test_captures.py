"""Folders as profilers leave them."""

import gzip
import json

import pytest

from collector.formats.files import FileReader
from tests.formats.trace_files import by_type, event, kernel, launch, read, save, step

RANK_0 = {"distributedInfo": {"rank": 0}}


def capture(start, pid=100, kernel_us=50):
    return [
        event("cpu_op", "aten::mm", start + pid % 7, 10, pid=pid),
        launch(start + pid % 7 + 2, 1, pid=pid),
        kernel("gemm", start + 20, kernel_us, 1),
    ]


def labelled(label, events):
    return [{**one, "pid": f"{label} {one['pid']}"} for one in events]


def test_real_traces_merged_as_sglang_does_count_once_with_or_without_their_parts(traces, tmp_path):
    merged = []
    for rank in (0, 1):
        data = (traces / f"pytorch/two_ranks/rank-{rank}.json.gz").read_bytes()
        (tmp_path / f"1-TP-{rank}.trace.json.gz").write_bytes(data)
        merged += labelled(f"[TP0{rank}]", json.loads(gzip.decompress(data))["traceEvents"])
    right = by_type(read(tmp_path)[0])
    path = save(tmp_path / "merged-1.trace.json", merged, **RANK_0)

    beside_both, notes = read(tmp_path)
    assert any("merged-1" in note for note in notes)
    (tmp_path / "1-TP-0.trace.json.gz").unlink()
    for profile in (beside_both, read(tmp_path)[0], read(path)[0]):
        assert sorted(profile.workers) == ["rank-0", "rank-1"]
        assert by_type(profile) == right


@pytest.mark.parametrize("parts", [(100, 101), (100,)])
def test_a_merged_trace_without_labels_is_known_by_its_events(tmp_path, parts):
    for pid in parts:
        save(tmp_path / f"part{pid}.json", capture(1000, pid))
    save(tmp_path / "all.json", capture(1000, 100) + capture(1000, 101))
    assert by_type(read(tmp_path)[0])["gemm"]["count"] == 2


@pytest.mark.parametrize(
    ("second_start", "second_pid", "workers"),
    [
        (1010, 101, ["rank-0", "rank-0-pid101"]),
        (1010, 100, ["rank-0", "rank-0-pid100"]),  # in two containers
        (9000, 101, ["rank-0"]),  # a restart
    ],
)
def test_processes_that_state_one_rank_are_two_workers_if_they_ran_together(
    tmp_path, second_start, second_pid, workers
):
    save(tmp_path / "a.json", capture(1000), **RANK_0)
    save(tmp_path / "b.json", capture(second_start, second_pid), **RANK_0)
    assert sorted(read(tmp_path)[0].workers) == workers


def test_a_renamed_process_is_the_same_stream_when_it_is_sent_alone(tmp_path):
    save(tmp_path / "a.json", capture(1000), **RANK_0)
    second = save(tmp_path / "b.json", capture(1010, 101), **RANK_0)
    [_, (_, [in_folder])] = FileReader([tmp_path], note=print).read()
    [(_, [alone])] = FileReader([second], note=print).read()
    assert in_folder.stream("run") == alone.stream("run")


def test_captures_without_markers_are_steps_in_order_of_time(tmp_path):
    for name, start in (("a", 3000), ("b", 1000), ("c", 2000)):
        save(tmp_path / f"{name}.json", capture(start), **RANK_0)
    save(tmp_path / "marked.json", [step(40, 5000, 100), *capture(5000)], **RANK_0)
    steps = read(tmp_path)[0].steps
    assert [number for _, number in sorted(zip(steps["start_ns"], steps["step"], strict=True))] == [0, 1, 2, 40]


def test_a_timeline_beside_a_trace_is_read_only_if_it_is_named(tmp_path):
    save(tmp_path / "trace.json", capture(1000))
    timeline = save(tmp_path / "timeline.json", [event("anything", "gemm", 1020, 50)])
    profile, [note] = read(tmp_path)
    assert by_type(profile)["gemm"]["count"] == 1
    assert "timeline.json" in note
    assert by_type(read(tmp_path, timeline)[0])["gemm"]["count"] == 2
