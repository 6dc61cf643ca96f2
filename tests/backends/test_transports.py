"""The requests that each transport sends, and how it parses responses."""

import asyncio
import json

import dspy
import pytest

from tapp_dspy import TAPP, TappError, load_lm
from tests.backends import fakes
from tests.backends.client import MESSAGES, PROMPT, connect, send_request
from tests.backends.fakes import (
    HttpReply,
    build_completion,
    build_model_list,
)

TEXT = "question -> answer"
CATEGORICAL = "question -> answer: Literal['yes', 'no']"
QUESTION = "Où?\n\t{x} 日本 "
HOSTED_HANDLERS = {
    "openai/gpt-4.1-mini": fakes.handle_openai,
    "openai/gpt-5.4-mini": fakes.handle_openai,
    "openai/gpt-5-mini": fakes.handle_openai,
    "openai/o3": fakes.handle_openai,
    "anthropic/claude-haiku-4-5": fakes.handle_anthropic,
    "gemini/gemini-3.5-flash-lite": fakes.handle_gemini,
}


def predict(server, model, signature=TEXT, module=None, **settings):
    address = server.root_url if model.startswith(("anthropic", "ollama")) else server.url
    lm = load_lm(model, api_base=address, cache=False, **settings)
    return (module or TAPP(signature))(question=QUESTION, lm=lm).get_details()


@pytest.mark.parametrize(
    "prefix",
    [
        *("hosted_vllm", "llamafile", "lm_studio", "text-completion-openai", "openai"),
        *("together_ai", "fireworks_ai", "openrouter", "deepinfra"),
    ],
)
def test_completion_mode_sends_prompt_unchanged(start_server, prefix):
    server = start_server()
    assert predict(server, f"{prefix}/gpt-4o", mode="completion").value == "Paris"
    (post,) = server.posts
    assert post.path == "/v1/completions"
    assert post.body["prompt"] == TAPP(TEXT).render(question=QUESTION)
    assert (post.body["temperature"], post.body["max_tokens"]) == (0, 128)
    assert "tapp" not in post.body


@pytest.mark.parametrize("model", HOSTED_HANDLERS)
def test_hosted_model_receives_only_supported_parameters(start_server, model):
    server = start_server(HOSTED_HANDLERS[model])
    answer = predict(server, model, module=TAPP(TEXT, stop=["\n\n", "a", "b"], seed=1))
    assert (answer.value, answer.model) == ("P", model)  # stop strings are applied client-side
    assert (answer.usage.input_tokens, answer.usage.cache_read_tokens) == (2000, 1024)
    assert 0 < answer.cost < 0.01
    assert len(server.requests) == 1


@pytest.mark.parametrize("model", HOSTED_HANDLERS)
def test_hosted_model_is_constrained_to_choices(start_server, model):
    server = start_server(HOSTED_HANDLERS[model])
    assert predict(server, model, CATEGORICAL).value == "no"
    assert '"enum": ["yes", "no"]' in json.dumps(server.posts[0].body)


def test_first_hosted_request_runs_alone_to_cache_prefix(start_server):
    server = start_server(HttpReply(body=build_completion(), delay=0.2))
    lm = load_lm("openai/gpt-4.1-mini", api_base=server.url, cache=False)

    async def predict_rows():
        await asyncio.gather(*(TAPP(TEXT).acall(question=str(n), lm=lm) for n in range(4)))

    asyncio.run(predict_rows())
    assert server.posts[1].time - server.posts[0].time >= 0.2
    assert server.max_active_count > 1
    assert len({post.body["prompt_cache_key"] for post in server.posts}) == 1


def test_fireworks_disables_truncation_and_reports_cost(start_server):
    server = start_server()
    answer = predict(
        server, "fireworks_ai/accounts/fireworks/models/llama-v3-8b", mode="completion"
    )
    assert server.posts[0].body["context_length_exceeded_behavior"] == "error"
    assert answer.cost == pytest.approx(102 * 2e-7)


@pytest.mark.parametrize(
    ("owner", "mode", "field", "value"),
    [
        ("llamacpp", "completion", "grammar", 'root ::= " a.b" | " \\"c\\""'),
        ("llamacpp", "chat", "cache_prompt", True),
        ("vllm", "chat", "structured_outputs", {"choice": ["a.b", '"c"']}),
        ("sglang", "completion", "regex", '( a\\.b| "c")'),
    ],
)
def test_constraint_uses_each_servers_field(start_server, owner, mode, field, value):
    server = start_server(build_completion(" a.b"), model_list=build_model_list(owner))
    signature = """question -> answer: Literal['a.b', '"c"']"""
    assert predict(server, "openai/m", signature, mode=mode, choices="constrain").value == "a.b"
    assert server.posts[-1].body[field] == value


@pytest.mark.parametrize("model", ["ollama/m", "text-completion-openai/m"])
def test_ollama_gets_raw_prompt_without_truncation(start_server, model):
    server = start_server(fakes.build_ollama_reply(), model_list=build_model_list("library"))
    assert predict(server, model, window=4096, mode="completion").value == "Paris"
    (post,) = server.posts
    assert post.path == "/api/generate"
    assert post.body["prompt"] == TAPP(TEXT).render(question=QUESTION)
    assert (post.body["raw"], post.body["truncate"]) == (True, False)
    assert (post.body["options"]["num_ctx"], post.body["options"]["repeat_penalty"]) == (4096, 1)


def test_ollama_is_constrained_if_text_is_not_a_choice(start_server):
    padded = fakes.build_ollama_reply('"no"\n\n\n') | {"done_reason": "length"}
    server = start_server(fakes.build_ollama_reply("Perhaps"), padded)
    assert predict(server, "ollama_chat/m", CATEGORICAL).value == "no"
    assert ["format" in post.body for post in server.posts] == [False, True]


def test_silent_prompt_truncation_is_detected(start_server):
    server = start_server(
        fakes.build_ollama_reply(" Nonsense", tokens=1024), fakes.build_ollama_reply()
    )
    answer = predict(server, "ollama/m", window=1024)
    assert (answer.value, answer.shed) == ("Paris", 1)


def test_completion_mode_adds_dspy_cue_only_for_other_modules(start_server):
    server = start_server(build_completion("<answer>Paris</answer>"))
    lm = load_lm("openai/m", api_base=server.url, mode="completion", cache=False)
    dspy.Predict(TEXT)(question="France?", lm=lm)
    lm("The capital is")
    from_module, plain = (post.body["prompt"] for post in server.posts)
    assert (from_module.endswith("\n\nBEGIN RESPONSE:"), plain) == (True, "The capital is")


@pytest.mark.parametrize("model", ["openai/m", "openai/gpt-4.1-mini"])
def test_other_dspy_modules_are_supported(start_server, model):
    server = start_server(build_completion("<answer>Paris</answer>END and more"))
    predict = dspy.Predict(TEXT, stop=["END"])
    predict.demos = [dspy.Example(question="Italy?", answer="Rome")]
    lm = load_lm(model, api_base=server.url, cache=False)
    assert predict(question="France?", lm=lm).answer == "Paris"
    assert lm("Hello", stop=["END"]) == ["<answer>Paris</answer>"]
    roles = [message["role"] for message in server.posts[0].body["messages"]]
    assert roles == ["system", "user", "assistant", "user"]


def test_options_are_sent_to_server(start_server):
    server = start_server()
    options = {"min_p": 0.1, "extra_headers": {"X-Team": "a"}, "extra_body": {"priority": 1}}
    predict(server, "hosted_vllm/m", options=options)
    (post,) = server.posts
    assert (post.body["min_p"], post.body["priority"], post.headers["x-team"]) == (0.1, 1, "a")


def test_completion_mode_is_rejected_for_chat_only_provider(start_server):
    with pytest.raises(TappError, match="no completion mode"):
        predict(start_server(), "anthropic/claude-haiku-4-5", mode="completion")


@pytest.mark.parametrize("model", ["openai/m", "openai/gpt-4.1-mini", "ollama/m"])
def test_chat_deployment_gets_the_chat_form(start_server, model):
    server = start_server(fakes.build_ollama_reply() | build_completion())
    assert send_request(connect(server, model)).text == " Paris"
    assert server.posts[0].body["messages"] == MESSAGES


def test_completion_deployment_ignores_the_chat_form(start_server):
    server = start_server()
    send_request(connect(server, mode="completion"))
    assert server.posts[0].body["prompt"] == PROMPT


def test_claude_gets_a_cache_breakpoint_on_the_last_shared_turn(start_server):
    server = start_server(fakes.handle_anthropic)
    send_request(connect(server, "anthropic/claude-haiku-4-5"))
    blocks = [message["content"][0] for message in server.posts[0].body["messages"]]
    assert [block["text"] for block in blocks] == [message["content"] for message in MESSAGES]
    assert [block.get("cache_control") for block in blocks] == [None, {"type": "ephemeral"}, None]


@pytest.mark.parametrize(("model", "is_marked"), [("gpt-5.6", True), ("gpt-5.4-mini", False)])
def test_openai_gets_a_cache_breakpoint_where_supported(start_server, model, is_marked):
    server = start_server(fakes.handle_openai)
    send_request(connect(server, f"openai/{model}"))
    (post,) = server.posts
    marked = ["prompt_cache_breakpoint" in str(message) for message in post.body["messages"]]
    assert marked == [is_marked, False, False]
    assert post.body.get("prompt_cache_options") == ({"mode": "explicit"} if is_marked else None)


@pytest.mark.parametrize("model", ["openai/m", "openai/gpt-4.1-mini", "ollama/m"])
def test_options_override_temperature_and_max_tokens(start_server, model):
    server = start_server(fakes.build_ollama_reply() | build_completion())
    send_request(connect(server, model, options={"temperature": 0.7, "max_tokens": 300}))
    fields = server.posts[0].body.get("options", server.posts[0].body)
    assert (fields["temperature"], fields.get("max_tokens") or fields["num_predict"]) == (0.7, 300)
