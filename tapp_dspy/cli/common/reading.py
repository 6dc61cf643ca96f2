"""Options for parsing a table."""

from typing import Annotated

from typer import Option

Format = Annotated[
    str | None,
    Option(
        "--format",
        metavar="NAME",
        help="csv, tsv, json, jsonl, parquet, xlsx or txt, overriding the file extension.",
    ),
]
Encoding = Annotated[
    str | None,
    Option("--encoding", metavar="NAME", help="Such as cp1252 or utf-16.  [default: utf-8]"),
]
Delimiter = Annotated[
    str | None,
    Option("--delimiter", metavar="CHAR", help="The cell separator, if not , ; | or tab."),
]
HeaderRow = Annotated[
    int | None,
    Option("--header-row", metavar="N", min=0, help="The header's line number, or 0 for none."),
]
LiteralQuotes = Annotated[
    bool | None,
    Option(
        "--literal-quotes/--no-literal-quotes",
        help="Whether quotation marks are text and not CSV quoting, if that is ambiguous.",
    ),
]
Sheet = Annotated[str | None, Option("--sheet", metavar="NAME", help="The sheet to read.")]
Split = Annotated[str | None, Option("--split", metavar="NAME", help="The split to read.")]
