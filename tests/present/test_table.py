from collector.present.table import Column, table_lines


def test_absent_values_are_blank_lists_have_commas_and_an_empty_optional_column_goes():
    rows = [{"workers": ["a", "b"], "step": 0, "line": ""}, {"workers": [], "step": None}, {"workers": ["c"]}]
    columns = [Column("workers", "WHO"), Column("step", "STEP", str), Column("line", "LINE", optional=True)]
    assert list(table_lines(rows, columns, 80)) == ["WHO   STEP", "a, b     0", "", "c"]


def test_texts_give_way_and_figures_do_not():
    rows = [{"name": "abcdefghijklmnopqrstuvwxyz", "count": 10**15}]
    lines = table_lines(rows, [Column("name", "NAME"), Column("count", "N", str)], 31)
    assert list(lines)[1] == "abcdef…uvwxyz  1000000000000000"
