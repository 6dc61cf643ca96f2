"""Stop conditions, sampling, cache limits and error isolation."""

import multiprocessing
import threading

import pytest
import torch

from tapp_dspy.engine.engine import Engine
from tapp_dspy.engine.model_loader import load_model
from tapp_dspy.engine.sequence import ScoringSequence
from tapp_dspy.errors import TappError
from tapp_dspy.utils.files import get_cache_directory
from tests.engine.tiny import VOCAB_SIZE, TinyModel, build_generation, get_prompt

PREFIX, TOKENS = ((3, 4, 5, 6), (7, 8)), (9, 10)
PROMPT = [*sum(PREFIX, ()), *TOKENS]


@pytest.fixture
def tiny(tmp_path):
    return TinyModel(tmp_path, "llama", {"token_budget": 400})


def test_stop_conditions_apply_per_sequence(tiny):
    text = tiny.generate_text(PROMPT, 12)
    stop, eos_token = text[4:7], ord(text[2]) - ord("0")  # the stop string spans three tokens
    at_stop, at_eos, at_limit, at_stop_and_limit = tiny.run_sequences(
        build_generation(PREFIX, TOKENS, 12, stop=["never", stop]),
        build_generation(PREFIX, TOKENS, 12, [eos_token]),
        build_generation(PREFIX, TOKENS, 5, stop=[stop]),
        build_generation(PREFIX, TOKENS, 7, stop=[stop]),
    )
    assert (at_stop.text, at_stop.truncated) == (text[:4], False)
    assert (at_eos.text, at_eos.truncated) == (text.partition(text[2])[0], False)
    assert (at_limit.text, at_limit.truncated) == (text[:5], True)
    assert (at_stop_and_limit.text, at_stop_and_limit.truncated) == (text[:4], False)


def test_seeded_sampling_is_independent_of_the_batch(tiny):
    def build_sampled(seed, **options):
        return build_generation(PREFIX, TOKENS, 12, temperature=1.5, seed=seed, **options)

    (unbatched,) = tiny.run_sequences(build_sampled(1))
    other_seed, same_seed, *greedy = tiny.run_sequences(
        build_sampled(2), build_sampled(1), build_sampled(1, top_k=1), build_sampled(1, top_p=0)
    )
    assert same_seed.text == unbatched.text != other_seed.text
    assert {output.text for output in greedy} == {tiny.generate_text(PROMPT, 12)}


def test_weight_packing_is_deferred_and_preserves_outputs(tiny):
    loaded = load_model(tiny.config)
    tiny.engine = Engine(loaded, tiny.config)
    (first,) = tiny.run_sequences(build_generation(PREFIX, TOKENS, 6))
    assert not loaded.model.lm_head.weight.is_mkldnn
    later = tiny.run_sequences(*(build_generation(PREFIX, TOKENS, 6) for _ in range(20)))
    assert loaded.model.lm_head.weight.is_mkldnn
    assert {output.text for output in later} == {first.text}


def test_error_in_one_sequence_does_not_fail_the_batch(tiny):
    valid = [build_generation(PREFIX, TOKENS, 6) for _ in range(2)]
    invalid = [
        build_generation(PREFIX, [VOCAB_SIZE], 6),
        build_generation(((VOCAB_SIZE,),), TOKENS, 6),
    ]
    for sequence in (valid[0], *invalid, valid[1]):
        tiny.engine.add_request(sequence)
    assert [type(sequence.future.exception(60)) for sequence in invalid] == [IndexError] * 2
    assert {sequence.future.result(60).text for sequence in valid} == {
        tiny.generate_text(PROMPT, 6)
    }


def test_non_finite_logits_raise(tiny):
    with torch.no_grad():
        tiny.reference.model.norm.weight.fill_(torch.inf)
    tiny.reference.save_pretrained(tiny.config.name)
    tiny.engine = tiny.create_engine()
    for sequence in build_generation(PREFIX, TOKENS, 6), ScoringSequence(PREFIX, TOKENS, [(3,)]):
        with pytest.raises(TappError, match="overflowed"):
            tiny.run_sequences(sequence)


def test_cancelled_sequence_stops_after_one_step(tiny, monkeypatch):
    sequence, started = build_generation(PREFIX, TOKENS, 300), threading.Event()
    update = sequence.update_from_output

    def update_and_cancel(*args):
        update(*args)
        sequence.future.cancel()
        started.set()

    monkeypatch.setattr(sequence, "update_from_output", update_and_cancel)
    tiny.engine.add_request(sequence)
    started.wait(60)
    tiny.run_sequences(build_generation(PREFIX, TOKENS, 300))  # needs the cancelled one's slots
    assert len(sequence.token_ids) == len(TOKENS) + 1


def test_prefix_cache_evicts_least_recently_used(tiny):
    prefixes = [((n // 10 + 2, n % 10 + 2, *[5] * 48), (7,)) for n in range(100)]
    sequences = [ScoringSequence(prefix, TOKENS, [(3,)]) for prefix in prefixes]
    expected = tiny.score_choice(get_prompt(sequences[-1]), (3,))
    assert tiny.run_sequences(*sequences)[-1].scores[0] == pytest.approx(expected, abs=1e-3)
    outputs = tiny.run_sequences(*(ScoringSequence(prefixes[n], TOKENS, [(3,)]) for n in (99, 90)))
    assert [output.num_cached_tokens for output in outputs] == [51, 0]


def test_disk_cache_is_reused_until_the_weights_change(tiny):
    def score_in_new_engine():
        return tiny.create_engine().add_request(ScoringSequence(PREFIX, TOKENS, [(3,)])).result(60)

    first, second = score_in_new_engine(), score_in_new_engine()
    assert (first.num_cached_tokens, second.num_cached_tokens, second.scores) == (
        0,
        4,
        first.scores,
    )
    with torch.no_grad():
        tiny.reference.model.embed_tokens.weight.neg_()
    tiny.reference.save_pretrained(tiny.config.name)
    expected = tiny.score_choice(PROMPT, (3,))
    assert score_in_new_engine().scores[0] == pytest.approx(expected, abs=1e-3)


def test_disk_cache_is_private(tiny):
    directory = get_cache_directory("prefixes-1")
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o755)
    tiny.run_sequences(ScoringSequence(PREFIX, TOKENS, [(3,)]))
    assert {path.stat().st_mode & 0o777 for path in (directory, *directory.iterdir())} == {
        0o700,
        0o600,
    }


def test_shared_leading_tokens_of_choices_are_computed_once(tiny):
    choices = [(3, 4, 5, 6), (9,), (3, 4, 5, 7), (3, 4), (3, 4, 8, 6)]
    sequence = ScoringSequence(PREFIX, TOKENS, choices)
    expected = [tiny.score_choice(PROMPT, choice) for choice in choices]
    assert tiny.run_sequences(sequence)[0].scores == pytest.approx(expected, abs=1e-3)
    assert sequence.token_ids == [*TOKENS, 3, 4, 5, 8]


def test_choice_without_tokens_raises():
    with pytest.raises(TappError, match="Choice 2 is encoded as no tokens"):
        ScoringSequence(PREFIX, TOKENS, [(3,), ()])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_use_after_fork_raises(tiny):
    def use_engine():
        for function in (
            tiny.create_engine,
            lambda: tiny.run_sequences(build_generation((), TOKENS, 2)),
        ):
            with pytest.raises(TappError, match="forked"):
                function()

    tiny.run_sequences(build_generation((), TOKENS, 2))
    child = multiprocessing.get_context("fork").Process(target=use_engine, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
