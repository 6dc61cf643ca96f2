"""Maps server failures to DSPy errors that name the cause and the fix, and contain no API key."""

import json
import re
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

from dspy.lm15 import Response
from dspy.utils import exceptions

from tapp_dspy.backends.base import PromptTooLongError
from tapp_dspy.backends.config.deployment import Deployment

_TOO_LONG = re.compile(
    r"maximum context length|context[_ ]length[_ ]exceeded\b|exceeds? the (available )?context"
    r"|longer than the (model's context|maximum model) length|prompt is too long"
    r"|exceeds the maximum number of tokens|`max_new_tokens` must be|model takes at most"
    r"|exceed context limit|ContextWindowExceeded|longer than the context length"
    r"|exceeds the maximum allowed length|input is too long|too many input tokens",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance|billing_error")
_BAD_KEY = re.compile(r"API_KEY_INVALID|API key not valid")  # Gemini sends these with status 400
_NO_MODEL = re.compile(r"model_not_found|[Mm]odel .{0,200}(not found|does not exist)|pinned to")
_FILTERED = re.compile(r"content_filter|content_policy_violation|ContentPolicyViolation")
_NO_CHAT_TEMPLATE = re.compile(
    r"(no|without a|provide a|have a|missing( a)?) chat[ _]template\b|not a chat model"
    r"|chat[ _]template\W? (is )?(not (set|found|defined)|missing|no longer allowed)",
    re.IGNORECASE,
)
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"([\d.]+)s"')  # Gemini's form of Retry-After
_MAX_MESSAGE_LENGTH = 300


class UnreachableError(exceptions.LMConfigurationError):
    """The connection failed. Another deployment may succeed."""


class ServerLoadingError(exceptions.LMServerError):
    """The server has started, and is loading its model."""


class NoChatTemplateError(exceptions.LMConfigurationError):
    """The chat endpoint was called for a base model."""


class CompletionError(exceptions.LMProviderError):
    """One input got no answer. This says nothing about the server's health or other inputs."""


class ForbiddenError(CompletionError):
    """A moderation service or firewall blocked the input with HTTP 403."""


class TransientCompletionError(CompletionError):
    """A retry may produce an answer."""


class ContentFilterError(TransientCompletionError):
    """The provider withheld the completion."""


class AbortedCompletionError(TransientCompletionError):
    """The server stopped generating before the answer ended."""


class EmptyCompletionError(TransientCompletionError):
    """The response is well formed but has no text, which a base model may intend."""

    response: Response


def build_connect_error(deployment: Deployment, cause: str) -> UnreachableError:
    return UnreachableError(
        f"Cannot connect to {deployment.label} ({redact_secrets(deployment, cause)}): "
        "start the server, or correct api_base."
    )


def build_timeout_error(deployment: Deployment) -> exceptions.LMTimeoutError:
    return exceptions.LMTimeoutError(
        f"{deployment.label} did not respond in {deployment.timeout:g} s: "
        "raise its timeout, or lower its concurrency."
    )


def build_disconnect_error(deployment: Deployment) -> exceptions.LMTransportError:
    return exceptions.LMTransportError(f"{deployment.label} dropped the connection.")


def build_malformed_error(deployment: Deployment) -> exceptions.LMServerError:
    return exceptions.LMServerError(f"{deployment.label} sent a malformed response.")


def build_missing_key_error(deployment: Deployment) -> exceptions.LMAuthError:
    advice = get_key_advice(deployment)
    return exceptions.LMAuthError(f"{deployment.label} needs an API key: {advice}.")


def build_filter_error(deployment: Deployment) -> ContentFilterError:
    return ContentFilterError(f"A content filter blocked the completion from {deployment.label}.")


def map_http_error(
    deployment: Deployment, status: int, body: str, retry_after: str | None = None
) -> exceptions.LMError:
    """Return the error for a response with `status`, `body` and a `retry_after` header."""
    detail = _parse_error_body(body)
    reason = redact_secrets(deployment, str(detail.get("message") or body))
    summary = f"{deployment.label} returned HTTP {status} ({reason})"
    if status == 401 or _BAD_KEY.search(body):
        return exceptions.LMAuthError(f"{summary}: {get_key_advice(deployment)}.", status=status)
    if status == 402 or _NO_CREDIT.search(body):
        return exceptions.LMBillingError(f"{summary}: check the account's credit.", status=status)
    if status == 403:
        return ForbiddenError(f"{summary}.", status=status)
    if _NO_CHAT_TEMPLATE.search(body):
        return NoChatTemplateError(f'{summary}: for a base model, set mode = "completion".')
    if status == 503 and "loading" in reason.lower():
        return ServerLoadingError(f"{summary}.", status=status)
    if isinstance(detail.get("n_prompt_tokens"), int) and isinstance(detail.get("n_ctx"), int):
        return PromptTooLongError(detail["n_prompt_tokens"], detail["n_ctx"] - 1, detail["n_ctx"])
    if status == 413 or (status != 429 and _TOO_LONG.search(body)):
        return exceptions.ContextWindowExceededError(message=f"{summary}.")
    if status == 404 or (status < 429 and _NO_MODEL.search(body)):
        advice = "check the model's name and mode, and that api_base is the API's base URL"
        return exceptions.LMUnsupportedModelError(f"{summary}: {advice}.", status=status)
    if status < 400:
        return exceptions.LMConfigurationError(f"{summary}: set api_base to the redirect's target.")
    if status in (408, 409, 429) or status >= 500:
        error_type = exceptions.LMRateLimitError if status == 429 else exceptions.LMServerError
        delay = _parse_retry_after(retry_after or next(iter(_RETRY_DELAY.findall(body)), None))
        return error_type(f"{summary}.", status=status, retry_after=delay)
    if _FILTERED.search(body):
        return build_filter_error(deployment)
    return exceptions.LMInvalidRequestError(f"{summary}.", status=status)


def get_key_advice(deployment: Deployment) -> str:
    if deployment.api_key:
        return "check its api_key"
    if (variable := deployment.key_variable) is None:
        return "put its key in an environment variable, and set api_key_env to that name"
    return f"check the key in ${variable}" if deployment.get_api_key() else f"set ${variable}"


def redact_secrets(deployment: Deployment, text: str) -> str:
    """Return `text` shortened, with whole and masked keys of `deployment` replaced by "[key]"."""
    for word in " ".join(deployment.get_secrets()).split():
        text = text.replace(word, "[key]") if len(word) > 3 else text
    words = ("[key]" if "***" in w else w for w in text[: 10 * _MAX_MESSAGE_LENGTH].split())
    return " ".join(words)[:_MAX_MESSAGE_LENGTH].rstrip(".") or "no reason given"


def _parse_retry_after(header: str | None) -> float | None:
    if header and re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header or "").timestamp() - time())
    return None


def _parse_error_body(body: str) -> dict[str, Any]:
    """Return the JSON error object in `body`, skipping the text that LiteLLM puts before it."""
    try:
        document, _ = json.JSONDecoder().raw_decode(body, body.index("{"))
    except ValueError, RecursionError:
        return {}
    error = document.get("error") or document.get("detail") or document
    return error if isinstance(error, dict) else {"message": error}
