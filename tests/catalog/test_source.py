"""Reading a catalog file into arrays."""

import gzip
import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import accumulate, pairwise
from math import inf, nan

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embserve.catalog.source.read import read_items
from embserve.errors import ModelError

CSV = """item,title,year,price,in_stock,added,genres
007,Amélie,2001,1234.5,true,2024-01-15,Drama|Comedy
7,"Good, ""Bad"" and so on",,9.99,false,2024-02-03,
"""
ITEMS = {
    "item": ("text", ["007", "7"]),
    "title": ("text", ["Amélie", 'Good, "Bad" and so on']),
    "year": ("whole", [2001, None]),
    "price": ("float64", [1234.5, 9.99]),
    "in_stock": ("boolean", [True, False]),
    "added": ("timestamp", ["2024-01-15T00:00:00", "2024-02-03T00:00:00"]),
    "genres": ("list of text", [["Drama", "Comedy"], None]),
}
RECORDS = [{name: cells[row] for name, (_, cells) in ITEMS.items()} for row in range(2)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def cut(values, lengths):
    return [values[a:b] for a, b in pairwise(accumulate(lengths.tolist(), initial=0))]


def as_python(items):
    """Returns each column's kind and cells, and checks the contract of `Cells` on the way."""
    columns = {}
    for column, cells in zip(items.layout.columns, items.cells, strict=True):
        assert cells.values.dtype == (column.kind if "float" in column.kind else np.int64)
        assert cells.lengths.dtype == cells.text_lengths.dtype == np.int32
        assert cells.present.dtype == bool and cells.text.dtype == np.uint8
        texts = [text.decode() for text in cut(cells.text.tobytes(), cells.text_lengths)]
        assert len(set(texts)) == len(texts)
        convert = {
            "text": lambda index, texts=texts: texts[index] if texts else None,
            "boolean": bool,
            "timestamp": lambda us: (datetime(1970, 1, 1) + timedelta(microseconds=us)).isoformat(),
        }.get(column.kind, lambda value: value if value == value else "nan")
        values = list(map(convert, cells.values.tolist()))
        if column.is_list:
            assert cells.lengths.sum() == len(values)
            values = cut(values, cells.lengths)
        assert not (cells.lengths if column.is_list else cells.values)[~cells.present].any()
        values = [v if there else None for v, there in zip(values, cells.present, strict=True)]
        columns[column.name] = (str(column), values)
    return columns


@pytest.fixture
def read(tmp_path):
    def read(content, key="item", **options):
        path = tmp_path / "items"
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path, row_group_size=2)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return as_python(read_items(path, key, **options))

    return read


def one_column(cells, delimiter=","):
    quoted = (cell.replace('"', '""') for cell in cells)
    return f"item{delimiter}x\n" + "".join(f'm{n}{delimiter}"{c}"\n' for n, c in enumerate(quoted))


def json_column(cells):
    return "".join(json.dumps({"item": n, "x": cell}) + "\n" for n, cell in enumerate(cells))


SEMICOLONS = CSV.replace(",", ";").replace("Good;", "Good,")
SAVED_AS = {
    "clean": CSV,
    "byte-order mark": CSV.encode("utf-8-sig"),
    "UTF-16": CSV.replace("\n", "\r\n").encode("utf-16"),
    "Windows-1252": CSV.encode("cp1252"),
    "gzip": gzip.compress(CSV.encode()),
    "old Mac": CSV.replace("\n", "\r"),
    "tabs": SEMICOLONS.replace(";", "\t"),
    "German": SEMICOLONS.replace("1234.5", "1.234,5").replace("9.99", "9,99"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "titles": 'Item\nExported,"today\n\n' + CSV,
    "empty rows": CSV.replace("\n", "\n\n  \n,,,,,,\n,,\n"),
    "spaces": CSV.replace(",", ", ").replace("Good, ", "Good,"),
    "letter case": CSV.replace("item", " ITEM ")
    .replace("genres", "Genres")
    .replace("true", "TRUE"),
    "trailing column": CSV.replace("\n", ",\n"),
    "pandas index": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CSV.splitlines())),
    "JSON lines": LINES,
    "JSON lines, untidy": ("\n" + LINES.replace("\n", ",\r\n \n")).encode("utf-16"),
    "JSON array": json.dumps(RECORDS, indent=2),
    "JSON gzip": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_gives_the_same_items_however_it_was_saved(read, form):
    assert list(read(SAVED_AS[form], lists={"genres": "|"}).items()) == list(ITEMS.items())


JAN_31, FEB_1 = "2024-01-31T00:00:00", "2024-02-01T00:00:00"


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["+1", "-2", "", "NA", "n/a"], "whole", [1, -2, None, None, None]),
        (["9007199254740993", "0"], "whole", [2**53 + 1, 0]),
        (["1"] * 200 + ["0.5"], "float64", [1] * 200 + [0.5]),
        (["1995.0", "NaN", "1e3", "-inf", "+.5"], "float64", [1995, None, 1000, -inf, 0.5]),
        (["1.234", "4.125"], "float64", [1.234, 4.125]),
        (["1,234.5", "2"], "float64", [1234.5, 2]),
        (["1,234,567", "1,000"], "whole", [1234567, 1000]),
        (["1\xa0234,5", "1,234"], "float64", [1234.5, 1.234]),
        (["True", "FALSE", "null"], "boolean", [True, False, None]),
        (["", ""], "text", [None, None]),
        (["31/01/2024", "01/02/2024", "None"], "timestamp", [JAN_31, FEB_1, None]),
        (["1/31/2024 12:00 AM", "2/1/2024 1:05 PM"], "timestamp", [JAN_31, "2024-02-01T13:05:00"]),
        (["31.01.2024"], "timestamp", [JAN_31]),
        (["01/01/2024"], "timestamp", ["2024-01-01T00:00:00"]),
        (["2024/1/31"], "timestamp", [JAN_31]),
        (["31-Jan-2024", "1 February 2024"], "timestamp", [JAN_31, FEB_1]),
        (["Jan 31, 2024"], "timestamp", [JAN_31]),
        (["2024-01-31T02:00:00+02:00", "2024-02-01T00:00Z"], "timestamp", [JAN_31, FEB_1]),
        (["2024-01-30 18:30:00-0530", "2024-02-01"], "timestamp", [JAN_31, FEB_1]),
        (["2024-01-31 00:00:00.123456789 UTC"], "timestamp", [JAN_31 + ".123456"]),
        (['["a", "b,]"]', "[]", ""], "list of text", [["a", "b,]"], [], None]),
        (["['a', \"it's\", None, 'NA', '']"], "list of text", [["a", "it's", "NA", ""]]),
        ([r'["\ud83d\ude00\/"]', r"['\'\xe9' '7']"], "list of text", [["😀/"], ["'é", "7"]]),
        (["[0.1, 2]", "[ 1.  nan\n -inf]"], "list of float64", [[0.1, 2], [1, "nan", -inf]]),
        (["[1,234]", "[]", "[null, 3]", "NA"], "list of whole", [[1, 234], [], [3], None]),
        (["[True, False]"], "list of boolean", [[True, False]]),
    ],
)
def test_a_csv_column_gets_the_type_of_all_its_cells(read, cells, kind, values):
    assert read(one_column(cells))["x"] == (kind, values)


@pytest.mark.parametrize(
    "cells",
    [
        ["02134", "10001"],
        ["9223372036854775808", "1"],
        ["9007199254740993", "0.5"],
        ["NA", "None", "US"],
        ["NA"],
        ["1"] * 200 + ["x"],
        ["2024-02-30", "2024-01-01"],
        ["1.2.10", "1.2.11"],
        ["[REC]"],
        ["[1]", "1"],
        ["two\nlines", "x" * 200_000],
    ],
)
def test_any_other_csv_column_stays_text(read, cells):
    assert read(one_column(cells))["x"] == ("text", cells)


def test_a_stray_word_among_numbers_gets_a_warning(read, caplog):
    read(one_column(["02134", "10001"]))
    assert not caplog.text
    read(one_column(["1.5", "NA", "2", "#DIV/0!"]))
    assert "column 'x' is read as text, because line 5 holds '#DIV/0!'" in caplog.text


def test_another_column_shows_which_mark_is_the_decimal_one(read):
    assert read("item;x;y\na;1.234;0,5\n")["x"] == ("whole", [1234])
    assert read("item;x;y\na;1.234;0.5\n")["x"] == ("float64", [1.234])
    assert read('item,x,y\na,"1,234",0.5\n')["x"] == ("whole", [1234])
    assert read('item,x,y\na,1.234,"1,2"\n', lists={"y": ","})["x"] == ("float64", [1.234])


def test_a_tsv_file_may_hold_bare_quotes(read):
    assert read('item\tx\na\t"Weird Al" Live\nb\t"12\n')["x"][1] == ['"Weird Al" Live', '"12']


def test_the_flags_settle_the_delimiter_and_the_encoding(read):
    content = "item:x\na:Привет\n".encode("cp1251")
    assert read(content, delimiter=":", encoding="cp1251")["x"] == ("text", ["Привет"])
    assert read("item\tx\na\t1\n", delimiter="\\t")["x"] == ("whole", [1])


@pytest.mark.parametrize(
    ("cells", "separator", "kind", "values"),
    [
        (["a | b|", "", "NA", "c||d"], "|", "text", [["a", "b"], None, ["NA"], ["c", "d"]]),
        (["1,234", "NA", "5"], ",", "whole", [[1, 234], None, [5]]),
        (["0.5  1", "nan 2"], " ", "float64", [[0.5, 1], ["nan", 2]]),
        (["01::2"], "::", "text", [["01", "2"]]),
        (["", ""], "|", "text", [None, None]),
    ],
)
def test_the_list_flag_splits_text_in_every_format(read, cells, separator, kind, values):
    for content in one_column(cells), json_column(cells), {"item": range(len(cells)), "x": cells}:
        assert read(content, lists={"x": separator})["x"] == (f"list of {kind}", values)


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["1", "", "NA"], "text", ["1", "", "NA"]),
        (["a}, {b"], "text", ["a}, {b"]),
        ([2**53 + 1, None], "whole", [2**53 + 1, None]),
        ([2**64, 1], "text", [str(2**64), "1"]),
        ([1, 0.5, nan], "float64", [1, 0.5, None]),
        ([None] * 1500 + [1], "whole", [None] * 1500 + [1]),
        ([None] * 1500 + ["2024-01-31T02:00:00+02:00"], "timestamp", [None] * 1500 + [JAN_31]),
        ([[None, None], [], None], "list of text", [[], [], None]),
        ([[None], [None, 1]], "list of whole", [[], [1]]),
        ([[None, 0.5, inf]], "list of float64", [["nan", 0.5, inf]]),
        ([["2024-01-31"]], "list of timestamp", [[JAN_31]]),
    ],
)
def test_json_keeps_its_own_types(read, cells, kind, values):
    assert read(json_column(cells))["x"] == (kind, values)
    assert read("[" + ",".join(json_column(cells).splitlines()) + "]")["x"] == (kind, values)


NEW_YORK = pa.timestamp("ns", "America/New_York")


@pytest.mark.parametrize(
    ("cells", "stored", "kind", "values"),
    [
        ([-1, None, 3], pa.int8(), "whole", None),
        ([2**63 - 1], pa.uint64(), "whole", None),
        ([np.float16(0.5), None], pa.float16(), "float32", None),
        ([nan, inf], pa.float32(), "float32", [None, inf]),
        ([Decimal("19.99"), None], pa.decimal128(38, 18), "float64", [19.99, None]),
        (["b", None, "a", "b"], pa.dictionary(pa.int8(), pa.string()), "text", None),
        (["2024-01-31", "", None], pa.large_string(), "text", None),
        (["a", None], pa.string_view(), "text", None),
        ([None, None], pa.null(), "text", None),
        ([date(2024, 1, 31), None], pa.date32(), "timestamp", [JAN_31, None]),
        ([datetime(2024, 1, 31, tzinfo=UTC)], NEW_YORK, "timestamp", [JAN_31]),
        ([1001], pa.timestamp("ns"), "timestamp", ["1970-01-01T00:00:00.000001"]),
        ([["a", None], None, []], pa.large_list(pa.string()), "list of text", [["a"], None, []]),
        (
            [["a"], ["b"], ["c"]],
            pa.list_(pa.dictionary(pa.int32(), pa.string())),
            "list of text",
            None,
        ),
        ([[True, None, False]], pa.list_(pa.bool_()), "list of boolean", [[True, False]]),
        (
            [[nan, inf], [None, 1]],
            pa.list_(pa.float32(), 2),
            "list of float32",
            [["nan", inf], ["nan", 1]],
        ),
    ],
)
def test_parquet_types(read, cells, stored, kind, values):
    found = read({"item": range(len(cells)), "x": pa.array(cells, stored)})
    assert found["x"] == (kind, values or cells)


@pytest.mark.parametrize(
    ("content", "kind", "keys"),
    [
        ("item\n1\n2\nNA\n", "text", ["1", "2", "NA"]),
        ('{"item": "2024-01-31"}', "text", ["2024-01-31"]),
        ('{"item": 7}\n{"item": 8.0}', "whole", [7, 8]),
        ('{"item": 18446744073709551615}', "text", ["18446744073709551615"]),
        ({"item": [7.0]}, "whole", [7]),
        ({"item": pa.array([2**64 - 1, 1], pa.uint64())}, "text", [str(2**64 - 1), "1"]),
        ({"item": pa.array([2**53 + 1], pa.decimal128(38, 0))}, "whole", [2**53 + 1]),
        ({"Item ": ["a"], "__index_level_0__": [5]}, "text", ["a"]),
    ],
)
def test_keys(read, content, kind, keys):
    assert read(content) == {"item": (kind, keys)}


def test_the_index_of_pandas_may_be_the_key(read):
    name = "__index_level_0__"
    assert read({name: [5]}, key=name) == {name: ("whole", [5])}


def test_an_evenly_spaced_index_may_be_the_key(tmp_path):
    pd.DataFrame({"n": [1, 2]}, pd.RangeIndex(5, 11, 3, name="sku")).to_parquet(tmp_path / "items")
    assert as_python(read_items(tmp_path / "items", "sku"))["sku"] == ("whole", [5, 8])


def test_a_folder_of_parts_is_one_table(tmp_path):
    def write(name, **columns):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table(columns), tmp_path / name)

    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(ModelError, match="no items"):
        read_items(tmp_path, "item")
    write("shop=a/part-0.parquet", item=["m1"], x=[None])
    write("shop=b/part-0.parquet", item=["m2"], x=[1], y=[[0.5]])
    assert as_python(read_items(tmp_path, "item")) == {
        "item": ("text", ["m1", "m2"]),
        "x": ("whole", [None, 1]),
        "shop": ("text", ["a", "b"]),
        "y": ("list of float64", [None, [0.5]]),
    }
    write("shop=b/part-1.parquet", item=["m3", "m2"])
    with pytest.raises(ModelError, match=r"row 2 of shop=b/part-1.*row 1 of shop=b/part-0"):
        read_items(tmp_path, "item")


REFUSALS = [
    ("", {}, "it is empty"),
    (",,\n", {}, "no column 'item'"),
    ("item,x\n\n", {}, "no items"),
    ({"item": pa.array([], pa.string())}, {}, "no items"),
    ("Title\nitem_id;x\na;1\n", {}, "--key: did you mean 'item_id'"),
    ('{"items": 1}', {}, "--key: did you mean 'items'"),
    ("item:x\na:1\n", {}, "--delimiter"),
    ("Item,ITEM\na,b\n", {}, "may mean 'Item' or 'ITEM'"),
    ("item,x,x\na,1,2\n", {}, "two columns are named 'x'"),
    ("item,,x\na,1,2\n", {}, "line 1 has no name for column 2"),
    ('Title\nitem,x\na,"1\n2"\n\n,\nb,3\na,4\n', {}, "line 8, .*the key 'a' is also on line 3"),
    (f"item,x\na,{'x' * 200_000}\n ,2\n", {}, "line 3, column 'item': the key is missing"),
    ("item,x\na,1\n\nb\n", {}, "line 4 has 1 cell"),
    ("item,x\na,1,2\n", {}, "line 2 has 3 cell.*--delimiter"),
    ('item,x\na,"12 inch\nb,2\nc,"3"\n', {}, "line 2 is not valid CSV"),
    ("item,x,y\na,b,1\nTotal,,1\n", {}, "line 3 holds totals"),
    (one_column(["", "01/01/2024", "01/02/2024"]), {}, "line 4, column 'x': '01/02/2024' may"),
    (one_column(["13/01/2024", "01/13/2024"]), {}, "line 3, .*another order"),
    (one_column(["1/31/24"]), {}, "line 2, .*century"),
    (one_column(["5", "1,234"]), {}, "line 3, column 'x': '1,234' may have decimals"),
    (one_column(["1.234"], ";"), {}, "'1.234' may have decimals"),
    (one_column(["1|2", "", "3|1,234"]), {"lists": {"x": "|"}}, "line 4, column 'x': '1,234'"),
    (one_column(["[]", r"['\x']"]), {}, "line 3, .*bad escape"),
    (CSV, {"lists": {"genre": "|"}}, "--list: did you mean 'genres'"),
    (CSV, {"lists": {"item": "|"}}, "names the key"),
    (CSV, {"lists": {"genres": ""}}, "needs a separator"),
    (LINES, {"lists": {"year": "|"}}, "column 'year': --list splits only text"),
    (CSV, {"delimiter": "::"}, "--delimiter must be one"),
    (CSV, {"encoding": "klingon"}, "--encoding klingon is unknown"),
    (CSV.encode("cp1252"), {"encoding": "utf-8"}, "line 2 is not text in utf-8"),
    (CSV.encode() + "é".encode("cp1252"), {}, "line 4 is not text.*--encoding"),
    (gzip.compress(CSV.encode(), mtime=0)[:-20], {}, "cut short"),
    (b"PK\x03\x04", {}, "save the table as CSV"),
    (b"PAR1 and no more", {}, "can't be read as Parquet"),
    ('{"item": 1}\n\n{"item": 1}', {}, "line 3, .*the key 1 is also on line 1"),
    ('[{"item": 1}, {"x": 1}]', {}, "item 2 on line 1, .*missing"),
    ('[{"item": 1},\n{"item": 2}', {}, "line 2 doesn't close"),
    ('{"item": 1}\n{"item": 2\n{"item": 3}', {}, "line 2 .*not valid JSON"),
    ('{"item": 1, "item": 2}', {}, "line 1: two fields are named 'item'"),
    (json_column([1] * 1500) + "null\n", {}, "line 1501"),
    (json_column([1] * 1500 + ["x"]), {}, "line 1501, column 'x': 'x' is text, but"),
    (json_column([[0.5], [1, True]]), {}, "line 2, column 'x': True is a boolean"),
    (json_column([None, {"a": 1}]), {}, "line 2, column 'x': .*objects"),
    (json_column([[[1]]]), {}, "column 'x': .*nested lists"),
    ("".join(f'{{"item": {n}, "x{n}": 1}}\n' for n in range(1200)), {}, "fields of its own"),
    ({"item": [1.0, 1.5]}, {}, "row 2, .*fraction"),
    ({"item": [2.0**53]}, {}, "rounded"),
    ({"item": [1.0, nan]}, {}, "row 2, .*missing"),
    ({"item": ["a", ""]}, {}, "row 2, .*missing"),
    ({"item": [True]}, {}, "not boolean: give another --key"),
    ({"item": [1], "x": pa.array([2**63], pa.uint64())}, {}, "row 1, column 'x': .*int64"),
    ({"item": [1], "x": [{"a": 1}]}, {}, "column 'x': .*struct"),
    ({"item": [1], "x": [[[1]]]}, {}, "column 'x': .*list"),
    ({"item": [1], "x": [b"a"]}, {}, "column 'x': .*binary"),
]


@pytest.mark.parametrize(("content", "options", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_a_bad_file_is_refused_in_one_line(read, tmp_path, content, options, message):
    with pytest.raises(ModelError, match=message) as raised:
        read(content, **options)
    assert str(raised.value).startswith(str(tmp_path / "items")) and "\n" not in str(raised.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"none\.csv can't be read: No such file"):
        read_items(tmp_path / "none.csv", "item")
