import pytest

from tests.formats.trace_files import by_name, by_type, event, op, read, recording_of, trace_text

NOW = 5 * 10**12  # in microseconds, as all times here
HOUR = 3600 * 10**6


def launched(name, number, ts, dur, stream=7):
    """The launches are 10 us apart."""
    launch = event("cuda_runtime", f"launch {name}", NOW + 10 * number, 5, correlation=number)
    return [launch, event("kernel", name, ts, dur, tid=stream, pid=0, correlation=number)]


def notes_of(tmp_path, events):
    (tmp_path / "t.json").write_text(trace_text(events))
    return read(tmp_path / "t.json")


@pytest.mark.parametrize(
    "bad",
    [
        op("bad", 0, 5),
        op("bad", -NOW, 5),
        op("bad", NOW + 30 * HOUR, 5),
        op("bad", 2**64 // 1000, 5),
        op("bad", NOW + 1, 2**32),
        op("bad", NOW + 1, 2**64 // 1000 - 3),
        op("bad", None, 5),
        event("kernel", "bad", 0, 5, pid=0),
        event("kernel", "bad", NOW + 1, 2**53, pid=0),
        event("kernel", "bad", NOW - 10**7, 5, pid=0, correlation=1),
    ],
    ids=lambda bad: f"{bad['cat']} {bad['ts']} {bad['dur']}",
)
def test_an_impossible_time_costs_its_event_and_a_warning(tmp_path, bad):
    good = [op("mm", NOW, 100), *launched("a", 1, NOW + 50, 20), *launched("b", 2, NOW + 70, 80)]
    profile, notes = notes_of(tmp_path, [*good, bad])
    assert by_type(profile) == by_type(notes_of(tmp_path, good)[0])
    assert len(notes) == 1 and "skipped 1 event " in notes[0]
    [step] = recording_of(trace_text([*good, bad])).steps
    assert step.finish_ns - step.start_ns == 150_000


def test_a_long_pause_is_no_bad_time(tmp_path):
    profile, notes = notes_of(tmp_path, [op("mm", NOW + 2 * HOUR * (index // 3) + index, 1) for index in range(9)])
    assert (by_type(profile)["mm"]["count"], notes) == (9, [])


@pytest.mark.parametrize("origin", [0, NOW + 1000 * HOUR])
def test_a_device_with_another_clock_keeps_its_durations_and_follows_its_launches(tmp_path, origin):
    events = [*launched("a", 1, origin + 100, 20), *launched("b", 2, origin + 130, 80)]
    found = by_name(recording_of(trace_text(events)))
    assert [(found[name]["start_ns"] // 1000 - NOW, found[name]["duration_ns"]) for name in "ab"] == [
        (10, 20_000),
        (40, 80_000),
    ]
    assert "gpu:0 has another origin" in notes_of(tmp_path, events)[1][0]


@pytest.mark.parametrize(
    ("stated_us", "next_launch", "next_stream", "kept_us"),
    [(1_600_000, 2, 7, 500), (520, 2, 7, 520), (1_600_000, 2, 8, 1_600_000), (1_600_000, 1, 7, 1_600_000)],
    ids=["overrun", "brief overlap", "another stream", "one graph"],
)
def test_only_a_kernel_that_overruns_its_own_stream_is_cut(tmp_path, stated_us, next_launch, next_stream, kept_us):
    events = [*launched("a", 1, NOW + 100, stated_us), *launched("b", next_launch, NOW + 600, 10, next_stream)]
    profile, notes = notes_of(tmp_path, events)
    assert by_type(profile)["a"]["self_ns"] == kept_us * 1000
    assert ["'a' overruns" in note for note in notes] == [True] * (kept_us != stated_us)
