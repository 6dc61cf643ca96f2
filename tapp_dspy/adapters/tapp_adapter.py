"""The DSPy adapter behind `TAPP`: one prompt, and one typed answer, per output field."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import dspy

from tapp_dspy.adapters.answer import Answer
from tapp_dspy.adapters.config import AdapterConfig, Values
from tapp_dspy.adapters.dispatch import answer_field
from tapp_dspy.adapters.field_parsers import ToolCallParser
from tapp_dspy.adapters.field_request import FieldRequest
from tapp_dspy.adapters.field_specs import OutputFieldSpec, get_field_specs
from tapp_dspy.adapters.lm_calls import CallGenerator, arun_calls, run_calls
from tapp_dspy.adapters.prompt import Prompt
from tapp_dspy.adapters.tools import build_call_schema
from tapp_dspy.adapters.values import fill_defaults
from tapp_dspy.backends.bridge import get_backend


class TAPPAdapter(dspy.Adapter):
    """Serves one call of a `TAPP` module, and keeps the first completion's details in `answers`.

    It is in `dspy.settings` only until `Predict` has fetched it. The model is called under the
    caller's own adapter again, so that a module that a callback or an LM runs cannot inherit it.
    """

    def __init__(self, config: AdapterConfig) -> None:
        super().__init__()
        self.config = config
        self.answers: dict[str, Answer] = {}
        self._decision_config: Values = {}
        self._outer_adapter = dspy.settings.adapter

    def with_decisions(self, fields: Values) -> Self:
        """DSPy's hook for an adapter that measures the probabilities of decisions itself."""
        self._decision_config = fields
        return self

    def __call__(self, lm: Any, lm_kwargs: Any, signature: Any, demos: Any, inputs: Any) -> Any:
        with self._restore_context():
            return run_calls(self._complete_all(lm, lm_kwargs, signature, demos, inputs))

    async def acall(self, lm: Any, lm_kwargs: Any, signature: Any, demos: Any, inputs: Any) -> Any:
        with self._restore_context():
            return await arun_calls(self._complete_all(lm, lm_kwargs, signature, demos, inputs))

    def format(self, signature: Any, demos: Sequence[Values], inputs: Values) -> Prompt:
        """Return the prompt for the first output field that is not in `inputs`."""
        specs = get_field_specs(signature, self._decision_config)
        spec = next(spec for spec in specs if spec.name not in inputs)
        return self.config.build_prompt(spec, demos, inputs)

    def parse(
        self,
        signature: Any,
        completion: str,
        spec: OutputFieldSpec | None = None,
        input_text: str = "",
        is_constrained: bool = False,
    ) -> dict[str, Any]:
        """Return the value that `completion` gives `spec`, by default the first output field.

        Raises:
            ValueError: With the reason why `completion` is not a value of the field.
        """
        spec = spec or get_field_specs(signature, self._decision_config)[0]
        return {spec.name: spec.parse(completion, input_text, is_constrained)}

    def _restore_context(self) -> Any:
        # Raw tokens stay out of DSPy's stream, whose listeners would look for another format.
        return dspy.context(adapter=self._outer_adapter, send_stream=None)

    def _complete_all(
        self, lm: Any, config: Values, signature: Any, demos: Sequence[Values], inputs: Values
    ) -> CallGenerator[list[dict[str, Any]]]:
        backend = get_backend(lm)
        prefix, is_chat = self.config.prefix.for_model(lm.model), backend is None or backend.chat
        self.config = replace(self.config, prefix=prefix.for_chat() if is_chat else prefix)
        completions = []
        for sample_config in _split_samples({**lm.kwargs, **config}):
            answers, values = {}, fill_defaults(signature, inputs)
            for spec in get_field_specs(signature, self._decision_config):
                if isinstance(spec.parser, ToolCallParser):
                    spec = replace(spec, schema=build_call_schema(values.values(), config))
                prompt = self.format(signature, demos, values)
                request = FieldRequest(lm, backend, sample_config, signature, spec, prompt)
                answers[spec.name] = yield from answer_field(request, self.config, self.parse)
                values[spec.name] = answers[spec.name].value
            self.answers = self.answers or answers
            completions.append({name: answer.value for name, answer in answers.items()})
        return completions


def _split_samples(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a config for each of the `n` completions, each with its own key in DSPy's cache."""
    if (count := config.get("n") or 1) == 1:
        return [config]
    seed, rollout_id = config.get("seed"), config.get("rollout_id")
    return [
        {
            **config,
            "rollout_id": (rollout_id, index),
            "seed": None if seed is None else seed + index,
        }
        for index in range(count)
    ]
