"""`opcollector view` and the query client's views, with files and through a daemon."""

import csv
import io
import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from collector import CollectorError, Options, QueryClient
from collector.proto.v1.query_pb2 import Selector
from collector.proto.v1.views_pb2 import ViewRequest
from tests.tfprof.real import METHODS, as_dict, convnet_queries


def sent(daemon, path):
    run = f"run-{uuid.uuid4().hex[:12]}"
    daemon.cli("send", path, "--run", run)
    return run


@pytest.fixture(scope="module")
def convnet(shared_daemon, traces):
    return sent(shared_daemon, traces / "tensorflow/convnet")


@pytest.fixture(scope="module")
def two_ranks(shared_daemon, traces):
    return sent(shared_daemon, traces / "pytorch/two_ranks")


@pytest.fixture
def client(shared_daemon):
    with QueryClient(shared_daemon.address) as connected:
        yield connected


def chain_of(root):
    nodes = []
    while root.children:
        [root] = root.children
        nodes.append(root)
    return nodes


def test_files_give_tfprofs_answers(cli, traces, tmp_path):
    queries = convnet_queries(traces)

    def answer(name):
        (tmp_path / name).write_text(json.dumps(queries[name]["options"]))
        flags = ["--from", traces / "tensorflow/convnet", "--options", tmp_path / name, "--format", "json"]
        return json.loads(cli("view", queries[name]["view"], *flags).stdout)

    with ThreadPoolExecutor(2) as pool:
        for name, result in zip(queries, pool.map(answer, queries), strict=True):
            assert result == queries[name]["result"], name


def test_the_daemon_gives_tfprofs_answers(client, convnet, traces):
    for name, query in convnet_queries(traces).items():
        options = Options.from_json(json.dumps(query["options"]))
        assert as_dict(getattr(client, METHODS[query["view"]])(convnet, options)) == query["result"], name


def test_flags_win_over_the_options_file(shared_daemon, convnet, traces, tmp_path):
    (tmp_path / "options.json").write_text('{"min_micros": 20, "step": 1}')
    flags = ["--options", tmp_path / "options.json", "--step", -1]
    flags += ["--hide-name-regexes", ".*/Initializer.*", "--trim-name-regexes", "gradients"]
    assert shared_daemon.json("view", "scope", convnet, *flags) == convnet_queries(traces)["scope_hide_trim"]["result"]

    shown = shared_daemon.json(
        "view", "scope", convnet, "--show-name-regexes", ".*MatMul.*", "--account-displayed-op-only"
    )
    assert shown == convnet_queries(traces)["scope_displayed_only"]["result"]


def test_csv_has_exact_figures(shared_daemon, convnet):
    flags = ["--max-depth", 0, "--select", "micros,occurrence", "--select", "op_types", "--format", "csv"]
    rows = list(csv.reader(io.StringIO(shared_daemon.cli("view", "op", convnet, *flags).stdout)))
    assert rows == [
        ["depth", "name", "exec_micros", "total_exec_micros", "runs", "ops", "op_types"],
        ["0", "_TFProfRoot", "0", "24052", "0", "0", ""],
        ["1", "Conv2D", "12060", "24052", "2", "2", "/job:localhost/replica:0/task:0/device:cpu:0 | Conv2D"],
    ]


@pytest.mark.parametrize("through", ["files", "daemon", "client"])
def test_the_graph_views_timeline_has_the_shown_ops_of_the_step(
    through, shared_daemon, client, convnet, traces, tmp_path
):
    output = f"timeline:outfile={tmp_path / 't.json'}"
    if through == "client":
        client.profile_graph(convnet, Options(step=2, account_type_regexes=["Conv2D"], output=output))
    else:
        source = [convnet] if through == "daemon" else ["--from", traces / "tensorflow/convnet"]
        shared_daemon.cli("view", "graph", *source, "--step", 2, "--account-type-regexes", "Conv2D", "--output", output)

    names = [event["name"] for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]]
    assert sorted(name for name in names if name.startswith("tower/")) == ["tower/conv1/Conv2D", "tower/conv2/Conv2D"]


@pytest.mark.filterwarnings("ignore:each op is averaged")
def test_every_view_of_two_ranks_works_through_the_daemon(shared_daemon, client, two_ranks, traces):
    expected = json.loads((traces / "expected/pytorch/two_ranks.json").read_text())

    root = client.profile_operations(two_ranks)
    scopes = client.profile_name_scope(two_ranks)
    with pytest.warns(UserWarning, match="GraphDef"):
        graph = client.profile_graph(two_ranks)
    with pytest.warns(UserWarning, match="with_stack=True"):
        code = client.profile_code(two_ranks)

    assert {node.name for node in chain_of(root)} == set(expected["types"])
    assert len(expected["types"]) > 390
    assert root.total_exec_micros == scopes.total_exec_micros == graph.total_exec_micros > 0
    assert not code.children
    printed = shared_daemon.cli("view", "op", two_ranks, "--format", "json").stdout
    assert printed.count('"children"') == len(expected["types"])


def test_one_step_of_each_worker_adds_up_to_the_self_times(client, two_ranks):
    step = client.view(ViewRequest(run=two_ranks)).coverage.first_step
    for worker in ("rank-0", "rank-1"):
        selector = Selector(workers=[worker], first_step=step, last_step=step)
        self_ns = {row.name: row.self_ns for row in client.top(two_ranks, selector=selector).rows}

        nodes = chain_of(client.profile_operations(two_ranks, Options(step=step), selector=Selector(workers=[worker])))

        assert set(self_ns) <= {node.name for node in nodes}
        for node in nodes:
            assert node.exec_micros == pytest.approx(self_ns.get(node.name, 0) / 1000, abs=len(node.graph_nodes))


def test_with_no_flag_the_table_fits_the_terminal(shared_daemon, two_ranks):
    lines = shared_daemon.cli("view", "op", two_ranks, env={"COLUMNS": "100"}).stdout.splitlines()
    assert lines[0].split() == ["TIME", "SHARE", "ACCELERATOR", "RUNS", "OPS", "TYPE"]
    assert (len(lines), max(map(len, lines))) == (53, 100)


def test_the_daemon_refuses_bad_requests(client, convnet):
    def refusal(**fields):
        with pytest.raises(CollectorError) as caught:
            client.view(ViewRequest(**{"run": convnet, **fields}))
        return caught.value.code

    assert refusal(run="no-such-run") == refusal(options={"step": 99}) == grpc.StatusCode.NOT_FOUND
    for fields in ({"view": 9}, {"options": {"select": ["tensor_value"]}}, {"options": {"hide_name_regexes": ["("]}}):
        assert refusal(**fields) == grpc.StatusCode.INVALID_ARGUMENT


def test_the_daemon_writes_no_output(client, convnet, tmp_path):
    request = ViewRequest(run=convnet, options=Options(output=f"file:outfile={tmp_path / 'out'}").to_proto())
    assert len(client.view(request).nodes) == 33
    assert not (tmp_path / "out").exists()


def test_a_bad_options_file_is_named_in_one_line(cli, tmp_path):
    (tmp_path / "bad.json").write_text('{"select": ["tensor_value"]}')
    done = cli("view", "op", "--from", tmp_path, "--options", tmp_path / "bad.json", check=False)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert "bad.json" in line
    assert "checkpoint" in line
