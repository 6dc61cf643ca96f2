import io
import json
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dspy.lm15 import Usage

from tapp_dspy.backends.base import build_response
from tapp_dspy.data.tables import arrow
from tests.batch.helpers import list_files, read_output
from tests.support import ROOT, SMALL_MODEL


def test_json_key_matches_case_insensitively(run, model):
    Path("in.jsonl").write_text('{"Text": "a"}\n{"text": "b"}\n')
    assert run("--column", "text", file="in.jsonl")[0] == 0
    assert sorted(model.inputs) == ["a", "b"]


def test_run_keeps_all_rows_and_counts_empty_inputs(run, model):
    Path("in.csv").write_bytes(b'id,Text\r\n007,NA\r\n2, \r\n3,"a\r\nb"\r\n4,1.50\r\n')
    code, out, err = run()
    assert read_output() == [
        ["id", "Text", "answer"],
        ["007", "NA", "NA"],
        ["2", " ", ""],
        ["3", "a\r\nb", "a\nb"],
        ["4", "1.50", "1.50"],
    ]
    assert model.inputs == ["NA", "a\nb", "1.50"]
    assert (code, out) == (0, "")
    assert "Wrote 4 rows to out.csv: 1 empty." in err
    assert "30 tokens in, 6 out" in err
    assert list_files() == ["in.csv", "out.csv"]


def test_possible_data_in_first_line_stops_the_run(run, model):
    Path("in.csv").write_text("Late, again.\nCharged twice.\n")
    code, _, err = run()
    assert (code, "--header-row" in err) == (2, True)
    run("--header-row", 0)
    assert sorted(model.inputs) == ["Charged twice.", "Late, again."]


def test_trailing_delimiters_do_not_count_as_columns(run, model):
    Path("in.csv").write_text("review,\na,\n")
    assert (run()[0], model.inputs) == (0, ["a"])


def test_answer_is_printed_as_utf8_in_any_locale(tapp, model, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer := io.BytesIO(), "ascii"))
    assert tapp("ask", "Repeat it.", "café")[0] == 0
    sys.stdout.flush()
    assert buffer.getvalue() == "café\n".encode()


def test_multiple_columns_are_rendered_in_one_input(run, model):
    Path("in.csv").write_text("subject,body\nLate,Where is it?\n,Hello\n")
    run("--column", "subject", "--column", " BODY")
    assert model.inputs == ["Subject: Late\nBody: Where is it?", "Body: Hello"]


def test_scored_choices_are_unescaped_and_have_confidence(run, model):
    Path("in.csv").write_text("text,confidence\na,mine\n")
    model.overrides["a"] = [0.0, -1.0]
    run("--choices", "+ve,-ve")
    assert read_output() == [
        ["text", "confidence", "answer", "answer_confidence"],
        ["a", "mine", "+ve", "0.731"],
    ]


def test_fallback_model_is_recorded_and_costs_are_summed(run, model):
    usage = Usage(10, 2, cache_read_tokens=8)
    model.overrides = {text: build_response("fallback", text, usage, cost=0.25) for text in "bc"}
    err = run()[2]
    assert [row[3] for row in read_output()] == ["model", "scripted/model", "fallback", "fallback"]
    assert "fallback (2), scripted/model (1)" in err
    assert "30 tokens in (16 cached), 6 out; $0.5000" in err


def test_formula_answer_is_escaped_for_spreadsheets(run, model):
    model.overrides = {"a": "=cmd()", "b": "-3", "c": "-3+cmd()"}
    run()
    assert [row[2] for row in read_output()[1:]] == ["'=cmd()", "-3", "'-3+cmd()"]
    run(output="out.xlsx")
    cell = openpyxl.load_workbook("out.xlsx").active["C2"]
    assert (cell.value, cell.data_type) == ("=cmd()", "s")


@pytest.mark.parametrize("output", ["out.csv", "-"])
def test_answer_is_escaped_for_terminal(run, model, monkeypatch, output):
    model.overrides["a"] = "[red]x[/red]\x1b[2J"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    out = run(output=output)[1]
    assert r"[red]x[/red]\x1b[2J" in out
    assert "\x1b[2J" not in out


def test_run_reads_stdin_and_writes_stdout(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a, b\nc\n")))
    assert run(file="-", output="-")[:2] == (0, 'text,answer\r\n"a, b","a, b"\r\nc,c\r\n')


def test_json_values_round_trip(run):
    rows = ['{"text": 1.50, "id": 12345678901234567890123', '{"text": "é", "tags": [null, 1e5]']
    Path("in.jsonl").write_text("".join(f"{row}}}\n" for row in rows), "utf-8")
    run(file="in.jsonl", output="out.jsonl")
    assert Path("out.jsonl").read_text("utf-8").splitlines() == [
        rows[0] + ', "answer": "1.50"}',
        rows[1] + ', "answer": "é"}',
    ]


def test_parquet_keeps_category_order_and_extension_types(run, monkeypatch):
    monkeypatch.setattr(arrow, "BATCH_ROWS", 2)
    sizes = pa.DictionaryArray.from_arrays([2, 0, 2], ["S", "M", "L"], ordered=True)
    vectors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(3, 2, 2))
    times = pa.array([1, 2, 3], pa.timestamp("ns", "UTC"))
    table = pa.table({"text": [*"abc"], "size": sizes, "vector": vectors, "time": times})
    pq.write_table(table.replace_schema_metadata({"owner": "me"}), "in.parquet")
    assert run(file="in.parquet", output="out.parquet")[0] == 0
    result = pq.read_table("out.parquet")
    assert result.drop_columns("answer").to_pylist() == table.to_pylist()
    assert result.schema.types[:4] == pq.read_schema("in.parquet").types
    assert result["size"].combine_chunks().dictionary.to_pylist() == ["S", "M", "L"]
    assert (result["answer"].to_pylist(), result.schema.metadata) == ([*"abc"], {b"owner": b"me"})


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_limit_answers_and_writes_only_first_rows(run, model, monkeypatch, format):
    monkeypatch.setattr(arrow, "BATCH_ROWS", 2)
    pq.write_table(pa.table({"id": [*"12345"], "text": [*"abcde"]}), "in.parquet")
    Path("in.csv").write_text('id,text\n1,a\n2,b\n3,c\n4,"never read')
    assert run("--limit", 3, file=f"in.{format}", output="out.parquet")[0] == 0
    assert pq.read_table("out.parquet")["answer"].to_pylist() == sorted(model.inputs) == [*"abc"]


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_closed_stream_does_not_fail_the_run(run, monkeypatch, stream):
    monkeypatch.setattr(sys, stream, None)
    assert run()[:2] == (0, "")
    assert len(read_output()) == 4


@pytest.mark.parametrize(
    ("stream", "arguments"), [("__stdout__", {"output": "-"}), ("stdin", {"file": "-"})]
)
def test_closed_stream_is_an_error_if_it_is_needed(run, model, monkeypatch, stream, arguments):
    monkeypatch.setattr(sys, stream, None)
    code, _, err = run(**arguments)
    assert (code, "closed" in err, model.load_count) == (2, True, 0)


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("run in.csv --output o.csv --instruction A --instruction=B", "--instruction"),
        ("run in.csv --output o.csv --instruction A --choices a,b --choices c,d", "--choices"),
        ("ask A b --calibrate --no-calibrate", "--calibrate"),
        ("eval --dry-run --data a --data b", "--data"),
        ("prefix build --seed 1 --seed 2", "--seed"),
    ],
)
def test_repeated_single_valued_option_is_rejected(tapp, model, arguments, flag):
    code, _, err = tapp(*arguments.split())
    assert (code, flag in err, "was given 2 times" in err) == (2, True, True)


def test_parquet_types_round_trip(run, model):
    table = pa.table(
        {"text": ["a", None], "n": [2**62, None], "on": [date.today()] * 2, "tags": [[1], []]}
    ).append_column("price", pa.array([Decimal("1.50"), None]))
    pq.write_table(table, "in.parquet")
    model.overrides["a"] = [0.0, 0.0]
    run("--choices", "x,y", file="in.parquet", output="out.parquet")
    result = pq.read_table("out.parquet")
    assert result.select(table.column_names).equals(table)
    assert result["confidence"].to_pylist() == [0.5, None]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "in.csv",
            "id,text\n1,a\n2,b,oops\n3,c\n",
            "Line 3 has 3 cells and the header has 2: 2,b,oops",
        ),
        ("in.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}', "Line 2 is not a JSON row"),
        ("in.txt", f"a\n{'x' * 1_000_001}\nc", "the limit is 1,000,000"),
    ],
    ids=["ragged", "torn", "long"],
)
def test_malformed_row_fails_only_itself(run, name, content, cause):
    Path(name).write_text(content)
    code, _, err = run(file=name, output="out.json")
    rows = json.loads(Path("out.json").read_text())
    assert [row["answer"] for row in rows] == ["a", "", "c"]
    assert cause in rows[1]["error"]
    assert code == 1
    assert "1 failed" in err


@pytest.mark.parametrize(
    ("content", "arguments", "output", "cause"),
    [
        ("a,b\n1,2", [], "out.csv", "Pass --column"),
        ("a,b\n1,2", ["--column", "c"], "out.csv", "Its columns are 'a', 'b'"),
        ("1,Late\n2,Lost", ["--column", "text"], "out.csv", "--header-row"),
        ("text,Answer\n1,2", [], "out.csv", "--answer-column"),
        ("text\na", ["--answer-column", " "], "out.csv", "--answer-column"),
        ("text\n", [], "out.csv", "no rows"),
        ('text\na\n"b\n', [], "out.csv", "line 3"),
        ("text\n" + "x" * 40_000, [], "out.xlsx", "32,767"),
        ("text\na", ["--column", "text", "--column", "Text"], "out.csv", "distinct"),
        ("text\na", [], "out.doc", "must end in"),
        ("text\na", [], "kept.csv", "--overwrite"),
        ("text\na", ["--overwrite"], "./in.csv", "is an input"),
        ("text\na", ["--overwrite"], "link.csv", "is an input"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_rejected_before_model_load(run, model, content, arguments, output, cause):
    Path("in.csv").write_text(content)
    Path("kept.csv").write_text("mine")
    Path("link.csv").symlink_to("in.csv")
    code, _, err = run(*arguments, output=output)
    assert (code, model.load_count) == (2, 0)
    assert cause in err
    assert list_files() == ["in.csv", "kept.csv", "link.csv"]
    assert (Path("in.csv").read_text(), Path("kept.csv").read_text()) == (content, "mine")


def test_local_model_labels_example_file(tapp, tmp_path):
    teams, output = ["billing", "shipping", "technical"], tmp_path / "teams.csv"
    code, _, err = tapp(
        *("run", ROOT / "examples/tickets.csv", "--column", "ticket", "--output", output),
        *("--instruction", "Which team should handle the ticket?", "--choices", ",".join(teams)),
        *("--model", SMALL_MODEL),
    )
    header, *rows = read_output(output)
    assert (code, header, len(rows)) == (0, ["id", "ticket", "answer", "confidence"], 12)
    assert all(
        answer in teams and 1 / 3 <= float(confidence) <= 1 for *_, answer, confidence in rows
    )
    assert "cached" in err


def test_only_batch_calibration_makes_rows_interdependent(tapp, model):
    Path("in.txt").write_text("a\nb\n")
    neutral = {text: [-1.0, -1.0] for text in ("N/A", "", "[MASK]")}
    model.overrides = {"a": [-1.0, -2.0], "b": [-1.0, -4.0], **neutral}
    command = ["run", "in.txt", "--instruction", "Pick.", "--choices", "x,y", "--output", "-"]
    assert tapp(*command)[1].split()[1:] == ["a,x,0.731", "b,x,0.953"]
    assert tapp(*command, "--batch-calibrate")[1].split()[1:] == ["a,y,0.662", "b,x,0.791"]
    model.overrides = {"a": "x", "b": "y"}
    code, _, err = tapp(*command, "--batch-calibrate")
    assert (code, "needs a back end that scores" in err) == (1, True)
