import io
import json
import sys
from datetime import datetime

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tapp_dspy import TappError
from tapp_dspy.data.tables import xlsx
from tapp_dspy.data.tables.readers import open_table
from tapp_dspy.data.tables.table import OutputTable, ReadOptions
from tapp_dspy.data.tables.text import MAX_RECORD_CHARS
from tapp_dspy.data.tables.writers import write_table
from tests.data.helpers import build_workbook, read_texts

CLEAN_CSV = 'id,ticket\n007,"Late, again"\n1.50,NA\n'
ROWS = [["007", "Late, again"], ["1.50", "NA"]]
JSON_OBJECTS = ['{"id": "007", "ticket": "Late, again"}', '{"id": 1.50, "ticket": "NA"}']


FORMAT_VARIANTS = {
    "clean.csv": CLEAN_CSV,
    "bom-crlf.CSV": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN_CSV.replace("\n", "\r"),
    "semicolons.csv": "id;ticket\n007;Late, again\n1.50;NA",
    "sep-line.csv": "sep=;\nid;ticket\n007;Late, again\n1.50;NA",
    "tabs.tsv": "id\tticket\n007\tLate, again\n1.50\tNA\n",
    "empty-rows.csv": '\nid,ticket\n\n007,"Late, again"\n,\n1.50,NA\n  \n',
    "title.csv": "Ticket\n" + CLEAN_CSV,
    "padded-title.csv": "March export,\n,\n" + CLEAN_CSV,
    "markdown.csv": f"```csv\n{CLEAN_CSV}```\n",
    "comment.csv": "# Exported in March\n" + CLEAN_CSV,
    "title-with-comma.csv": "Tickets, March\nid;ticket\n007;Late, again\n1.50;NA",
    "typed.csv": 'ID, Ticket \n007, "Late, again"\n1.50, NA\n',
    "trailing-commas.csv": 'id,ticket\n007,"Late, again",\n1.50,NA,\n',
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(JSON_OBJECTS),
    "lines.json": "\n".join(JSON_OBJECTS),
    "list.json": f"[{','.join(JSON_OBJECTS)}]",
    "list.jsonl": f"[\n{','.join(JSON_OBJECTS)}\n]",
    "wrapped.json": f'{{"count": 2, "data": [{",".join(JSON_OBJECTS)}]}}',
    "titled.xlsx": build_workbook(
        Data=[["March export"], [], ["id", "ticket"], ROWS[0], [], ROWS[1]]
    ),
}


@pytest.mark.parametrize("columns", [[], ["ticket"]], ids=["unnamed", "named"])
@pytest.mark.parametrize("name", FORMAT_VARIANTS)
def test_format_variant_reads_like_clean_file(open_file, name, columns):
    table = open_file(name, FORMAT_VARIANTS[name], columns=columns)
    assert table.find_column("ticket") == 1
    assert read_texts(table) == ROWS


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ('text\nHello, you\n""\n\nBye, now\n', []),
        ('sep=,\nticket\n"Hello, you"\n""\n"Bye, now"\n', []),
        ('Ticket\nHello, you\n""\nBye, now\n', ["ticket"]),
        ('March export\n\nticket\nHello, you\n""\nBye, now\n', ["ticket"]),
    ],
)
def test_single_column_keeps_commas_and_empty_cells(open_file, content, columns):
    assert read_texts(open_file("a.csv", content, columns=columns)) == [
        ["Hello, you"],
        [""],
        ["Bye, now"],
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause", "options", "rows"),
    [
        ("a.csv", "text\ncafé".encode("cp1252"), "--encoding", {"encoding": "cp1252"}, [["café"]]),
        ("a.txt", "café".encode("utf-16"), "--encoding", {"encoding": "utf-16"}, [["café"]]),
        ("a.txt", "cafe".encode("utf-16le"), "--encoding", {"encoding": "utf-16le"}, [["cafe"]]),
        (
            "a.tsv",
            'text\n"Wow\nok',
            "line 2.*--literal",
            {"literal_quotes": True},
            [['"Wow'], ["ok"]],
        ),
        ("a.csv", "My export\n\nticket\nhi", "Line 1 .*--header-row", {"header_row": 3}, [["hi"]]),
        ("a.log", "hi", "--format", {"format": "txt"}, [["hi"]]),
        (
            "a.xlsx",
            build_workbook(A=[["name"]], B=[["id"], [2]]),
            "'A', 'B'.*--sheet",
            {"sheet": "b"},
            [["2"]],
        ),
    ],
    ids=["cp1252", "utf-16", "utf-16le", "quote", "title", "suffix", "sheets"],
)
def test_ambiguous_file_error_names_flag(open_file, name, content, cause, options, rows):
    with pytest.raises(TappError, match=cause):
        read_texts(open_file(name, content))
    assert read_texts(open_file(name, content, **options)) == rows


MALFORMED_FILES = {
    "empty.csv": ("\n", "is empty"),
    "cut.json": ('[{"a": 1},\n{"a": ', "JSON at line 2"),
    "unclosed.json": ('[{"a": 1}', "expecting ','"),
    "by-column.json": ('{"a": {"0": 1}, "b": {"0": 2}}', "orient='records'"),
    "nested.json": ('{"text": {"en": "a"}, "replies": [{"text": "b"}]}', "not one list of rows"),
    "deep.json": ('[{"a":' + "[" * 100_000, "limit of 100 levels"),
    "deep.jsonl": ('{"a":' + "[" * 101 + "]" * 101 + "}", "limit of 100 levels"),
    "twice.jsonl": ('{"a": 1, "a": 2}', "same key twice"),
    "wide.jsonl": ("".join(f'{{"{n}": 1}}\n' for n in range(17_000)), "16,384 columns"),
    "renamed.xlsx": (CLEAN_CSV, "not .xlsx"),
    "renamed.parquet": (CLEAN_CSV, "as Parquet"),
}


@pytest.mark.parametrize("name", MALFORMED_FILES)
def test_malformed_file_error_names_cause(open_file, name):
    content, cause = MALFORMED_FILES[name]
    with pytest.raises(TappError, match=cause):
        read_texts(open_file(name, content))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json"])
def test_oversized_record_is_rejected(open_file, name):
    with pytest.raises(TappError, match="16,000,000 characters"):
        read_texts(open_file(name, '"' + "x" * MAX_RECORD_CHARS))


def test_oversized_workbook_is_rejected(open_file, monkeypatch):
    monkeypatch.setattr(xlsx, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(TappError, match="unpacks"):
        open_file("a.xlsx", FORMAT_VARIANTS["titled.xlsx"])


@pytest.mark.parametrize("name", ["tikcet", "NA"])
def test_unknown_column_error_lists_columns(open_file, name):
    with pytest.raises(TappError, match="Its columns are 'id', 'ticket'"):
        open_file("a.csv", CLEAN_CSV, columns=[name]).find_column(name)


def test_duplicate_column_name_is_rejected(open_file):
    with pytest.raises(TappError, match="2 columns named"):
        open_file("a.csv", "a,a\n1,2").find_column("a")


def test_headerless_file_has_numbered_columns(open_file):
    table = open_file("a.csv", "a:b\nc:d", header_row=0, delimiter=":")
    assert (table.columns, read_texts(table)) == (["1", "2"], [["a", "b"], ["c", "d"]])


@pytest.mark.parametrize(
    ("content", "columns", "rows"),
    [
        ("a, b\n\nc\n", [], [["a, b"], ["c"]]),
        (CLEAN_CSV, ["id"], ROWS),
        ("\n".join(JSON_OBJECTS), [], ROWS),
    ],
)
def test_stdin_can_be_read_twice(monkeypatch, content, columns, rows):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    table = open_table("-", ReadOptions(columns))
    assert read_texts(table) == read_texts(table) == rows


def test_json_array_streams_across_buffers(open_file):
    rows = [{"text": "é" * (n % 50)} for n in range(5000)] + [{"text": "x" * 200_000}]
    assert read_texts(open_file("a.json", json.dumps(rows, indent=1))) == [
        [row["text"]] for row in rows
    ]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (1.256, "0.00", "1.256"),
        (-1234.5, "#,##0.00", "-1,234.50"),
        (0.07, "0%", "7%"),
        (datetime(2024, 3, 1), "dd/mm/yyyy", "2024-03-01"),
    ],
)
def test_xlsx_number_format_round_trips(tmp_path, value, number_format, text):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["A2"] = "id", value
    workbook.active["A2"].number_format = number_format
    workbook.save(tmp_path / "a.xlsx")
    table = open_table(tmp_path / "a.xlsx")
    assert read_texts(table) == [[text]]
    write_table(tmp_path / "b.xlsx", "xlsx", OutputTable(["id"], table.read_cells()))
    copy = openpyxl.load_workbook(tmp_path / "b.xlsx").active["A2"]
    assert (copy.value, copy.number_format) == (value, number_format)


def test_parquet_value_beyond_python_range_is_named(tmp_path):
    pq.write_table(pa.table({"at": pa.array([2**30], pa.date32())}), tmp_path / "a.parquet")
    with pytest.raises(TappError, match=r"a\.parquet has a value that cannot be read"):
        read_texts(open_table(tmp_path / "a.parquet"))


def test_dataset_array_column_is_copied_to_parquet(tmp_path):
    import datasets

    features = datasets.Features(
        text=datasets.Value("string"), grid=datasets.Array2D((1, 2), "int8")
    )
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "grid": [[[1, 2]], [[3, 4]]]}, features)
    rows.save_to_disk(tmp_path / "rows")
    table = open_table(tmp_path / "rows")
    output = OutputTable(table.columns, table.read_cells(), source=table)
    write_table(tmp_path / "a.parquet", "parquet", output)
    assert pq.read_table(tmp_path / "a.parquet").to_pylist() == rows.to_list()


def test_dataset_requires_split_and_decodes_class_labels(tmp_path):
    import datasets

    rows = datasets.Dataset.from_dict({"text": ["007", "b"], "label": [1, -1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    datasets.DatasetDict(train=rows.select([1]), test=rows).save_to_disk(tmp_path)
    with pytest.raises(TappError, match=r"'train', 'test'.*--split"):
        open_table(tmp_path)
    assert read_texts(open_table(tmp_path, ReadOptions(split="test"))) == [
        ["007", "yes"],
        ["b", ""],
    ]


SPECIAL_CELLS = [
    "NA",
    "null",
    "007",
    "1.50",
    "1e5",
    "=1+1",
    '"',
    ",;\t|",
    "a\r\nb",
    " a ",
    "\x1b[1m",
]


@pytest.mark.parametrize("format", ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"])
@settings(max_examples=25)
@given(cells=st.lists(st.sampled_from(SPECIAL_CELLS) | st.text().filter(str.strip), min_size=1))
def test_written_table_round_trips(tmp_path_factory, format, cells):
    path = tmp_path_factory.mktemp("back") / f"a.{format}"
    rows = [[str(number), cell] for number, cell in enumerate(cells)]
    write_table(path, format, OutputTable(["id", "text"], rows))
    assert read_texts(open_table(path)) == rows


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_blank_and_duplicate_names_are_made_unique(tmp_path, format):
    columns = ["text", "_3", *[""] * 16_000, "text"]
    write_table(tmp_path / f"a.{format}", format, OutputTable(columns, [["x"] * len(columns)]))
    assert len(set(open_table(tmp_path / f"a.{format}").columns)) == len(columns)
