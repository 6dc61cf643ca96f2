"""In float32, the engine matches plain transformers in any batch."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tapp_dspy.engine.architectures import HYBRID_ARCHITECTURES
from tapp_dspy.engine.sequence import ScoringSequence
from tests.engine.tiny import (
    BATCHED_CASES,
    LONGROPE,
    TinyModel,
    assert_exact,
    build_generation,
    get_prompt,
    sample_tokens,
)

SOFT_CAPPING = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}
FALLBACK_CASES = {
    "soft-capping and sliding window": ("gemma2", SOFT_CAPPING | {"sliding_window": 8}),
    "alibi": ("bloom", {}),
    "recurrent": ("mamba", {}),
    **{name: (name, {}) for name in sorted(HYBRID_ARCHITECTURES)},
}


@pytest.mark.parametrize("case", BATCHED_CASES)
def test_model_runner_is_exact(tmp_path, case, monkeypatch):
    architecture, options = BATCHED_CASES[case]
    tiny = TinyModel(tmp_path, architecture, **options)
    monkeypatch.setattr(tiny.engine.fallback_runner, "run_sequence", None)
    assert_exact(tiny, random.Random(1), [1, 7, 255, 300])


def test_longrope_is_exact_on_both_sides_of_its_threshold(tmp_path):
    options = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 60}
    assert_exact(TinyModel(tmp_path, "phi3", **options), random.Random(1), [2, 70, 9, 90])


@pytest.mark.parametrize("case", FALLBACK_CASES)
def test_fallback_runner_is_exact(tmp_path, case):
    architecture, options = FALLBACK_CASES[case]
    assert_exact(TinyModel(tmp_path, architecture, **options), random.Random(2), [1, 7, 30])


@pytest.fixture(scope="module")
def small_cache_model(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("llama"), "llama", {"token_budget": 80})


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.lists(st.integers(1, 100), min_size=1, max_size=6))
def test_any_batch_is_exact_with_a_small_kv_cache(small_cache_model, seed, lengths):
    assert_exact(small_cache_model, random.Random(seed), lengths)


def test_speculative_decoding_is_exact_and_saves_steps(tmp_path, monkeypatch):
    tiny = TinyModel(
        tmp_path, "gpt2", initializer_range=0.05
    )  # small weights give repetitive output
    sequence, steps = build_generation(((5, 6, 7),), (8, 9), 60), []
    update = sequence.update_from_output
    monkeypatch.setattr(sequence, "update_from_output", lambda *args: steps.append(update(*args)))
    assert tiny.run_sequences(sequence)[0].text == tiny.generate_text(get_prompt(sequence), 60)
    assert len(steps) < 40


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.25), ("int8", 0.6)])
@pytest.mark.parametrize("case", ["granite", "mixtral", "qwen2"])
def test_reduced_precision_is_within_tolerance(tmp_path, case, dtype, tolerance):
    architecture, options = BATCHED_CASES[case]
    tiny, rng = TinyModel(tmp_path, architecture, {"dtype": dtype}, **options), random.Random(3)
    choices = [sample_tokens(rng, 1) for _ in range(8)]
    *prefix, token_ids = (sample_tokens(rng, count) for count in (40, 9, 12))
    sequence = ScoringSequence(tuple(prefix), token_ids, choices)
    expected = [tiny.score_choice(get_prompt(sequence), choice) for choice in choices]
    assert tiny.run_sequences(sequence)[0].scores == pytest.approx(expected, abs=tolerance)
