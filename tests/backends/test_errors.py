"""Error mapping and retries, on the direct transports and through LiteLLM."""

import asyncio
from threading import Timer

import pytest
from dspy.utils import exceptions

from tapp_dspy import TAPP, load_lm
from tapp_dspy.backends.remote import router
from tapp_dspy.backends.remote.errors import (
    AbortedCompletionError,
    ContentFilterError,
    EmptyCompletionError,
    ForbiddenError,
    UnreachableError,
)
from tests.backends import fakes
from tests.backends.client import connect, send_request
from tests.backends.fakes import (
    DISCONNECT,
    HttpReply,
    build_completion,
    build_error,
    find_free_port,
)

VALID_REPLIES = {
    "openai/m": build_completion(),
    "hosted_vllm/m": build_completion(),
    "openai/gpt-4.1-mini": build_completion(),
    "anthropic/claude-haiku-4-5": fakes.handle_anthropic,
    "gemini/gemini-3.5-flash-lite": fakes.handle_gemini,
}
TRANSIENT_ERRORS = {
    "429": (build_error(429, "Slow down"), exceptions.LMRateLimitError),
    "500": (build_error(500, "Oops"), exceptions.LMServerError),
    "html": (HttpReply(502, "<html>Bad Gateway</html>"), exceptions.LMServerError),
    "dropped": (DISCONNECT, exceptions.LMTransportError),
    "not json": (HttpReply(body='{"choi'), exceptions.LMServerError),
    "no body": (HttpReply(), exceptions.LMServerError),
    "no choices": ({"choices": []}, exceptions.LMProviderError),
    "wrong shape": ({"choices": [7]}, exceptions.LMProviderError),
}
for_each_transport = pytest.mark.parametrize("model", VALID_REPLIES)


def predict(url, model, module=None, **settings):
    lm = load_lm(model, api_base=url, cache=False, **settings)
    return (module or TAPP("question -> answer"))(question="France?", lm=lm).get_details()


@for_each_transport
@pytest.mark.parametrize("failure", TRANSIENT_ERRORS)
def test_transient_error_is_retried_within_budget(start_server, model, failure):
    reply, error_type = TRANSIENT_ERRORS[failure]
    server = start_server(reply, reply, reply, reply, VALID_REPLIES[model])
    with pytest.raises(error_type):
        predict(server.url, model, retries=2)
    assert len(server.posts) == 3
    assert predict(server.url, model, retries=2).value == "Paris"


@for_each_transport
def test_timeout_is_retried(start_server, model):
    server = start_server(HttpReply(delay=2))
    with pytest.raises(exceptions.LMTimeoutError, match="raise its timeout"):
        predict(server.url, model, timeout=0.15, retries=1)
    assert len(server.posts) == 2


@for_each_transport
def test_retry_after_header_is_respected(start_server, model):
    server = start_server(build_error(429, "Slow down", Retry_After=0.2), VALID_REPLIES[model])
    assert predict(server.url, model).value == "Paris"
    assert server.posts[1].time - server.posts[0].time >= 0.2


def test_retry_after_beyond_budget_fails_immediately(start_server):
    server = start_server(build_error(429, "Come back tomorrow", Retry_After=86400))
    with pytest.raises(exceptions.LMRateLimitError, match="tomorrow"):
        predict(server.url, "openai/m")
    assert len(server.posts) == 1


@pytest.mark.parametrize("model", ["openai/m", "openai/gpt-4.1-mini"])
@pytest.mark.parametrize(
    ("reply", "error_type"),
    [
        (build_completion(""), EmptyCompletionError),
        (build_completion("Pa", "content_filter"), ContentFilterError),
        (build_completion("It is Pa", "abort"), AbortedCompletionError),
        (build_completion("It is Pa", "error"), AbortedCompletionError),
    ],
)
def test_incomplete_completion_is_retried_then_raises(start_server, model, reply, error_type):
    server = start_server(reply, reply, reply, build_completion())
    with pytest.raises(error_type):
        predict(server.url, model, retries=1)
    assert predict(server.url, model, retries=1).value == "Paris"


def test_empty_completion_reaches_the_parser_in_completion_mode(start_server):
    server = start_server(build_completion(""))
    assert send_request(connect(server, mode="completion")).text == " "
    assert len(server.posts) == 2


def test_leading_blank_line_does_not_stop_completion(start_server):
    server = start_server(
        lambda body: build_completion("" if "\n\n" in body["stop"] else "\n\nParis\n\nMore")
    )
    module = TAPP("question -> answer", None)
    assert predict(server.url, "hosted_vllm/m", module, mode="completion").value == "Paris"


@for_each_transport
@pytest.mark.parametrize(
    ("reply", "error_type", "advice"),
    [
        (build_error(401, "Bad key"), exceptions.LMAuthError, "api_key_env"),
        (build_error(400, "API key not valid"), exceptions.LMAuthError, "api_key_env"),
        (build_error(404, "No such model"), exceptions.LMUnsupportedModelError, "model's name"),
        (build_error(429, "insufficient_quota"), exceptions.LMBillingError, "credit"),
        (build_error(400, "Bad min_p"), exceptions.LMInvalidRequestError, "Bad min_p"),
    ],
)
def test_permanent_error_is_not_retried_and_gives_advice(
    start_server, model, reply, error_type, advice
):
    server = start_server(reply)
    with pytest.raises(error_type, match=advice):
        predict(server.url, model)
    bodies = [str(post.body) for post in server.posts]
    assert len(bodies) == len(set(bodies))  # only a request with fewer optional fields may follow


@for_each_transport
def test_refused_connection_gives_advice(block_network, model):
    url = f"http://127.0.0.1:{find_free_port()}/v1"
    with pytest.raises(UnreachableError, match=f"{url}.*start the server"):
        predict(url, model)


@pytest.mark.parametrize("model", ["hosted_vllm/m", "anthropic/claude-haiku-4-5"])
@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 512 tokens.",
        "The input (700 tokens) is longer than the model's context length (512 tokens).",
        "prompt is too long: 700 tokens > 512 maximum",
        "the prompt is longer than the context length currently available to the model",
        "Input length (700 tokens) exceeds the maximum allowed length (512 tokens).",
        "Input is too long for requested model.",
    ],
)
def test_context_window_error_drops_a_demonstration(start_server, model, message):
    answer = predict(start_server(build_error(400, message), VALID_REPLIES[model]).url, model)
    assert (answer.value, answer.shed) == ("Paris", 1)


def test_cancelled_request_releases_its_concurrency_slot(start_server):
    server = start_server(HttpReply(delay=60), build_completion())
    module = TAPP("question -> answer")
    lm = load_lm("openai/m", api_base=server.url, concurrency=1, cache=False)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(module.acall(question="a", lm=lm), 0.3))
    assert module(question="b", lm=lm).answer == "Paris"
    assert server.active_count == 1  # the server is still working on the cancelled request


@for_each_transport
def test_403_for_one_input_fails_only_that_request(start_server, model):
    def handle(body):
        reply = VALID_REPLIES[model]
        if "France?" in str(body):
            return build_error(403, "Your input was flagged")
        return reply(body) if callable(reply) else reply

    server = start_server(handle)
    with pytest.raises(ForbiddenError, match="flagged") as raised:
        predict(server.url, model)
    assert "key" not in str(raised.value)
    assert sum("France?" in str(post.body) for post in server.posts) == 1


@for_each_transport
def test_403_for_every_input_is_an_auth_error(start_server, model):
    with pytest.raises(exceptions.LMAuthError, match=r"Forbidden.*api_key_env"):
        predict(start_server(build_error(403, "Forbidden")).url, model)


def test_gemini_retry_delay_is_respected(start_server):
    detail = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "0.2s"}
    reply = HttpReply(429, {"error": {"code": 429, "message": "Quota", "details": [detail]}})
    server = start_server(reply, fakes.handle_gemini)
    assert predict(server.url, "gemini/gemini-3.5-flash-lite").value == "Paris"
    assert server.posts[1].time - server.posts[0].time >= 0.2


def test_empty_chat_completion_is_an_answer_where_allowed(start_server):
    server = start_server(build_completion(""))
    assert send_request(connect(server), allow_empty=True).text == " "
    assert len(server.posts) == 1


def test_request_waits_for_a_server_that_restarts(start_server):
    server = start_server()
    lm = connect(server, retries=1)
    server.stop()
    replies = [build_error(503, "Loading model")] * 5 + [build_completion()]
    timer = Timer(0.3, start_server, replies, {"port": server.server_port})
    timer.start()
    try:
        assert send_request(lm).text == " Paris"
    finally:
        timer.join()


def test_wait_for_a_restart_times_out(start_server, monkeypatch):
    monkeypatch.setattr(router, "RESTART_TIMEOUT_SECONDS", 0.05)
    server = start_server()
    lm = connect(server)
    server.stop()
    with pytest.raises(UnreachableError, match="Cannot connect"):
        send_request(lm)
