import psutil
import pytest

from collector.client.meter import host


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/pod/job", {"pod/job/memory.max": "max", "pod/memory.max": 4096}, 4096),
        ("0::/pod/job", {"pod/job/memory.max": 1024, "pod/memory.max": 4096}, 1024),
        ("4:cpu,memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": 8192}, 8192),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
        ("nonsense", {}, None),
    ],
)
def test_the_memory_limit_is_the_lowest_cgroups_or_else_the_machines(tmp_path, cgroups, files, expected):
    contents = {"proc/self/cgroup": cgroups} | {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert host.memory_limit_bytes(tmp_path) == (expected or psutil.virtual_memory().total)
