"""LoRA and prompt tuning through PEFT, and merging the result into a plain model."""

from typing import Any

import torch
from peft import LoraConfig, PeftModelForCausalLM, PromptTuningConfig, get_peft_model
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from torch.nn.functional import pad
from transformers import PreTrainedTokenizerFast

from tapp_dspy.engine.tokenizer import PrefixTokenizer
from tapp_dspy.errors import TappError
from tapp_dspy.prefix.layout import BLANK_LINE
from tapp_dspy.prefix.prefix import Prefix
from tapp_dspy.tuning.collator import IGNORE_INDEX
from tapp_dspy.tuning.config import TrainingConfig


class SoftPromptModel(PeftModelForCausalLM):
    """Prepends `prefix_ids` to each row, and replaces their embeddings with the soft prompt.

    PEFT's own `forward` passes no token ids, which Gemma 4's per-layer embeddings need.
    """

    def __init__(self, model: Any, prefix_ids: list[int]) -> None:
        config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=len(prefix_ids))
        super().__init__(model, config)
        self.prefix_ids = prefix_ids
        self.soft_prompt.data.copy_(model.get_input_embeddings()(torch.tensor(prefix_ids)))

    @property
    def soft_prompt(self) -> Any:
        return self.prompt_encoder["default"].embedding.weight

    def forward(self, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        batch_size, length = len(input_ids), len(self.prefix_ids)
        input_ids = torch.cat([input_ids.new_tensor([self.prefix_ids] * batch_size), input_ids], 1)
        for name, value in (("attention_mask", 1), ("labels", IGNORE_INDEX)):
            if name in kwargs:
                kwargs[name] = pad(kwargs[name], (length, 0), value=value)

        def replace_prefix(module: Any, args: Any, embeddings: torch.Tensor) -> torch.Tensor:
            return torch.cat([self.get_prompt(batch_size), embeddings[:, length:]], 1)

        with self.get_input_embeddings().register_forward_hook(replace_prefix):
            return self.base_model(input_ids=input_ids, **kwargs)


def apply_peft(model: Any, tokenizer: Any, config: TrainingConfig) -> Any:
    """Return `model`, wrapped so that only the weights of `config.method` are trainable."""
    seq2seq = model.config.is_encoder_decoder
    if config.method == "full":
        return model
    if config.method == "lora":
        lora_config = LoraConfig(
            task_type="SEQ_2_SEQ_LM" if seq2seq else "CAUSAL_LM",
            r=config.lora_rank,
            lora_alpha=2 * config.lora_rank,
            target_modules="all-linear",
        )
        return get_peft_model(model, lora_config)
    if seq2seq:
        raise TappError("Prompt tuning needs a decoder-only model.")
    return SoftPromptModel(model, _encode_prefix(tokenizer, config))


def merge_adapter(model: Any, tokenizer: Any, config: TrainingConfig) -> tuple[Any, Any]:
    """Return `model` and `tokenizer` without PEFT, so that the engine's fast path runs them."""
    if config.method == "full":
        return model, tokenizer
    if config.method == "lora":
        return model.merge_and_unload(), tokenizer
    base_model = model.get_base_model()
    soft_token_ids = _add_tokens(base_model, model.soft_prompt)
    if getattr(base_model.config.get_text_config(), "hidden_size_per_layer_input", 0):
        weight = base_model.get_per_layer_input_embeddings().weight.data
        weight[soft_token_ids] = weight[model.prefix_ids]
    return base_model, _build_tokenizer(soft_token_ids, tokenizer)


def _encode_prefix(tokenizer: Any, config: TrainingConfig) -> list[int]:
    """Return the ids of the prefix's last `config.soft_tokens` tokens, or of all."""
    prefix = Prefix.load(config.prefix) if config.prefix else Prefix.default()
    text = "".join(demo.text + BLANK_LINE for demo in prefix.demos)
    tokens: list[int] = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    count = config.soft_tokens or len(tokens)
    if not 0 < count <= len(tokens):
        raise TappError(f"soft_tokens must be from 1 to the prefix's {len(tokens)}, got {count}.")
    return tokens[-count:]


@torch.no_grad()
def _add_tokens(model: Any, vectors: Any) -> list[int]:
    """Add a token per row of `vectors`. Each has the mean logit, so it is never the argmax."""
    head, size = model.get_output_embeddings(), model.get_input_embeddings().num_embeddings
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    head.weight = torch.nn.Parameter(head.weight.clone())
    model.resize_token_embeddings(size + len(vectors), mean_resizing=False)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    scale = getattr(embedding, "embed_scale", 1)  # Gemma scales its embeddings on lookup
    embedding.weight[size:] = vectors / scale
    for weights in head.parameters():
        weights[size:] = weights[:size].mean(0)
    return [*range(size, size + len(vectors))]


def _build_tokenizer(soft_token_ids: list[int], tokenizer: Any) -> Any:
    """Return a copy of `tokenizer` that prepends `soft_token_ids`, which no text encodes to."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    ids = [*soft_token_ids, *PrefixTokenizer(backend, templated=False).encode("")]
    backend.post_processor = TemplateProcessing(
        single="soft $A",
        special_tokens=[{"id": "soft", "ids": ids, "tokens": ["<soft>"] * len(ids)}],
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokenizer.eos_token)
