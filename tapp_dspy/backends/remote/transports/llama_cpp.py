"""The llama.cpp transport. The server scores no prompt tokens, so a grammar forces each choice."""

import json
import math
from collections.abc import Sequence

from dspy.lm15 import Request, Response, Usage

from tapp_dspy.backends.remote.transports.openai_format import (
    Body,
    get_hints,
    parse_usage,
    sum_usage,
)
from tapp_dspy.backends.remote.transports.token_scoring import (
    Messages,
    Tokens,
    TokenScoringTransport,
)
from tapp_dspy.utils.json_schema import Schema

# A choice whose last token is among this many alternatives needs no request of its own.
_TOP_LOGPROBS = 100
# Each choice may take a request, so more choices are scored exactly only with choices="score".
MAX_SCORED_CHOICES = 20


class LlamaCppTransport(TokenScoringTransport):
    async def _post_json(self, url: str, body: Body) -> Body:
        return await super()._post_json(url, {"cache_prompt": True, **body})

    def _build_schema_fields(self, schema: Schema) -> Body:
        is_chat = self._deployment.chat
        return super()._build_schema_fields(schema) if is_chat else {"json_schema": schema}

    def _build_choice_fields(self, choices: Sequence[str]) -> Body:
        literals = (json.dumps(choice, ensure_ascii=False) for choice in choices)
        return {"grammar": "root ::= " + " | ".join(literals)}

    async def _tokenize(self, text: str, *, is_prompt: bool = False) -> Tokens:
        special_tokens = {"add_special": is_prompt, "parse_special": is_prompt}
        return await self._post_tokenize({"content": text, **special_tokens})

    async def _tokenize_chat(self, messages: Messages) -> Tokens:
        body = self._base_fields | {"messages": messages} | self._build_template_fields()
        reply = await self._client.query(f"{self._client.root_url}/apply-template", body)
        return await self._tokenize(reply["prompt"], is_prompt=True)

    async def _score_exactly(self, request: Request) -> Response | None:
        if len(get_hints(request).choices) > MAX_SCORED_CHOICES and not self._deployment.choices:
            return None
        return await super()._score_exactly(request)

    async def _fetch_scores(
        self, prompt: Tokens, sequences: Sequence[Tokens]
    ) -> tuple[list[float], Usage]:
        scores: dict[Tokens, float] = {}
        usages = []
        for sequence in sorted(sequences, key=len, reverse=True):
            if sequence not in scores:
                url = f"{self._client.address}/completions"
                reply = await self._post_json(url, self._build_forcing_body(prompt, sequence))
                scores |= _read_scores(reply["choices"][0]["logprobs"]["content"])
                usages.append(parse_usage(reply))
        return [scores[sequence] for sequence in sequences], sum_usage(usages)

    def _build_forcing_body(self, prompt: Tokens, sequence: Tokens) -> Body:
        # An end token in a grammar aborts the server, so a bias selects it once the grammar ends.
        forced = (f"<[{token}]>" for token in sequence if token not in self._end_of_turn)
        return {
            "prompt": prompt,
            "grammar": "root ::= " + " ".join(forced),
            "logit_bias": [[token, 100] for token in self._end_of_turn],
            "max_tokens": len(sequence),
            "logprobs": _TOP_LOGPROBS,
            "temperature": 0.0,
            "stop": [],
        }


def _read_scores(positions: Sequence[Body]) -> dict[Tokens, float]:
    """Return the log-probability of each start of the output, with each alternative last token."""
    scores = {}
    for index, position in enumerate(positions):
        start = tuple(earlier["id"] for earlier in positions[:index])
        logprob = math.fsum(earlier["logprob"] for earlier in positions[:index])
        for token in (*position["top_logprobs"], position):
            scores[*start, token["id"]] = logprob + token["logprob"]
    return scores
