"""TAPP on a stock `dspy.LM`, against a loopback server."""

import json
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import dspy
import pytest

from tapp_dspy import TAPP, Demo, Prefix
from tapp_dspy.utils.dspy_compat import Cache

PREFIX = Prefix(demos=[Demo(instruction="Say hot or cold.", input="ice", output="cold")])


@pytest.fixture
def serve():
    def start_server(message, finish_reason="stop", bodies=None):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                (bodies if bodies is not None else []).append(request)
                choice = {
                    "message": {"role": "assistant", **message},
                    "finish_reason": finish_reason,
                }
                body = json.dumps({"id": "1", "model": "m", "choices": [choice]}).encode()
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        address = f"http://127.0.0.1:{server.server_port}/v1"
        return dspy.LM("openai/m", api_base=address, api_key="none", model_type="chat")

    with ExitStack() as stack:
        yield start_server


def test_servers_with_one_model_name_do_not_share_cached_answers(serve):
    answers = [TAPP("q -> a")(q="?", lm=serve({"content": text})).a for text in ("one", "two")]
    assert answers == ["one", "two"]


def test_demonstrations_are_turns_and_no_stop_string_can_cut_reasoning(serve):
    module, bodies = TAPP(dspy.Signature("q -> a", "Double it."), PREFIX), []
    module.demos = [{"q": "2", "a": "4"}]
    module(q="5", lm=serve({"content": "10"}, bodies=bodies))
    assert [(one["role"], one["content"]) for one in bodies[0]["messages"]] == [
        ("user", "Definition: Say hot or cold.\n\nInput: ice\nOutput:"),
        ("assistant", "cold"),
        ("user", "Definition: Double it.\n\nInput: 2\nOutput:"),
        ("assistant", "4"),
        ("user", "Input: 5\nOutput:"),
    ]
    assert "stop" not in bodies[0]


@pytest.mark.parametrize(
    ("message", "finish_reason", "cause"),
    [
        ({"content": "Half a sent"}, "abort", "did not finish"),
        ({"content": "Half a sent"}, "error", "did not finish"),
        ({"content": "Half a sent"}, "content_filter", "filtered"),
        ({"content": None, "refusal": "No."}, "stop", "refused"),
        ({"content": "", "reasoning_content": "Lima?"}, "length", "token limit"),
    ],
)
def test_incomplete_reply_is_an_error(serve, message, finish_reason, cause):
    with pytest.raises(dspy.AdapterParseError, match=cause):
        TAPP("q -> a")(q="?", lm=serve(message, finish_reason))


def test_answers_are_cached_where_only_the_user_can_read_them(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(dspy, "cache", Cache(True, False, str(tmp_path)))
    TAPP("q -> a")(q="?", lm=serve({"content": "private"}))
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("[0-9]*")} == {0o700}
