import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from tapp_dspy.engine.tokenizer import PrefixTokenizer

WORDS = ["\n", "\n\n", " ", "   ", "Input:", "the", "re", "é", "日本", "🙂", "1", "'s", "=", "aa"]
texts = st.lists(st.sampled_from(WORDS), max_size=80).map("".join)


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M", "google/flan-t5-small"])
def tokenizers(request):
    reference = AutoTokenizer.from_pretrained(request.param).backend_tokenizer
    return reference, PrefixTokenizer(reference, templated=False)


@pytest.fixture(scope="module")
def bos_tokenizer():
    reference = AutoTokenizer.from_pretrained("openai-community/gpt2").backend_tokenizer
    reference = Tokenizer.from_str(reference.to_str())
    bos = ("<|endoftext|>", 50256)
    reference.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    return reference


@given(texts, texts, texts)
def test_split_preserves_the_tokens_of_the_text(tokenizers, prefix, task, row):
    reference, tokenizer = tokenizers
    text = prefix + task + row + "Output:"
    segments, rest = tokenizer.split(text, [len(prefix), len(prefix + task)])
    assert [*sum(segments, ()), *rest] == reference.encode(text, add_special_tokens=False).ids
    assert rest
    assert all(segments)


def test_token_across_a_segment_boundary_is_not_shared(bos_tokenizer):
    tokenizer = PrefixTokenizer(bos_tokenizer, templated=False)
    (shared,), rest = tokenizer.split("Say the" + "refore", [7])
    assert (tokenizer.decode(shared), tokenizer.decode(rest)) == ("Say", " therefore")


@pytest.mark.parametrize("templated", [False, True])
def test_bos_token_occurs_exactly_once(bos_tokenizer, templated):
    text = "<|endoftext|>" + "word " * 40
    segments, rest = PrefixTokenizer(bos_tokenizer, templated=templated).split(text, [100])
    assert [index for index, token in enumerate(sum(segments, ()) + rest) if token == 50256] == [0]
