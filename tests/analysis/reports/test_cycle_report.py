import math

import pytest

from collector.analysis.reports.cycle_report import HumanReadableProfileBuilder, format_profile
from collector.analysis.reports.op_cost import OpCost, total_of
from collector.model.errors import InputError


def rows(text):
    """The op rows, by name, as lists of cells with single spaces."""
    table = [[" ".join(cell.split()) for cell in line.split("::")] for line in text.splitlines() if "::" in line]
    return {row[-1]: row[:-1] for row in table}


def table(text, metric):
    lines = text.split(f"********** {metric} by category **********\n")[1].split("\n\n")[0].splitlines()
    return [" ".join(line.split()) for line in lines]


@pytest.fixture
def text():
    # At 2 GHz the 10,000 cycles take 5 us, of which the ops explain 4.5.
    builder = HumanReadableProfileBuilder("step", 10_000, 2.0)
    builder.add_op("%tanh", "tanh", "elementwise", 2000, 0, 500, 2**20, 2e-6)
    builder.add_op("%dot", "dot", "matmul", 6000, 9_000_000, -1, 3 * 2**20, 1e-6)
    builder.add_op("%add", "add", "elementwise", 1000, -1, -1, -1, -1)
    builder.add_op("%parameter", "parameter", "free", 0, 0, 0, 0, 0)
    assert builder.total_cycles == 10_000
    return builder.to_string()


def test_ops_come_by_falling_cycles_and_free_ones_are_left_out(text):
    assert text.startswith("Execution profile for step: (5 us @ f_nom)\n")
    assert list(rows(text)) == ["[total]", "%dot", "%tanh", "%add"]
    assert "parameter" not in text


def test_rates_are_amounts_over_the_ops_own_time(text):
    assert rows(text)["%dot"] == [
        "6000 cycles ( 60.00% 60Σ)",
        "3.0 usec (1.0 optimal)",
        "3.00TFLOP/s",
        "",
        f"{3 * 2**20 / 3e-6 / 2**30:.2f}GiB/s",
        f"{3 * 2**20 / 6000:.2f}B/cycle",
    ]
    assert rows(text)["%tanh"][:4] == ["2000 cycles ( 20.00% 80Σ)", "1.0 usec (2.0 optimal)", "", "500.00MTROP/s"]


def test_unknown_values_are_blank(text):
    assert rows(text)["%add"] == ["1000 cycles ( 10.00% 90Σ)", "0.5 usec", "", "", "", ""]


def test_the_totals_optimum_takes_the_smaller_of_optimal_and_actual(text):
    # dot counts its optimal 1 us; tanh beat its 2 us and counts its actual 1 us.
    assert rows(text)["[total]"][:3] == ["10000 cycles (100.00% 100Σ)", "5.0 usec (2.0 optimal)", "1.80TFLOP/s"]


def test_three_tables_by_category(text):
    assert table(text, "microseconds above estimated optimum") == [
        "2.0 in total, in 2 ops.",
        "2.0 (100.00% Σ100.00%) matmul (1 op)",
        "* 100.00% dot",
        "0.0 ( 0.00% Σ100.00%) elementwise (1 op)",
        "* 0.00% tanh",
    ]
    assert table(text, "microseconds") == [
        "5.0 in total, in 3 ops. 0.5 (10.00%) belong to no op.",
        "3.0 ( 60.00% Σ 70.00%) matmul (1 op)",
        "* 60.00% dot",
        "1.5 ( 30.00% Σ100.00%) elementwise (2 ops)",
        "* 20.00% tanh",
        "* 10.00% add",
    ]
    assert table(text, "MiB read+written")[:2] == ["4.0 in total, in 2 ops.", "3.0 ( 75.00% Σ 75.00%) matmul (1 op)"]


def test_zero_total_cycles_say_so_in_place_of_the_tables():
    builder = HumanReadableProfileBuilder("empty", 0, 1.0, is_entry_computation=True)
    builder.add_op("%copy", "copy", "copy", 0, 5, -1, 8, 1e-6)
    text = str(builder)
    assert text.endswith("****** 0 total cycles ******\n")
    assert "by category" not in text
    assert list(rows(text)) == ["[total] [entry]", "%copy"]


def test_an_op_with_unknown_cycles_shows_only_its_optimum():
    builder = HumanReadableProfileBuilder("step", 10, 1.0)
    builder.add_op("%x", "x", "", -1, 5, -1, 8, 1e-6)
    assert rows(builder.to_string())["%x"] == ["", "(1.0 optimal)", "", "", "", ""]


@pytest.mark.parametrize("rate", [0, -1, 9e-10, math.nan, math.inf])
def test_an_impossible_clock_rate_is_refused(rate):
    with pytest.raises(InputError, match="clock_rate_ghz"):
        HumanReadableProfileBuilder("step", 1, rate)


def test_the_lowest_clock_rate_is_one_hertz():
    assert "(2 min @ f_nom)" in HumanReadableProfileBuilder("step", 120, 1e-9).to_string()


def test_without_cycles_the_text_gives_times_and_fits_a_terminal():
    ops = [OpCost(f"{n}{'k' * 900}end", f"{n}{'k' * 900}", f"{n}{'c' * 900}", n * 1e-6) for n in range(1, 5)]
    text = format_profile("run", total_of(ops, 1e-5, None), ops, limit=2, width=80)
    assert "cycles" not in text
    assert max(map(len, text.splitlines())) == 80
    assert text.splitlines()[2] == f"( 40.00%  40Σ)   4.0 usec  4{'k' * 25}…{'k' * 23}end"
    assert "... (2 more ops)" in text
    assert "... (3 more categories)" in text


def test_a_name_that_has_no_room_beside_its_figures_gets_a_line_of_its_own():
    ops = [OpCost("k" * 60, "k", "matmul", 1e-6, 1000, flops=5e6)]
    lines = format_profile("run", total_of(ops, 1e-6, 1000), ops, width=80).splitlines()
    assert lines[3:5] == ["k" * 60, "  1000 cycles (100.00% 100Σ)  1.0 usec  5.00TFLOP/s"]
