"""Writes reports as one HTML page, or as Markdown files with their plots."""

import re
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel

from tapp_dspy.errors import TappError
from tapp_dspy.reporting.elements import (
    REPORT_FILE,
    SUMMARY_FILE,
    Cell,
    ReportTable,
    RunReport,
    Section,
)
from tapp_dspy.reporting.plots import GENERATOR, render_image
from tapp_dspy.utils.files import write_atomic

_MARKDOWN_SYNTAX = re.compile(r"[\\`*<>|&~$!]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")


def write_summary(summary: BaseModel, directory: Path) -> None:
    write_atomic(directory / SUMMARY_FILE, [summary.model_dump_json(indent=1), "\n"])


def write_html(reports: Sequence[RunReport], directory: Path) -> Path:
    """Write `reports` to one self-contained page in `directory`, and return its path."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html").render(
        reports=reports, generator=GENERATOR, build_data_uri=_build_data_uri
    )
    _write_generated_files(directory, {REPORT_FILE: page.encode(errors="backslashreplace")})
    return directory / REPORT_FILE


def write_markdown(reports: Sequence[RunReport], directory: Path, image_format: str) -> None:
    """Write NAME.md to `directory` per report, and NAME-SECTION.`image_format` per plot."""
    files = {}
    for report in reports:
        blocks = [f"<!-- {GENERATOR} -->", f"# {_escape_markdown(report.title)}"]
        blocks += map(_escape_markdown, [report.scope, f"{report.verdict} {report.context}"])
        blocks += (f"> {_escape_markdown(warning)}" for warning in report.warnings)
        entries = (f"{name}: {text}" for name, text in report.glossary.items())
        blocks.append("\n".join(f"- {_escape_markdown(entry)}" for entry in entries))
        for section in report.sections:
            blocks += [f"## {section.title}", _escape_markdown(section.note)]
            if section.plot:
                filename = f"{report.name}-{section.name}.{image_format}"
                files[filename] = render_image(section.plot, image_format)
                blocks.append(f"![{section.title}]({filename})")
            blocks += (block for table in section.tables for block in _format_table(table))
        files[f"{report.name}.md"] = ("\n\n".join(blocks) + "\n").encode(errors="replace")
    _write_generated_files(directory, files)


def _format_table(table: ReportTable) -> Iterator[str]:
    def format_cell(cell: Cell) -> str:
        if cell.sign and cell.text:
            return f"**{_escape_markdown(cell.text)}** {cell.detail}".rstrip()
        return _escape_markdown(str(cell))

    if table.collapsed_title:
        yield f"### {_escape_markdown(table.collapsed_title)}"
    alignments = ["---" if i < table.text_columns else "--:" for i in range(len(table.header))]
    body = (map(format_cell, row) for row in table.rows)
    rows = [map(_escape_markdown, table.header), alignments, *body]
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def _build_data_uri(section: Section) -> str:
    svg = render_image(section.plot) if section.plot else b""
    return f"data:image/svg+xml;base64,{b64encode(svg).decode()}"


def _write_generated_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, unless one would replace a file that lacks the `GENERATOR` marker."""
    for path in (directory / name for name in files):
        if path.exists() and GENERATOR.encode() not in path.read_bytes()[:2000]:
            raise TappError(f"{path} is not from an earlier report: choose another directory.")
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)
