"""The settings that a run's journal stores, and the flags that control them."""

import json
from collections.abc import Sequence
from typing import Any

import dspy
from pydantic_core import to_jsonable_python

from tapp_dspy.adapters.field_specs import get_field_specs
from tapp_dspy.data.signature_file import SignatureConfig
from tapp_dspy.module import TAPP
from tapp_dspy.utils.text import hash_text

_FLAGS = {
    "columns": "--column",
    "calibration": "--calibrate or --batch-calibrate",
    "temperature": "--model",
}
# A change of the key also changes these settings, although their flags are the same.
_DERIVED_SETTINGS = {
    "signature": {"instruction", "choices", "prefix", "examples"},
    "choices": {"instruction", "prefix"},
    "instruction": {"prefix"},
    "model": {"prefix"},
    "columns": {"examples"},
}


def get_run_settings(
    module: TAPP, config: SignatureConfig, lm: dspy.BaseLM, batch_calibrate: bool
) -> dict[str, Any]:
    """Return what determines the answers. None equals a key that an older journal lacks."""
    spec = get_field_specs(module.signature)[0]
    choices = list(next(iter(config.outputs.values())).choices)
    is_short_form = config == SignatureConfig.from_instruction(config.instruction, choices)
    examples = json.dumps(to_jsonable_python([dict(demo) for demo in module.demos]))
    return {
        "model": lm.model,
        "temperature": lm.kwargs.get("temperature"),
        "instruction": spec.definition,
        "choices": spec.choices,
        "prefix": module.get_adapter_config(lm).build_prompt(spec, [], {}).demos,
        "template": module.template and module.template.text,
        "calibration": [module.calibrate, batch_calibrate],
        # As text, because the order of the outputs matters.
        "signature": None if is_short_form else config.model_dump_json(exclude_defaults=True),
        "examples": hash_text(examples) if module.demos else None,
    }


def get_changed_flags(changed: Sequence[str]) -> list[str]:
    """Return the flags that explain the `changed` settings."""
    derived = {name for cause in changed for name in _DERIVED_SETTINGS.get(cause, ())}
    flags = (_FLAGS.get(name, f"--{name}") for name in changed if name not in derived)
    return list(dict.fromkeys(flags))
