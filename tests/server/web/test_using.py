"""Using the pages in Chromium and in Firefox, always over TLS and behind nginx, under a path prefix."""

import signal

import pytest
from selenium.webdriver import Keys

from tests.daemons import Daemon
from tests.server.web.browsers import PHONE, behind_nginx, running_browser
from tests.server.web.made_up_runs import MATMUL, RELU, op, ranks, send, send_watched
from tests.server.web.reading import PAGES, parameters_of

pytestmark = pytest.mark.interop

STEP_CHART = "document.getElementById('step-time')"
HEAT_MAP = "document.getElementById('heat-map')"
LONG_NAMES = [f"pytorchjob-llama-finetune-2026-12-worker-{rank}.training.svc.cluster.local" for rank in range(4)]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, traces):
    with Daemon(tmp_path_factory.mktemp("using"), "--snapshot-interval", 0) as started:
        started.cli("send", traces / "pytorch/mi300_resnet.json.gz", "--run", "gpu")
        send_watched(started, "long-names", LONG_NAMES, range(100), slow=LONG_NAMES[1], during=range(50, 100))
        yield started


@pytest.fixture(scope="module")
def site(outside, tmp_path_factory, daemon):
    with behind_nginx(outside("nginx"), tmp_path_factory.mktemp("nginx"), daemon.http) as address:
        yield address


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, outside):
    with running_browser(request.param, outside) as started:
        yield started


def counts(browser):
    return set(browser.texts("#table tbody td:last-child"))


def settle(browser):
    browser.wait("!document.body.classList.contains('busy')")


def test_a_paused_page_keeps_its_data_through_sorting_switching_and_going_back(browser, site, daemon, run):
    send(daemon, run, ranks(4), range(12))
    browser.open(f"{site}/runs/{run}")
    browser.click("Pause updates")
    send(daemon, run, ranks(4), range(12, 20))

    for text in ("Self time", "By op", "Step time"):
        browser.click(text)
        settle(browser)
    assert browser.texts("#table tbody td:first-child")[0] == "model/sync/all_reduce"
    assert counts(browser) == {"48"} and browser.evaluate(f"{HEAT_MAP}.data[0].x.length") == 12
    browser.driver.back()
    browser.wait_for_text("#heat [aria-current]", "Own time")
    assert counts(browser) == {"48"}

    browser.click("Downloads")
    browser.wait_for_text("#downloads", "steps 0 to 19")
    browser.driver.back()
    browser.wait_for_text("#status", "Paused. This is the data of")
    settle(browser)
    assert counts(browser) == {"48"}
    browser.click("Resume updates")
    browser.wait(f"{HEAT_MAP}.data[0].x.length === 20")
    assert counts(browser) == {"80"} and browser.texts("#status") == [""]


def test_zooms_outlast_a_change_of_unit_and_a_double_click_selects_nobody(browser, site, daemon, run):
    def range_ns():
        axis = browser.evaluate(f"{STEP_CHART}.layout.yaxis")
        return [end * {" ms": 1e6, " s": 1e9}[axis["ticksuffix"]] for end in axis["range"]]

    send(daemon, run, ranks(4), range(12))
    browser.open(f"{site}/runs/{run}")
    browser.drag("step-time", (0.2, 0.05), (0.8, 0.5))
    zoomed = range_ns()
    send(daemon, run, ranks(4), range(12, 30), ops_ms={MATMUL: 3000, RELU: 30})
    browser.wait(f"{STEP_CHART}.layout.yaxis.ticksuffix === ' s' && {HEAT_MAP}.data[0].x.length === 30")
    browser.click("Pause updates")  # Plotly drops a click that comes while it draws
    assert range_ns() == pytest.approx(zoomed) and 0 < zoomed[0] < 100e6 < zoomed[1]

    browser.drag("heat-map", (0.2, 0.1), (0.8, 0.9))
    browser.click_chart("heat-map", (0.5, 0.4))
    browser.wait_for_text("#heat-map .zoomed", "Select rank-1")
    for _ in range(20):  # a crowded machine can pull two clicks too far apart
        browser.click_chart("heat-map", (0.5, 0.4), again_after=0.35)
        if browser.evaluate("new Promise(done => setTimeout(done, 700)).then(() => !location.search.includes('heat'))"):
            break
    assert parameters_of(browser.driver.current_url).keys() == {"zoom-step-time"}

    browser.click_chart("heat-map", (0.5, 0.6))
    browser.wait("location.search === '?worker=rank-2'")


def test_the_link_that_a_click_offered_outlasts_new_data(browser, site, daemon, run):
    send(daemon, run, ranks(4), range(12))
    browser.open(f"{site}/runs/{run}")
    browser.drag("heat-map", (0.2, 0.1), (0.8, 0.9))
    browser.click_chart("heat-map", (0.5, 0.4))
    browser.wait_for_text("#heat-map .zoomed", "Select rank-1")

    browser.evaluate("document.querySelector('#heat-map .zoomed').id = 'before-new-data'")
    send(daemon, run, ranks(4), range(12, 20))
    browser.wait("!document.getElementById('before-new-data')")
    assert "Select rank-1" in browser.texts("#heat-map .zoomed a")


def test_the_focus_stays_on_next_to_the_last_page(browser, site, daemon, run):
    send(daemon, run, ["only"], [0], ops_ms={op(f"op-{ms}", "layer", 1): ms for ms in range(1, 46)})
    browser.open(f"{site}/runs/{run}/roofline?sort=name")
    browser.evaluate("document.querySelector('#pager a:last-child').focus()")
    for shown in ("21 to 40", "41 to 46", "41 to 46"):
        browser.driver.switch_to.active_element.send_keys(Keys.ENTER)
        browser.wait_for_text("#pager", shown)
        assert browser.driver.switch_to.active_element.text == "Next"


@pytest.mark.parametrize("address", ["gpu?by=op", "long-names/workers"])
def test_on_a_phone_names_differ_and_figures_and_headings_are_in_view(browser, site, address):
    browser.open(f"{site}/runs/{address}", PHONE)
    names = browser.texts("#table tbody td:first-child")
    assert len(set(names)) == len(names) > 3
    assert not browser.evaluate("[...document.querySelectorAll('td')].some(one => one.scrollWidth > one.clientWidth)")
    shown = browser.boxes("#table :is(th a, td.figure)")
    assert len(shown) > 3 * len(names) and all(box["right"] <= PHONE[0] for box in shown)


def test_no_page_is_wider_than_a_phone_or_leaves_the_prefix(browser, site):
    browser.resize(PHONE)
    for page in PAGES[1:]:
        run = "gpu" if page in ("/device", "/flame", "/diff") else "long-names"
        browser.open(f"{site}/runs/{run}{page}", PHONE)
        assert browser.driver.current_url.startswith(site) and not browser.texts("#error"), page
        scrolls = "[document.documentElement, ...document.querySelectorAll('section')]"
        assert not browser.evaluate(f"{scrolls}.some(one => one.scrollWidth > one.clientWidth + 1)"), page


def test_a_stopped_or_killed_daemon_gets_a_notice_in_view_and_no_run_stays_live(browser, site, daemon, run):
    def assert_stale():
        browser.wait_for_text("#status", "Not up to date")
        [notice] = browser.boxes("#status")
        assert browser.evaluate("scrollY") > 0 and notice["top"] == pytest.approx(0, abs=1)
        assert browser.texts(".state") == ["State unknown"] and len(browser.texts("#table tbody tr")) == 3

    def assert_recovers():
        browser.wait("!document.getElementById('status').textContent")
        browser.wait_for_text(".state", "Imported")

    send(daemon, run, ranks(2), range(3))
    browser.open(f"{site}/runs/{run}/roofline", PHONE)
    browser.evaluate("scrollTo(0, document.body.scrollHeight)")
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        browser.wait_for_text("#status", "does not answer")  # a request's own limit would take two minutes
        assert_stale()
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert_recovers()

    daemon.kill()
    try:
        assert_stale()
    finally:
        daemon.start()
    assert_recovers()
