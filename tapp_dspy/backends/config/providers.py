"""Providers, keyed by the part of a model string before the first slash."""

import os
from dataclasses import dataclass
from typing import Any, Literal

ServerKind = Literal["vllm", "sglang", "llama.cpp", "ollama", "other"]


@dataclass(frozen=True)
class Provider:
    """A provider's defaults and capabilities.

    Attributes:
        key_variables: The environment variables that may hold its API key.
        server: For self-hosted servers, the kind to assume. None for a hosted service.
        supports_completion: It has an endpoint that applies no chat template.
        mode: The mode that the prefix itself selects.
        openai_compatible: The prefix also names self-hosted servers that implement OpenAI's API.
    """

    address: str | None = None
    key_variables: tuple[str, ...] = ()
    server: ServerKind | None = None
    supports_completion: bool = True
    mode: Literal["completion"] | None = None
    openai_compatible: bool = False


_OPENAI = "https://api.openai.com/v1", ("OPENAI_API_KEY",)
_OLLAMA = "http://localhost:11434"
PROVIDERS = {
    "openai": Provider(*_OPENAI, openai_compatible=True),
    "text-completion-openai": Provider(*_OPENAI, mode="completion", openai_compatible=True),
    "anthropic": Provider("https://api.anthropic.com", ("ANTHROPIC_API_KEY",), None, False),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        supports_completion=False,
    ),
    "together_ai": Provider(
        "https://api.together.ai/v1", ("TOGETHER_API_KEY", "TOGETHERAI_API_KEY")
    ),
    "fireworks_ai": Provider(
        "https://api.fireworks.ai/inference/v1", ("FIREWORKS_API_KEY", "FIREWORKS_AI_API_KEY")
    ),
    "openrouter": Provider("https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",)),
    "deepinfra": Provider("https://api.deepinfra.com/v1/openai", ("DEEPINFRA_API_KEY",)),
    "hosted_vllm": Provider(None, ("HOSTED_VLLM_API_KEY",), "vllm"),
    "llamafile": Provider("http://127.0.0.1:8080/v1", (), "llama.cpp"),
    "lm_studio": Provider("http://localhost:1234/v1", server="other"),
    "ollama": Provider(_OLLAMA, server="ollama"),
    "ollama_chat": Provider(_OLLAMA, server="ollama"),
    "local": Provider(server="other"),
}


def get_provider(name: str) -> Provider:
    """Return the provider `name`. LiteLLM supplies the address of one not in `PROVIDERS`."""
    key_variable = f"{name.upper()}_API_KEY"
    return PROVIDERS.get(name) or Provider(None, (key_variable,), supports_completion=False)


def import_litellm() -> Any:
    """Import LiteLLM, configured not to fetch its price table or read a `.env` file."""
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_OFFLINE_MODE", "true")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    os.environ.setdefault("LITELLM_LOG", "CRITICAL")
    import litellm

    litellm.telemetry = False
    litellm.suppress_debug_info = True
    return litellm
