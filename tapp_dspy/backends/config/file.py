"""Reads named models from the project's and the user's tapp.toml."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from platformdirs import user_config_path

from tapp_dspy.backends.config.deployment import (
    Deployment,
    expand_environment,
    reject_unknown_settings,
)
from tapp_dspy.errors import TappError
from tapp_dspy.utils.validation import read_toml

FILE_NAME = "tapp.toml"
MAX_FILE_BYTES = 1 << 20


def get_user_config_path() -> Path:
    return user_config_path("tapp", appauthor=False) / FILE_NAME


@dataclass(frozen=True)
class ModelConfig:
    """The configuration of one model name.

    Attributes:
        settings: `Deployment` settings, with optional `deployments` overrides and `fallbacks`.
        path: The source file, or None for arguments.
        trusted: The user wrote it, so it may send API keys to any address.
        address_override: An `api_base` that the caller passed in place of the file's.
    """

    name: str
    settings: Mapping[str, Any] = field(repr=False)
    path: Path | None = None
    trusted: bool = True
    address_override: str | None = None

    @property
    def location(self) -> str:
        return f"the model `{self.name}`" + (f" of {self.path}" if self.path else "")

    @property
    def fallbacks(self) -> list[str]:
        return self._get_list("fallbacks", str, "model names")

    def get_deployments(self) -> list[Deployment]:
        common = _get_deployment_settings(self.settings)
        return [self._build_deployment(common | variant) for variant in self._variants]

    def with_overrides(self, settings: Mapping[str, Any]) -> Self:
        overrides, address = _get_deployment_settings(settings), None
        if "api_base" in settings:  # the configured key belongs to the configured address
            overrides = {"api_key_env": None, "api_key": None} | overrides
            address = str(settings["api_base"]).rstrip("/")
        variants = [variant | overrides for variant in self._variants]
        merged = {**self.settings, **settings, "deployments": variants}
        return replace(self, settings=merged, address_override=address)

    def expand_wildcard(self, name: str, match: str) -> Self:
        """Return a copy called `name`, with `match` in place of each `*` in its models."""
        variants = [
            {**variant, "model": deployment.model.replace("*", match)}
            for variant, deployment in zip(self._variants, self.get_deployments(), strict=True)
        ]
        return replace(self, name=name, settings={**self.settings, "deployments": variants})

    @property
    def _variants(self) -> list[dict[str, Any]]:
        return self._get_list("deployments", dict, "tables") or [{}]

    def _build_deployment(self, settings: dict[str, Any]) -> Deployment:
        if "api_base" in settings:
            settings["api_base"] = expand_environment(settings["api_base"])
        deployment = Deployment.from_settings(settings, self.location)
        if deployment.is_local and self.path and (self.path.parent / deployment.name).is_dir():
            directory = (self.path.parent / deployment.name).resolve()
            return deployment.model_copy(update={"model": f"local/{directory}"})
        return deployment

    def _get_list(self, key: str, item_type: type, noun: str) -> list[Any]:
        items = self.settings.get(key, [])
        if not isinstance(items, list | tuple) or not all(isinstance(i, item_type) for i in items):
            raise TappError(f"Check `{key}` in {self.location}: it should be a list of {noun}.")
        return list(items)


@dataclass(frozen=True)
class Config:
    """`project_default_path` is the project's file, if `default` comes from it."""

    models: Mapping[str, ModelConfig] = field(default_factory=dict)
    default: str | None = None
    project_default_path: Path | None = None

    @classmethod
    def load(cls) -> Config:
        """Merge the user's file with the project's, which takes precedence."""
        user, project_path = cls.load_user_config(), _find_project_file()
        if project_path is None or project_path == get_user_config_path():
            return user
        project = _read_config(project_path, trusted=False)
        default_path = project_path if project.default else None
        return Config(
            {**user.models, **project.models}, project.default or user.default, default_path
        )

    @staticmethod
    def load_user_config() -> Config:
        path = get_user_config_path()
        return _read_config(path, trusted=True) if path.is_file() else Config()

    def find_model(self, name: str) -> ModelConfig | None:
        """Return the model called `name`, or else the longest wildcard that matches `name`."""
        if name in self.models:
            return self.models[name]
        for pattern in sorted(self.models, key=len, reverse=True):
            if pattern.endswith("*") and name.startswith(pattern[:-1]):
                return self.models[pattern].expand_wildcard(name, name[len(pattern) - 1 :])
        return None


def _get_deployment_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in settings.items() if k not in ("deployments", "fallbacks")}


def _find_project_file() -> Path | None:
    if path := os.environ.get("TAPP_CONFIG"):
        return Path(path).expanduser().absolute()
    paths = (directory / FILE_NAME for directory in (Path.cwd(), *Path.cwd().parents))
    return next(filter(Path.is_file, paths), None)


def _read_config(path: Path, trusted: bool) -> Config:
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return Config(_read_model_list(path, trusted))
    document, models = _read_document(path), {}
    if list_path := document.get("model_list"):
        models = _read_model_list(path.parent / Path(list_path).expanduser(), trusted)
    for name, settings in document.get("models", {}).items():
        if not isinstance(settings, dict):
            raise TappError(f"Check `{name}` in {path}: a model is a table, [models.NAME].")
        models[name] = ModelConfig(name, settings, path, trusted)
        _validate_model_config(models[name])
    return Config(models, document.get("default"))


def _validate_model_config(config: ModelConfig) -> None:
    table_names = [name for name, value in config.settings.items() if isinstance(value, dict)]
    if table_names and table_names == [*config.settings] and "options" not in table_names:
        name = f"{config.name}.{table_names[0]}"
        raise TappError(f'In {config.path}, quote a name that has a dot: [models."{name}"].')
    if any(deployment.api_key for deployment in config.get_deployments()):
        raise TappError(
            f"Remove `api_key` from {config.location}: put the key in an environment variable, "
            "and set `api_key_env` to that variable's name."
        )


def _read_document(path: Path) -> dict[str, Any]:
    document = read_toml(_check_file(path))
    types = {"default": str, "model_list": str, "models": dict}
    reject_unknown_settings(document, list(types), str(path))
    for key, value in document.items():
        if not isinstance(value, types[key]):
            expected = "a string" if types[key] is str else "tables, each headed [models.NAME]"
            raise TappError(f"Check `{key}` in {path}: it should be {expected}.")
    return document


def _read_model_list(path: Path, trusted: bool) -> dict[str, ModelConfig]:
    from tapp_dspy.backends.config.model_list import read_model_list

    models = read_model_list(_check_file(path))
    return {name: ModelConfig(name, settings, path, trusted) for name, settings in models.items()}


def _check_file(path: Path) -> Path:
    if not path.is_file():
        raise TappError(f"There is no config file {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise TappError(f"{path} is over 1 MiB, too large for a config file.")
    return path
