"""Runs transformers' model code on the packed tokens of many sequences."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tapp_dspy.engine.architectures import ARCHITECTURES, NESTED_ARCHITECTURES
from tapp_dspy.engine.attention import BACKEND_NAME, PADDING_SLOT, AttentionMetadata, SequenceChunk
from tapp_dspy.engine.kernels import PrefixKV
from tapp_dspy.engine.logits import LogitsProcessor
from tapp_dspy.engine.memory import allocate_tensor, copy_to_device
from tapp_dspy.engine.model_loader import LoadedModel
from tapp_dspy.engine.sequence import Sequence

_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def get_max_batched_length(loaded: LoadedModel, *, supports_sliding_window: bool = False) -> int:
    """Return the maximum sequence length at which packed attention matches transformers, or 0."""
    config = loaded.text_config
    is_supported = config.model_type in ARCHITECTURES | NESTED_ARCHITECTURES
    if not is_supported or any(getattr(config, name, None) for name in _UNSUPPORTED):
        return 0
    limits = [None if supports_sliding_window else getattr(config, "sliding_window", None)]
    if loaded.has_dynamic_rope:  # it rescales only beyond the length of pretraining
        limits.append(config.rope_parameters.get("original_max_position_embeddings"))
    return min([loaded.max_model_len, *filter(None, limits)])


def get_slot_shape(loaded: LoadedModel) -> tuple[int, int, int, int]:
    """Return the shape of one token's keys and values: [layers, 2, kv_heads, head_dim]."""
    config = loaded.text_config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, 2, heads, dim


@dataclass(eq=False)
class RunningSequence:
    """A sequence with its prefix, and the KV cache slot of each computed token."""

    sequence: Sequence
    prefix_kv: tuple[PrefixKV, ...]
    slots: list[int] = field(default_factory=list)


# Each scheduled sequence, with the token index at which its chunk ends.
SchedulerOutput = list[tuple[RunningSequence, int]]


class ModelRunner:
    """Owns the KV cache for tokens after the prefix. Unused slots commit no CPU memory."""

    def __init__(self, loaded: LoadedModel, num_slots: int) -> None:
        self._loaded = loaded
        num_layers, *layer_shape = get_slot_shape(loaded)
        shape = (num_layers, 1 + num_slots, *layer_shape)
        self.kv_cache = allocate_tensor(shape, loaded.model.dtype, loaded.model.device)
        self.kv_cache[:, PADDING_SLOT] = 0
        self.num_free_slots = num_slots  # excludes slots reserved for running sequences
        self._free_slots = list(range(num_slots, PADDING_SLOT, -1))
        self._group_size = loaded.text_config.num_attention_heads // self.kv_cache.shape[3]
        self._lm_head = loaded.model.get_output_embeddings()  # unpacked, so it can be indexed
        self._logits_divisor = getattr(loaded.text_config, "logits_scaling", 1)  # Granite

    def allocate(self, sequence: Sequence, prefix_kv: tuple[PrefixKV, ...]) -> RunningSequence:
        self.num_free_slots -= sequence.max_num_tokens
        return RunningSequence(sequence, prefix_kv)

    def free(self, running: RunningSequence) -> None:
        self.num_free_slots += running.sequence.max_num_tokens
        self._free_slots += reversed(running.slots)

    def execute_model(self, scheduled: SchedulerOutput) -> LogitsProcessor:
        """Start one forward pass. The outputs of the result are in the order of `scheduled`."""
        chunks: list[SequenceChunk] = []
        token_ids: list[int] = []
        positions: list[int] = []
        logits_indices: list[int] = []
        for running, end in scheduled:
            sequence, start = running.sequence, running.sequence.num_computed_tokens
            running.slots += [self._free_slots.pop() for _ in range(len(running.slots), end)]
            keys = running.slots[:end], sequence.positions[:end]
            tree = sequence.num_prompt_tokens, sequence.subtree_ends
            chunks.append(SequenceChunk(running.prefix_kv, *keys, end - start, *tree))
            logits_indices += [len(token_ids) + i - start for i in sequence.get_logits_indices(end)]
            token_ids += sequence.token_ids[start:end]
            positions += sequence.positions[start:end]
        hidden = self._forward(chunks, token_ids, positions)
        processor = LogitsProcessor([(running.sequence, end) for running, end in scheduled])
        if logits_indices:
            hidden = hidden[copy_to_device(logits_indices, hidden.device)]
            logits = self._loaded.model.get_output_embeddings()(hidden)
            processor.process(logits, hidden, self._lm_head, self._logits_divisor)
        return processor

    def _forward(self, chunks: list[SequenceChunk], ids: list[int], positions: list[int]) -> Tensor:
        inputs = torch.tensor([[ids], [positions]], device=self.kv_cache.device)
        metadata = AttentionMetadata(chunks, self.kv_cache, self._group_size)
        self._loaded.set_attention_backend(BACKEND_NAME)
        output = self._loaded.decoder(
            input_ids=inputs[0], position_ids=inputs[1], use_cache=False, tapp_metadata=metadata
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden
