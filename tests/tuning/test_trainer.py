"""Trains a tiny random model with a real tokenizer, and runs the result on the engine."""

import json
import os
import subprocess
import sys

import dspy
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tapp_dspy import TAPP, TappError, load_lm
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.engine.model_runner import ARCHITECTURES
from tapp_dspy.tuning.attention import PER_EXAMPLE_ATTENTION
from tapp_dspy.tuning.checkpoints import get_training_clusters
from tapp_dspy.tuning.collator import IGNORE_INDEX, Collator, pack_examples, supports_packing
from tapp_dspy.tuning.config import TrainingConfig
from tapp_dspy.tuning.trainer import Training
from tests.backends.fakes import find_free_port
from tests.engine.tiny import TinyModel

ANSWERS = {"cat": "meow", "dog": "woof woof", "cow": "moo"}
TINY_DIMENSIONS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    text = [f"Definition Input Output: {animal} {sound}" for animal, sound in ANSWERS.items()]
    gpt2 = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer = gpt2.train_new_from_iterator(text, 320)
    tokenizer.save_pretrained(directory / "base")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), intermediate_size=64, tie_word_embeddings=True, **TINY_DIMENSIONS
    )
    config.eos_token_id, config.initializer_range = tokenizer.eos_token_id, 0.1
    transformers.LlamaForCausalLM(config).save_pretrained(directory / "base")
    rows = "".join(f"{animal},{sound}\n" for animal, sound in ANSWERS.items())
    (directory / "sounds.csv").write_text("input,label\n" + rows * 20)
    table = {
        "data": str(directory / "sounds.csv"),
        "instruction": "Say.",
        "cluster": "Classification",
    }
    sizes = {"batch_tokens": 128, "max_input_tokens": 56, "max_target_tokens": 8, "steps": 4}
    return {
        "model": str(directory / "base"),
        "tables": [table],
        "templates": "no-template",
        **sizes,
    }


def train_model(settings, output, on_step=lambda *_: None, overwrite=False, **overrides):
    config = TrainingConfig.from_preset(**settings | overrides)
    return Training(config, output).run(on_step, overwrite=overwrite)


def interrupt_at_step_3(step, loss):
    if step == 3:
        raise KeyboardInterrupt


def assert_same_weights(*directories):
    torch.testing.assert_close(*(load_file(path / "model.safetensors") for path in directories))


def get_answer(directory, text):
    with dspy.context(lm=load_lm(f"local/{directory}")):
        module = TAPP(build_text_signature("Say."), None, template="no-template", max_tokens=8)
        return module(input=text).get_details()


def test_model_learns_answers_and_eos_and_bypasses_stale_cache(settings, tmp_path, tapp):
    output = tmp_path / "model"
    train_model(settings, output, steps=1)
    assert get_answer(output, "dog").text != ANSWERS["dog"]
    with pytest.raises(TappError, match=r"other settings \(learning_rate\)"):
        train_model(settings, output, steps=60, learning_rate=0.01)
    record = train_model(settings, output, steps=60, learning_rate=0.01, overwrite=True)
    assert record.packed and record.losses[-1][1] < record.losses[0][1] / 10
    answers = [get_answer(output, animal) for animal in ANSWERS]
    assert [(a.text, a.truncated) for a in answers] == [(s, False) for s in ANSWERS.values()]
    assert len({(output / name).stat().st_mode for name in record.files}) == 1
    assert (output / "loss.svg").exists() and not (output / "checkpoints").exists()
    table = ["--data", settings["tables"][0]["data"], "--instruction", "Say.", "--instances", 3]
    run = ["--conditions", "no-template", "--model", f"local/{output}", "--out", tmp_path / "run"]
    assert "was tuned on Classification and sounds" in tapp("eval", *table, *run)[2]


def test_interrupted_run_resumes_to_the_same_weights(settings, tmp_path):
    settings = settings | {"checkpoint_steps": 2, "learning_rate": 0.01}
    with pytest.raises(KeyboardInterrupt):
        train_model(settings, tmp_path / "resumed", interrupt_at_step_3)
    with pytest.raises(TappError, match="no finished model"):
        get_answer(tmp_path / "resumed", "dog")
    steps = []
    (table,) = settings["tables"]
    relative_settings = settings | {"tables": [table | {"data": os.path.relpath(table["data"])}]}
    record = train_model(
        relative_settings, tmp_path / "resumed", lambda step, _: steps.append(step)
    )
    assert (steps, record.losses) == ([3, 4], train_model(settings, tmp_path / "reference").losses)
    assert_same_weights(tmp_path / "resumed", tmp_path / "reference")


@pytest.mark.parametrize("method", ["lora", "prompt"])
def test_merged_model_matches_peft_probabilities(method, settings, tmp_path):
    overrides = {"method": method, "soft_tokens": 12, "learning_rate": 0.05}
    training = Training(TrainingConfig.from_preset(**settings | overrides), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    prompt = torch.tensor([tokenizer.encode("cat\nOutput:")])
    choices = [tokenizer.convert_tokens_to_ids(f"Ġ{word}") for word in ("meow", "moo")]
    probabilities = []

    @torch.no_grad()
    def record_probabilities(step, loss):
        forward = type(training.model).forward  # bypasses the Trainer's autocast
        probabilities.append(
            forward(training.model, input_ids=prompt).logits[0, -1, choices].softmax(0)
        )

    training.run(record_probabilities)
    assert abs(probabilities[-1][0] - probabilities[0][0]) > 1e-3
    module = TAPP(
        build_text_signature("Say.", ["meow", "moo"]), None, template="no-template", calibrate=False
    )
    lm = load_lm(f"local/{tmp_path}", dtype="float32")
    answer = module(input="cat", lm=lm).get_details()
    assert answer.probabilities["meow"] == pytest.approx(probabilities[-1][0].item(), abs=1e-4)
    cached_tokens = module(input="dog", lm=lm).get_details().usage.cache_read_tokens
    assert cached_tokens == (12 if method == "prompt" else 0)


def test_packed_and_padded_loss_cover_only_targets(settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(settings["model"])
    pairs = [([5, 6, 7], [8, 0]), ([9], [10, 11, 0]), ([12, 13, 14, 15], [0])]
    rows = [{"input_ids": a + b, "labels": [IGNORE_INDEX] * len(a) + b} for a, b in pairs]
    target_losses = [
        -model(torch.tensor([a + b])).logits[0, len(a) - 1 + n].log_softmax(0)[token]
        for a, b in pairs
        for n, token in enumerate(b)
    ]
    for batch in (rows, list(pack_examples(iter(rows), 10))):
        loss = model(**Collator(targets_only=True)(batch), use_cache=False).loss
        torch.testing.assert_close(loss, torch.stack(target_losses).mean())


@pytest.mark.parametrize("architecture", sorted(ARCHITECTURES))
def test_per_example_attention_matches_transformers_gradients(architecture, tmp_path):
    model = TinyModel(tmp_path, architecture).reference
    texts = [[5, 6, 7, 8, 9], [10, 11], [12, 13, 14]]
    rows = [{"input_ids": text, "labels": [IGNORE_INDEX, *text[1:]]} for text in texts]

    def compute_gradients(batch):
        return torch.autograd.grad(model(**batch, use_cache=False).loss, [*model.parameters()])

    expected = compute_gradients(padded := Collator(targets_only=False)(rows))
    model.set_attn_implementation(PER_EXAMPLE_ATTENTION)
    for batch in (
        padded,
        Collator(targets_only=False, with_lengths=True)([*pack_examples(iter(rows), 10)]),
    ):
        torch.testing.assert_close(compute_gradients(batch), expected, atol=1e-4, rtol=1e-3)


def test_supports_packing_rejects_model_that_ignores_position_ids():
    config = transformers.BloomConfig(vocab_size=16, initializer_range=0.1, **TINY_DIMENSIONS)
    assert not supports_packing(transformers.BloomForCausalLM(config).eval())


@given(st.lists(st.integers(1, 12)))
def test_packing_preserves_each_example(sizes):
    rows = [{"input_ids": [n] * size, "labels": [n] * size} for n, size in enumerate(sizes)]
    packed = list(pack_examples(iter(rows), 12))
    assert all(len(row["input_ids"]) <= 12 for row in packed)
    tokens = [
        pair for row in packed for pair in zip(row["input_ids"], row["position_ids"], strict=True)
    ]
    assert sorted(tokens) == [
        (n, position) for n, size in enumerate(sizes) for position in range(size)
    ]


def test_encoder_decoder_loss_decreases(settings, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    tokenizer.save_pretrained(tmp_path / "t5")
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=1, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "t5")
    overrides = {"model": str(tmp_path / "t5"), "steps": 20, "learning_rate": 0.02}
    record = train_model(settings, tmp_path / "out", **overrides)
    assert not record.packed and record.losses[-1][1] < record.losses[0][1] / 2


def test_foreign_files_and_base_model_are_never_overwritten(settings, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(TappError, match=r"notes\.txt is not from a tuning run"):
        train_model(settings, tmp_path, overwrite=True)
    with pytest.raises(TappError, match="is the base model"):
        train_model(settings, settings["model"], overwrite=True)


def test_two_processes_match_single_process_losses(settings, tmp_path):
    (table,) = settings["tables"]
    keys = [f"{key} = {json.dumps(value)}" for key, value in settings.items() if key != "tables"]
    keys += ["[[tables]]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    (tmp_path / "tune.toml").write_text("\n".join(keys))
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-port={find_free_port()}",
    ]
    tune = ["-m", "tapp_dspy", "tune", "--experiment", "tune.toml", "--out", "two"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launch, "--master-addr=127.0.0.1", *tune]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
    distributed = json.loads((tmp_path / "two" / "tuning.json").read_text())["losses"]
    single = train_model(settings, tmp_path / "one").losses
    assert [loss for _, loss in distributed] == pytest.approx(
        [loss for _, loss in single], abs=0.02
    )


@pytest.mark.parametrize("method", ["full", "lora", "prompt"])
def test_raising_steps_continues_a_finished_run(method, settings, tmp_path):
    # Two steps' tokens hold the whole table, so the rows do not depend on `steps`.
    (tmp_path / "cat.csv").write_text("input,label\ncat,meow\n")
    table = settings["tables"][0] | {"data": str(tmp_path / "cat.csv")}
    settings = settings | {"tables": [table], "method": method, "soft_tokens": 4}
    settings |= {"learning_rate": 0.01, "batch_tokens": 256}
    train_model(settings, tmp_path / "continued", steps=2)
    steps = []
    record = train_model(settings, tmp_path / "continued", lambda step, _: steps.append(step))
    assert (steps, record.losses) == ([3, 4], train_model(settings, tmp_path / "reference").losses)
    assert_same_weights(tmp_path / "continued", tmp_path / "reference")
    assert not [*(tmp_path / "continued").glob("*/model.safetensors")]


def test_raising_steps_continues_an_interrupted_run_only_on_the_same_data(settings, tmp_path):
    settings, output = settings | {"checkpoint_steps": 2}, tmp_path / "model"
    with pytest.raises(KeyboardInterrupt):
        train_model(settings, output, interrupt_at_step_3)
    (tmp_path / "other.csv").write_text("input,label\ncat,purr\n")
    other_tables = [settings["tables"][0] | {"data": str(tmp_path / "other.csv")}]
    with pytest.raises(TappError, match=r"other settings \(tables\)"):
        train_model(settings, output, steps=6, tables=other_tables)
    with pytest.raises(TappError, match=r"other settings \(steps\)"):
        train_model(settings, output, steps=3)
    steps = []
    train_model(settings, output, lambda step, _: steps.append(step), steps=6)
    assert steps == [3, 4, 5, 6]


def test_default_steps_are_lowered_for_a_small_table(settings, tmp_path):
    def get_steps(**overrides):
        defaults = {name: value for name, value in settings.items() if name != "steps"}
        training = Training(TrainingConfig.from_preset(**defaults | overrides), tmp_path)
        return training.record.settings.steps, training.build_trainer(print).args.max_steps

    assert get_steps() == (300, 300)
    assert get_steps(steps=30_000) == (30_000, 30_000)


def test_saved_model_has_no_chat_template_and_inherits_table_names(settings, tmp_path):
    base = tmp_path / "instruct"
    train_model(settings, base, steps=1)
    (base / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert transformers.AutoTokenizer.from_pretrained(base).chat_template
    (tmp_path / "other.csv").write_text("input,label\ncat,purr\n")
    tables = [settings["tables"][0] | {"data": str(tmp_path / "other.csv")}]
    train_model(settings, tmp_path / "tuned", steps=1, model=str(base), tables=tables)
    assert not transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned").chat_template
    sources = get_training_clusters(f"local/{tmp_path / 'tuned'}@revision")
    assert sources == ["Classification", "sounds", "other"]


def save_architecture(architecture, settings, directory):
    """Save a tiny model of `architecture` with the tokenizer of `settings`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    tokenizer.save_pretrained(directory)
    options = {"vocab_size": len(tokenizer), "intermediate_size": 48, "num_key_value_heads": 1}
    options |= TINY_DIMENSIONS | {"initializer_range": 0.1}
    if architecture.startswith("gemma4"):
        options |= {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 8}
        options |= {"head_dim": 16, "global_head_dim": 16}
    options = {"text_config": options} if architecture == "gemma4" else options
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return settings | {"model": str(directory)}


@pytest.mark.parametrize("architecture", ["gemma4", "gemma4_text"])
def test_soft_prompt_on_per_layer_embeddings_survives_merging(architecture, settings, tmp_path):
    settings = save_architecture(architecture, settings, tmp_path / "base")
    config = TrainingConfig.from_preset(**settings, method="prompt", soft_tokens=5)
    training = Training(config, tmp_path / "tuned")
    input_ids = torch.tensor([[20, 21, 22]])
    logits = []

    @torch.no_grad()
    def record_logits(step, loss):
        forward = type(training.model).forward  # bypasses the Trainer's autocast
        logits.append(forward(training.model, input_ids=input_ids).logits[0, -1])

    training.run(record_logits)
    soft_ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned").encode("")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    actual = merged(torch.tensor([[*soft_ids, 20, 21, 22]])).logits[0, -1, : -len(soft_ids)]
    assert len(soft_ids) == 5 and not torch.allclose(logits[0], logits[-1])
    torch.testing.assert_close(actual, logits[-1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["gpt_neox", "mixtral"])
def test_resume_restores_weights_that_are_saved_under_other_names(architecture, settings, tmp_path):
    settings = save_architecture(architecture, settings, tmp_path / "base")
    settings |= {"checkpoint_steps": 2, "learning_rate": 0.01}
    with pytest.raises(KeyboardInterrupt):
        train_model(settings, tmp_path / "resumed", interrupt_at_step_3)
    for name in ("resumed", "reference"):
        train_model(settings, tmp_path / name)
    assert_same_weights(tmp_path / "resumed", tmp_path / "reference")
