"""The transport for hosted chat models. LiteLLM supplies each provider's format and prices."""

import hashlib
from collections.abc import Iterator
from typing import Any

import httpx
from dspy.lm15 import Request, Response, Usage
from dspy.utils import exceptions

from tapp_dspy.backends.config.deployment import Deployment
from tapp_dspy.backends.config.providers import import_litellm
from tapp_dspy.backends.remote import errors
from tapp_dspy.backends.remote.rate_limiter import RateLimiter
from tapp_dspy.backends.remote.transports.base import Transport, attach_scores
from tapp_dspy.backends.remote.transports.openai_format import Body, get_hints, parse_response
from tapp_dspy.backends.remote.transports.reasoning import REASONING_OPTIONS
from tapp_dspy.utils.json_schema import Schema

_CLOUD_PROVIDERS = ("azure", "bedrock", "sagemaker", "vertex_ai")


class LiteLLMTransport(Transport):
    """LiteLLM's model table only sets the first request. Responses correct it."""

    def __init__(self, deployment: Deployment, rate_limiter: RateLimiter) -> None:
        super().__init__(deployment, deployment.resolve_options(), deployment.window)
        self._rate_limiter = rate_limiter
        self._litellm = import_litellm()
        self._model_info = _get_model_info(deployment)
        self._reasoning_format = "field" if self._is_known_to_reason() else None
        self.can_constrain = deployment.choices == "constrain" or (
            self._litellm.supports_response_schema(deployment.model)
            and deployment.choices != "text"
        )
        self._client_arguments = _build_client_arguments(deployment)

    async def _post(self, request: Request, body: Body) -> Response:
        deployment, max_tokens = self._deployment, body.get("max_tokens")
        if self._reasoning_format:
            # Reasoning models reject temperature 0, or are tuned for their default.
            body = {k: v for k, v in body.items() if (k, v) != ("temperature", 0)}
            if max_tokens:
                body["max_completion_tokens"] = body.pop("max_tokens")
        # Without a key, LiteLLM would fall back to another provider's.
        placeholder = None if deployment.prefix.startswith(_CLOUD_PROVIDERS) else "none"
        arguments = self._options | body | self._client_arguments
        arguments["api_key"] = deployment.get_api_key() or placeholder
        max_tokens = max_tokens or arguments.get("max_tokens") or 0
        async with self._rate_limiter.acquire(len(str(body["messages"])), max_tokens):
            try:
                reply = await self._litellm.acompletion(**arguments)
            except Exception as error:
                raise _map_error(deployment, error) from None
        return parse_response(deployment, request, reply, chat=True)

    async def _estimate_scores(self, request: Request) -> Response:
        """Constrain and score in one request. The constraint renormalizes the probabilities."""
        response = await self._generate_choice(request, logprobs=self._build_logprob_fields())
        return attach_scores(response, get_hints(request).choices, exact=False)

    def _build_schema_fields(self, schema: Schema) -> Body:
        return super()._build_schema_fields(schema) if self.can_constrain else {}

    def _get_reasoning_max_tokens(self, max_tokens: int) -> int:
        total = super()._get_reasoning_max_tokens(max_tokens)
        limit = self._model_info.get("max_output_tokens")
        return min(total, limit) if isinstance(limit, int) else total

    def _get_default_fields(self, request: Request) -> dict[str, Body]:
        groups = {"cache": self._build_cache_fields(request)}
        is_set = self._options.keys() & REASONING_OPTIONS or request.config.reasoning
        if self._reasons_by_default() and not (is_set or self._reasoning_format):
            is_claude = "claude" in self._deployment.name
            off = {"thinking": {"type": "disabled"}} if is_claude else {"reasoning_effort": "none"}
            groups["reasoning"] = off
        return groups

    def _reasons_by_default(self) -> bool:
        info = self._model_info
        if "claude" in self._deployment.name:
            return bool(info.get("thinking_on_by_default") or info.get("thinking_always_on"))
        return (
            bool(info.get("supports_reasoning")) and info.get("default_reasoning_effort") != "none"
        )

    def _is_known_to_reason(self) -> bool:
        info, options = self._model_info, self._options
        if "reasoning_effort" in options or "thinking" in options:
            return options.get("reasoning_effort") != "none" and "disabled" not in str(
                options.get("thinking")
            )
        cannot_disable = info.get("supports_none_reasoning_effort") is False
        return bool(info.get("thinking_always_on")) or (
            cannot_disable and self._reasons_by_default()
        )

    def _build_cache_fields(self, request: Request) -> Body:
        """Return the prompt caching fields. Gemini and most others cache automatically."""
        hints = get_hints(request)
        fields: Body = {}
        if self._deployment.prefix == "openai" and (ends := [*filter(None, hints.shared)]):
            prefix = request.messages[-1].text[: ends[0]]
            fields["prompt_cache_key"] = hashlib.sha256(prefix.encode()).hexdigest()[:32]
        if len(hints.messages) < 2:
            return fields
        if "claude" in self._deployment.name:
            index, marker = len(hints.messages) - 2, {"cache_control": {"type": "ephemeral"}}
        elif self._model_info.get("supports_prompt_cache_breakpoint"):
            # Breakpoints go on input text. Explicit mode writes no row's own text to the cache.
            index = max(i for i, m in enumerate(hints.messages[:-1]) if m["role"] != "assistant")
            marker = {"prompt_cache_breakpoint": {"mode": "explicit"}}
            fields["prompt_cache_options"] = {"mode": "explicit"}
        else:
            return fields
        messages: list[Body] = [dict(message) for message in hints.messages]
        messages[index]["content"] = [{"type": "text", "text": messages[index]["content"]} | marker]
        return fields | {"messages": messages}


def estimate_cost(deployment: Deployment, usage: Usage) -> float | None:
    """Return the cost of `usage` in US dollars, or None if LiteLLM has no price for the model."""
    litellm, info = import_litellm(), _get_model_info(deployment)
    if usage.input_tokens is None or "input_cost_per_token" not in info:
        return None
    costs = litellm.cost_per_token(
        deployment.model if deployment.model in litellm.model_cost else deployment.name,
        usage.input_tokens,
        usage.output_tokens or 0,
        cache_read_input_tokens=usage.cache_read_tokens or 0,
    )
    return float(sum(costs))


def _get_model_info(deployment: Deployment) -> dict[str, Any]:
    table = import_litellm().model_cost
    return dict(table.get(deployment.model) or table.get(deployment.name) or {})


def _build_client_arguments(deployment: Deployment) -> dict[str, Any]:
    is_default = deployment.address == deployment.provider.address
    return {
        "client": _create_client(deployment),
        "model": deployment.model,
        "api_base": None if is_default else deployment.address,
        "timeout": deployment.timeout,
        "drop_params": True,
        "num_retries": 0,
        "max_retries": 0,
    }


def _create_client(deployment: Deployment) -> Any:
    """LiteLLM's default client follows redirects to any host, with these providers' key headers."""
    from litellm.llms.custom_httpx.http_handler import AsyncHTTPHandler

    is_azure_claude = deployment.prefix == "azure_ai" and "claude" in deployment.name
    if not (deployment.prefix in ("anthropic", "gemini") or is_azure_claude):
        return None
    client = httpx.AsyncClient(
        limits=httpx.Limits(max_connections=None), timeout=deployment.timeout
    )
    return AsyncHTTPHandler(deployment.timeout, client=client, follow_redirects=False)


def _map_error(deployment: Deployment, error: Exception) -> exceptions.LMError:
    """Inspect the causes: LiteLLM invents a status for connection and decoding failures."""
    causes = list(_walk_causes(error))
    names = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if names & {"ConnectError", "ClientConnectorError", "ConnectTimeout"}:
        return errors.build_connect_error(deployment, "refused, or unknown host")
    if names & {"TimeoutException", "TimeoutError"}:
        return errors.build_timeout_error(deployment)
    if names & {"TransportError", "ClientConnectionError", "ClientPayloadError"}:
        return errors.build_disconnect_error(deployment)
    if reply := next(filter(None, map(_get_http_response, reversed(causes))), None):
        return errors.map_http_error(
            deployment, reply.status_code, reply.text, reply.headers.get("retry-after")
        )
    if "Missing credentials" in str(error):  # Azure's client raises this before any request
        return errors.build_missing_key_error(deployment)
    if (status := getattr(error, "status_code", 500)) in (400, 401, 403, 404):
        return errors.map_http_error(deployment, status, str(error))
    return errors.build_malformed_error(deployment)


def _get_http_response(error: BaseException) -> httpx.Response | None:
    """Match by class name, since OpenAI's client uses its own copy of httpx."""
    return getattr(error, "response", None) if "HTTPStatusError" in type(error).__name__ else None


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__ or error.__context__
