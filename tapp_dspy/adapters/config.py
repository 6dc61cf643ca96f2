"""The settings of a `TAPP` module, and the prompts that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tapp_dspy.adapters.field_specs import OutputFieldSpec
from tapp_dspy.adapters.prompt import Prompt
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.prefix.prefix import Prefix
from tapp_dspy.templates import Template

type Values = Mapping[str, Any]


@dataclass(frozen=True)
class AdapterConfig:
    """The arguments of `TAPP` that decide how it prompts and scores."""

    prefix: Prefix
    lead_in: str
    calibrate: bool
    read_choices: bool
    template: Template | None
    encoder: str | None

    def build_prompt(
        self, spec: OutputFieldSpec, demos: Sequence[Values], values: Values
    ) -> Prompt:
        """Return the prompt for `spec` and the input `values`."""
        prefix_demos = self.prefix.get_demos(categorical=spec.is_categorical, form=spec.form)
        return Prompt(
            demos=tuple(map(self._format_demo, prefix_demos)),
            definition=spec.definition,
            shots=spec.format_shots(demos),
            input=spec.format_input(values),
            lead_in=self.lead_in,
            template=self.template,
            choices=spec.choices,
        )

    def _format_demo(self, demo: Demo) -> str:
        if self.template is None:
            return demo.text
        return self.template.format_demo(demo.instruction, demo.input, demo.output, demo.choices)
