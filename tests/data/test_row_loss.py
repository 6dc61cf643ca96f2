"""A reader returns every row, or raises an error that names the flag that resolves the doubt."""

import csv
import io
import json
from zipfile import ZipFile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapp_dspy import TappError
from tapp_dspy.data.tables.readers import open_table
from tapp_dspy.data.tables.table import ReadOptions
from tests.data.helpers import build_workbook, read_texts

HEADERLESS_COLUMNS = [
    ["质量不错", "送货太慢", "一般"],
    ["excellent", "it leaked on the first day", "would not buy again"],
    ["Peru", "Chile", "Kenya"],
    ["No comment", "Too loud"],
    ["apple", "name", "text", "river"],
    ["Please, text, or call", "Slow, noisy, dear"],
    ["Fine", "Please, text, or call", "Slow, noisy, dear"],
    ["1042", "1043"],
]


@pytest.mark.parametrize("format", ["csv", "tsv", "xlsx"])
@pytest.mark.parametrize("lines", HEADERLESS_COLUMNS)
def test_first_row_of_headerless_column_is_not_read_as_header(open_file, lines, format):
    rows = [[line] for line in lines]
    content = build_workbook(Data=rows) if format == "xlsx" else "\n".join(lines)
    with pytest.raises(TappError, match="--header-row"):
        open_file(f"a.{format}", content)
    assert read_texts(open_file(f"a.{format}", content, header_row=0)) == rows


@pytest.mark.parametrize("has_column_flag", [False, True])
@pytest.mark.parametrize("name", ["feedback", "Review text", "customer_message", "Comments"])
@pytest.mark.parametrize(
    "lines",
    [
        ["Cheap, but loud", "Quick, polite", "Wrong size, again"],
        ["Write, text, or phone", "Slow, noisy, dear"],
        ["Cheap", "Thanks, feedback, and more", "text", "a;b|c"],
        ["Cheap,but loud", "Quick,polite"],
    ],
)
def test_single_column_keeps_unquoted_delimiters(open_file, name, lines, has_column_flag):
    table = open_file("a.csv", "\n".join([name, *lines]), columns=[name] * has_column_flag)
    assert (table.columns, read_texts(table)) == ([name], [[line] for line in lines])


@pytest.mark.parametrize("options", [{"columns": ["avis"]}, {"header_row": 1}])
def test_uncommon_single_column_name_needs_a_flag(open_file, options):
    content = "avis\nBon, mais lent\nMauvais, hélas\n"
    with pytest.raises(TappError, match=r"'avis'.*--column.*--header-row"):
        open_file("a.csv", content)
    rows = read_texts(open_file("a.csv", content, **options))
    assert rows == [["Bon, mais lent"], ["Mauvais, hélas"]]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "rows",
    [
        [["id", "text"], ["1", '"Top marks'], ["2", "Too small"], ["3", 'It is 9"'], ["4", "Ok"]],
        [["text", "id"], ['"Top marks', "1"], ['or so they say"', "2"]],
        [["id", "text", "n"], ["1", '"Top marks', "5"], ["2", 'It is 9"', "3"]],
        [["text"], ['"Top marks'], ["Too small"], ['It is 9"']],
    ],
    ids=["last", "first", "middle", "only"],
)
def test_stray_quotes_do_not_merge_rows(open_file, rows, delimiter, line_end):
    content = line_end.join(map(delimiter.join, rows))
    with pytest.raises(TappError, match=r"line 2.*--literal-quotes.*--no-literal-quotes"):
        read_texts(open_file("a.csv", content))
    assert read_texts(open_file("a.csv", content, literal_quotes=True)) == rows[1:]
    assert len(read_texts(open_file("a.csv", content, literal_quotes=False))) < len(rows) - 1


@pytest.mark.parametrize("header", [["id", "text"], ["text"]])
def test_multiline_prose_needs_no_flag(open_file, header):
    rows = [["7", text][-len(header) :] for text in ["Hi,\nIt broke, sadly.\nBest, Ann", "a\nb"]]
    csv.writer(buffer := io.StringIO()).writerows([header, *rows])
    assert read_texts(open_file("a.csv", buffer.getvalue())) == rows


@given(
    lines=st.lists(
        st.lists(st.sampled_from(["text", "Late", "name", "好", "7", ", ", " "]), min_size=1)
        .map(lambda parts: "".join(parts).strip(", "))
        .filter(bool),
        min_size=1,
    )
)
def test_every_line_below_a_single_column_header_is_a_row(tmp_path_factory, lines):
    path = tmp_path_factory.mktemp("lines") / "a.csv"
    path.write_text("\n".join(["review", *lines]), "utf-8")
    assert read_texts(open_table(path, ReadOptions(["review"]))) == [[line] for line in lines]


REPLIES = [{"text": "first reply"}, {"text": "second reply"}]


@pytest.mark.parametrize(
    ("document", "columns", "column", "expected"),
    [
        ({"id": 1, "text": "post", "replies": REPLIES}, ["text"], "text", ["post"]),
        ({"id": 1, "Text": "post", "replies": REPLIES, "tags": [{}]}, [], "text", ["post"]),
        ({"body": "post", "replies": REPLIES}, ["body"], "body", ["post"]),
        ({"body": "post", "replies": REPLIES}, [], "body", ["post"]),
        ({"text": "post", "data": [1, 2]}, [], "text", ["post"]),
        ({"id": 1, "replies": REPLIES}, ["replies"], "id", ["1"]),
        ({"status": "ok", "posts": REPLIES}, ["text"], "text", ["first reply", "second reply"]),
        ({"status": "ok", "data": REPLIES}, [], "text", ["first reply", "second reply"]),
        ({"data": ["x", "y"]}, [], "text", ["x", "y"]),
        ({"count": 2, "data": ["x", "y"]}, ["text"], "text", ["x", "y"]),
        ({"reviews": ["x", "y"]}, [], "text", ["x", "y"]),
    ],
)
@pytest.mark.parametrize("name", ["a.json", "no-extension"])
def test_single_json_object_is_one_row_or_a_wrapper(
    open_file, name, document, columns, column, expected
):
    table = open_file(name, json.dumps(document), columns=columns)
    assert [row[table.find_column(column)] for row in read_texts(table)] == expected


def test_json_object_that_is_both_row_and_wrapper_is_rejected(open_file):
    content = json.dumps({"text": "post", "data": REPLIES})
    with pytest.raises(TappError, match="--format jsonl"):
        open_file("a.json", content)
    assert read_texts(open_file("a.json", content, format="jsonl"))[0][0] == "post"


def test_lines_that_start_like_json_name_the_format_flag(open_file):
    with pytest.raises(TappError, match="--format txt"):
        open_file("a.txt", '["sic"] he wrote\nand more\n')


FORMULA_WORKBOOK = build_workbook(Data=[["text", "twice"], ["a", None], ["b", "=A3&A3"]])


def test_formula_without_saved_value_names_its_cell(open_file):
    with pytest.raises(TappError, match="cell B3 has no saved value"):
        open_file("a.xlsx", FORMULA_WORKBOOK)


@pytest.mark.parametrize("value", ["bb", ""])
def test_formula_reads_as_its_saved_value(open_file, value):
    buffer = io.BytesIO()
    with ZipFile(io.BytesIO(FORMULA_WORKBOOK)) as source, ZipFile(buffer, "w") as target:
        for name in source.namelist():
            content = source.read(name).replace(b'r="B3"', b'r="B3" t="str"')
            target.writestr(name, content.replace(b"</f>", f"</f><v>{value}</v>".encode()))
    assert read_texts(open_file("a.xlsx", buffer.getvalue())) == [["a", ""], ["b", value]]


def test_unquoted_comma_fails_its_row_even_if_the_extra_cell_is_empty(open_file):
    table = open_file("a.csv", "id,text,stars\n1,Slow, but kind,\n2,Fine,4,\n3,Good,5\n")
    assert [bool(error) for _, error in table.read_rows()] == [True, False, False]
