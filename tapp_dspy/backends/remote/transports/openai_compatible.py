"""The transport for any OpenAI-compatible server, and for hosted base models."""

import asyncio
import re

from dspy.lm15 import Request, Response
from dspy.utils.exceptions import LMInvalidRequestError, LMProviderError

from tapp_dspy.backends.base import build_response
from tapp_dspy.backends.config.deployment import Deployment
from tapp_dspy.backends.remote.http_client import HttpClient
from tapp_dspy.backends.remote.transports.base import TOP_LOGPROBS, Transport
from tapp_dspy.backends.remote.transports.echo_scoring import (
    ECHO_PARAMS,
    Echo,
    compute_choice_scores,
)
from tapp_dspy.backends.remote.transports.openai_format import (
    Body,
    build_body,
    get_hints,
    parse_response,
    sum_usage,
)
from tapp_dspy.backends.remote.transports.reasoning import REASONING_OPTIONS
from tapp_dspy.utils.json_schema import Schema

# The limit of hosted text completion endpoints.
_HOSTED_TOP_LOGPROBS = 5


class OpenAICompatibleTransport(Transport):
    def __init__(self, deployment: Deployment, client: HttpClient, window: int | None) -> None:
        super().__init__(deployment, client.options, deployment.window or window)
        self._client = client
        self._url = client.address + ("/chat/completions" if deployment.chat else "/completions")
        self._base_fields: Body = {"model": deployment.name}
        if deployment.prefix == "fireworks_ai":
            self._base_fields["context_length_exceeded_behavior"] = "error"
            if not deployment.name.startswith("accounts/"):
                self._base_fields["model"] = f"accounts/fireworks/models/{deployment.name}"

    async def _post(self, request: Request, body: Body) -> Response:
        reply = await self._post_json(self._url, body)
        return parse_response(self._deployment, request, reply, chat=self._deployment.chat)

    async def _post_json(self, url: str, body: Body) -> Body:
        return await self._client.post(url, self._base_fields | self._options | body)

    def _get_default_fields(self, request: Request) -> dict[str, Body]:
        if not self._deployment.chat or request.config.reasoning:
            return {}
        return {"reasoning": self._build_template_fields()}

    def _build_template_fields(self) -> Body:
        """Return the chat template's arguments, which disable reasoning unless `options` set it."""
        arguments = self._options.get("chat_template_kwargs") or {}
        if not (self._options.keys() & REASONING_OPTIONS or "thinking" in str(arguments)):
            arguments = {"enable_thinking": False, "thinking": False} | arguments
        return {"chat_template_kwargs": arguments} if arguments else {}

    def _build_schema_fields(self, schema: Schema) -> Body:
        """OpenAI's text completion endpoint has no `response_format`."""
        is_supported = self._deployment.chat or self.can_constrain
        return super()._build_schema_fields(schema) if is_supported else {}

    def _build_logprob_fields(self) -> Body:
        if self._deployment.chat:
            return super()._build_logprob_fields()
        return {"logprobs": TOP_LOGPROBS if self._deployment.self_hosted else _HOSTED_TOP_LOGPROBS}

    async def _score_exactly(self, request: Request) -> Response | None:
        """Score with `echo`. It takes one uncached request per choice, so it is not the default."""
        if self._deployment.chat or self._deployment.choices != "score":
            return None
        prompt, choices = build_body(request, chat=False)["prompt"], get_hints(request).choices
        bodies = ({"prompt": prompt + choice, **ECHO_PARAMS} for choice in choices)
        tasks = [asyncio.create_task(self._post_json(self._url, body)) for body in bodies]
        try:
            replies = await asyncio.gather(*tasks)
        except LMProviderError as error:
            is_rejected = error.status == 500 and re.search("echo|logprobs", error.message)
            if is_rejected or type(error) is LMInvalidRequestError:
                return None
            raise
        finally:
            for task in tasks:
                task.cancel()
        usages = [parse_response(self._deployment, request, r, chat=False).usage for r in replies]
        echoes = [*filter(None, map(Echo.from_response, replies))]
        if len(echoes) < len(choices) or not (scores := compute_choice_scores(echoes, prompt)):
            return None
        return build_response(request.model, "", sum_usage(usages), scores=scores)
