"""Exact scores, from the prefix cache, on servers that expose their tokenizer."""

import asyncio
import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from cachetools import LRUCache
from dspy.lm15 import Request, Response, Usage
from dspy.utils.exceptions import ContextWindowExceededError, LMInvalidRequestError, LMServerError

from tapp_dspy.backends.base import build_response
from tapp_dspy.backends.config.deployment import Deployment
from tapp_dspy.backends.remote.http_client import HttpClient
from tapp_dspy.backends.remote.transports.openai_compatible import OpenAICompatibleTransport
from tapp_dspy.backends.remote.transports.openai_format import Body, build_body, get_hints

type Tokens = tuple[int, ...]
type Messages = Sequence[dict[str, str]]

# A missing endpoint, a rejected field, or a response without the requested fields.
_UNSUPPORTED_ERRORS = (LMInvalidRequestError, LookupError, TypeError, ValueError)
_PROBE_TOKENS = 16


class TokenScoringTransport(OpenAICompatibleTransport):
    requires_object_root = False

    def __init__(self, deployment: Deployment, client: HttpClient, window: int | None) -> None:
        super().__init__(deployment, client, window)
        self.can_constrain = deployment.choices != "text"
        # Whether the first attempt to score each tuple of choices succeeded.
        self._can_score: LRUCache[tuple[str, ...], bool] = LRUCache(256)
        self._choice_tokens: LRUCache[tuple[str, ...], list[Tokens]] = LRUCache(256)
        self._end_of_turn: Tokens = ()
        self._probe_lock = asyncio.Lock()
        self._is_template_checked = self._is_model_checked = not deployment.chat

    @abstractmethod
    async def _fetch_scores(
        self, prompt: Tokens, sequences: Sequence[Tokens]
    ) -> tuple[list[float], Usage]:
        """Return the log-probability of each of `sequences` after `prompt`."""

    async def _tokenize(self, text: str, *, is_prompt: bool = False) -> Tokens:
        return await self._post_tokenize({"prompt": text, "add_special_tokens": is_prompt})

    async def _tokenize_chat(self, messages: Messages) -> Tokens:
        return await self._post_tokenize({"messages": messages, **self._build_template_fields()})

    async def _post_tokenize(self, body: Body) -> Tokens:
        url = f"{self._client.root_url}/tokenize"
        return tuple((await self._client.query(url, self._base_fields | body))["tokens"])

    async def _complete(self, request: Request) -> Response:
        if not self._is_model_checked:
            async with self._probe_lock:
                await self._detect_reasoning(request)
        return await super()._complete(request)

    async def _detect_reasoning(self, request: Request) -> None:
        """Generate a few tokens once, since scoring and constraints would hide any reasoning."""
        if not self._is_template_checked:
            with suppress(*_UNSUPPORTED_ERRORS, LMServerError):
                prompt = await self._tokenize_chat([{"role": "user", "content": "Hi"}])
                tags = [await self._tokenize(tag) for tag in ("<think>", "<think>\n")]
                self._starts_in_reasoning = any(prompt[-len(tag) :] == tag for tag in tags)
            self._is_template_checked = True
        hints = get_hints(request)
        is_needed = hints.choices or hints.json_schema
        if is_needed and not (self._is_model_checked or self._reasoning_format):
            await self._generate(request, {}, _PROBE_TOKENS)
            self._is_model_checked = True

    async def _score_exactly(self, request: Request) -> Response | None:
        choices = tuple(get_hints(request).choices)
        if self._can_score.get(choices) is False:
            return await super()._score_exactly(request)
        body = build_body(request, chat=self._deployment.chat)
        try:
            sequences = await self._tokenize_choices(choices)
            if not all(sequences) or len(set(sequences)) < len(sequences):
                return None
            if self._deployment.chat:
                prompt = await self._tokenize_chat(body["messages"])
            else:
                prompt = await self._tokenize(body["prompt"], is_prompt=True)
            scores, usage = await self._fetch_scores(prompt, sequences)
        except ContextWindowExceededError:
            raise
        except _UNSUPPORTED_ERRORS:
            self._can_score.setdefault(choices, False)
            return await super()._score_exactly(request)
        self._can_score[choices] = True
        if len(set(scores)) == 1 < len(scores) or not all(map(math.isfinite, scores)):
            return None  # a tie is not an answer
        return build_response(request.model, "", usage, scores=scores)

    async def _tokenize_choices(self, choices: tuple[str, ...]) -> list[Tokens]:
        if (sequences := self._choice_tokens.get(choices)) is None:
            sequences = self._choice_tokens[choices] = [*await self._fetch_choice_tokens(choices)]
        return sequences

    async def _fetch_choice_tokens(self, choices: Sequence[str]) -> list[Tokens]:
        """Tokenize after a context, since some tokenizers add a space to the start of a text."""
        is_chat = self._deployment.chat
        context = "\n" if is_chat else "Output:"
        start = len(await self._tokenize(context))
        # A trailing newline marks the end of the answer, which in a chat is the end of the turn.
        end: Tokens = ()
        if is_chat and choices[0].endswith("\n"):
            end = self._end_of_turn = self._end_of_turn or await self._fetch_end_of_turn()
        texts = (choice.strip() if is_chat else choice for choice in choices)
        return [(await self._tokenize(context + text))[start:] + end for text in texts]

    async def _fetch_end_of_turn(self) -> Tokens:
        """Return the token that follows an assistant's one-token message in the chat template."""
        user = {"role": "user", "content": "Hi"}
        first, second = [
            await self._tokenize_chat([user, {"role": "assistant", "content": text}, user])
            for text in "ab"
        ]
        index = [a == b for a, b in zip(first, second, strict=True)].index(False)
        return (first[index + 1],)
