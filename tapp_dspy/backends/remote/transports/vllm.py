"""The vLLM transport. It scores with `logprob_token_ids`, since `echo` skips the prefix cache."""

import math
from collections.abc import Sequence
from itertools import batched

from dspy.lm15 import Usage

from tapp_dspy.backends.remote.transports.openai_format import Body, parse_usage, sum_usage
from tapp_dspy.backends.remote.transports.token_scoring import Tokens, TokenScoringTransport

_MAX_LOGPROB_TOKEN_IDS = 128


class VllmTransport(TokenScoringTransport):
    def _build_choice_fields(self, choices: Sequence[str]) -> Body:
        return {"structured_outputs": {"choice": [*choices]}}

    async def _fetch_scores(
        self, prompt: Tokens, sequences: Sequence[Tokens]
    ) -> tuple[list[float], Usage]:
        """Send one batch, with a prompt for each distinct start of `sequences`."""
        steps = [[(tokens[:i], token) for i, token in enumerate(tokens)] for tokens in sequences]
        distinct_steps = sorted({step for sequence_steps in steps for step in sequence_steps})
        logprobs: dict[tuple[Tokens, int], float] = {}
        usages = []
        for batch in batched(distinct_steps, _MAX_LOGPROB_TOKEN_IDS):
            starts = sorted({start for start, _ in batch})
            body = {
                "prompt": [prompt + start for start in starts],
                "logprob_token_ids": sorted({token for _, token in batch}),
                "return_tokens_as_token_ids": True,
                "logprobs": 1,
                "max_tokens": 1,
                "temperature": 0.0,
            }
            reply = await self._post_json(f"{self._client.address}/completions", body)
            top = {starts[c["index"]]: c["logprobs"]["top_logprobs"][0] for c in reply["choices"]}
            logprobs |= {(start, token): top[start][f"token_id:{token}"] for start, token in batch}
            usages.append(parse_usage(reply))
        scores = [math.fsum(logprobs[step] for step in sequence_steps) for sequence_steps in steps]
        return scores, sum_usage(usages)
