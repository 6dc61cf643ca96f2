"""`TAPP`: a `dspy.Predict` that carries a task-agnostic prefix."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import dspy

from tapp_dspy.adapters.answer import Answer
from tapp_dspy.adapters.config import AdapterConfig
from tapp_dspy.adapters.encoder import DEFAULT_ENCODER
from tapp_dspy.adapters.field_specs import get_field_specs
from tapp_dspy.adapters.tapp_adapter import TAPPAdapter
from tapp_dspy.adapters.values import fill_defaults
from tapp_dspy.backends.bridge import get_backend
from tapp_dspy.errors import TappError
from tapp_dspy.prefix.prefix import Prefix
from tapp_dspy.templates import Template
from tapp_dspy.utils.dspy_compat import set_class

STATE_FORMAT = 2  # adds `encoder` to format 1
DEFAULT_PREFIX = Prefix.default()


class TAPPPrediction(dspy.Prediction):
    """Holds the signature's output fields and nothing else, as `dspy.Predict`'s does."""

    _answers: Mapping[str, Answer]

    def get_details(self, field: str | None = None) -> Answer:
        """Return the confidence, truncation and usage of `field`, by default the last output."""
        if field is not None and field not in self._answers:
            raise TappError(f"There is no output `{field}`, only {', '.join(self._answers)}.")
        return self._answers[field or list(self._answers)[-1]]

    def copy(self, **kwargs: Any) -> Self:
        copied: Self = super().copy(**kwargs)
        copied._answers = self._answers
        return copied


class TAPP(dspy.Predict):
    """Follows a signature with no labels and no training. It stands wherever `dspy.Predict` does.

        route = TAPP("ticket -> team: Literal['billing', 'shipping']")
        route(ticket="I was charged twice.").team

    Args:
        signature: Any that `dspy.Predict` takes, except one with images, audio or files.
        prefix: The built-in one by default; None for no prefix.
        calibrate: Correct scored choices for the labels that the model favors on any input.
        read_choices: For a `str` output, score the choices that the instruction offers.
        lead_in: Text to put just before the last `Input:`.
        template: For a FLAN-tuned model: "flan", or text with `{instruction}` and `{input}`.
        encoder: The sentence encoder that helps to score a list of labels in process, or None.
        **config: Generation options, such as `max_tokens` (128 by default) or `temperature`.
    """

    encoder: str | None = DEFAULT_ENCODER  # also the value for a pickle of format 1

    def __init__(
        self,
        signature: str | type[dspy.Signature],
        prefix: Prefix | None = DEFAULT_PREFIX,
        *,
        calibrate: bool = True,
        read_choices: bool = True,
        lead_in: str = "",
        template: str | None = None,
        encoder: str | None = DEFAULT_ENCODER,
        callbacks: list[Any] | None = None,
        **config: Any,
    ) -> None:
        super().__init__(signature, callbacks=callbacks, **config)
        if not isinstance(prefix, Prefix | None):
            raise TappError("`prefix` takes a Prefix or None: read a file with Prefix.load(path).")
        # Not in `demos`, which optimizers overwrite.
        self.prefix = Prefix() if prefix is None else prefix
        self.calibrate = calibrate
        self.read_choices = read_choices
        self.lead_in = lead_in
        self.encoder = encoder
        self.template = None if template is None else Template.from_name_or_text(template)
        get_field_specs(self.signature)  # raises for an unsupported field, before any call

    def get_adapter_config(self, lm: dspy.BaseLM | None = None) -> AdapterConfig:
        """Return this module's settings, with the prefix that `lm` gets."""
        prefix = self.prefix.for_model(lm.model) if lm else self.prefix
        options = self.lead_in, self.calibrate, self.read_choices, self.template, self.encoder
        return AdapterConfig(prefix, *options)

    def render(self, **inputs: Any) -> str:
        """Return the text of the first output field's prompt for `inputs`. No model is needed."""
        values = fill_defaults(self.signature, inputs)
        spec = get_field_specs(self.signature, self.fields)[0]
        return (
            self.get_adapter_config(self.lm or dspy.settings.lm)
            .build_prompt(spec, self.demos, values)
            .text
        )

    def forward(self, **kwargs: Any) -> TAPPPrediction:
        with dspy.context(adapter=(adapter := TAPPAdapter(self.get_adapter_config()))):
            return _attach_answers(super().forward(**kwargs), adapter.answers)

    async def aforward(self, **kwargs: Any) -> TAPPPrediction:
        with dspy.context(adapter=(adapter := TAPPAdapter(self.get_adapter_config()))):
            return _attach_answers(await super().aforward(**kwargs), adapter.answers)

    def batch(self, examples: Sequence[Any], num_threads: int | None = None, **options: Any) -> Any:
        """As `dspy.Module.batch`, with enough threads by default to keep the back end busy."""
        if num_threads is None and (backend := get_backend(self.lm or dspy.settings.lm)):
            num_threads = backend.concurrency
        # DSPy sends a slow row again, which only lengthens the queue that it waits in.
        return super().batch(examples, num_threads, **{"timeout": 0, **options})

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        settings = {
            "format": STATE_FORMAT,
            "prefix": self.prefix.to_dict(),
            "lead_in": self.lead_in,
            "calibrate": self.calibrate,
            "read_choices": self.read_choices,
            "template": self.template and self.template.text,
            "encoder": self.encoder,
        }
        return {**super().dump_state(json_mode), "tapp": settings}

    def load_state(self, state: dict[str, Any], *, allow_unsafe_lm_state: bool = False) -> Self:
        state = dict(state)
        settings = state.pop("tapp", None)
        if settings is None:
            raise TappError("This state has no prefix: it was not saved from a TAPP module.")
        if settings.get("format") not in range(1, STATE_FORMAT + 1):
            raise TappError(f"This state has format {settings.get('format')}: upgrade tapp-dspy.")
        prefix = Prefix.from_dict(settings["prefix"])
        template = (
            Template.from_name_or_text(settings["template"]) if settings["template"] else None
        )
        super().load_state(state, allow_unsafe_lm_state=allow_unsafe_lm_state)
        self.prefix, self.lead_in, self.calibrate = (
            prefix,
            settings["lead_in"],
            settings["calibrate"],
        )
        self.read_choices, self.template = settings["read_choices"], template
        self.encoder = settings.get("encoder", DEFAULT_ENCODER)
        return self


def _attach_answers(prediction: Any, answers: Mapping[str, Answer]) -> TAPPPrediction:
    set_class(prediction, TAPPPrediction)
    result: TAPPPrediction = prediction
    result._answers = answers
    return result
