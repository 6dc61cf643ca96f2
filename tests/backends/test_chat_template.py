"""Chat templates in the styles of current model families, written for these tests."""

import pytest
from transformers import AutoTokenizer

from tapp_dspy import TAPP, Prefix, load_lm
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.backends.base import RequestHints
from tapp_dspy.backends.chat_template import ChatTemplate
from tests.support import SMALL_MODEL, Scripted

MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Output:"}]


def build_template(answer_start, generation_start):
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL.removeprefix("local/"))
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}"
        + answer_start
        + "{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
        + "{% if add_generation_prompt %}[assistant]"
        + generation_start
        + "{% endif %}"
    )
    return ChatTemplate(tokenizer)


@pytest.mark.parametrize(
    ("answer_start", "generation_start", "expected"),
    [
        ("", "", ""),
        (" ", "", ""),
        ("", "{% if not enable_thinking %}<think></think>{% endif %}", "<think></think>"),
        ("", "{{ '<think>\n' }}", "<think>\n\n</think>\n\n"),
        ("<|channel|>final<|message|>", "", "<|channel|>final<|message|>"),
    ],
)
def test_prompt_ends_where_the_answer_starts(answer_start, generation_start, expected):
    template = build_template(answer_start, generation_start)
    assert template.render(MESSAGES) == f"[user]Hi<|im_end|>[assistant]{expected}Output:"
    assert template.end_of_turn == "<|im_end|>"


def test_chat_model_gets_the_short_answers_last():
    TAPP("q -> a")(q="?", lm=(backend := Scripted("x", chat=True)).lm())
    turns = RequestHints.from_request(backend.requests[0]).messages
    assert turns[-2] == {"role": "assistant", "content": Prefix.default().open_demos[0].output}


def test_instruction_tuned_model_answers_every_row_by_default():
    capitals = {"Japan": "Tokyo", "Italy": "Rome", "Norway": "Oslo"}
    module = TAPP(build_text_signature("Which city is this country's capital?"), max_tokens=12)
    module.set_lm(lm := load_lm(f"{SMALL_MODEL}-Instruct", cache=False))
    details = [module(input=country).get_details() for country in capitals]
    assert lm.model.endswith(":chat")
    assert all(city in one.value for city, one in zip(capitals.values(), details, strict=True))
    assert details[-1].usage.input_tokens - details[-1].usage.cache_read_tokens < 20
