"""Tiny random models, with reference outputs from plain transformers."""

from copy import deepcopy

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from tapp_dspy.engine.architectures import ARCHITECTURES
from tapp_dspy.engine.config import EngineConfig
from tapp_dspy.engine.engine import Engine
from tapp_dspy.engine.generation import GenerationSequence
from tapp_dspy.engine.model_loader import load_model
from tapp_dspy.engine.sampler import SamplingParams
from tapp_dspy.engine.sequence import ScoringSequence

VOCAB_SIZE = 61
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_COMMON = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 1024}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{name}_head_dim": 8 for name in ("key", "value")},
    **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
}
_QWEN_HYBRID = _LINEAR_ATTENTION | {"head_dim": 32}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_UNGATED_OPTIONS = {
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.3},
    "bloom": {},
    "mamba": {},
}
_GATED_OPTIONS = {
    **{name: {"head_dim": 16} for name in ("gemma", "gemma2", "gemma3_text", "glm4", "qwen3")},
    **{name: {"head_dim": 8} for name in ("ministral", "ministral3")},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2},
    "granitemoe": {"logits_scaling": 3.0, "num_local_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "glm4_moe": _EXPERTS | {"n_routed_experts": 4},
    "qwen3_vl_text": {"head_dim": 16, "rope_parameters": _MROPE},
    "granitemoehybrid": {
        **{"layer_types": ["mamba", "attention"], "num_local_experts": 4},
        **{"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
        "shared_intermediate_size": 16,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm3": {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": {
        **{"layers_block_type": ["mamba", "attention"], "head_dim": 8, "chunk_size": 16},
        **{"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 1},
    },
    "olmo_hybrid": _LINEAR_ATTENTION,
    "qwen3_5_text": _QWEN_HYBRID,
    "qwen3_5_moe_text": _QWEN_HYBRID | _QWEN_EXPERTS,
    "qwen3_next": _QWEN_HYBRID | _QWEN_EXPERTS,
    "qwen4_text": _QWEN_HYBRID | {"indexer_budget": 16, "indexer_head_dim": 32, "hc_lowrank": 8},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
_VISION |= {"num_attention_heads": 1, "num_heads": 1, "out_hidden_size": 32, "patch_size": 14}
# The text architecture of each multimodal one.
MULTIMODAL = {"gemma3": "gemma3_text", "mistral3": "mistral", "qwen3_vl": "qwen3_vl_text"}

_SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [9.0] * 4}
# The architecture and options of each model that is batched. Where it can, attention slides.
BATCHED_CASES = {
    **{name: (name, {}) for name in sorted(ARCHITECTURES)},
    **{name: (name, {}) for name in MULTIMODAL},
    **{n: (n, _SLIDING) for n in ("exaone4", "gemma3", "gemma3_text", "ministral", "olmo3")},
    **{n: (n, _SLIDING | {"use_sliding_window": True}) for n in ("qwen2", "qwen3", "smollm3")},
    **{n: (n, {"sliding_window": 40}) for n in ("ministral3", "mistral", "mixtral", "phi3")},
    "qwen3_moe": ("qwen3_moe", {"sliding_window": 25, "use_sliding_window": True}),
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 700}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
}


def build_config(architecture, **options):
    if architecture in MULTIMODAL:
        text_config = build_config(MULTIMODAL[architecture], **options).to_dict()
        return AutoConfig.for_model(
            architecture, text_config=text_config, vision_config={**_VISION}
        )
    defaults = _UNGATED_OPTIONS.get(architecture, _GATED | _GATED_OPTIONS.get(architecture, {}))
    options = _SIZES | _COMMON | {"initializer_range": 0.3} | defaults | options
    return AutoConfig.for_model(architecture, **deepcopy(options))


class TinyModel:
    """A model saved to `directory`, loaded once by the engine and once as the reference."""

    def __init__(self, directory, architecture, engine_options=(), tokenizer=None, **options):
        config = build_config(architecture, **options)
        assert config.get_text_config().num_hidden_layers == 2, "a nested config ignored the sizes"
        loader = AutoModelForImageTextToText if architecture in MULTIMODAL else AutoModelForCausalLM
        torch.manual_seed(0)
        self.reference = loader.from_config(config, attn_implementation="eager")
        self.reference.eval().save_pretrained(directory)
        (tokenizer or _build_tokenizer()).save_pretrained(directory)
        engine_options = {"dtype": "float32", "device": "cpu", **dict(engine_options)}
        self.config = EngineConfig(name=str(directory), **engine_options)
        self.engine = self.create_engine()

    def create_engine(self):
        return Engine(load_model(self.config), self.config)

    def run_sequences(self, *sequences):
        return [future.result(60) for future in [*map(self.engine.add_request, sequences)]]

    @torch.no_grad()
    def score_choice(self, prompt, choice):
        logits = self.reference(torch.tensor([[*prompt, *choice]])).logits[0, len(prompt) - 1 :]
        return logits.log_softmax(-1)[range(len(choice)), choice].sum().item()

    def generate_text(self, prompt, max_tokens):
        ids = torch.tensor([prompt])
        output = self.reference.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
        )
        return decode_tokens(output[0, len(prompt) :].tolist())


def decode_tokens(token_ids):
    """Return one character per token."""
    return "".join(chr(ord("0") + token) for token in token_ids)


def build_generation(prefix, token_ids, max_tokens, eos_token_ids=(), **options):
    params = SamplingParams(max_tokens, **options)
    return GenerationSequence(prefix, token_ids, params, frozenset(eos_token_ids), decode_tokens)


def get_prompt(sequence):
    return [*sum(sequence.prefix, ()), *sequence.token_ids[: sequence.num_prompt_tokens]]


def _build_tokenizer():
    vocab = {decode_tokens([token]): token for token in range(VOCAB_SIZE)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def sample_tokens(rng, count):
    return tuple(rng.randrange(2, VOCAB_SIZE) for _ in range(count))


def assert_exact(tiny, rng, lengths):
    """Compare a mixed batch, with inputs of `lengths`, with the reference outputs."""
    demos, other_demos, task, other_task = (sample_tokens(rng, count) for count in (21, 17, 6, 9))
    prefixes = [(demos, task), (demos, other_task), (other_demos, task), (task,), ()]
    start, *endings, unrelated = (sample_tokens(rng, count) for count in (1, 0, 2, 1, 3))
    choices = [*(start + ending for ending in endings), unrelated]
    choices += [choices[1] + sample_tokens(rng, 2), choices[2] + sample_tokens(rng, 2)]
    sequences = []
    for length in lengths:
        prompts = [(rng.choice(prefixes), sample_tokens(rng, length)) for _ in range(2)]
        sequences.append(build_generation(*prompts[0], rng.randint(1, 12)))
        sequences.append(ScoringSequence(*prompts[1], choices))
    rng.shuffle(sequences)
    for sequence, output in zip(sequences, tiny.run_sequences(*sequences), strict=True):
        prompt = get_prompt(sequence)
        if isinstance(sequence, ScoringSequence):
            expected = [tiny.score_choice(prompt, choice) for choice in choices]
            assert output.scores == pytest.approx(expected, abs=1e-3)
        else:
            max_tokens = sequence.max_num_tokens - sequence.num_prompt_tokens
            assert output.text == tiny.generate_text(prompt, max_tokens)
