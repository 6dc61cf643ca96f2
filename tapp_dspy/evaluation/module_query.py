"""The query of the condition `run`, whose module is built as `tapp run` builds it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

from pydantic import TypeAdapter

from tapp_dspy.adapters.field_specs import get_field_specs
from tapp_dspy.adapters.prompt import Prompt
from tapp_dspy.data.signature_file import SignatureConfig
from tapp_dspy.data.task import Task
from tapp_dspy.evaluation.conditions import Condition, ModuleOptions
from tapp_dspy.evaluation.protocols import Query, Shot
from tapp_dspy.module import TAPP
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.prefix.prefix import Prefix
from tapp_dspy.utils.text import hash_text


@dataclass(frozen=True, kw_only=True)
class ModuleQuery(Query):
    """One call answers every output of the signature. The prompt shown is the first output's."""

    options: ModuleOptions
    dropped_count: int = 0

    def module(self) -> TAPP:
        return _build_module(self.options, self.template)

    def get_inputs(self) -> dict[str, Any]:
        return decode_inputs(self.input, list(self.module().signature.input_fields))

    def build_prompt(self) -> Prompt:
        module = self.module()
        field_spec = get_field_specs(module.signature)[0]
        prompt = module.get_adapter_config().build_prompt(
            field_spec, module.demos, self.get_inputs()
        )
        for _ in range(self.dropped_count):
            prompt = prompt.truncate_demos()
        return prompt

    def compute_digest(self) -> str:
        return hash_text(json.dumps([_hash_options(self.options), self.template, self.input]))

    def drop_demos(self, count: int) -> Self:
        return replace(self, dropped_count=count)


def build_query(
    condition: Condition, task: Task, text: str, demos: Sequence[Demo], shots: Sequence[Shot]
) -> Query:
    """Build the query of `condition` for the input `text` of `task`."""
    if not (options := condition.module):
        return Query.from_condition(condition, task, text, demos, shots)
    parts = task.definition, text, (*demos,), options.examples
    return ModuleQuery(*parts, template=condition.template, options=options)


def encode_inputs(values: Mapping[str, Any]) -> str:
    """Return `values` as the input of an `Instance`: a single field's text, or else JSON."""
    return str(*values.values()) if len(values) == 1 else json.dumps(values, ensure_ascii=False)


def decode_inputs(text: str, names: Sequence[str]) -> dict[str, Any]:
    return {names[0]: text} if len(names) == 1 else dict(json.loads(text))


@lru_cache(maxsize=8)
def _hash_options(options: ModuleOptions) -> str:
    return hash_text(options.model_dump_json())


@lru_cache(maxsize=8)
def _build_module(options: ModuleOptions, template: str | None) -> TAPP:
    config = SignatureConfig.model_validate(json.loads(options.signature))
    signature, prefix = config.build_signature(), Prefix.from_dict(json.loads(options.prefix))
    module = TAPP(signature, prefix, calibrate=options.calibrate, template=template)
    validators: dict[str, TypeAdapter[Any]] = {
        name: TypeAdapter(field.annotation) for name, field in signature.output_fields.items()
    }
    module.demos = [
        decode_inputs(text, config.input_fields)
        | {
            name: validators[name].validate_python(value)
            for name, value in json.loads(outputs).items()
        }
        for text, outputs in options.examples
    ]
    return module
