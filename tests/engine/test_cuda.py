"""On CUDA, the engine matches plain transformers on the CPU. These tests need a GPU."""

import random

import pytest
import torch

from tapp_dspy.engine.sequence import ScoringSequence
from tests.engine.tiny import (
    BATCHED_CASES,
    TinyModel,
    assert_exact,
    build_generation,
    get_prompt,
    sample_tokens,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CUDA = {"device": "cuda", "token_budget": 8192}


@pytest.mark.parametrize("case", BATCHED_CASES)
def test_model_runner_is_exact(tmp_path, case, monkeypatch):
    architecture, options = BATCHED_CASES[case]
    tiny = TinyModel(tmp_path, architecture, CUDA, **options)
    monkeypatch.setattr(tiny.engine.fallback_runner, "run_sequence", None)
    assert_exact(tiny, random.Random(0), [1, 7, 30, 600])


def test_large_batch_is_exact(tmp_path):
    rng = random.Random(0)
    assert_exact(TinyModel(tmp_path, "llama", CUDA), rng, [rng.randint(1, 20) for _ in range(200)])


def test_small_caches_evict_and_stay_exact(tmp_path):
    tiny = TinyModel(tmp_path, "llama", CUDA | {"token_budget": 80})
    for seed in range(8):  # the longest inputs use the fallback runner
        assert_exact(tiny, random.Random(seed), [1, 9, 30, 60, 100])


def test_trie_across_chunks_is_exact(tmp_path):
    tiny, rng = TinyModel(tmp_path, "llama", CUDA), random.Random(0)
    choices = [sample_tokens(rng, rng.randint(1, 12)) for _ in range(600)]
    sequence = ScoringSequence((sample_tokens(rng, 100),), sample_tokens(rng, 5), choices)
    expected = [tiny.score_choice(get_prompt(sequence), choice) for choice in choices]
    assert tiny.run_sequences(sequence)[0].scores == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "num_heads"),
    [("bfloat16", 64, 2), ("bfloat16", 128, 14), ("float16", 80, 8), ("bfloat16", 256, 4)],
)
def test_half_precision_is_within_tolerance(tmp_path, dtype, head_dim, num_heads):
    sizes = {"head_dim": head_dim, "num_attention_heads": num_heads, "hidden_size": 112}
    tiny = TinyModel(tmp_path, "qwen2", CUDA | {"dtype": dtype}, initializer_range=0.1, **sizes)
    rng = random.Random(0)
    prefix, choices = (sample_tokens(rng, 200), sample_tokens(rng, 9)), [(3,), (4,), (5, 6)]
    for length in 3, 500:
        sequences = [ScoringSequence(prefix, sample_tokens(rng, length), choices) for _ in range(8)]
        for sequence, output in zip(sequences, tiny.run_sequences(*sequences), strict=True):
            expected = [tiny.score_choice(get_prompt(sequence), choice) for choice in choices]
            assert output.scores == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize(
    "options", [{"top_k": 9, "top_p": 0.9}, {"min_tokens": 12}, {"grammar": "start: /[1-9]{12}/"}]
)
def test_sampling_and_constraints_match_the_cpu(tmp_path, options):
    if "grammar" in options:
        pytest.importorskip("llguidance")

    def generate_texts(engine_options):
        sequences = [
            build_generation(((3, 4),), (5, 6 + n), 16, [20], temperature=n % 2, seed=n, **options)
            for n in range(8)
        ]
        tiny = TinyModel(tmp_path, "llama", engine_options)
        return [output.text for output in tiny.run_sequences(*sequences)]

    assert generate_texts(CUDA) == generate_texts({})
