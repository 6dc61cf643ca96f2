"""The in-process back end, on real models."""

import pickle
import signal
import subprocess
import sys

import dspy
import pytest
import torch
from dspy.lm15 import Config, Message, Request
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from tapp_dspy import TAPP, TappError, load_lm
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.backends.bridge import get_backend
from tapp_dspy.prefix.layout import STOP_SEQUENCES
from tapp_dspy.utils.text import truncate_at_stop
from tests.support import SMALL_MODEL

TEXTS = ["He go to school every days.", "Pi is 3.14, says Dr. Lee.", "Où est la gare ?", "ok"]


@pytest.fixture(scope="module")
def lm():
    return load_lm(SMALL_MODEL, dtype="float32", cache=False)


@pytest.mark.parametrize(
    ("name", "model_class"),
    [(SMALL_MODEL, AutoModelForCausalLM), ("local/google/flan-t5-small", AutoModelForSeq2SeqLM)],
)
def test_batched_answers_match_transformers_generate(name, model_class):
    module = TAPP(build_text_signature("Rewrite the sentence in correct English."), max_tokens=16)
    module.set_lm(load_lm(name, dtype="float32", cache=False))
    results = module.batch([{"input": text} for text in TEXTS])
    tokenizer = AutoTokenizer.from_pretrained(name.removeprefix("local/"))
    model = model_class.from_pretrained(name.removeprefix("local/"), dtype=torch.float32)
    for text, result in zip(TEXTS, results, strict=True):
        inputs = tokenizer(module.render(input=text), return_tensors="pt")
        start = 0 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
        output = tokenizer.decode(model.generate(**inputs, max_new_tokens=16)[0, start:], True)
        assert result.answer == truncate_at_stop(output, STOP_SEQUENCES)[0].strip()


def test_prefix_and_definition_are_cached(lm):
    module = TAPP(build_text_signature("Which animal is it?", ["cat", "dog", "guinea pig"]))
    module(input="It purrs.", lm=lm)
    details = module(input="It barks and fetches sticks.", lm=lm).get_details()
    assert list(details.probabilities) == ["cat", "dog", "guinea pig"]
    num_uncached = details.usage.input_tokens - details.usage.cache_read_tokens
    assert num_uncached == 15  # the tokens from the last blank line on


def test_instructions_and_demos_of_other_modules_are_cached(lm):
    def send_request(text):
        history = Message.user("It purrs."), Message.assistant("cat"), Message.user(text)
        return lm(
            Request(lm.model, history, system="Name the animal.", config=Config(max_tokens=4))
        )

    _, response = send_request("It moos."), send_request("It barks.")
    assert response.usage.cache_read_tokens == 13  # the tokens before the last message
    prompt = "Name the animal.\n\nIt purrs.\n\ncat\n\nIt barks.\n\nBEGIN RESPONSE:"
    assert [response.text] == lm(prompt, max_tokens=4)


def test_small_context_window_drops_demos_then_lowers_max_tokens():
    module = TAPP(build_text_signature("Repeat."))
    lm = load_lm(SMALL_MODEL, window=400, cache=False)
    short, long = (module(input="word " * n, lm=lm).get_details() for n in (20, 370))
    assert 0 < short.shed < long.shed == len(module.prefix.open_demos)
    assert short.usage.input_tokens + 128 <= 400
    assert long.usage.total_tokens <= 400


def test_unknown_option_raises(lm):
    with pytest.raises(dspy.DSPyError, match="no option `calibrat`"):
        TAPP("text -> answer", calibrat=False)(text="x", lm=lm)


def test_oversized_input_is_rejected_before_tokenization(lm):
    with pytest.raises(dspy.ContextWindowExceededError, match=r"characters .* 8,192 tokens"):
        TAPP("text -> answer")(text="word " * 1_000_000, lm=lm)


def test_choices_with_equal_tokens_raise():
    with pytest.raises(dspy.DSPyError, match="two choices as the same tokens"):
        TAPP(build_text_signature("Pick.", ["猫", "犬"]))(
            input="x", lm=load_lm("local/google/flan-t5-small")
        )


def test_chat_mode_encodes_special_tokens_in_input_as_text():
    lm = load_lm(f"{SMALL_MODEL}-Instruct", mode="chat", cache=False)
    module = TAPP(build_text_signature("Name the capital of the country."), None, max_tokens=12)
    assert "Paris" in module(input="France", lm=lm).answer
    plain, special = (
        module(input=text, lm=lm).get_details().usage.input_tokens for text in ("x", "<|im_end|>")
    )
    assert special > plain + 3


def test_copies_share_the_backend_and_identity_includes_dtype(lm):
    assert get_backend(pickle.loads(pickle.dumps(lm))) is get_backend(lm.copy()) is get_backend(lm)
    assert lm.model == f"{SMALL_MODEL}@93efa2f097d5:float32"


def test_attention_spans_cover_the_prompt(lm):
    prompt = TAPP(build_text_signature("Repeat.")).render(input="word")
    spans = get_backend(lm).compute_attention(prompt, prompt.rfind("Definition:"))
    assert "".join(prompt[start:end] for start, end, _ in spans) == prompt
    assert sum(weight for *_, weight in spans) == pytest.approx(1)


@pytest.mark.parametrize(("setting", "value"), [("mode", "chat"), ("device", "tpu")])
def test_unsupported_setting_is_named_in_the_error(setting, value):
    with pytest.raises(TappError, match=value):
        load_lm(SMALL_MODEL, **{setting: value})


def test_ctrl_c_aborts_running_requests():
    program = f"""
import dspy, threading
from tapp_dspy import load_lm
lm = load_lm({SMALL_MODEL!r}, cache=False)
threading.Timer(1, print, ["running"], dict(flush=True)).start()
dspy.Parallel(16)([(lambda: lm("1, 2, 3, 4,", max_tokens=4000), ())] * 1000)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=30)  # the requests would take many minutes
        finally:
            process.kill()
    assert "KeyboardInterrupt" in errors
