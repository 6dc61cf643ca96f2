"""Resolves a model name to its deployments, and builds the back end that serves them."""

import os
from typing import Any

from tapp_dspy.backends.base import Backend
from tapp_dspy.backends.config.deployment import LOCAL_ONLY_SETTINGS, LOCAL_SETTINGS, Deployment
from tapp_dspy.backends.config.file import Config, ModelConfig
from tapp_dspy.backends.config.providers import PROVIDERS, import_litellm
from tapp_dspy.backends.config.secrets import remove_secrets
from tapp_dspy.backends.config.trust import require_trust
from tapp_dspy.errors import TappError, require_extra
from tapp_dspy.utils.formatting import join_names, suggest_name

DEFAULT_MODEL = "local/HuggingFaceTB/SmolLM2-1.7B"


def get_default_model() -> str:
    return os.environ.get("TAPP_MODEL") or Config.load().default or DEFAULT_MODEL


def get_first_deployment(model: str | None) -> Deployment:
    """Return the first deployment of `model`, or of the default model, without loading it."""
    return resolve_model(model or get_default_model())[0][1][0]


def describe_remote_route(model: str | None) -> str | None:
    """Return a sentence that names the addresses of `model` and the file that selected them.

    Return None unless a tapp.toml found in or above the working directory selected a server.
    Nothing is loaded and no request is sent.
    """
    if os.environ.get("TAPP_CONFIG"):  # the user named the file
        return None
    is_default = not (model or os.environ.get("TAPP_MODEL"))
    default_path = Config.load().project_default_path if is_default else None
    name = model or get_default_model()
    resolved = resolve_model(name)
    paths = [default_path, *(config.path for config, _ in resolved if not config.trusted)]
    labels = [d.label for _, deployments in resolved for d in deployments if not d.is_local]
    if not (labels and (path := next(filter(None, paths), None))):
        return None
    return f"{path} routes `{name}` to {join_names(dict.fromkeys(labels))}."


def get_portable_settings(model: str | None, **settings: Any) -> tuple[dict[str, Any], bool]:
    """Return `load_lm` arguments for another machine, and whether a deployment is in process."""
    model = model or get_default_model()
    deployments = _get_trusted_deployments(model, settings)
    return _dump_settings(model, settings, deployments), any(d.is_local for d in deployments)


def load_backend(model: str, **settings: Any) -> Backend:
    deployments = _get_trusted_deployments(model, settings)
    if len(deployments) == 1 and deployments[0].is_local:
        return _load_local(deployments[0])
    from tapp_dspy.backends.remote.deployment_client import DeploymentClient, LocalClient
    from tapp_dspy.backends.remote.router import RemoteBackend

    clients = [
        LocalClient(d, _load_local(d)) if d.is_local else DeploymentClient(d) for d in deployments
    ]
    return RemoteBackend(clients, _dump_settings(model, settings, deployments))


def resolve_model(model: str, **settings: Any) -> list[tuple[ModelConfig, list[Deployment]]]:
    """Return the config and deployments of `model` with `settings` applied, then its fallbacks'."""
    skip_lookup = model.startswith("local/") or "deployments" in settings
    config = Config() if skip_lookup and not settings.get("fallbacks") else Config.load()
    named = None if skip_lookup else config.find_model(model)
    primary = (
        named.with_overrides(settings) if named else ModelConfig(model, {"model": model} | settings)
    )
    resolved = [(primary, [_validate_deployment(d, config) for d in primary.get_deployments()])]
    for name in (name for name in primary.fallbacks if name != primary.name):
        unnamed = ModelConfig(name, {"model": name}, primary.path, primary.trusted)
        fallback = config.find_model(name) or unnamed
        offset = max(d.order for d in resolved[-1][1]) + 1
        shifted = [
            d.model_copy(update={"order": offset + d.order}) for d in fallback.get_deployments()
        ]
        resolved.append((fallback, [_validate_deployment(d, config) for d in shifted]))
    return resolved


def _get_trusted_deployments(model: str, settings: dict[str, Any]) -> list[Deployment]:
    resolved = resolve_model(model, **settings)
    for model_config, deployments in resolved:
        require_trust(model_config, deployments)
    return [deployment for _, deployments in resolved for deployment in deployments]


def _validate_deployment(deployment: Deployment, config: Config) -> Deployment:
    """Return `deployment` with an explicit provider prefix. Raise if its settings conflict."""
    if deployment.prefix not in PROVIDERS or not deployment.name:
        deployment = deployment.model_copy(update={"model": _add_provider(deployment, config)})
    model, names = deployment.model, deployment.model_fields_set - {"model", "order"}
    if invalid := names - LOCAL_SETTINGS if deployment.is_local else names & LOCAL_ONLY_SETTINGS:
        kind = "a server" if deployment.is_local else "a local/ model"
        raise TappError(f"`{min(invalid)}` is a setting for {kind}, which {model} is not.")
    if not (deployment.chat or deployment.provider.supports_completion):
        raise TappError(
            f"{model} has no completion mode: use mode='chat', or for an OpenAI-style "
            f"/completions endpoint, text-completion-openai/{deployment.name} with an api_base."
        )
    if not (deployment.is_local or deployment.address or deployment.uses_litellm):
        raise TappError(f"{model} needs an api_base, such as http://localhost:8000/v1.")
    return deployment


def _add_provider(deployment: Deployment, config: Config) -> str:
    model, litellm = deployment.model, import_litellm()
    if deployment.name and deployment.prefix in litellm.provider_list:
        return model
    if provider := litellm.model_cost.get(model, {}).get("litellm_provider"):
        return f"{provider.partition('-')[0] if 'vertex' in provider else provider}/{model}"
    if deployment.api_base:
        return f"openai/{model}"
    hint = suggest_name(model, config.models)
    if deployment.name:
        hint = hint or suggest_name(deployment.prefix, PROVIDERS) or f" Did you mean local/{model}?"
    advice = " Give a name that `tapp models` lists, local/<hub id> or a LiteLLM model string."
    raise TappError(f"Unknown model `{model}`.{hint or advice}")


def _load_local(deployment: Deployment) -> Backend:
    with require_extra("local", "Running a model in process"):
        from tapp_dspy.backends.local import load_local

    settings = deployment.model_dump(include=LOCAL_SETTINGS, exclude_unset=True, exclude_none=True)
    return load_local(deployment.name, **settings)


def _dump_settings(
    model: str, settings: dict[str, Any], deployments: list[Deployment]
) -> dict[str, Any]:
    """Return settings that load without a config file, unless that file supplies a secret."""
    if any(d.api_key or remove_secrets(d.options) != d.options for d in deployments):
        return {"model": model, **_remove_secret_settings(settings)}
    dumps = [deployment.model_dump(exclude_defaults=True) for deployment in deployments]
    return {"model": model, "deployments": dumps}


def _remove_secret_settings(settings: dict[str, Any]) -> dict[str, Any]:
    saved = {name: value for name, value in settings.items() if name != "api_key"}
    if "options" in saved:
        saved["options"] = remove_secrets(saved["options"])
    if "deployments" in saved:
        saved["deployments"] = [*map(_remove_secret_settings, saved["deployments"])]
    return saved
