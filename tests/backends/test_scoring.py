"""The log-probabilities of choices, on each transport."""

import math

import pytest
from dspy.lm15 import TokenLogprob, TopLogprob
from dspy.utils.exceptions import LMUnsupportedFeatureError
from hypothesis import given
from hypothesis import strategies as st

from tapp_dspy.backends.base import get_scores, has_exact_scores
from tapp_dspy.backends.remote.transports.echo_scoring import Echo, compute_choice_scores
from tapp_dspy.backends.remote.transports.top_logprobs import estimate_scores
from tests.backends import fakes
from tests.backends.client import MESSAGES, PROMPT, YES_OR_NO, connect, send_request
from tests.backends.fakes import build_completion, build_error, build_model_list

END_OF_TURN = "\x03"


def render_chat(messages):
    return "".join(f"<{m['role']}>{m['content']}{END_OF_TURN}" for m in messages) + "<assistant>"


def tokenize(body):
    """One token per character."""
    return {"tokens": [*map(ord, body.get("prompt") or render_chat(body["messages"]))]}


def compute_logprob(context, token):
    return -1 - (sum(context) + 7 * token) % 101 / 100


def handle_vllm(body):
    if "logprob_token_ids" not in body:
        return build_completion()
    assert len(body["logprob_token_ids"]) <= 128
    choices = []
    for index, prompt in enumerate(body["prompt"]):
        top = {f"token_id:{t}": compute_logprob(prompt, t) for t in body["logprob_token_ids"]}
        choices.append({"index": index, "logprobs": {"top_logprobs": [top]}})
    return {"choices": choices[::-1]}


def handle_sglang(body):
    if "input_ids" not in body:
        return build_completion()
    results, start = [], body["logprob_start_len"]
    for ids in body["input_ids"]:
        entries = [[compute_logprob(ids[:i], ids[i]), ids[i], None] for i in range(start, len(ids))]
        entries[0][0] = None
        counts = {"prompt_tokens": len(ids), "completion_tokens": 1, "cached_tokens": start}
        results.append({"meta_info": {"input_token_logprobs": entries, **counts}})
    return results


def score_text(prompt, text):
    ids = [*map(ord, prompt + text)]
    return sum(compute_logprob(ids[:i], ids[i]) for i in range(len(prompt), len(ids)))


@pytest.mark.parametrize(("owner", "handler"), [("vllm", handle_vllm), ("sglang", handle_sglang)])
@pytest.mark.parametrize("mode", ["chat", "completion"])
@pytest.mark.parametrize("choices", [[" yes", " no", " né"], [" no\n", " no refund\n"]])
def test_token_scores_are_exact_and_take_one_request(start_server, owner, handler, mode, choices):
    server = start_server(
        handler, model_list=build_model_list(owner), routes={"/tokenize": tokenize}
    )
    lm = connect(server, mode=mode)
    send_request(lm, choices=choices)
    server.requests.clear()
    response = send_request(lm, choices=choices)
    prompt = PROMPT
    if mode == "chat":
        prompt, choices = render_chat(MESSAGES), [c[1:].replace("\n", END_OF_TURN) for c in choices]
    assert get_scores(response) == pytest.approx([score_text(prompt, text) for text in choices])
    assert has_exact_scores(response)
    (post,) = server.posts
    assert not post.body.keys() & {"echo", "prompt_logprobs"}  # these bypass the prefix cache


def test_vllm_scores_more_choices_than_fit_in_one_request(start_server):
    choices = [chr(0x4E00 + index) for index in range(200)]
    lm = connect(
        start_server(handle_vllm, routes={"/tokenize": tokenize}),
        "hosted_vllm/m",
        mode="completion",
    )
    scores = get_scores(send_request(lm, choices=choices))
    assert scores == pytest.approx([score_text(PROMPT, choice) for choice in choices])


def test_vllm_without_logprob_token_ids_uses_top_logprobs(start_server):
    reply = fakes.build_scored_completion({"no": 0.6, "yes": 0.3})
    server = start_server(reply, routes={"/tokenize": tokenize})
    lm = connect(server, "hosted_vllm/m")
    for _ in range(2):
        scores = get_scores(send_request(lm, choices=YES_OR_NO))
        assert scores == pytest.approx([math.log(0.3), math.log(0.6)])
    assert sum("logprob_token_ids" in post.body for post in server.posts) == 1


@pytest.mark.parametrize(
    ("model", "mode"),
    [
        ("openai/m", "chat"),
        ("ollama/m", "chat"),
        ("ollama/m", "completion"),
        ("fireworks_ai/m", "completion"),
    ],
)
def test_top_logprobs_give_scores_in_one_request(start_server, model, mode):
    top = {" no": 0.5, " maybe": 0.3, " yes": 0.1}
    reply = fakes.build_scored_completion(top) | fakes.build_ollama_reply(" no")
    reply["logprobs"] = fakes.build_logprobs(top)
    logprobs = {token: math.log(probability) for token, probability in top.items()}
    reply["choices"][0]["logprobs"] |= {"tokens": [" no"], "token_logprobs": [logprobs[" no"]]}
    reply["choices"][0]["logprobs"]["top_logprobs"] = [logprobs]
    server = start_server(reply)
    response = send_request(connect(server, model, mode=mode), choices=YES_OR_NO)
    assert get_scores(response) == pytest.approx([math.log(0.1), math.log(0.5)])
    assert has_exact_scores(response)
    assert len(server.posts) == 1


def test_hosted_model_is_scored_inside_its_json(start_server):
    positions = [{token: 1.0, "x": 1e-9} for token in ('{"', "answer", '":"')]
    reply = fakes.build_scored_completion(*positions, {"no": 0.8, "yes": 0.2}, {'"}': 1.0})
    server = start_server(reply)
    response = send_request(connect(server, "openai/gpt-4.1-mini"), choices=YES_OR_NO)
    assert get_scores(response) == pytest.approx([math.log(0.2), math.log(0.8)])
    assert not has_exact_scores(response)
    assert len(server.posts) == 1


@pytest.mark.parametrize("status", [400, 403])
def test_rejected_logprobs_are_omitted_and_the_constraint_is_kept(start_server, status):
    def handle(body):
        error = build_error(status, "You are not allowed to request logprobs from this model")
        return error if "logprobs" in body else fakes.handle_openai(body)

    server = start_server(handle)
    lm = connect(server, "openai/gpt-4.1-mini")
    assert [send_request(lm, choices=YES_OR_NO).text for _ in range(2)] == ["no", "no"]
    assert len(server.posts) == 3


def estimate_probabilities(choices, *positions):
    listed = [[TopLogprob(t, math.log(p)) for t, p in top.items()] for top in positions]
    tokens = [TokenLogprob(top[0].token, top[0].logprob, top=tuple(top)) for top in listed]
    estimate = estimate_scores(tokens, choices)
    return estimate and (
        [round(math.exp(score), 6) for score in estimate.scores],
        estimate.is_exact,
    )


@pytest.mark.parametrize(
    ("choices", "positions", "expected"),
    [
        (YES_OR_NO, [{"Yes": 0.5, "no": 0.3, " yes": 0.1}], ([0.6, 0.3], True)),
        (YES_OR_NO, [{" I": 0.5, " no": 0.3, " yes": 0.1}], ([0.1, 0.3], True)),
        (YES_OR_NO, [{"**": 0.9, "I": 0.1}, {"no": 0.7, "yes": 0.2}], ([0.2, 0.7], True)),
        (
            YES_OR_NO,
            [{"Output": 0.9, "yes": 0.1}, {":": 1.0}, {" no": 0.7, " yes": 0.2}],
            ([0.2, 0.7], True),
        ),
        (YES_OR_NO, [{" no": 0.9, " not": 0.02}], ([0.01, 0.9], False)),
        (YES_OR_NO, [{" I": 0.5, " nothing": 0.3}], None),
        (["a", "A"], [{"A": 0.6, "a": 0.3}], ([0.3, 0.6], True)),
        (["account", "billing"], [{"a": 0.5, "billing": 0.2}, {" cat": 0.1, "c": 0.9}], None),
        (["card lost", "card fee"], [{"The": 0.5, "card": 0.4}], None),
        (
            ["card lost", "card fee", "transfer"],
            [{"card": 0.8, "trans": 0.1}, {" fee": 0.75, " lost": 0.25}],
            ([0.2, 0.6, 0.1], False),
        ),
        (
            [" no\n", " no refund\n"],
            [{" no": 0.5, " I": 0.1}, {"\n": 0.6, " refund": 0.4}],
            ([0.3, 0.2], True),
        ),
    ],
)
def test_estimate_scores(choices, positions, expected):
    assert estimate_probabilities(choices, *positions) == expected


@pytest.mark.parametrize(
    ("model", "separate_prompt"), [("together_ai/m", True), ("openai/m", False)]
)
def test_choices_score_uses_echo(start_server, model, separate_prompt):
    server = start_server(fakes.build_echo_handler({"yes": -3.0, "no": -2.0}, separate_prompt))
    lm = connect(server, model, mode="completion", choices="score")
    response = send_request(lm, choices=YES_OR_NO)
    assert (get_scores(response), response.usage.input_tokens) == ([-3.0, -2.0], 200)


@pytest.mark.parametrize(
    "reply", [build_completion(), build_error(400, "No echo"), fakes.build_echo_handler({})]
)
def test_choices_score_raises_on_missing_or_tied_scores(start_server, reply):
    lm = connect(start_server(reply), mode="completion", choices="score")
    with pytest.raises(LMUnsupportedFeatureError, match="no log-probabilities"):
        send_request(lm, choices=YES_OR_NO)


@given(st.lists(st.lists(st.floats(-20, 0), min_size=1, max_size=3), min_size=2, max_size=4))
def test_echo_score_sums_only_choice_tokens(suffixes):
    # Partial UTF-8 tokens all decode alike, so the choices appear to share a prefix.
    echoes = [
        Echo(["In", ":", "Output", ":", *"\ufffd" * len(suffix)], [None, -1, -index, -2, *suffix])
        for index, suffix in enumerate(suffixes)
    ]
    sums = [math.fsum(suffix) for suffix in suffixes]
    assert compute_choice_scores(echoes, "Output:") == (sums if len(set(sums)) > 1 else None)
