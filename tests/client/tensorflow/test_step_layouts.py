from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from collector import NodeExecStats, RunMetadata
from collector.client.tensorflow import step_layouts
from collector.client.tensorflow.step_layouts import StepLayouts
from collector.formats.tfprof.run_metadata import read_run_metadata
from collector.model.tracing.events import SUMMED, WORD_COLUMNS

NUMBERS = ("start_ns", "duration_ns", "self_ns", "bytes_in_use", *SUMMED)
SMALL = st.integers(0, 3)


def content(recording):
    events = []
    for batch in recording.events:
        columns = [batch.column(name).tolist() for name in NUMBERS] + [batch.words(name) for name in WORD_COLUMNS]
        events += [(batch.device, *row) for row in zip(batch.op_id.tolist(), *columns, strict=True)]
    return set(recording.ops), recording.steps, sorted(events)


def check(steps):
    """Returns how many steps were read in full."""
    layouts = StepLayouts()
    with mock.patch.object(step_layouts, "read_run_metadata", wraps=read_run_metadata) as in_full:
        for step in steps:
            expected = read_run_metadata(step, worker="", step=0)
            assert content(layouts.read(step.step_stats.SerializeToString())) == content(expected)
    return in_full.call_count


def test_real_steps_share_a_layout_and_read_the_same(traces):
    files = sorted(traces.glob("**/convnet*/run_meta_*"))
    steps = [RunMetadata.FromString(file.read_bytes()) for file in files]
    assert 0 < check(steps * 3) <= len(steps) + 2


@st.composite
def step(draw):
    made = RunMetadata()
    rows = draw(st.sampled_from([8, 8, 8, 9]))
    for device in ("/device:CPU:0", "/device:GPU:0/stream:all", "/device:GPU:0/stream:7"):
        nodes = made.step_stats.dev_stats.add(device=device).node_stats
        for name, label in draw(st.permutations([("a", "a = Const()"), ("b", "b = Relu(a)"), ("b", "b = Relu(a)")])):
            start = draw(st.sampled_from([1, 1_700_000_000 * 10**6])) if "GPU" in device else 1_700_000_000 * 10**6
            node = NodeExecStats(node_name=name, timeline_label=label, all_start_micros=start + draw(SMALL))
            node.op_end_rel_micros, node.op_end_rel_nanos, node.thread_id = draw(st.tuples(SMALL, SMALL, SMALL))
            node.memory.add(total_bytes=32, allocator_bytes_in_use=draw(SMALL))
            node.output.add().tensor_description.shape.dim.add(size=rows)
            nodes.append(node)
    return made


@given(st.lists(step(), min_size=3, max_size=4))
def test_steps_that_vary_in_order_times_and_shapes_read_the_same(steps):
    check(steps)
