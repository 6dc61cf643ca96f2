"""`tapp run` against mock servers on loopback."""

from pathlib import Path

import pytest

from tapp_dspy.execution.runner import MAX_CONSECUTIVE_FAILURES
from tests.backends.conftest import block_network, project, start_server  # noqa: F401
from tests.backends.fakes import HttpReply, build_completion, build_error, build_model_list
from tests.batch.helpers import read_output

NO_KEEP_ALIVE = {"Connection": "close"}
TRUNCATED = HttpReply(body=build_completion(finish_reason="length"), headers=NO_KEEP_ALIVE)


@pytest.fixture
def run(tapp):
    Path("in.txt").write_text("fine\nflagged\n")
    command = ["run", "in.txt", "--instruction", "Name a city.", "--output", "out.csv"]
    return lambda *arguments: tapp(*command, *arguments)


@pytest.fixture
def serve(start_server):  # noqa: F811
    """Start a server and add it to tapp.toml as `name`. The first is the default model."""

    def start_and_configure(reply, name="first", settings=""):
        # No connection may outlive a server that a test shuts down.
        models = build_model_list("vllm", name, root="weights")
        server = start_server(reply, model_list=HttpReply(body=models, headers=NO_KEEP_ALIVE))
        config = Path("tapp.toml")
        head = config.read_text() if config.exists() else f'default = "{name}"\n'
        config.write_text(
            f'{head}[models.{name}]\nmodel = "hosted_vllm/{name}"\napi_base = "{server.url}"\n'
            f'mode = "completion"\nretries = 0\n{settings}\n'
        )
        return server

    return start_and_configure


@pytest.mark.parametrize(
    "reply",
    [
        build_error(403, "Blocked by policy"),
        build_completion(""),
        build_completion(" Half a", finish_reason="abort"),
        build_completion(" Half a", finish_reason="content_filter"),
    ],
    ids=["forbidden", "blank", "aborted", "filtered"],
)
def test_unanswered_rows_fail_alone_and_are_retried(run, serve, reply):
    flagged_count = 2 * MAX_CONSECUTIVE_FAILURES
    Path("in.txt").write_text("flagged\n" * flagged_count + "fine\n")
    server = serve(lambda body: reply if "Input: flagged" in body["prompt"] else build_completion())
    code, _, err = run()
    assert (code, f"{flagged_count} failed" in err) == (1, True)
    *flagged, last = read_output()[1:]
    assert all(error and not answer for _, answer, error in flagged)
    assert last == ["fine", "Paris", ""]
    server.replies = [build_completion()]
    code, _, err = run()
    assert (code, "1 from an earlier run" in err) == (0, True)


@pytest.mark.parametrize("arguments", [[], ["--overwrite"]])
def test_resume_while_server_is_down_reports_connection_and_keeps_journal(run, serve, arguments):
    server = serve(TRUNCATED)
    run()
    journal = Path("out.csv.partial/journal.jsonl").read_bytes()
    server.shutdown()
    server.server_close()
    code, _, err = run(*arguments)
    assert (code, "Cannot connect" in err, "other settings" in err) == (2, True, False)
    assert Path("out.csv.partial/journal.jsonl").read_bytes() == journal


def test_resume_with_other_weights_names_model_flag(run, serve):
    server = serve(TRUNCATED)
    run()
    server.model_list = build_model_list("vllm", "first", root="other-weights")
    assert "other settings (--model)" in run()[2]


def test_model_column_appears_if_only_fallback_answers(run, serve):
    serve(build_error(500, "Out of memory"), settings='fallbacks = ["second"]')
    serve(build_completion(), "second")
    assert run()[0] == 0
    header, *rows = read_output()
    assert (header[2], ["second" in row[2] for row in rows]) == ("model", [True, True])


def test_config_from_parent_directory_is_named_before_first_request(tapp, run, serve, monkeypatch):
    server, config = serve(build_error(401, "No key")), Path("tapp.toml").resolve()
    run_err = run()[2]
    Path("child").mkdir()
    monkeypatch.chdir("child")
    for err in (run_err, tapp("ask", "Name a city.", "Peru")[2]):
        *_, route, error = err.splitlines()
        assert (str(config) in route, server.url in route, "401" in error) == (True, True, True)
