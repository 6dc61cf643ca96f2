"""Converts a LiteLLM `model_list` file to tapp.toml model settings."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, Field, ValidationError

from tapp_dspy.backends.config.secrets import ENVIRONMENT_PREFIX
from tapp_dspy.errors import TappError

_MAX_VALUES = 100_000
_SETTINGS = {name: name for name in ("model", "api_base", "rpm", "tpm", "timeout", "weight")}
_SETTINGS |= {"order": "order", "max_parallel_requests": "concurrency"}
_SETTINGS |= {"num_retries": "retries", "base_url": "api_base"}
_PROXY_ONLY_PARAMS = {"max_retries", "stream_timeout", "cooldown_time", "drop_params", "tags"}
_PROXY_ONLY_PARAMS |= {"region_name", "max_budget", "budget_duration"}


class _ModelInfo(BaseModel):
    # The pattern keeps a mistyped "Chat" from being skipped like an embedding model.
    mode: str | None = Field(default=None, pattern="^[a-z_]+$")
    max_input_tokens: Any = None


class _ListedModel(BaseModel):
    model_name: str
    litellm_params: dict[str, Any]
    model_info: _ModelInfo | None = None


class _RouterSettings(BaseModel):
    fallbacks: list[dict[str, list[str]]] = []
    default_fallbacks: list[str] = []
    num_retries: int | None = None
    timeout: float | None = None


class _ProxyConfig(BaseModel):
    model_list: list[_ListedModel]
    router_settings: _RouterSettings | None = None
    litellm_settings: _RouterSettings | None = None


def read_model_list(path: Path) -> dict[str, dict[str, Any]]:
    file = _parse_file(path)
    routing = [section for section in (file.litellm_settings, file.router_settings) if section]
    models: dict[str, dict[str, Any]] = {}
    for item in file.model_list:
        if (item.model_info or _ModelInfo()).mode in (None, "chat", "completion", "responses"):
            defaults = _build_model_settings(item.model_name, routing)
            settings = models.setdefault(item.model_name, defaults)
            settings["deployments"].append(_build_deployment_settings(item))
    return models


def _parse_file(path: Path) -> _ProxyConfig:
    """Replace the parsers' messages, which quote the file and so may contain API keys."""
    try:
        document = yaml.safe_load(path.read_bytes())
        if next(islice(_walk_values(document), _MAX_VALUES, None), None) is not None:
            raise TappError(f"{path} is too large once its aliases are expanded.")
        return _ProxyConfig.model_validate(document)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f" at line {mark.line + 1}" if mark else ""
        raise TappError(f"{path} is not valid YAML{location}.") from None
    except ValidationError as error:
        location = ".".join(map(str, error.errors()[0]["loc"])) or "model_list"
        raise TappError(f"{path} is not a LiteLLM model list: check `{location}`.") from None


def _walk_values(node: Any) -> Iterator[bool]:
    """Yield one item for each value at or below `node`."""
    yield True
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _walk_values(child)


def _build_model_settings(name: str, routing: list[_RouterSettings]) -> dict[str, Any]:
    settings: dict[str, Any] = {"deployments": []}
    for section in routing:
        rules = {key: names for rule in section.fallbacks for key, names in rule.items()}
        fallbacks = rules.get(name) or rules.get("*") or section.default_fallbacks or None
        found = {"fallbacks": fallbacks, "retries": section.num_retries, "timeout": section.timeout}
        settings |= {key: value for key, value in found.items() if value is not None}
    return settings


def _build_deployment_settings(item: _ListedModel) -> dict[str, Any]:
    params = {name: value for name, value in item.litellm_params.items() if value is not None}
    info = item.model_info or _ModelInfo()
    settings = {name: params.pop(param) for param, name in _SETTINGS.items() if param in params}
    if provider := params.pop("custom_llm_provider", None):
        settings["model"] = f"{provider}/" + str(settings.get("model")).removeprefix(f"{provider}/")
    key = str(params.pop("api_key", ""))
    if key.startswith(ENVIRONMENT_PREFIX):
        settings["api_key_env"] = key.removeprefix(ENVIRONMENT_PREFIX)
    elif key:
        settings["api_key"] = key
    is_text_model = "text-completion-" in str(settings.get("model"))
    mode = "completion" if is_text_model else info.mode
    settings["mode"] = "chat" if mode == "responses" else mode
    settings["window"] = info.max_input_tokens
    # YAML parses an unquoted api_version such as 2024-10-21 as a date.
    if "api_version" in params:
        params["api_version"] = str(params["api_version"])
    settings["options"] = {
        name: value
        for name, value in params.items()
        if name not in _PROXY_ONLY_PARAMS and "_cost_per_" not in name
    }
    return settings
