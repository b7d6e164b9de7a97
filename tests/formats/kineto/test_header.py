import pytest

from collector.formats.files import FileReader
from collector.formats.kineto.header import process_group
from collector.model.watching.worker_info import ProcessGroup, WorkerInfo
from tests.formats.trace_files import event, trace_text


def test_a_worker_s_groups_come_from_the_header_and_from_its_collectives(tmp_path):
    listed = [
        {"pg_name": "0", "pg_desc": "default_pg", "pg_size": 4, "ranks": []},
        {"pg_name": "1", "pg_size": 2, "ranks": "[1, 3]"},
    ]
    kernel = event("kernel", "k", 1, 1, **{"Process Group Name": "2", "Process Group Ranks": "[2, 3]"})
    job = {"rank": 3, "world_size": 4, "pg_config": listed}
    (tmp_path / "t.json").write_text(trace_text([kernel], distributedInfo=job, host_name="node-7"))
    [(_, [part])] = FileReader([tmp_path], note=print).read()
    groups = (
        ProcessGroup("2", "", (2, 3)),
        ProcessGroup("0", "default_pg", (0, 1, 2, 3)),
        ProcessGroup("1", "", (1, 3)),
    )
    assert part.recording.info == WorkerInfo(host="node-7", rank=3, groups=groups)


@pytest.mark.parametrize(
    ("text", "ranks"),
    [("[1, 9, 17, ..., 41]", (1, 9, 17, 25, 33, 41)), ("[0, 1, 4, ..., 9]", ()), ("[0, 1, 2, ...]", ())],
)
def test_shortened_ranks_are_restored_only_where_they_are_evenly_spaced(text, ranks):
    assert process_group("0", "", text).ranks == ranks
