import subprocess

import pytest

from collector.model.errors import InputError
from collector.model.xprof.combiner import OpMetricsDbCombiner
from collector.proto.v1.op_metrics_pb2 import OpMetrics, OpMetricsDb
from tests.model.xprof.op_metrics_samples import full_db

READ, WRITE = OpMetrics.MemoryAccessed.READ, OpMetrics.MemoryAccessed.WRITE


def combined(*rows, **options):
    combiner = OpMetricsDbCombiner()
    for row in rows:
        combiner.combine(OpMetricsDb(metrics_db=[row]), **options)
    return list(combiner.db.metrics_db)


def test_eight_cores_combine_to_xprofs_result(traces):
    combiner = OpMetricsDbCombiner()
    for path in sorted((traces / "op_metrics").iterdir()):
        combiner.combine(OpMetricsDb.FromString(path.read_bytes()))
    expected = traces / "expected/xplane/mi300_conv_8gpu.op_metrics.pb"
    assert combiner.db == OpMetricsDb.FromString(expected.read_bytes())


def test_more_data_of_the_same_core_leaves_num_cores_alone():
    db = OpMetricsDb(metrics_db=[OpMetrics(name="a", num_cores=1, occurrences=2)])
    OpMetricsDbCombiner(db).combine(OpMetricsDb.FromString(db.SerializeToString()), update_num_cores=False)
    assert list(db.metrics_db) == [OpMetrics(name="a", num_cores=1, occurrences=4)]


def test_rows_are_keyed_by_module_and_name():
    rows = combined(*(OpMetrics(name="a", hlo_module_id=module, time_ps=5) for module in (1, 2, 1)))
    assert [(row.hlo_module_id, row.time_ps) for row in rows] == [(1, 10), (2, 5)]


def test_the_first_source_that_has_metadata_supplies_it():
    first = OpMetrics(name="a", category="dot", children={"metrics_db": [{"name": "x", "time_ps": 1}]})
    second = OpMetrics(name="a", category="conv", long_name="%a", children={"metrics_db": [{"name": "y"}]}, layout={})
    assert combined(first, second) == [
        OpMetrics(name="a", category="dot", long_name="%a", children=first.children, layout={})
    ]


def test_min_time_comes_from_the_source_until_the_destination_has_run():
    never, slow, quick = (OpMetrics(name="a", occurrences=n, min_time_ps=t) for n, t in [(0, 1), (1, 9), (1, 4)])
    assert combined(never, slow)[0].min_time_ps == 9
    assert combined(slow, quick, slow)[0].min_time_ps == 4


def test_no_field_is_dropped():
    combiner = OpMetricsDbCombiner()
    combiner.combine(full_db())
    assert combiner.db == full_db()


def test_flags_are_ored_and_doubles_summed():
    rows = combined(
        OpMetrics(name="a", is_eager=True, flops_v2=1.5, vdd_energy_j=2),
        OpMetrics(name="a", autotuned=True, flops_v2=2),
    )
    assert rows == [OpMetrics(name="a", is_eager=True, autotuned=True, flops_v2=3.5, vdd_energy_j=2)]


def test_memory_is_summed_by_space_and_direction():
    def breakdown(*entries):
        keys = ("memory_space", "operation_type", "bytes_accessed")
        return OpMetrics(memory_accessed_breakdown=[dict(zip(keys, entry, strict=True)) for entry in entries])

    destination = breakdown((1, READ, 10), (1, WRITE, 20))
    OpMetricsDbCombiner.combine_memory_breakdown(
        breakdown((1, WRITE, 1), (2, READ, 2), (2, READ, 3)).memory_accessed_breakdown,
        destination.memory_accessed_breakdown,
    )
    assert destination == breakdown((1, READ, 10), (1, WRITE, 21), (2, READ, 5))


def test_a_sum_too_large_saturates_and_warns():
    row = OpMetrics(name="a", occurrences=2**31)
    with pytest.warns(RuntimeWarning, match="occurrences"):
        assert combined(row, row)[0].occurrences == 2**32 - 1


def test_another_message_is_refused():
    with pytest.raises(InputError, match="got OpMetrics"):
        OpMetricsDbCombiner().combine(OpMetrics())


@pytest.mark.interop
def test_xprofs_own_objects_are_accepted(traces, outside):
    script = """
import sys
from xprof.protobuf.op_metrics_pb2 import OpMetricsDb
from collector.model.xprof.combiner import OpMetricsDbCombiner
expected, *cores = [OpMetricsDb.FromString(open(path, "rb").read()) for path in sys.argv[1:]]
combiner = OpMetricsDbCombiner()
for core in cores:
    combiner.combine(core)
print(OpMetricsDb.FromString(combiner.db.SerializeToString()) == expected)
"""
    files = [traces / "expected/xplane/mi300_conv_8gpu.op_metrics.pb", *sorted((traces / "op_metrics").iterdir())]
    assert subprocess.check_output([outside("xprof"), "-c", script, *files], text=True).strip() == "True"
