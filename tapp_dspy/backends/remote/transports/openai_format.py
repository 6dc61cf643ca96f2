"""Converts DSPy's requests and responses to and from OpenAI's format, for all transports."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dspy.lm15 import LM15Error, Request, Response, Usage

from tapp_dspy.backends.base import DEFAULT_MAX_TOKENS, RequestHints, format_completion_prompt
from tapp_dspy.backends.config.deployment import Deployment
from tapp_dspy.backends.remote import errors
from tapp_dspy.errors import TappError
from tapp_dspy.utils.dspy_compat import request_kwargs, response_value

MAX_STOPS = 4

_ABORTED_FINISH_REASONS = {"abort", "error", "network_error", "insufficient_system_resource"}

type Body = dict[str, Any]


def get_hints(request: Request) -> RequestHints:
    return RequestHints.from_request(request) or RequestHints()


def build_body(request: Request, *, chat: bool) -> Body:
    body: Body = request_kwargs(request, "chat")
    body.pop("tapp", None)
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if request.config.top_k is not None:
        body["top_k"] = request.config.top_k
    # Providers reject more than four stop strings, and Anthropic rejects whitespace-only ones.
    if stops := [stop for stop in body.pop("stop", ()) if stop.strip() or not chat]:
        body["stop"] = stops[:MAX_STOPS]
    if chat:
        return body | {"messages": [*get_hints(request).messages] or body["messages"]}
    messages = body.pop("messages")
    if request.tools or not all(isinstance(message["content"], str) for message in messages):
        raise TappError("A model in completion mode takes text only, with no tools or media.")
    if body.pop("logprobs", None):
        body["logprobs"] = body.pop("top_logprobs", 0)
    return {"prompt": format_completion_prompt(messages), "max_tokens": DEFAULT_MAX_TOKENS, **body}


def parse_response(deployment: Deployment, request: Request, body: Any, *, chat: bool) -> Response:
    """Parse `body`, a chat or text completion as a dict or as LiteLLM's response object."""
    with suppress(AttributeError, LookupError, TypeError, ValueError, LM15Error):
        choice = body["choices"][0]
        message = choice["message"] if chat else {"content": choice.get("text")}
        # LiteLLM reports a finish reason that it does not know as "stop".
        native = (choice.get("provider_specific_fields") or {}).get("native_finish_reason")
        reasons = {choice.get("finish_reason"), native}
        if "content_filter" in reasons or message.get("refusal"):
            raise errors.build_filter_error(deployment)
        if reasons & _ABORTED_FINISH_REASONS:
            raise errors.AbortedCompletionError(f"{deployment.label} aborted the completion.")
        if isinstance(message.get("content"), str) or chat:
            return response_value(body, "chat" if chat else "text", request)
    raise errors.build_malformed_error(deployment)


def sum_usage(usages: Sequence[Usage]) -> Usage:
    def sum_field(field: str) -> int | None:
        counts = [getattr(usage, field) for usage in usages]
        return None if None in counts else sum(counts)

    fields = ("input_tokens", "output_tokens", "cache_read_tokens")
    return Usage(**{field: sum_field(field) for field in fields})


def parse_usage(body: Body) -> Usage:
    usage = body.get("usage") or {}
    cached_count = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
    return Usage(*counts, cache_read_tokens=cached_count)
