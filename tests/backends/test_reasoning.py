"""Reasoning is disabled where possible, given tokens where not, and never taken as the answer."""

import pytest

from tapp_dspy.backends.base import get_scores
from tapp_dspy.backends.remote.errors import CompletionError, EmptyCompletionError
from tests.backends import fakes
from tests.backends.client import YES_OR_NO, connect, send_request
from tests.backends.fakes import build_completion, build_error, build_model_list

MODELS = ["openai/m", "hosted_vllm/m", "llamafile/m", "ollama/m", "azure/unlisted"]


def get_max_tokens(body):
    return (
        body.get("options", {}).get("num_predict")
        or body.get("max_completion_tokens")
        or body["max_tokens"]
    )


def build_reasoning_handler(answer, inline=False):
    """Return a model that always reasons first: 500 tokens, which contain a stop string."""

    def handle(body):
        is_cut = get_max_tokens(body) < 500
        is_complete = not (is_cut or body.get("options", body).get("stop"))
        text, reasoning = answer if is_complete else "", "yes, perhaps"
        if inline:
            text, reasoning = f"<think>{reasoning}" + (text and f"</think>\n\n{text}"), None
        finish_reason = "length" if is_cut else "stop"
        reply = build_completion(text, finish_reason, reasoning_content=reasoning)
        logprobs = fakes.build_logprobs({"yes": 0.9, "no": 0.1})
        reply["choices"][0]["logprobs"] = {"content": logprobs}
        reply |= fakes.build_ollama_reply(text, thinking=reasoning)
        return reply | {"done_reason": finish_reason, "logprobs": logprobs}

    return handle


def connect_model(server, model, **settings):
    return connect(server, model, **settings, **({"api_key": "key"} if "azure" in model else {}))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("choices", [[], YES_OR_NO])
def test_reasoning_is_detected_once_and_removed(start_server, model, inline, choices):
    server = start_server(build_reasoning_handler("no", inline))
    lm = connect_model(server, model)
    for _ in range(2):
        response = send_request(lm, choices=choices)
        assert (response.text, response.finish_reason, get_scores(response)) == ("no", "stop", None)
    assert len(server.posts) == 3


@pytest.mark.parametrize(
    ("model", "field", "expected"),
    [
        ("hosted_vllm/m", "chat_template_kwargs", {"enable_thinking": False, "thinking": False}),
        ("openai/m", "chat_template_kwargs", {"enable_thinking": False, "thinking": False}),
        ("ollama/m", "think", False),
        ("openai/gpt-5.5", "reasoning_effort", "none"),
    ],
)
def test_reasoning_is_disabled(start_server, model, field, expected):
    server = start_server(fakes.build_ollama_reply() | build_completion())
    send_request(connect(server, model))
    assert (server.posts[0].body[field], get_max_tokens(server.posts[0].body)) == (expected, 32)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("hosted_vllm/m", {"chat_template_kwargs": {"enable_thinking": True}}),
        ("ollama/m", {"think": "high"}),
        ("openai/gpt-5.5", {"reasoning_effort": "low"}),
    ],
)
def test_options_enable_reasoning(start_server, model, options):
    server = start_server(build_reasoning_handler("Paris"))
    assert send_request(connect(server, model, options=options)).text == "Paris"
    assert all(post.body.items() >= options.items() for post in server.posts)


def test_rejected_template_arguments_are_omitted_from_then_on(start_server):
    def handle(body):
        is_rejected = "chat_template_kwargs" in body
        return build_error(422, "Unexpected fields") if is_rejected else build_completion()

    server = start_server(handle)
    lm = connect(server)
    assert [send_request(lm).text for _ in range(2)] == [" Paris"] * 2
    assert len(server.posts) == 3


@pytest.mark.parametrize(
    ("model", "max_tokens"),
    [("openai/gpt-5-mini", 16_032), ("openai/o3", 16_032), ("openai/gpt-5.4-mini", 32)],
)
def test_listed_reasoning_model_gets_tokens_in_its_first_request(start_server, model, max_tokens):
    server = start_server(fakes.handle_openai)
    send_request(connect(server, model))
    assert [get_max_tokens(post.body) for post in server.posts] == [max_tokens]


@pytest.mark.parametrize(
    ("model", "model_list", "max_tokens"),
    [
        ("deepseek/deepseek-chat", None, 8192),
        ("hosted_vllm/m", build_model_list("vllm", max_model_len=4096), 2048),
    ],
)
def test_reasoning_tokens_are_capped(start_server, model, model_list, max_tokens):
    server = start_server(build_reasoning_handler("Paris"), model_list=model_list)
    assert send_request(connect(server, model)).text == "Paris"
    assert get_max_tokens(server.posts[-1].body) == max_tokens


@pytest.mark.parametrize("model", ["azure/unlisted", "openai/m"])
def test_unlisted_model_is_recognized_by_the_fields_that_it_rejects(start_server, model):
    server = start_server(lambda body: fakes.handle_openai(body | {"model": "o3", "n": 1}))
    lm = connect_model(server, model)
    assert send_request(lm).text == "Paris"
    assert not server.posts[-1].body.keys() & {"stop", "temperature", "max_tokens"}


def test_hidden_reasoning_is_recognized_by_an_empty_truncated_reply(start_server):
    server = start_server(build_completion("", "length"), build_completion())
    assert send_request(connect(server)).text == " Paris"
    assert get_max_tokens(server.posts[1].body) == 16_032


@pytest.mark.parametrize(
    ("finish_reason", "error_type"), [("length", CompletionError), ("stop", EmptyCompletionError)]
)
def test_reasoning_without_an_answer_raises(start_server, finish_reason, error_type):
    server = start_server(build_completion("", finish_reason, reasoning_content="Paris"))
    with pytest.raises(error_type):
        send_request(connect(server))


@pytest.mark.parametrize(("tokens_without_thinking", "think"), [(14, False), (10, True)])
def test_ollama_keeps_think_on_if_the_template_ignores_it(
    start_server, tokens_without_thinking, think
):
    replies = [fakes.build_ollama_reply(tokens=count) for count in (10, tokens_without_thinking)]
    routes = {"/api/show": {"capabilities": ["completion", "thinking"]}}
    server = start_server(*replies, routes=routes)
    send_request(connect(server, "ollama/m"))
    assert server.posts[-1].body["think"] is think


def test_tag_that_occurs_in_the_input_is_text(start_server):
    text = "Close it with </think> at the end."
    lm = connect(start_server(build_completion(text)))
    assert send_request(lm, messages=[{"role": "user", "content": f"Repeat: {text}"}]).text == text


def test_template_that_opens_reasoning_is_detected_without_a_reasoning_parser(start_server):
    def tokenize(body):
        return {"tokens": [*(body.get("prompt") or "<assistant><think>\n").encode()]}

    def handle(body):
        if body["max_tokens"] < 500:
            return build_completion("yes, perhaps", "length")
        return build_completion("yes, perhaps</think>no")

    server = start_server(handle, routes={"/tokenize": tokenize})
    assert send_request(connect(server, "hosted_vllm/m")).text == "no"
    assert send_request(connect(server, "hosted_vllm/m"), choices=YES_OR_NO).text == "no"
    assert not any({"structured_outputs", "response_format"} & p.body.keys() for p in server.posts)
