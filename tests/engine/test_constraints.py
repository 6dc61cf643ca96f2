"""`min_tokens` and `grammar`, on both runners and on each kind of tokenizer."""

import json
import re

import pytest
import torch
from transformers import AutoTokenizer

from tapp_dspy.engine.generation import GenerationSequence
from tapp_dspy.engine.sampler import SamplingParams
from tapp_dspy.errors import TappError
from tests.engine.tiny import TinyModel, build_generation, decode_tokens

PREFIX, TOKENS = ((3, 4, 5, 6), (7, 8)), (9, 10)
PROMPT = [*sum(PREFIX, ()), *TOKENS]
SCHEMA = {
    "type": "object",
    "properties": {"first_name": {"type": "string", "maxLength": 6}, "ok": {"type": "boolean"}},
    "required": ["first_name", "ok"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.fixture(scope="module", params=["llama", "bloom", "mamba"])
def tiny(request, tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M", "google/flan-t5-small"])
def real_vocabulary(request, tmp_path_factory):
    """A tiny model with a real tokenizer, and an embedding matrix that is larger than it."""
    tokenizer = AutoTokenizer.from_pretrained(request.param)
    directory = tmp_path_factory.mktemp("llama")
    return TinyModel(directory, "llama", tokenizer=tokenizer, vocab_size=len(tokenizer) + 999)


def encode_text(text):
    return [ord(character) - ord("0") for character in text]


@torch.no_grad()
def generate_reference(tiny, alphabets):
    """Return the greedy text whose i-th character is in `alphabets[i]`."""
    text = ""
    for alphabet in alphabets:
        logits = tiny.reference(torch.tensor([PROMPT + encode_text(text)])).logits[0, -1]
        text += alphabet[logits[encode_text(alphabet)].argmax()]
    return text


def test_min_tokens_forbids_end_tokens(tiny):
    alphabet, first = decode_tokens(range(61)), tiny.generate_text(PROMPT, 1)
    eos_ids = encode_text(first)
    unconstrained, constrained, sampled = tiny.run_sequences(
        build_generation(PREFIX, TOKENS, 8, eos_ids),
        build_generation(PREFIX, TOKENS, 8, eos_ids, min_tokens=3),
        build_generation(PREFIX, TOKENS, 8, eos_ids, min_tokens=3, temperature=1.0, top_k=1),
    )
    expected = generate_reference(tiny, [alphabet.replace(first, "")] * 3 + [alphabet] * 5)
    assert unconstrained.text == ""
    assert constrained.text == sampled.text == expected.partition(first)[0]


def test_min_tokens_does_not_count_whitespace(tiny):
    def decode_with_spaces(token_ids):
        return "".join(" " if token % 2 else "x" for token in token_ids)

    params = SamplingParams(60, temperature=50.0, seed=0, min_tokens=4)
    sequence = GenerationSequence(PREFIX, TOKENS, params, frozenset(range(55)), decode_with_spaces)
    text = tiny.run_sequences(sequence)[0].text
    assert " " in text
    assert text.count("x") >= 4


def test_grammar_gives_the_greedy_valid_text_and_ignores_stop_strings(tiny):
    grammar = 'start: "ABC" /[0-4]{3}/ "DEFG" /[5-9]{12}/ "HI"'
    expected = generate_reference(tiny, [*"ABC", *["01234"] * 3, *"DEFG", *["56789"] * 12, *"HI"])
    complete, unconstrained, truncated, at_limit = tiny.run_sequences(
        build_generation(PREFIX, TOKENS, 40, [7], grammar=grammar, stop=["D"]),
        build_generation(PREFIX, TOKENS, 6),
        build_generation(PREFIX, TOKENS, 8, grammar=grammar),
        build_generation(PREFIX, TOKENS, 24, grammar=grammar),
    )
    assert complete.text == generate_reference(
        tiny, [*"ABC", *["01234"] * 3, *"DEFG", *["5689"] * 12, *"HI"]
    )
    assert (complete.truncated, complete.num_output_tokens) == (False, 24)
    assert unconstrained.text == tiny.generate_text(PROMPT, 6)
    assert (truncated.text, truncated.truncated) == (expected[:8], True)
    assert (at_limit.text, at_limit.truncated) == (expected, False)


def test_forced_tokens_take_no_steps(tiny, monkeypatch):
    grammar = 'start: "ABCDEF" /[0-4]/ "GHIJKLMN" /[5-9]/ "OPQ"'
    sequence, steps = build_generation(PREFIX, TOKENS, 40, grammar=grammar), []
    update = sequence.update_from_output
    monkeypatch.setattr(sequence, "update_from_output", lambda *args: steps.append(update(*args)))
    constant = build_generation(PREFIX, TOKENS, 40, grammar='start: "ABC"')
    assert [len(output.text) for output in tiny.run_sequences(sequence, constant)] == [19, 3]
    assert len(steps) == 2


def test_end_token_is_allowed_only_where_the_grammar_accepts(tiny):
    sequence = build_generation(PREFIX, TOKENS, 40, range(2, 61), grammar="start: /[01]{4,}/")
    (output,) = tiny.run_sequences(sequence)
    assert re.fullmatch("[01]{4,39}", output.text)
    assert not output.truncated


@pytest.mark.parametrize("grammar", ["start: missing", 'start: %json {"type": "bad"}', ""])
def test_invalid_grammar_raises(tiny, grammar):
    with pytest.raises(TappError, match=r"The grammar is invalid: \S+"):
        tiny.engine.add_request(build_generation(PREFIX, TOKENS, 4, grammar=grammar))


def test_character_outside_the_vocabulary_raises(tiny):
    with pytest.raises(TappError, match="tokenizer lacks a required character"):
        tiny.run_sequences(build_generation(PREFIX, TOKENS, 9, grammar='start: /[0-4]/ "{}"'))


def sample_texts(tiny, grammar):
    options = {"grammar": grammar, "temperature": 1.0}
    sequences = [build_generation(PREFIX, TOKENS, 80, seed=seed, **options) for seed in range(6)]
    outputs = tiny.run_sequences(*sequences, build_generation(PREFIX, TOKENS, 80, grammar=grammar))
    assert not any(output.truncated for output in outputs)
    return [output.text for output in outputs]


def test_samples_match_the_grammar_with_real_tokenizers(real_vocabulary):
    texts = sample_texts(real_vocabulary, 'start: " The total is " /[0-9]{1,4}/ ", " /[a-z]{2,9}/')
    assert all(re.fullmatch(r" The total is \d{1,4}, [a-z]{2,9}", text) for text in texts)
    assert len(set(texts)) > 3


@pytest.mark.parametrize("real_vocabulary", ["HuggingFaceTB/SmolLM2-135M"], indirect=True)
def test_samples_match_a_json_schema(real_vocabulary):
    for text in sample_texts(real_vocabulary, f"start: %json {json.dumps(SCHEMA)}"):
        value = json.loads(text)
        assert ([*value], type(value["ok"])) == (["first_name", "ok"], bool)
        assert len(value["first_name"]) <= 6
