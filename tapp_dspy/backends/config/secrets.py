"""Decides which options may be saved. Any other string or integer is treated as a secret."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

ENVIRONMENT_PREFIX = "os.environ/"

# Options that change only the output. Many others change where LiteLLM sends a request or a log.
GENERATION_OPTIONS = {
    *("temperature", "top_p", "top_k", "max_tokens", "seed", "stop", "verbosity", "service_tier"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort", "thinking"),
}
_SAVED_OPTIONS = GENERATION_OPTIONS | {
    *("max_completion_tokens", "min_tokens", "min_p", "priority", "lora_path"),
    *("repetition_penalty", "repeat_penalty", "repeat_last_n", "think", "keep_alive"),
    *("num_ctx", "num_predict", "num_gpu", "num_thread", "num_batch"),
    *("type", "budget_tokens", "effort"),  # inside `thinking` and `reasoning`
    *("api_version", "aws_region_name", "vertex_location", "vertex_project"),
}
_CREDENTIAL_NAME = re.compile(r"key$|key_id|secret|password|token$|credentials|headers")


def is_credential_name(name: str) -> bool:
    """Return whether the option `name` is left out of a back end's identity."""
    return bool(_CREDENTIAL_NAME.search(name))


def remove_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of `options` that may be saved."""
    saved = {}
    for name, value in options.items():
        if isinstance(value, dict):
            if (nested := remove_secrets(value)) or not value:
                saved[name] = nested
        elif _is_safe_to_save(name, value):
            saved[name] = value
    return saved


def find_secrets(value: Any, name: str = "") -> Iterator[str]:
    """Yield the strings at any depth of `value` that may not be saved."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from find_secrets(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from find_secrets(item, name)
    elif isinstance(value, str) and not _is_safe_to_save(name, value):
        yield value


def _is_safe_to_save(name: str, value: Any) -> bool:
    if isinstance(value, list):
        return all(not isinstance(item, dict) and _is_safe_to_save(name, item) for item in value)
    is_reference = isinstance(value, str) and value.startswith(ENVIRONMENT_PREFIX)
    return is_reference or name in _SAVED_OPTIONS or isinstance(value, bool | float | None)
