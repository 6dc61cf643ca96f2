"""Runs one sequence at a time on transformers' attention and cache, where batching is inexact."""

from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from tapp_dspy.engine.architectures import HYBRID_ARCHITECTURES
from tapp_dspy.engine.logits import LogitsProcessor
from tapp_dspy.engine.model_loader import LoadedModel
from tapp_dspy.engine.sequence import ScoringSequence, Sequence
from tapp_dspy.engine.tokenizer import PrefixSegments, TokenIds

# The keyword arguments that continue a forward pass: the cache and any encoder output.
ModelState = dict[str, Any]
_ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class TransformersRunner:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded, self._model = loaded, loaded.model
        config = loaded.text_config
        # SDPA silently ignores soft-capping.
        requested = "eager" if getattr(config, "attn_logit_softcapping", None) else None
        self._attention_backend = self._model.get_correct_attn_implementation(requested)
        self._get_prefix_state = lru_cache(maxsize=4)(self._compute_prefix_state)
        layers = DynamicCache(config=config).layers
        is_recurrent = any(type(layer) not in _ATTENTION_LAYERS for layer in layers)
        can_extend = not is_recurrent or config.model_type in HYBRID_ARCHITECTURES
        self._can_reuse_cache = can_extend and not loaded.has_dynamic_rope

    def run_sequence(self, sequence: Sequence) -> Iterator[None]:
        """Run `sequence` to completion, yielding between forward passes."""
        state, uncached = self._create_state(sequence.prefix)
        is_scoring = isinstance(sequence, ScoringSequence)
        end = sequence.num_prompt_tokens if is_scoring else len(sequence.token_ids)
        prompt = [*uncached, *sequence.token_ids[:end]]
        _update_sequence(sequence, end, self._forward(prompt, state))
        if isinstance(sequence, ScoringSequence):
            for branch in sequence.trie.list_branches():
                yield
                context, fork = ([], deepcopy(state)) if self._can_reuse_cache else (prompt, {})
                token_ids = [*context, *sequence.trie.nodes[branch[-1]]]
                logits = self._forward(token_ids, fork, len(branch))
                _update_sequence(sequence, end + branch[-1], logits)
        while not sequence.future.done():
            yield
            token_ids = sequence.token_ids[sequence.num_computed_tokens :]
            # A grammar can force several tokens, which not every cache can take at once.
            for chunk in batched(token_ids, len(token_ids) if self._can_reuse_cache else 1):
                logits = self._forward(list(chunk), state)
            _update_sequence(sequence, len(sequence.token_ids), logits)

    def compute_attention(self, prefix: PrefixSegments, token_ids: TokenIds) -> list[float]:
        """Return the last token's attention to each token, averaged over layers and heads."""
        state, uncached = self._create_state(prefix)
        *context, last = *uncached, *token_ids
        if context:
            self._forward(context, state)
        self._loaded.set_attention_backend("eager")
        output = self._model(**self._build_inputs([last]), **state, output_attentions=True)
        layers = output.cross_attentions if "encoder_outputs" in state else output.attentions
        length = max(layer.shape[-1] for layer in layers)  # sliding-window layers are shorter
        padded = [torch.nn.functional.pad(x, (length - x.shape[-1], 0)) for x in layers]
        return list(torch.cat(padded).float().mean((0, 1, 2)).tolist())

    def _create_state(self, prefix: PrefixSegments) -> tuple[ModelState, list[int]]:
        """Return the state for `prefix`, and the tokens of `prefix` that it does not cover."""
        token_ids = [token for segment in prefix for token in segment]
        if self._model.config.is_encoder_decoder:
            self._loaded.set_attention_backend(self._attention_backend)
            input_ids = torch.tensor([token_ids], device=self._model.device)
            return {"encoder_outputs": self._model.get_encoder()(input_ids)}, []
        if self._can_reuse_cache:
            return deepcopy(self._get_prefix_state(prefix)), []
        return {}, token_ids

    def _compute_prefix_state(self, prefix: PrefixSegments) -> ModelState:
        if not prefix:
            return {}
        state = deepcopy(self._get_prefix_state(prefix[:-1]))
        self._forward(list(prefix[-1]), state)
        return state

    def _forward(self, token_ids: list[int], state: ModelState, num_logits: int = 1) -> Tensor:
        """Run `token_ids`, update `state`, and return the last `num_logits` logits."""
        self._loaded.set_attention_backend(self._attention_backend)
        inputs = self._build_inputs(token_ids)
        output = self._model(**inputs, **state, use_cache=True, logits_to_keep=num_logits)
        # The name of the cache depends on the architecture and the version of transformers.
        state |= {name: value for name, value in output.items() if isinstance(value, Cache)}
        logits: Tensor = output.logits[0, -num_logits:]
        return logits

    def _build_inputs(self, token_ids: list[int]) -> dict[str, Tensor]:
        name = "decoder_input_ids" if self._model.config.is_encoder_decoder else "input_ids"
        return {name: torch.tensor([token_ids], device=self._model.device)}


def _update_sequence(sequence: Sequence, end: int, logits: Tensor) -> None:
    processor = LogitsProcessor([(sequence, end)])
    processor.process(logits)
    sequence.update_from_output(end, *processor.get_outputs())
