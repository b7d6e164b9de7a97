import io
import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collector.formats.chrome import pieces
from collector.formats.chrome.repairs import repair_json
from collector.formats.kineto.parsing import parse_trace
from collector.model.errors import InputError, LimitError
from tests.formats.trace_files import by_name, event, op, recording_of, rows, small_trace, trace_text

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
# Text that looks like the place where one event ends and the next begins.
awkward_names = st.lists(st.sampled_from(['}, {"', "]", "[", "\\", '"', "é", "x", '"traceEvents": [']), min_size=1).map(
    "".join
)


def one_op(ts, dur, **header):
    text = trace_text([op("mm", "TS", "DUR")], **header).replace('"TS"', ts).replace('"DUR"', dur)
    row = by_name(recording_of(text))["mm"]
    return row["start_ns"], row["duration_ns"]


@pytest.mark.parametrize(
    "ts", ["1712000000000020.131", "1712000000000020.13", '"1712000000000020.001"', '"17"', "1.5e3", "1.5e+1", "7.0"]
)
def test_times_are_exact_in_every_spelling(ts):
    dur = ts.replace("1712000000", "1712")  # that long, it would be 54 years
    assert one_op(ts, dur) == tuple(int(Decimal(text.strip('"')) * 1000) for text in (ts, dur))


def test_digits_that_a_float_added_are_rounded_away():
    assert one_op("67.99999999999", "3.0010000000002") == (68_000, 3001)


@pytest.mark.parametrize("base", [1719853884000000001, "1719853884000000001"])
def test_base_time_is_added_even_when_it_follows_the_events(base):
    assert one_op("5.250", "1", baseTimeNanoseconds=base) == (1719853884000005251, 1000)


@pytest.mark.parametrize("dur", ["null", '"soon"', "1e999999", "1" + "0" * 30, "[1]", "true", '"NaN"', '"1,5"'])
@pytest.mark.parametrize("field", ["TS", "DUR"])
def test_a_time_that_is_no_number_costs_only_its_event(dur, field):
    text = trace_text([op("mm", "TS", "DUR"), op("add", 5, 2)]).replace(f'"{field}"', dur)
    text = text.replace('"TS"', "1").replace('"DUR"', "1")
    assert list(by_name(recording_of(text))) == ["add"]
    assert parse_trace(io.StringIO(text))[0].count_untimed() == 1


@settings(max_examples=60)
@given(st.lists(awkward_names, min_size=1, max_size=4), st.sampled_from([1, 17, 90, 1 << 20]), st.booleans())
def test_a_valid_trace_is_never_repaired(names, piece_chars, bare):
    events = [op(name, 10 * index + 1, 5, extra=[{"a": 1}, {"b": 2}]) for index, name in enumerate(names)]
    text = json.dumps(events) if bare else trace_text(events, other=[{"a": 1}, {"b": 2}])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_CHARS", piece_chars)
        patch.setattr(pieces, "repair_json", lambda text: pytest.fail(f"repaired {text!r}"))
        assert [row["op"].name for row in rows(recording_of(text))] == names


def test_quoted_ids_link_as_plain_ones_do():
    launch = event("cuda_runtime", "launch", "10", "2", tid="1", pid="100", correlation="7")
    kernel = event("kernel", "gemm", "50", "9", tid="3", pid="1", correlation="7", device="1")
    text = trace_text([op("mm", 5, 20), launch, kernel], distributedInfo={"rank": "3"})
    found = by_name(recording_of(text))
    assert (found["gemm"]["op"].scope, found["gemm"]["device"], found["mm"]["self_ns"]) == (("mm",), "gpu:1", 18_000)
    assert parse_trace(io.StringIO(text))[1] == 3


def test_threads_of_two_processes_do_not_nest():
    found = by_name(recording_of(trace_text([op("a", 10, 50), event("cpu_op", "b", 20, 10, pid=200)])))
    assert found["a"]["self_ns"] == 50_000
    assert found["a"]["lane"] != found["b"]["lane"]


@settings(max_examples=150)
@given(st.lists(awkward_names, min_size=1, max_size=6), st.integers(1, 200), st.sampled_from([None, 1]), st.booleans())
def test_where_the_pieces_are_cut_changes_nothing(names, piece_chars, indent, bare):
    nested = [{"name": "x", "ph": "X"}, {"ph": "X", "cat": "cpu_op", "name": "not an event", "ts": 1, "dur": 1}]
    events = [op(name, 10 * index + 1, 5, extra=nested) for index, name in enumerate(names)]
    text = (
        json.dumps(events, indent=indent) if bare else trace_text(events, indent, other=nested, baseTimeNanoseconds=7)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_CHARS", piece_chars)
        found = [(row["op"].name, row["start_ns"]) for row in rows(recording_of(text))]
    assert found == [(name, (10 * index + 1) * 1000 + (0 if bare else 7)) for index, name in enumerate(names)]


@pytest.mark.parametrize("piece_chars", [64, 1 << 20])
def test_a_trace_cut_anywhere_is_refused(monkeypatch, piece_chars):
    monkeypatch.setattr(pieces, "PIECE_CHARS", piece_chars)
    text = small_trace(rank=1)
    for length in range(1, len(text), 3):
        with pytest.raises(InputError, match="incomplete"):
            recording_of(text[:length])


@pytest.mark.parametrize("ending", ["", ",", ",\n", "]", ",\n]\n"])
def test_a_bare_array_may_stop_after_any_event(ending):
    assert len(rows(recording_of(json.dumps([op("a", 1, 2), op("b", 5, 2)])[:-1] + ending))) == 2


def test_an_event_that_never_ends_is_counted_as_untimed():
    marks = [("B", "a", 1), ("B", "b", 2), ("E", "b", 4)]
    events = [{"ph": ph, "cat": "cpu_op", "name": name, "ts": ts, "pid": 1, "tid": 1} for ph, name, ts in marks]
    assert parse_trace(io.StringIO(json.dumps(events)))[0].count_untimed() == 1
    assert {name: row["duration_ns"] for name, row in by_name(recording_of(json.dumps(events))).items()} == {"b": 2000}


def test_two_traces_in_one_file_are_refused():
    with pytest.raises(InputError, match="after its events"):
        recording_of(small_trace() + small_trace())


@pytest.mark.parametrize("piece_chars", [100, 1 << 20])
def test_a_syntax_error_names_its_line(monkeypatch, piece_chars):
    monkeypatch.setattr(pieces, "PIECE_CHARS", piece_chars)
    text = small_trace().replace('"ts": 2010', '"ts" 2010')
    line = text[: text.index("2010")].count("\n") + 1
    with pytest.raises(InputError, match=f"near line {line}:"):
        recording_of(text)


def test_an_endless_event_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(pieces, "MAX_VALUE_CHARS", 1 << 20)
    with pytest.raises(LimitError, match="1 MiB"):
        recording_of('{"traceEvents": [{"name": "' + "x" * (5 << 20))


def test_deeply_nested_values_are_refused():
    with pytest.raises(InputError, match="nest too deeply"):
        recording_of(trace_text([op("a", 1, 1, deep="DEEP")]).replace('"DEEP"', "[" * 100_000 + "]" * 100_000))


@settings(max_examples=200)
@given(json_values, st.booleans(), st.sampled_from([None, 1]))
def test_repair_leaves_valid_json_alone(value, ensure_ascii, indent):
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent)
    assert repair_json(text) == text


@pytest.mark.parametrize("piece_chars", [30, 1 << 20])
@pytest.mark.parametrize(
    "name",
    [
        'table["a"]',
        'f("a", "b")',
        "two\nlines\x01",
        r"C:\users\x",
        r"lone \ud800",
        'ends in "quote"',
        r'\d is "inf"',
        "D:\\x\\",
    ],
)
def test_a_name_written_without_escaping_is_taken_literally(monkeypatch, name, piece_chars):
    monkeypatch.setattr(pieces, "PIECE_CHARS", piece_chars)
    text = trace_text([op("before", 1, 1), op("NAME", 3, 1), op("after", 5, 1)], indent=1).replace("NAME", name)
    assert [row["op"].name for row in rows(recording_of(text))] == ["before", name, "after"]


@pytest.mark.parametrize("word", ["inf", "-inf", "nan", "-nan(ind)", "NaN", "Infinity"])
def test_bare_infinities_in_arguments_are_passed_over(word):
    text = trace_text([op("inference", 1, 2, bandwidth="WORD")]).replace('"WORD"', word)
    assert list(by_name(recording_of(text))) == ["inference"]


@pytest.mark.parametrize("path", [r"torch\nn\functional.py", r"torch\nn\modules\linear.py"])
def test_windows_paths_keep_their_backslashes(path):
    text = trace_text([event("python_function", "PATH(7): f", 1, 9), op("mm", 2, 3)]).replace("PATH", path)
    assert [frame.file for frame in by_name(recording_of(text))["mm"]["op"].stack] == [path]
