"""The logic that all transports share: how to score, constrain and handle reasoning."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from dspy.lm15 import Message, Request, Response
from dspy.utils.exceptions import LMInvalidRequestError, LMUnsupportedFeatureError

from tapp_dspy.backends.base import PromptTooLongError
from tapp_dspy.backends.config.deployment import Deployment
from tapp_dspy.backends.remote.errors import CompletionError
from tapp_dspy.backends.remote.transports import reasoning
from tapp_dspy.backends.remote.transports.json_schema import build_response_format, extract_json
from tapp_dspy.backends.remote.transports.openai_format import (
    Body,
    build_body,
    get_hints,
    sum_usage,
)
from tapp_dspy.backends.remote.transports.optional_fields import OptionalFields
from tapp_dspy.backends.remote.transports.top_logprobs import estimate_scores
from tapp_dspy.utils.json_schema import Schema
from tapp_dspy.utils.text import normalize_label, normalize_labels

TOP_LOGPROBS = 20

_MAX_TOKENS_OPTIONS = {"max_tokens", "max_completion_tokens", "num_predict"}


class Transport(ABC):
    """Sends requests to one deployment, whose `mode` is resolved.

    Attributes:
        can_constrain: The server is known to support constrained decoding.
        requires_object_root: The root of a JSON schema must be an object.
    """

    can_constrain = False
    requires_object_root = True

    def __init__(self, deployment: Deployment, options: Body, window: int | None) -> None:
        self._deployment = deployment
        self._options = options
        self._window = window
        self._optional_fields = OptionalFields()
        # None until a response shows reasoning despite the fields that disable it.
        self._reasoning_format: reasoning.ReasoningFormat | None = None
        self._starts_in_reasoning = False

    async def send(self, request: Request) -> Response:
        """Return the answer to `request`, without reasoning. Raise a DSPy `LMError` on failure."""
        try:
            return await self._complete(request)
        except reasoning.ReasoningDetectedError:
            return await self._complete(request)

    @abstractmethod
    async def _post(self, request: Request, body: Body) -> Response:
        """Send `body`, which is in OpenAI's format, together with the deployment's options."""

    @abstractmethod
    def _get_default_fields(self, request: Request) -> dict[str, Body]:
        """Return named groups of optional fields, such as those that disable reasoning."""

    async def _score_exactly(self, request: Request) -> Response | None:
        """Return a response with the exact score of each choice, if the server supports that."""
        return None

    def _build_schema_fields(self, schema: Schema) -> Body:
        """Return the fields that constrain the answer to `schema`, or {} if there are none."""
        return build_response_format(schema, object_root=self.requires_object_root)

    def _build_choice_fields(self, choices: Sequence[str]) -> Body:
        """Return the fields that constrain the answer to `choices` as plain text, or {}."""
        return {}

    def _build_logprob_fields(self) -> Body:
        return {"logprobs": True, "top_logprobs": TOP_LOGPROBS}

    def _get_reasoning_max_tokens(self, max_tokens: int) -> int:
        """Servers reject a request whose prompt and `max_tokens` exceed the context window."""
        if self._window is None:
            return max_tokens + reasoning.REASONING_TOKENS
        return max(max_tokens, min(max_tokens + reasoning.REASONING_TOKENS, self._window // 2))

    async def _complete(self, request: Request) -> Response:
        hints, strategy = get_hints(request), self._deployment.choices
        if not hints.choices:
            return await self._generate_json(request, hints.json_schema)
        # The first tokens of a model that reasons are not its answer.
        can_score = strategy in (None, "score") and not self._reasoning_format
        if can_score and (response := await self._score_exactly(request)):
            return response
        if strategy == "score":
            raise LMUnsupportedFeatureError(
                f"{self._deployment.label} gives no log-probabilities for every choice: "
                "remove choices='score'."
            )
        return await (self._estimate_scores if can_score else self._generate_choice)(request)

    async def _estimate_scores(self, request: Request) -> Response:
        """Score the choices by `top_logprobs`. Constrain only if the text matches no choice."""
        choices = get_hints(request).choices
        # Without a constraint to fall back on, the parser needs the whole text.
        max_tokens = _count_choice_tokens(choices) if self.can_constrain else None
        groups = {"logprobs": self._build_logprob_fields()}
        response = attach_scores(await self._generate(request, groups, max_tokens), choices)
        is_choice = normalize_label(response.text or "") in normalize_labels(choices)
        if is_choice or "scores" in (response.provider_data or {}):
            return response
        if not (self.can_constrain or self._deployment.chat):
            return response
        constrained = await self._generate_choice(request)
        return replace(constrained, usage=sum_usage([response.usage, constrained.usage]))

    async def _generate_choice(self, request: Request, **groups: Body) -> Response:
        choices, is_chat = get_hints(request).choices, self._deployment.chat
        labels = [choice.strip() for choice in choices]
        max_tokens = _count_choice_tokens(choices) if self.can_constrain else None
        # A plain-text grammar would apply from the first token of the reasoning.
        is_allowed = self._deployment.choices != "text" and not self._reasoning_format
        if is_allowed and (fields := self._build_choice_fields(labels if is_chat else choices)):
            return await self._generate(request, {"grammar": fields}, max_tokens, stop=False)
        schema = {"type": "string", "enum": labels}
        response = await self._generate_json(request, schema, max_tokens, **groups)
        value = json.loads(text) if (text := _find_json(response, schema, False)) else None
        return replace(response, message=Message.assistant(value)) if value in labels else response

    async def _generate_json(
        self, request: Request, schema: Schema | None, max_tokens: int | None = None, **groups: Body
    ) -> Response:
        """Return the JSON of a value of `schema`, or plain text if the server cannot constrain."""
        is_allowed = self._deployment.choices != "text" and self._reasoning_format != "inline"
        name = f"schema {json.dumps(schema)}"  # a server may reject some schemas only
        is_allowed &= name not in self._optional_fields.rejected
        if not (schema and is_allowed and (fields := self._build_schema_fields(schema))):
            return await self._generate(request, groups)
        response = await self._generate(request, {name: fields, **groups}, max_tokens, stop=False)
        if text := _find_json(response, schema, self.requires_object_root):
            return replace(response, message=Message.assistant(text), finish_reason="stop")
        return response

    async def _generate(
        self,
        request: Request,
        groups: dict[str, Body],
        max_tokens: int | None = None,
        *,
        stop: bool = True,
    ) -> Response:
        """Generate text for `request`, with the optional fields in `groups`.

        Args:
            max_tokens: Replaces the limit of `request`.
            stop: Whether to send the stop strings of `request`.
        """
        expects_reasoning = bool(self._reasoning_format or request.config.reasoning)
        body = build_body(request, chat=self._deployment.chat)
        groups = self._get_default_fields(request) | groups
        if max_tokens:
            body["max_tokens"] = max_tokens
        if expects_reasoning or not stop:  # a stop string would match inside the reasoning
            body.pop("stop", None)
        for name in self._options.keys() & body.keys() - {"messages", "prompt"}:
            del body[name]
        if self._options.keys() & _MAX_TOKENS_OPTIONS:
            body.pop("max_tokens", None)
        if expects_reasoning:
            if "max_tokens" in body:
                body["max_tokens"] = self._get_reasoning_max_tokens(body["max_tokens"])
            groups |= {k: {k: body.pop(k)} for k in ("temperature", "max_tokens") if k in body}
        try:
            response = await self._optional_fields.post(
                lambda fields: self._post(request, fields), body, groups
            )
        except LMInvalidRequestError as error:
            if expects_reasoning or not reasoning.REJECTED_FIELD.search(error.message):
                raise
            self._reasoning_format = "field"
            raise reasoning.ReasoningDetectedError from None
        self._check_window(request, response)
        return self._remove_reasoning(response, body, expects_reasoning)

    def _remove_reasoning(self, response: Response, body: Body, is_expected: bool) -> Response:
        reasoning_format, text = reasoning.split_reasoning(
            response, body, starts_in_reasoning=self._starts_in_reasoning
        )
        if reasoning_format is None:
            return response
        if not is_expected:
            self._reasoning_format = reasoning_format
            raise reasoning.ReasoningDetectedError
        if response.tool_calls:
            return response
        if response.finish_reason == "length" and not text.strip():
            raise CompletionError(
                f"{self._deployment.label} reached its token limit while reasoning: "
                "raise max_tokens in its options, or its window."
            )
        return replace(response, message=Message.assistant(text or " "), logprobs=None)

    def _check_window(self, request: Request, response: Response) -> None:
        """A server may have silently truncated a prompt that fills the context window."""
        token_count, window = response.usage.input_tokens, self._window
        reserved = (request.config.max_tokens or 1) if get_hints(request).can_truncate else 2
        if token_count and window and token_count > window - reserved:
            raise PromptTooLongError(token_count, window - reserved, window)


def attach_scores(response: Response, choices: Sequence[str], *, exact: bool = True) -> Response:
    """Add the scores that `response.logprobs` imply. `exact=False` marks them as estimates."""
    if not (estimate := estimate_scores(response.logprobs or (), choices)):
        return replace(response, logprobs=None)
    data = {"scores": estimate.scores, "approximate_scores": not (exact and estimate.is_exact)}
    return replace(response, logprobs=None, provider_data=(response.provider_data or {}) | data)


def _count_choice_tokens(choices: Sequence[str]) -> int:
    """Return enough tokens for any of `choices` inside JSON, at one token per byte."""
    return max(len(choice.encode()) for choice in choices) + 16


def _find_json(response: Response, schema: Schema, object_root: bool) -> str | None:
    text = response.text or ""
    # Whitespace may follow whole JSON up to the token limit, but a number may be cut short.
    if response.finish_reason == "length" and text[-1:].isdigit():
        return None
    return extract_json(text, schema, object_root=object_root)
