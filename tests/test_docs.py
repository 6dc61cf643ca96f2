"""The docs' whole programs run, and their links lead somewhere."""

import re
import shlex

import dspy
import pytest
from typer.main import get_command

from tapp_dspy.cli import app
from tests.support import ROOT, SMALL_MODEL

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", r"(billing|shipping|technical)\n"),
        ("docs/module.md", r"\w+ 24\.5 0\.\d+\n"),
        ("docs/comparing.md", r"\S+ (billing|shipping|technical)\n"),
    ],
)
def test_the_first_example_runs(page, printed, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("TAPP_MODEL", SMALL_MODEL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    code = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    try:
        exec(code, {"__name__": "example"})
    finally:
        dspy.configure(lm=None)
    assert re.fullmatch(printed, capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_use_flags_that_exist(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    for line in re.findall(r"^tapp (.*)", blocks.replace("\\\n", ""), re.MULTILINE):
        command, words = get_command(app), shlex.split(line, comments=True)
        while words and words[0] in getattr(command, "commands", ()):
            command = command.commands[words.pop(0)]
        known = {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}
        assert command.name and {word for word in words if word.startswith("--")} <= known, line
