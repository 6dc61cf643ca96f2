"""The SGLang transport. `logprob_start_len` lets scoring use the prefix cache, unlike `echo`."""

import math
import re
from collections.abc import Sequence

from dspy.lm15 import Usage

from tapp_dspy.backends.remote.transports.openai_format import Body, sum_usage
from tapp_dspy.backends.remote.transports.token_scoring import Tokens, TokenScoringTransport


class SglangTransport(TokenScoringTransport):
    def _build_choice_fields(self, choices: Sequence[str]) -> Body:
        escaped = (re.sub(r"([\\.^$*+?()\[\]{}|])", r"\\\1", choice) for choice in choices)
        return {"regex": "(" + "|".join(escaped).replace("\n", r"\n") + ")"}

    async def _fetch_scores(
        self, prompt: Tokens, sequences: Sequence[Tokens]
    ) -> tuple[list[float], Usage]:
        body = {
            "input_ids": [prompt + sequence for sequence in sequences],
            "sampling_params": {"max_new_tokens": 1, "temperature": 0.0},
            "return_logprob": True,
            "logprob_start_len": len(prompt) - 1,  # the first returned token has no score
        }
        # `/generate` ignores `model`, which selects a LoRA adapter as "base:adapter".
        if adapter := self._options.get("lora_path") or self._deployment.name.partition(":")[2]:
            body["lora_path"] = adapter
        reply = await self._client.post(f"{self._client.root_url}/generate", body)
        scores, usages = [], []
        for sequence, result in zip(sequences, reply["data"], strict=True):
            info = result["meta_info"]
            entries = info["input_token_logprobs"][-len(sequence) :]
            if tuple(token for _, token, _ in entries) != sequence:
                raise ValueError("The server scored other tokens than the choice's.")
            scores.append(math.fsum(logprob for logprob, _, _ in entries))
            counts = info["prompt_tokens"], info["completion_tokens"]
            usages.append(Usage(*counts, cache_read_tokens=info.get("cached_tokens")))
        return scores, sum_usage(usages)
