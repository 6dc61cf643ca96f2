"""Constraining an answer to `RequestHints.json_schema`."""

import json

import pytest
from pydantic import BaseModel, TypeAdapter

from tapp_dspy.backends.remote.transports.json_schema import build_response_format
from tests.backends import fakes
from tests.backends.client import YES_OR_NO, connect, send_request
from tests.backends.fakes import build_completion, build_error, build_model_list


class Item(BaseModel):
    price: float


class OptionalItem(BaseModel):
    price: float = 0.0


ITEMS = TypeAdapter(list[Item]).json_schema()


@pytest.mark.parametrize(
    ("owner", "mode", "field"),
    [
        ("vllm", "chat", "response_format"),
        ("vllm", "completion", "response_format"),
        ("sglang", "completion", "response_format"),
        ("llamacpp", "chat", "response_format"),
        ("llamacpp", "completion", "json_schema"),
        ("library", "chat", "format"),
    ],
)
def test_self_hosted_server_gets_the_schema_unchanged(start_server, owner, mode, field):
    text = '[\n\n  {"price": 1.10}]\n\t\t'
    reply = build_completion(text, "length") | fakes.build_ollama_reply(text)
    server = start_server(reply, model_list=build_model_list(owner))
    response = send_request(connect(server, mode=mode), json_schema=ITEMS)
    assert (response.text, response.finish_reason) == ('[ {"price": 1.10}]', "stop")
    body = server.posts[-1].body
    assert body[field].get("json_schema", {"schema": body[field]})["schema"] == ITEMS
    assert "stop" not in body.get("options", body)


@pytest.mark.parametrize("model", ["openai/m", "openai/gpt-4.1-mini"])
def test_root_is_wrapped_in_an_object_and_unwrapped(start_server, model):
    server = start_server(build_completion('{"answer": [{"price": 1.10}]}'))
    assert send_request(connect(server, model), json_schema=ITEMS).text == '[{"price": 1.10}]'
    schema = server.posts[0].body["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["answer"] == {"type": "array", "items": {"$ref": "#/$defs/Item"}}
    assert schema["$defs"]["Item"]["additionalProperties"] is False


def test_object_with_an_answer_property_is_not_unwrapped(start_server):
    schema = {"type": "object", "properties": {"answer": {"type": "integer"}}}
    lm = connect(start_server(build_completion('{"answer": 1}')))
    assert json.loads(send_request(lm, json_schema=schema).text) == {"answer": 1}


@pytest.mark.parametrize(
    ("annotation", "is_strict"),
    [(list[Item], True), (int | None, True), (list[OptionalItem], False), (dict[str, int], False)],
)
def test_strict_mode_is_requested_only_for_schemas_that_allow_it(annotation, is_strict):
    fields = build_response_format(TypeAdapter(annotation).json_schema(), object_root=True)
    assert fields["response_format"]["json_schema"]["strict"] is is_strict


def test_truncated_number_stays_truncated(start_server):
    lm = connect(start_server(build_completion("12", "length")), "hosted_vllm/m")
    assert send_request(lm, json_schema={"type": "integer"}).finish_reason == "length"


@pytest.mark.parametrize("hints", [{"json_schema": ITEMS}, {"choices": YES_OR_NO}])
def test_rejected_schema_falls_back_to_text_and_is_not_sent_again(start_server, hints):
    def handle(body):
        error = build_error(400, "This response_format type is unavailable now")
        return error if "response_format" in body else build_completion("no")

    server = start_server(handle)
    lm = connect(server, "deepseek/deepseek-chat")
    assert [send_request(lm, **hints).text for _ in range(2)] == ["no", "no"]
    assert ["response_format" in post.body for post in server.posts] == [True, False, False]
