"""The pages as a real daemon serves them, without a browser."""

import base64
import gzip
import html
import json
import re
import urllib.error
import urllib.request
from urllib.parse import urlencode

import pytest

from collector import Client
from collector.formats.tfprof.snapshot import read_snapshot
from collector.proto.v1.op_metrics_pb2 import OpMetricsDb
from collector.proto.v1.pprof_pb2 import PprofProfile
from tests.server.web.made_up_runs import MATMUL, MS, SCRIPT, op, ranks, send

PAGES = ("", "/workers", "/flame", "/flame?view=code", "/roofline", "/diff", "/downloads")


def fetch(daemon, path, **headers):
    request = urllib.request.Request(daemon.http + path, headers=headers)
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.headers, reply.read()


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def section(page, name):
    return re.search(rf'<section id="{name}">(.*?)</section>', page, re.DOTALL)[1]


def rows(page):
    body = section(page, "table").partition("<tbody>")[2]
    return [[text_of(cell) for cell in row.split("</td>")[:-1]] for row in body.split("</tr>")[:-1]]


def chart(page, name):
    return json.loads(re.search(rf"""id="{name}"[^>]* data-chart='([^']*)'""", page)[1])


def link(page, text):
    return html.unescape(re.search(rf'href="([^"]*)"[^>]*>\s*{re.escape(text)}', page)[1])


@pytest.fixture(scope="module")
def slow(shared_daemon):
    """The address of a run in which rank-2's matmul takes 120 ms in place of 60 from step 12 on."""
    send(shared_daemon, "web-slow", ranks(4), range(24), slow="rank-2", since=12)
    return "/runs/web-slow"


def test_empty_list_says_how_to_send_data_and_then_lists_the_run(daemon):
    assert "opcollector send" in daemon.get("/")
    send(daemon, "first", ranks(3), range(5))
    assert "first Live 3 5 3 45" in text_of(daemon.get("/"))


def test_findings_come_first_and_lead_to_the_comparison_that_shows_the_cause(shared_daemon, slow):
    page = shared_daemon.get(slow)
    assert re.findall(r'<section id="(\w+)"', page) == ["findings", "steps", "heat", "breakdown", "table"]
    assert re.search(r"rank-2 .* since step 12: matmul at model.py:21", text_of(section(page, "findings")))
    compared = shared_daemon.get(link(page, "Compare with"))
    assert [row[:4] for row in rows(compared)[:2]] == [
        ["all_reduce", "70.0 ms", "10.0 ms", "-60.0 ms"],
        ["matmul", "60.0 ms", "120 ms", "+60.0 ms"],
    ]


def test_a_stragglers_own_page_keeps_its_finding(shared_daemon, slow):
    for worker, found in (("rank-2", True), ("rank-1", False)):
        findings = text_of(section(shared_daemon.get(f"{slow}?worker={worker}"), "findings"))
        assert ("longer than its peers" in findings) == found


def test_heat_map_shows_the_worker_that_equal_step_times_hide(shared_daemon, slow):
    page = shared_daemon.get(slow)
    assert chart(page, "step-time")["series"][0]["ns"] == [100 * MS] * 12 + [160 * MS] * 12
    calm, slowed = [0] * 24, [0] * 12 + [100 * 60 / 160] * 12
    assert chart(page, "heat-map")["percent"] == [calm, calm, slowed, calm]
    assert chart(shared_daemon.get(f"{slow}?heat=step"), "heat-map")["percent"] == [calm] * 4


def test_selection_narrows_the_figures_is_stated_and_travels_with_links(shared_daemon, slow):
    page = shared_daemon.get(f"{slow}?worker=rank-2&steps=12:15")
    assert rows(page)[0] == ["matmul", "compute", "480 ms", "75.0%", "", "480 ms", "4"]
    assert all("steps 12 to 15" in section(page, name) for name in ("steps", "breakdown", "table"))
    assert link(page, "Roofline") == f"{slow}/roofline?worker=rank-2&steps=12:15"


def test_table_sorts_filters_and_pages(shared_daemon, run):
    send(shared_daemon, run, ["only"], [0], ops_ms={op(f"op-{ms}", "layer", 1): ms for ms in range(1, 46)})

    def names(query):
        return [row[0] for row in rows(shared_daemon.get(f"/runs/{run}?{query}"))]

    assert names("") == [f"op-{ms}" for ms in range(45, 25, -1)]
    assert names("sort=name")[:12] == ["all_reduce", *(f"op-{ms}" for ms in range(1, 12))]
    assert names("sort=self_ns&filter=OP-4+compute") == ["op-4", *(f"op-{ms}" for ms in range(40, 46))]
    assert names("page=3") == names("page=99") == [f"op-{ms}" for ms in range(6, 0, -1)]
    assert names("by=op&filter=sync") == ["model/sync/all_reduce"]


def test_op_page_has_history_spread_shapes_and_stack(shared_daemon, slow):
    page = shared_daemon.get(f"{slow}/op?type=matmul")
    assert chart(page, "op-history")["ns"] == [60 * MS] * 12 + [75 * MS] * 12
    assert chart(page, "spread")["ns"] == [60 * MS, 60 * MS, 90 * MS, 60 * MS]
    assert "[64, 512]" in page and "train.py:7 main nets/model.py:21 encoder" in text_of(page)
    of_worker = shared_daemon.get(f"{slow}/op?op=model/encoder/matmul&worker=rank-2")
    assert chart(of_worker, "op-history")["ns"] == [60 * MS] * 12 + [120 * MS] * 12
    late = shared_daemon.get(f"{slow}/op?type=matmul&steps=20:")
    assert chart(late, "spread")["ns"] == [60 * MS, 60 * MS, 120 * MS, 60 * MS]


def test_ops_whose_long_names_differ_at_the_end_each_have_a_short_address(shared_daemon, run):
    send(shared_daemon, run, ["only"], [0], ops_ms={op("k" * 3000 + str(ms), "layer", 1): ms for ms in (20, 30)})
    links = re.findall(r'class="name op" href="([^"]*)"', shared_daemon.get(f"/runs/{run}"))[:2]
    assert max(map(len, links)) < 250
    assert [chart(shared_daemon.get(one), "op-history")["ns"] for one in links] == [[30 * MS], [20 * MS]]


def test_flame_graph_has_widths_by_time_and_zooms(shared_daemon, slow):
    def boxes(page):
        found = re.findall(r'left: ([\d.]+)%; width: ([\d.]+)%"[^>]*>(\S+)', page)
        return {label: (round(float(left)), round(float(width))) for left, width, label in found}

    page = shared_daemon.get(f"{slow}/flame?steps=0:11")
    whole = {"all": (0, 100), "model": (0, 100)}
    below = {"encoder": (0, 90), "matmul": (0, 60), "relu": (60, 30), "sync": (90, 10), "all_reduce": (90, 10)}
    assert boxes(page) == whole | below
    zoomed = boxes(shared_daemon.get(link(page, "encoder")))
    assert zoomed == whole | {"encoder": (0, 100), "matmul": (0, 67), "relu": (67, 33)}
    assert boxes(shared_daemon.get(f"{slow}/flame?steps=0:11&view=code"))["model.py:22:encoder"] == (60, 30)


def test_roofline_places_each_op_under_the_chosen_peaks(shared_daemon, slow):
    data = chart(shared_daemon.get(f"{slow}/roofline?worker=rank-0"), "roofline")
    matmul, relu = data["ops"]
    assert (matmul["intensity"], matmul["bound"], relu["intensity"], relu["bound"]) == (400, "compute", 0.1, "memory")
    assert matmul["flops_per_second"] == pytest.approx(MATMUL.flops / 0.06)
    assert data["peak_flops"] == 989e12
    assert chart(shared_daemon.get(f"{slow}/roofline?accelerator=v100-sxm"), "roofline")["peak_flops"] == 125e12


def test_diff_starts_with_the_two_halves_and_links_to_the_run_that_has_an_op(shared_daemon, slow, run):
    assert "A step went from 100 ms to 160 ms" in shared_daemon.get(f"{slow}/diff")
    send(shared_daemon, run, ranks(1), range(2), ops_ms={MATMUL: 60, op("gelu", "encoder", 22): 5})
    page = shared_daemon.get(f"{slow}/diff?before=web-slow&after={run}")
    assert {row[0]: row[5] for row in rows(page)}.items() >= {("relu", "went"), ("gelu", "appeared")}
    assert (link(page, "relu"), link(page, "gelu")) == (f"{slow}/op?type=relu", f"/runs/{run}/op?type=gelu")


def test_downloads_hold_the_selection_and_name_its_steps(shared_daemon, slow):
    page = shared_daemon.get(f"{slow}/downloads?worker=rank-2&steps=12:13")

    def download(text, suffix):
        _, headers, body = fetch(shared_daemon, link(page, text))
        assert headers.get_filename() == f"web-slow.steps-12-13.{suffix}"
        return body

    events = json.loads(download("Timeline", "timeline.json"))["traceEvents"]
    assert [event["dur"] for event in events if event["name"] == "matmul"] == [120_000] * 2
    samples = PprofProfile.FromString(gzip.decompress(download("pprof", "pprof.pb.gz"))).sample
    assert sum(sample.value[0] for sample in samples) == 160_000
    assert [one.worker for one in read_snapshot(download("Snapshot", "profile.pb"), worker="")] == ["rank-2"]
    assert (
        max(row.time_ps for row in OpMetricsDb.FromString(download("Op metrics", "op_metrics.pb")).metrics_db) == 24e10
    )


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/runs/absent", 404, "there is no run 'absent'"),
        ("/runs/a%20b", 400, "a b"),
        ("{}?steps=soon", 400, "'soon' is not a range of steps"),
        ("{}?steps=9:3", 400, "ends before it starts"),
        ("{}?since=ages", 400, "not a length of time"),
        ("{}?worker=nobody", 404, "no worker matches 'nobody'"),
        ("{}?sort=__class__", 400, "sort: '__class__' is unknown"),
        ("{}?page=-1", 400, "not a page's number"),
        ("{}/op", 400, "either a type or an op"),
        ("{}/op?type=absent", 404, "no op type 'absent'"),
        ("{}/flame?focus=0", 404, "Zoom out"),
        ("{}/roofline?cores=7", 400, "cores: '7' is unknown"),
        ("{}/roofline?accelerator=abacus", 400, "not in the table"),
        ("{}/diff?after=absent", 404, "no run 'absent'"),
        ("{}/downloads/exe", 404, "no download 'exe'"),
        ("{}/downloads/profile?steps=900", 400, "no retained events"),
        ("{}/downloads/pprof?steps=900", 400, "no ops"),
    ],
)
def test_bad_address_gets_a_page_that_names_the_cause(shared_daemon, slow, path, status, words):
    answered, _, body = fetch(shared_daemon, path.format(slow))
    assert answered == status
    assert words in text_of(section(body.decode(), "error"))


def test_pages_of_thin_data_say_what_is_missing(shared_daemon, slow, run):
    send(shared_daemon, run, ranks(3), range(1, 4), every=1000)
    with Client(shared_daemon.address, run=f"{run}-stepless", worker="only") as client:
        client.add_op_metrics("gpu:0", OpMetricsDb(metrics_db=[{"name": "dot", "occurrences": 1, "time_ps": 10**9}]))
        assert client.flush(60)
    for page in PAGES:
        for address in (f"/runs/{run}", f"/runs/{run}-stepless"):
            assert fetch(shared_daemon, address + page)[0] == 200, address + page
    assert "none of these steps was profiled" in shared_daemon.get(f"/runs/{run}")
    assert "No step of this selection has finished" in shared_daemon.get(f"/runs/{run}-stepless")
    assert "No profiled step" in shared_daemon.get(f"/runs/{run}-stepless/op?op=dot")
    for page in ("?", "/workers?", "/flame?", "/roofline?", "/op?type=relu&", "/downloads?"):
        assert "No step matches the selector" in shared_daemon.get(f"{slow}{page}steps=900:"), page


def test_names_and_parameters_stay_text(shared_daemon, run):
    name = SCRIPT + "\u202e"
    send(shared_daemon, run, [name, "b", "c"], range(12), ops_ms={op(name, name, 1): 50}, slow=name)
    echoed = urlencode({"filter": name, name: name})
    for page in (*PAGES[:5], f"/op?{urlencode({'type': name})}", f"?{echoed}", f"?{urlencode({'steps': name})}"):
        body = fetch(shared_daemon, f"/runs/{run}{page}")[2].decode()
        assert "&lt;script&gt;" in body, page
        assert body.count("<script") == 1 and "<img src=x" not in body and "\u202e" not in body, page


def test_pages_load_only_the_daemons_own_files(shared_daemon, slow):
    _, headers, body = fetch(shared_daemon, slow)
    assert "default-src 'none'; script-src 'self';" in headers["Content-Security-Policy"]
    assert all(re.match("/[^/]|/$", target) for target in re.findall(r'(?:href|src)="([^"]*)"', body.decode()))
    _, headers, body = fetch(shared_daemon, "/static/plotly.min.js")
    assert b"plotly.js v" in body[:100] and "javascript" in headers["Content-Type"]
    assert fetch(shared_daemon, "/static/routes.py")[0] == 404


def test_pages_need_the_read_token(start_daemon):
    daemon = start_daemon(env={"OPCOLLECTOR_READ_TOKEN": "reader-token-for-this-test"})
    assert [fetch(daemon, path)[0] for path in ("/", "/runs/r", "/runs/r/downloads/timeline")] == [401] * 3
    login = base64.b64encode(b"anyone:reader-token-for-this-test").decode()
    assert fetch(daemon, "/", Authorization=f"Basic {login}")[0] == 200


def test_a_thousand_workers_make_short_pages_that_put_the_straggler_first(shared_daemon, run):
    send(shared_daemon, run, ranks(1000), range(12), slow="rank-617", noise=0.01)
    page = shared_daemon.get(f"/runs/{run}")
    assert len(page) < 60_000
    assert chart(page, "heat-map")["workers"][0] == "rank-617"
    assert re.search(r"idle rank-617 gpu:0 9\d%", text_of(section(page, "breakdown")))
    assert chart(shared_daemon.get(link(page, "All<")), "heat-map")["workers"] == ranks(1000)
    workers = shared_daemon.get(f"/runs/{run}/workers")
    assert rows(workers)[0][0] == "rank-617" and "1 to 25 of 1,000" in workers
    assert [row[0] for row in rows(shared_daemon.get(f"/runs/{run}/workers?sort=worker&page=40"))] == ranks(1000)[975:]
