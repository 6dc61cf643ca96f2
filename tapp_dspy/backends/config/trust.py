"""Prevents a project's config, which may be untrusted, from sending API keys to new addresses."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tapp_dspy.backends.config.deployment import Deployment
from tapp_dspy.backends.config.file import Config, ModelConfig, get_user_config_path
from tapp_dspy.backends.config.secrets import ENVIRONMENT_PREFIX, GENERATION_OPTIONS
from tapp_dspy.errors import TappError
from tapp_dspy.utils.files import write_atomic


@dataclass(frozen=True)
class Grant:
    """Permission to send the API key in the variable `key` to `address`.

    `options` holds the names and the digest of the options that need permission.
    """

    key: str
    address: str
    options: str

    def __str__(self) -> str:
        options = f", with the options {self.options}" if self.options else ""
        return f"{self.key} to {self.address}{options}"


def get_required_grant(deployment: Deployment) -> Grant | None:
    """Return None if `deployment` sends keys only to this machine or to their own provider."""
    if deployment.is_local:
        return None
    options = _describe_unsafe_options(deployment)
    if not options and "://" not in deployment.model:
        default_key = deployment.api_key_env in (None, *deployment.provider.key_variables)
        # LiteLLM may find credentials even when it is given no key.
        keyless = deployment.api_key_env is None and not deployment.uses_litellm
        if deployment.is_loopback or keyless or (deployment.uses_default_api_base and default_key):
            return None
    key = f"${deployment.key_variable}" if deployment.key_variable else "your credentials"
    address = deployment.address if "://" not in deployment.model else None
    return Grant(key, address or deployment.model, options)


def get_missing_grants(config: ModelConfig, deployments: Iterable[Deployment]) -> list[Grant]:
    grants = () if config.trusted else filter(None, map(get_required_grant, deployments))
    return [
        grant
        for grant in dict.fromkeys(grants)
        if grant not in _load_grants()
        and (grant.options or grant.address != config.address_override)
    ]


def require_trust(config: ModelConfig, deployments: Iterable[Deployment]) -> None:
    if missing := get_missing_grants(config, deployments):
        raise TappError(
            f"{config.path} would send {missing[0]}. "
            f"To allow that, run: tapp models trust {config.name}"
        )


def save_grants(grants: Iterable[Grant]) -> None:
    path = _get_grants_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"format": 1, "grants": [asdict(grant) for grant in (*_read_grants(), *grants)]}
    write_atomic(path, [json.dumps(document, indent=2), "\n"])


def _describe_unsafe_options(deployment: Deployment) -> str:
    unsafe = {
        name: value
        for name, value in sorted(deployment.options.items())
        if ENVIRONMENT_PREFIX in json.dumps(value)
        or (deployment.uses_litellm and name not in GENERATION_OPTIONS)
    }
    digest = hashlib.sha256(json.dumps(unsafe).encode()).hexdigest()[:32]
    return f"{', '.join(unsafe)} ({digest})" if unsafe else ""


def _load_grants() -> list[Grant | None]:
    """Return the saved grants, and those that the user's own config implies."""
    grants: list[Grant | None] = [*_read_grants()]
    for config in Config.load_user_config().models.values():
        with suppress(TappError):  # a model that reads an unset variable grants nothing
            grants += map(get_required_grant, config.get_deployments())
    return grants


def _read_grants() -> list[Grant]:
    if not (path := _get_grants_path()).exists():
        return []
    with suppress(ValueError, LookupError, TypeError):
        document = json.loads(path.read_bytes())
        if document["format"] == 1:
            return [Grant(**grant) for grant in document["grants"]]
    raise TappError(f"{path} is corrupt, or from a newer version: delete it and trust again.")


def _get_grants_path() -> Path:
    return get_user_config_path().with_name("trusted.json")
