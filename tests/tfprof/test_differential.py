"""Our views against the real tfprof's, with seeded random options, on models that are recorded here."""

import random
import re

import pytest

from collector import Options, Profiler
from collector.formats.tfprof.graph import graph_ops, parse_graph
from collector.model.tfprof.options import ORDERS
from collector.proto.v1.step_stats_pb2 import RunMetadata
from tests.tfprof.real import METHODS, as_dict, ask_tfprof, profiler_of

pytestmark = [pytest.mark.interop, pytest.mark.filterwarnings("ignore::UserWarning")]

QUERIES_PER_VIEW = 80
MINIMUMS = {
    "min_bytes": "total_requested_bytes",
    "min_peak_bytes": "total_peak_bytes",
    "min_residual_bytes": "total_residual_bytes",
    "min_output_bytes": "total_output_bytes",
    "min_micros": "total_exec_micros",
    "min_accelerator_micros": "total_accelerator_exec_micros",
    "min_cpu_micros": "total_cpu_exec_micros",
    "min_params": "total_parameters",
    "min_float_ops": "total_float_ops",
}
# No op matches two of these: the op and code views of tfprof would count it twice.
TYPE_REGEXES = [
    ["MatMul"],
    ["_trainable_variables"],
    [".*cpu:0"],
    [".*cpu:1"],
    ["Const", "Tanh.*", "Add.*"],
    ["[A-M].*"],
]


def nodes_of(root):
    nodes = [root]
    for node in nodes:
        nodes.extend(node.children)
    return nodes


def random_options(rng, nodes):
    """Names and minimums are drawn from the view's own nodes, so that they cut through its middle."""

    def regexes():
        names = [rng.choice(nodes).name for _ in range(rng.randint(1, 3))]
        forms = (re.escape, lambda name: re.escape(name[:3]) + ".*", lambda name: ".*" + re.escape(name[-3:]))
        return [rng.choice(forms)(name) for name in names]

    options = {
        # Deeper answers of tfprof do not parse; and at depth 0 its code view crashes.
        "max_depth": rng.choice([1, 2, 4, 9, 80, 80, 80]),
        "step": rng.choice([-1, -1, 0, 1, 2, 3]),
        "order_by": rng.choice(ORDERS),
        "account_displayed_op_only": rng.random() < 0.3,
    }
    for option, field in MINIMUMS.items():
        if rng.random() < 0.1:
            options[option] = getattr(rng.choice(nodes), field)
    if rng.random() < 0.15:
        options["min_occurrence"] = rng.randint(1, 3)
    if rng.random() < 0.35:
        options["account_type_regexes"] = rng.choice(TYPE_REGEXES)
    for option in ("start", "trim", "show", "hide"):
        if rng.random() < 0.25:
            options[f"{option}_name_regexes"] = regexes()
    return Options(**options)


def with_kernels(source, folder):
    """A copy of a model in which matrix products also have kernels, laid out as TensorFlow's GPU tracer does it."""
    folder.mkdir()
    for path in source.glob("*.pb"):
        data = path.read_bytes()
        if path.name.startswith("run_meta"):
            run = RunMetadata.FromString(data)
            products = [
                one for on in run.step_stats.dev_stats for one in on.node_stats if "= MatMul(" in one.timeline_label
            ]
            for stream in ("all", "14"):
                kernels = run.step_stats.dev_stats.add(device=f"/device:GPU:0/stream:{stream}").node_stats
                for index, one in enumerate(products * 2):
                    name, start = f"{one.node_name}:MatMul", one.all_start_micros + index
                    kernels.add(node_name=name, all_start_micros=start, op_end_rel_micros=index * 7 % 23)
            data = run.SerializeToString()
        (folder / path.name).write_bytes(data)
    return folder


@pytest.mark.parametrize("model", ["perceptron", "loop", "kernels"])
def test_random_options_give_what_tfprof_gives(model, models, outside, tmp_path):
    folder = with_kernels(models / "perceptron", tmp_path / model) if model == "kernels" else models / model
    profiler, rng = profiler_of(folder), random.Random(model)
    queries = []
    for view, method in METHODS.items():
        nodes = nodes_of(getattr(profiler, method)())[1:]
        queries += [(view, random_options(rng, nodes)) for _ in range(QUERIES_PER_VIEW)]
    snapshot = tmp_path / "ours.profile.pb"
    snapshot.write_bytes(profiler.serialize_to_string())

    expected, of_snapshot = ask_tfprof(outside("tensorflow"), (folder, queries), (snapshot, queries))

    assert sum("children" in answer for answer in expected) > len(queries) / 2
    for (view, options), answer, answer_of_snapshot in zip(queries, expected, of_snapshot, strict=True):
        assert as_dict(getattr(profiler, METHODS[view])(options)) == answer, (view, options)
        assert answer_of_snapshot == answer, (view, options)


def test_the_loop_model_has_a_cycle_and_two_devices(models):
    nodes = {node.name: node for node in nodes_of(profiler_of(models / "loop").profile_graph())}
    assert nodes["while/NextIteration"].run_count > 1
    assert {device[-5:] for node in nodes.values() for device in node.devices} == {"cpu:0", "cpu:1"}


def test_a_profiler_beside_tensorflow_takes_its_objects(models):
    assert (models / "loop/live.profile").read_bytes() == profiler_of(models / "loop").serialize_to_string()


def test_a_graph_as_text_gives_the_same_ops(models):
    binary = parse_graph((models / "loop/graph.pb").read_bytes(), text=False)
    text = parse_graph((models / "loop/graph.pbtxt").read_bytes(), text=True)
    assert graph_ops(text, None) == graph_ops(binary, None)


def test_an_op_on_two_devices_counts_on_both_where_tfprof_keeps_the_first(models, outside, tmp_path):
    run = RunMetadata()
    for device, micros in (("/job:a/task:0/device:CPU:0", 30), ("/job:a/task:1/device:CPU:0", 12)):
        stats = run.step_stats.dev_stats.add(device=device).node_stats
        stats.add(node_name="embed/MatMul", all_start_micros=1000, op_end_rel_micros=micros)
    (tmp_path / "run_meta_0.pb").write_bytes(run.SerializeToString())
    for name in ("graph.pb", "op_log.pb"):
        (tmp_path / name).write_bytes((models / "loop" / name).read_bytes())
    snapshot = tmp_path / "ours.profile.pb"
    snapshot.write_bytes(profiler_of(tmp_path).serialize_to_string())

    query = [("scope", Options(max_depth=1))]
    [[direct], [of_snapshot]] = ask_tfprof(outside("tensorflow"), (tmp_path, query), (snapshot, query))

    assert (direct["total_exec_micros"], of_snapshot["total_exec_micros"]) == ("30", "42")
    assert Profiler.from_snapshot(snapshot).profile_name_scope().total_exec_micros == 42
