"""Experimental conditions. Each is data: a source of demonstrations, and its transforms."""

from typing import Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tapp_dspy import templates
from tapp_dspy.templates import Template

Baseline = Literal["copy-input", "copy-demo", "no-model", "majority"]
Decoding = Literal["text", "read", "choices", "rank"]
Source = Literal["none", "built-in", "file", "rules", "overlap", "nearest", "category", "output"]
Transform = Literal[
    "random-instruction", "random-instruction-choices", "random-input", "random-output", "shuffle"
]


class ModuleOptions(BaseModel):
    """The flags with which `tapp run` builds its module, as JSON where they are structured.

    Attributes:
        examples: Each few-shot example's encoded inputs, and the JSON of its outputs.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    signature: str
    prefix: str
    calibrate: bool = True
    examples: tuple[tuple[str, str], ...] = ()


class Condition(BaseModel):
    """`Condition()` is the instruction and the input, with no prefix.

    Attributes:
        floor: The baseline that predicts in place of a model.
        source: The source of the prefix.
        file: The prefix file, if `source` is "file". `{seed}` is replaced by the seed.
        k: The number of demonstrations in a sampled prefix.
        classification: How many of the `k` come from classification tasks. None means all.
        transforms: Applied to the prefix, in order.
        shots: The number of few-shot examples that follow the task's definition.
        decoding: "read" lets `TAPP` infer choices from the definition, as it does by default.
            "choices" declares the choices that a definition names, as a `Literal` would.
            "rank" also declares them, but is uncalibrated and lists no options in a template.
        template: A FLAN template's name or text. Its `{options}` are the named choices.
        module: Build the module as `tapp run` does, in place of `shots` and `decoding`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    floor: Baseline | None = None
    source: Source = "none"
    file: str | None = None
    k: int = Field(default=8, ge=1, le=64)
    classification: int | None = Field(default=None, ge=0)
    transforms: tuple[Transform, ...] = ()
    shots: int = Field(default=0, ge=0, le=64)
    decoding: Decoding = "text"
    template: str | None = None
    # Omitted when unset, so that the settings of stored runs still compare equal.
    module: ModuleOptions | None = Field(default=None, exclude_if=lambda value: value is None)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.source == "file") != (self.file is not None):
            raise ValueError('source = "file" and `file` must be set together')
        if self.floor and (self.source != "none" or self.shots):
            raise ValueError("`floor` cannot be combined with `source` or `shots`")
        if self.transforms and self.source == "none":
            raise ValueError("`transforms` requires a `source`")
        if self.classification is not None and (
            self.source != "rules" or self.classification > self.k
        ):
            raise ValueError('`classification` requires source = "rules", and is at most `k`')
        if self.template is not None:
            Template.from_name_or_text(self.template)
        return self

    @property
    def declares_choices(self) -> bool:
        return self.decoding in ("choices", "rank")

    @property
    def is_seeded(self) -> bool:
        is_sampled = self.source in ("rules", "overlap", "category", "output")
        is_random = bool(self.transforms or self.shots) or self.floor == "no-model"
        return is_sampled or is_random or "{seed}" in (self.file or "")


BASE, METHOD, RUN = "base", "tapp", "run"
NO_MODEL: Final = "no-model"
MAJORITY: Final = "majority"

BUILT_IN_CONDITIONS: dict[str, Condition] = {
    BASE: Condition(),
    METHOD: Condition(source="rules"),
    "default": Condition(source="built-in", decoding="read"),
    "base-read": Condition(decoding="read"),
    "base-choices": Condition(decoding="choices"),
    "tapp-choices": Condition(source="rules", decoding="choices"),
    "default-choices": Condition(source="built-in", decoding="choices"),
    "nearest": Condition(source="nearest"),
    "category": Condition(source="category"),
    "output": Condition(source="output"),
    "few-shot": Condition(shots=4),
    "tapp-few-shot": Condition(source="rules", k=4, shots=4),
    "few-shot-8": Condition(shots=8),
    "random-instruction": Condition(source="rules", transforms=("random-instruction",)),
    "random-instruction-choices": Condition(
        source="rules", transforms=("random-instruction-choices",)
    ),
    "random-input": Condition(source="rules", transforms=("random-input",)),
    "random-output": Condition(source="rules", transforms=("random-output",)),
    "overlap": Condition(source="overlap"),
    "shuffled": Condition(source="rules", transforms=("shuffle",)),
    **{f"k-{k}": Condition(source="rules", k=k) for k in range(1, 8)},
    **{f"classification-{n}": Condition(source="rules", classification=n) for n in range(8)},
    **{name: Condition(template=name) for name in templates.NAMED_TEMPLATES},
    "flan-rank": Condition(template="flan", decoding="rank"),
    "flan-few-shot": Condition(template="flan", shots=4),
    "copy-input": Condition(floor="copy-input"),
    "copy-demo": Condition(floor="copy-demo"),
    NO_MODEL: Condition(floor=NO_MODEL),
    MAJORITY: Condition(floor=MAJORITY),
}
