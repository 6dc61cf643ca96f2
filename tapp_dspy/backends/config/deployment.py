"""The settings of one model at one address, and the address and API key derived from them."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from ipaddress import ip_address
from typing import Any, Literal, Self
from urllib.parse import urlsplit

import pydantic
from pydantic import Field, JsonValue, SecretStr, field_validator

from tapp_dspy.backends.config.providers import Provider, ServerKind, get_provider
from tapp_dspy.backends.config.secrets import ENVIRONMENT_PREFIX, find_secrets
from tapp_dspy.errors import TappError
from tapp_dspy.utils.formatting import suggest_name

LOCAL_ONLY_SETTINGS = {"dtype", "device", "token_budget"}
LOCAL_SETTINGS = {"mode", "revision", "window", "concurrency", *LOCAL_ONLY_SETTINGS}

_OPENAI_MODEL = re.compile(r"gpt-(?!oss)\d|o\d|chatgpt-|ft:")
# Other tools' names for our settings, which fuzzy matching would miss.
_SYNONYMS = {"base_url": "api_base", "url": "api_base", "model_type": "mode"}
_SYNONYMS |= dict.fromkeys(("max_model_len", "num_ctx", "context_window"), "window")


class Deployment(pydantic.BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """docs/backends.md describes each setting."""

    model: str = Field(min_length=1)
    api_base: str | None = None
    api_key_env: str | None = None
    api_key: SecretStr | None = Field(None, exclude=True)
    mode: Literal["completion", "chat"] | None = None
    server: ServerKind | None = None
    choices: Literal["score", "constrain", "text"] | None = None
    revision: str | None = None
    window: int | None = Field(None, gt=0)
    concurrency: int = Field(64, gt=0)
    rpm: float | None = Field(None, gt=0)
    tpm: float | None = Field(None, gt=0)
    timeout: float = Field(300, gt=0)
    retries: int = Field(4, ge=0)
    weight: float = Field(1, gt=0)
    order: int = Field(0, ge=0)
    options: dict[str, JsonValue] = Field({}, repr=False)
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    device: str | None = None
    token_budget: int | None = Field(None, gt=0)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], location: str) -> Self:
        """Validate `settings`. Errors name `location` but quote no value, which may be a key."""
        reject_unknown_settings(settings, [*cls.model_fields, "deployments", "fallbacks"], location)
        try:
            return cls(**settings)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            reason = "it is missing" if first["type"] == "missing" else reason
            raise TappError(f"Check `{first['loc'][0]}` in {location}: {reason}.") from None

    @field_validator("api_base")
    @classmethod
    def _validate_api_base(cls, address: str | None) -> str | None:
        if address is None:
            return None
        try:
            parts = urlsplit(address.strip())
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise ValueError("it should look like http://localhost:8000/v1") from None
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("it cannot contain a password or a query; use api_key_env for a key")
        return parts.geturl().rstrip("/")

    @field_validator("api_key_env")
    @classmethod
    def _validate_api_key_env(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("it takes a variable name, such as MY_API_KEY, not the key itself")
        return name

    @field_validator("options")
    @classmethod
    def _validate_options(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if options.keys() & {"model", "api_base", "base_url", "api_key", "custom_llm_provider"}:
            raise ValueError("use the `model`, `api_base` and `api_key_env` settings instead")
        return options

    @property
    def prefix(self) -> str:
        return self.model.partition("/")[0]

    @property
    def name(self) -> str:
        """The model name that is sent to the server."""
        return self.model.partition("/")[2]

    @property
    def label(self) -> str:
        return f"{self.model} at {self.address}" if self.address else self.model

    @property
    def provider(self) -> Provider:
        return get_provider(self.prefix)

    @property
    def is_local(self) -> bool:
        return self.prefix == "local"

    @property
    def chat(self) -> bool:
        """Whether to use a chat template. If `detects_mode`, the model overrides this."""
        return (self.mode or self.provider.mode) != "completion"

    @property
    def detects_mode(self) -> bool:
        """Whether the mode depends on the model having a chat template."""
        return self.self_hosted and not (self.mode or self.provider.mode)

    @cached_property
    def address(self) -> str | None:
        """The API's base URL, or None if LiteLLM supplies it."""
        name = self.prefix.removeprefix("text-completion-").removesuffix("_chat").upper()
        url = os.environ.get(f"{name}_BASE_URL") or os.environ.get(f"{name}_API_BASE")
        if self.api_base or not url:
            return self.api_base or self.provider.address
        settings = {"model": self.model, "api_base": url}
        return self.from_settings(settings, f"${name}_API_BASE").api_base

    @property
    def is_loopback(self) -> bool:
        host = urlsplit(self.address or "").hostname or ""
        try:
            return ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    @property
    def uses_default_api_base(self) -> bool:
        """Whether `address` is the one that the provider's default key belongs to."""
        if self.provider.address and not self.provider.server:
            return urlsplit(self.address or "")[:2] == urlsplit(self.provider.address)[:2]
        return self.api_base is None

    @property
    def self_hosted(self) -> bool:
        """Whether this is a server such as vLLM, even if named with the `openai/` prefix."""
        if self.provider.openai_compatible:
            return not (self.uses_default_api_base or _OPENAI_MODEL.match(self.name))
        return self.provider.server is not None

    @property
    def uses_litellm(self) -> bool:
        return self.chat and not self.self_hosted

    @property
    def key_variable(self) -> str | None:
        defaults = self.provider.key_variables if self.uses_default_api_base else ()
        return self.api_key_env or next(filter(os.environ.get, defaults), (*defaults, None)[0])

    def get_api_key(self) -> str | None:
        literal = self.api_key.get_secret_value() if self.api_key else None
        return (literal or os.environ.get(self.key_variable or "", "")).strip() or None

    def resolve_options(self) -> dict[str, Any]:
        """Return `options` with each `os.environ/NAME` value replaced by that variable."""
        return {name: expand_environment(value) for name, value in self.options.items()}

    def get_secrets(self) -> list[str]:
        return [*filter(None, [self.get_api_key()]), *find_secrets(self.resolve_options())]


def expand_environment(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: expand_environment(item) for name, item in value.items()}
    if not (isinstance(value, str) and value.startswith(ENVIRONMENT_PREFIX)):
        return value
    variable = value.removeprefix(ENVIRONMENT_PREFIX)
    if variable not in os.environ:
        raise TappError(f"The model's settings read ${variable}, which is not set.")
    return os.environ[variable]


def reject_unknown_settings(names: Iterable[str], known_names: list[str], location: str) -> None:
    for name in names:
        if name not in known_names:
            hint = suggest_name(_SYNONYMS.get(name, name), known_names)
            hint = hint or f" The settings are: {', '.join(known_names)}."
            raise TappError(f"Unknown setting `{name}` in {location}.{hint}")
