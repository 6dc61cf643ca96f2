"""The settings of a tuning run: flags override a TOML file, which overrides a preset."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from tapp_dspy.errors import TappError
from tapp_dspy.templates import NAMED_TEMPLATES
from tapp_dspy.utils.validation import read_toml, validate_model

PRESETS: dict[str, dict[str, Any]] = {
    "flan": {},
    "laptop": {
        "steps": 300,
        "batch_tokens": 2048,
        "max_input_tokens": 448,
        "max_target_tokens": 64,
        "learning_rate": 1e-4,
    },
}
# Adapters are untrained, so they need a higher learning rate than pretrained weights.
ADAPTER_LEARNING_RATES = {"lora": 5e-4, "prompt": 1e-2}


class TableSource(BaseModel):
    """A labelled table to train on. `data` is any source that `tapp run` reads."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str
    instruction: str = Field(min_length=1)
    cluster: str = Field(min_length=1)
    column: str = "input"
    label_column: str = "label"
    choices: tuple[str, ...] = ()
    split: str | None = None
    sheet: str | None = None
    encoding: str | None = None


class MixtureConfig(BaseModel):
    """The defaults are FLAN's. docs/tuning.md explains each key."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str | None = None
    tables: tuple[TableSource, ...] = ()
    hold_out: tuple[str, ...] = ()
    clusters: PositiveInt | None = None
    templates: str = "flan"
    few_shot_share: float = Field(default=0.0, ge=0, le=1)
    shots: int = Field(default=2, ge=1, le=16)
    most_examples: PositiveInt = 30_000
    mixing_cap: PositiveInt = 3_000
    seed: int = Field(default=1, ge=0)


class TrainingConfig(MixtureConfig):
    model: str = "HuggingFaceTB/SmolLM2-135M"
    method: Literal["full", "lora", "prompt"] = "full"
    learning_rate: PositiveFloat = 3e-5
    steps: PositiveInt = 30_000
    batch_tokens: PositiveInt = 8_192
    max_input_tokens: PositiveInt = 1_024
    max_target_tokens: PositiveInt = 256
    packing: bool = True
    lora_rank: PositiveInt = 16
    soft_tokens: PositiveInt | None = None
    prefix: str | None = None
    checkpoint_steps: PositiveInt = 50

    @classmethod
    def from_preset(cls, /, preset: str = "flan", **settings: Any) -> Self:
        """Return `preset` overridden by `settings`. An invalid value raises `TappError`."""
        if str(preset) not in PRESETS:
            raise TappError(f"There is no preset {preset!r}: try {' or '.join(PRESETS)}.")
        rate = ADAPTER_LEARNING_RATES.get(str(settings.get("method")))
        merged = {**PRESETS[preset], **({"learning_rate": rate} if rate else {}), **settings}
        if isinstance(model := merged.get("model"), str):
            merged["model"] = model.removeprefix("local/")
        return validate_model(cls, merged, "The tuning configuration")


class _ExperimentFile(BaseModel):
    model_config = ConfigDict(extra="allow")

    variants: dict[Annotated[str, Field(pattern=r"^\w[\w.+-]{0,59}$")], dict[str, Any]] = {}


def read_variants(path: Path | None, **flags: Any) -> dict[str, TrainingConfig]:
    """Return a config per `[variants.NAME]` table in `path`, or one named "" if it has none.

    Relative paths are resolved against the file. `flags` that are not None override its keys.
    """
    overrides = {name: value for name, value in flags.items() if value is not None}
    if path is None:
        return {"": TrainingConfig.from_preset(**overrides)}
    file = validate_model(_ExperimentFile, read_toml(path), str(path))
    shared = file.model_extra or {}
    return {
        name: TrainingConfig.from_preset(
            **_resolve_paths(shared | variant, path.parent) | overrides
        )
        for name, variant in (file.variants or {"": {}}).items()
    }


def _resolve_paths(settings: dict[str, Any], base: Path) -> dict[str, Any]:
    resolved = dict(settings)
    for key in ("data", "templates", "prefix"):
        name = settings.get(key)
        is_named_template = key == "templates" and str(name) in NAMED_TEMPLATES
        if isinstance(name, str) and not is_named_template and not name.startswith("hf:"):
            resolved[key] = str(base / Path(name).expanduser())
    if isinstance(tables := settings.get("tables"), list):
        resolved["tables"] = [_resolve_paths(t, base) if isinstance(t, dict) else t for t in tables]
    return resolved
