"""Chrome traces that are not Kineto's, and files that only look like traces."""

import gzip
import json
import subprocess

import pytest

from collector.model.errors import InputError
from tests.formats.trace_files import by_type, event, kinds, read, save, small_trace

TIMELINE = """
import sys
from tensorflow.core.protobuf.config_pb2 import RunMetadata
from tensorflow.python.client.timeline import Timeline
stats = RunMetadata.FromString(open(sys.argv[1], "rb").read()).step_stats
print(Timeline(stats).generate_chrome_trace_format(show_memory=True))
"""

CONVERTED = """
import sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
print(xspace_to_tool_data([sys.argv[1]], "trace_viewer", {})[0])
"""


def process(pid, name):
    return {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}


def test_any_trace_is_read_with_self_times_devices_and_kinds(tmp_path):
    events = [
        process(2, "GPU 1"),
        event("", "outer", 10, 100),
        {"ph": "B", "name": "inner", "pid": 100, "tid": 1, "ts": 20},
        {"ph": "E", "pid": 100, "tid": 1, "ts": 50},
        event("", "ncclKernel_AllReduce", 30, 5, pid=2),
        event("", "broken", 40, -5),
    ]
    profile, [note] = read(save(tmp_path / "t.json", events))
    assert {name: row["self_ns"] for name, row in by_type(profile).items()} == {
        "outer": 70_000,
        "inner": 30_000,
        "ncclKernel_AllReduce": 5000,
    }
    assert [core.device for core in profile.cores()] == ["cpu:0", "gpu:1"]
    assert kinds(profile)["ncclKernel_AllReduce"] == "collective"
    assert "skipped 1 event " in note


def test_a_kernel_of_tensorflow_s_timeline_counts_once_though_two_rows_show_it(tmp_path):
    events = [process(1, "/device:GPU:0/stream:all Compute"), process(3, "/device:GPU:0/stream:7 Compute")]
    events += [event("Op", "MatMul", 10, 40, pid=pid, op="MatMul") for pid in (1, 3)]
    for one in events[2:]:
        one["args"]["name"] = "dense/MatMul"
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": events}))
    assert by_type(read(tmp_path / "t.json")[0])["MatMul"]["self_ns"] == 40_000


def test_a_trace_whose_name_ends_in_a_number_is_not_taken_for_a_dump(tmp_path):
    assert list(by_type(read(save(tmp_path / "trace1", [event("", "work", 1, 2)]))[0])) == ["work"]


@pytest.mark.interop
def test_tensorflow_s_timeline_has_the_ops_of_its_run_metadata(traces, outside, tmp_path):
    original, path = traces / "tensorflow/convnet/run_meta_1.pb", tmp_path / "timeline.json"
    path.write_bytes(subprocess.check_output([outside("tensorflow"), "-c", TIMELINE, original]))
    stated = [one for one in json.loads(path.read_text())["traceEvents"] if one["ph"] == "X"]
    found = by_type(read(path)[0])
    assert found["Conv2D"]["count"] == by_type(read(original)[0])["Conv2D"]["count"]
    assert found["Conv2D"]["self_ns"] == sum(1000 * one["dur"] for one in stated if one["name"] == "Conv2D")
    assert sum(row["count"] for row in found.values()) == len(stated)


@pytest.mark.interop
def test_xprof_s_chrome_trace_of_gpus_has_the_kernels_of_its_xspace_once(traces, outside, tmp_path):
    original, path = tmp_path / "host.xplane.pb", tmp_path / "out/trace.json"
    original.write_bytes((traces / "xplane/mi300_conv_8gpu.xplane.pb").read_bytes())
    path.parent.mkdir()
    path.write_bytes(subprocess.check_output([outside("xprof"), "-c", CONVERTED, original]))
    assert by_type(read(path)[0], ("count",)) == by_type(read(original)[0], ("count",))


@pytest.mark.parametrize(
    ("content", "what"),
    [
        (b'{\n "schema": "1.1.1-chakra.0.0.4", "pid": 1,\n "nodes": [\n {"id": 2', "execution trace"),
        (gzip.compress(b'{"schema": "1.0.1", "nodes": []}'), "execution trace"),
        (b'{"rocprofiler-sdk-tool": [{}]}', "rocprofv3"),
        (b"SQLite format 3\0", "SQLite"),
        (b"\x80\x04\x95", "pickle"),
        (b"\n\x10\x32\x0e\x08\x01", "Perfetto"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_read_is_refused_as_what_it_is(tmp_path, content, what):
    (tmp_path / "other.json").write_bytes(content)
    with pytest.raises(InputError, match=f"other.json: is .*{what}"):
        read(tmp_path / "other.json")
    (tmp_path / "trace.json").write_text(small_trace())
    [note] = read(tmp_path)[1]
    assert what in note.partition("other.json")[2]
