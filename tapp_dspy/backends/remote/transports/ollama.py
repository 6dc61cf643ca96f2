"""Ollama's native API. Its OpenAI-compatible API always templates and truncates the prompt."""

import asyncio
from contextlib import suppress

from dspy.lm15 import Request, Response
from dspy.utils.exceptions import LMInvalidRequestError

from tapp_dspy.backends.base import DEFAULT_MAX_TOKENS
from tapp_dspy.backends.config.deployment import Deployment
from tapp_dspy.backends.remote import errors
from tapp_dspy.backends.remote.http_client import HttpClient
from tapp_dspy.backends.remote.transports.base import Transport
from tapp_dspy.backends.remote.transports.openai_format import Body, parse_response
from tapp_dspy.errors import TappError
from tapp_dspy.utils.json_schema import Schema

DEFAULT_WINDOW = 8192
_SAMPLING_FIELDS = ["temperature", "top_p", "top_k", "seed", "stop", "max_tokens"]
_SAMPLING_FIELDS += ["presence_penalty", "frequency_penalty"]
_COPIED_FIELDS = ("prompt", "messages", "format", "logprobs", "top_logprobs", "think")
_TOP_LEVEL_OPTIONS = ("keep_alive", "think")


class OllamaTransport(Transport):
    requires_object_root = False

    def __init__(self, deployment: Deployment, client: HttpClient, window: int | None) -> None:
        window = deployment.window or client.options.get("num_ctx") or window or DEFAULT_WINDOW
        super().__init__(deployment, client.options, window)
        self._client = client
        self._url = client.root_url + ("/api/chat" if deployment.chat else "/api/generate")
        self.can_constrain = deployment.choices != "text"
        self._probe_lock = asyncio.Lock()
        self._is_model_checked = not deployment.chat

    async def _complete(self, request: Request) -> Response:
        async with self._probe_lock:
            if not self._is_model_checked and await self._always_reasons():
                self._reasoning_format = "field"
            self._is_model_checked = True
        return await super()._complete(request)

    async def _always_reasons(self) -> bool:
        """Return whether the model reasons and `think` does not change its prompt.

        With `think: false`, Ollama would return such a model's reasoning as the answer.
        """
        with suppress(LMInvalidRequestError):
            url, body = f"{self._client.root_url}/api/show", {"model": self._deployment.name}
            if "thinking" in (await self._client.query(url, body)).get("capabilities", ()):
                probe = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
                bodies = (self._convert_body(probe) | {"think": think} for think in (True, False))
                on, off = [await self._client.post(self._url, body) for body in bodies]
                return on.get("prompt_eval_count") == off.get("prompt_eval_count")
        return False

    async def _post(self, request: Request, body: Body) -> Response:
        if request.tools or any(p.type != "text" for m in request.messages for p in m.parts):
            raise TappError(
                "Through load_lm, Ollama takes text only: use dspy.LM for tools or media."
            )
        reply = await self._client.post(self._url, self._convert_body(body))
        if not reply.get("done"):
            raise errors.build_malformed_error(self._deployment)
        return parse_response(self._deployment, request, self._convert_reply(reply), chat=True)

    def _get_default_fields(self, request: Request) -> dict[str, Body]:
        # A model that cannot disable reasoning is only parsed correctly with it enabled.
        think = bool(self._reasoning_format or request.config.reasoning)
        return {"think": {"think": think}} if self._deployment.chat or not think else {}

    def _build_schema_fields(self, schema: Schema) -> Body:
        return {"format": schema}

    def _convert_body(self, body: Body) -> Body:
        # Ollama's default repeat_penalty would make decoding non-greedy.
        options = {"repeat_penalty": 1.0, **self._options, "num_ctx": self._window}
        options |= {name: body[name] for name in _SAMPLING_FIELDS if name in body}
        max_tokens = options.pop("max_tokens", DEFAULT_MAX_TOKENS)
        if "max_tokens" not in body | self._options and self._reasoning_format:
            max_tokens = self._get_reasoning_max_tokens(max_tokens)
        options.setdefault("num_predict", max_tokens)
        top_level = {name: options.pop(name) for name in _TOP_LEVEL_OPTIONS if name in options}
        copied: Body = {name: body[name] for name in _COPIED_FIELDS if name in body}
        raw = {} if self._deployment.chat else {"raw": True}
        fixed = {"model": self._deployment.name, "stream": False, "truncate": False, "shift": False}
        return {**fixed, **copied, **raw, **top_level, "options": options}

    def _convert_reply(self, reply: Body) -> Body:
        message = reply.get("message") if self._deployment.chat else reply
        text = isinstance(message, dict) and message.get("content", message.get("response"))
        if not (isinstance(message, dict) and isinstance(text, str)):
            raise errors.build_malformed_error(self._deployment)
        choice = {
            "message": {"content": text, "reasoning_content": message.get("thinking")},
            "logprobs": {"content": reply.get("logprobs")},
            "finish_reason": reply.get("done_reason"),
        }
        usage = {
            "prompt_tokens": reply.get("prompt_eval_count"),
            "completion_tokens": reply.get("eval_count"),
            "prompt_tokens_details": {"cached_tokens": reply.get("prompt_eval_cached_count")},
        }
        return {"choices": [choice], "usage": usage}
