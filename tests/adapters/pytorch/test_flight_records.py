"""Counters from flight recorders' entries. test_waits.py has gloo's real recorder."""

from collector.adapters.pytorch.flight_records import progress_by_group
from collector.model.watching.pulses import GroupProgress
from collector.model.watching.worker_info import ProcessGroup

GROUPS = [ProcessGroup("0", "", (0, 1, 2, 3)), ProcessGroup("1", "", (1, 3))]


def entry(record, group, sequence, name="nccl:all_reduce", state="completed"):
    return {
        "record_id": record,
        "process_group": [group, ""],
        "collective_seq_id": sequence,
        "profiling_name": name,
        "is_p2p": "<-" in name,
        "state": state,
        "retired": False,
    }


def test_the_oldest_unfinished_collective_is_pending():
    entries = [entry(0, "0", 1), entry(1, "0", 2, "nccl:broadcast", "started"), entry(2, "0", 3, state="scheduled")]
    expected = {"0": GroupProgress("0", 3, 1, "broadcast"), "1": GroupProgress("1", 0, 0)}
    assert progress_by_group(GROUPS, [[], entries]) == expected


def test_a_receive_names_its_peer_by_global_rank_and_counts_as_no_collective():
    entries = [entry(0, "1", 1), entry(1, "1", 1, "nccl:recv 0<-1", "scheduled")]
    assert progress_by_group(GROUPS, [entries])["1"] == GroupProgress("1", 1, 1, "recv", (3,))


def test_a_group_that_may_have_dropped_out_of_the_recorder_is_unknown():
    assert list(progress_by_group(GROUPS, [[entry(5000, "0", 4000)]])) == ["0"]
    assert progress_by_group(GROUPS, [[]]) == {}
