"""The condition `run`, which does to a labelled table what `tapp run` does with the same flags."""

import json
from collections.abc import Sequence

import dspy
from pydantic_core import to_jsonable_python

from tapp_dspy.data.signature_file import SignatureConfig
from tapp_dspy.data.task import Task
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.baselines import select_baseline
from tapp_dspy.evaluation.conditions import RUN, Condition, ModuleOptions
from tapp_dspy.evaluation.experiment import Experiment
from tapp_dspy.evaluation.module_query import encode_inputs
from tapp_dspy.prefix.prefix import Prefix
from tapp_dspy.utils.validation import validate_model


def build_run_condition(
    config: SignatureConfig,
    prefix: Prefix,
    prefix_file: str | None,
    template: str | None,
    calibrate: bool,
    examples: Sequence[dspy.Example],
) -> Condition:
    """Build the condition for the flags of `tapp run`. `prefix_file` is the value of --prefix."""

    def encode_example(example: dspy.Example) -> tuple[str, str]:
        outputs = to_jsonable_python({name: example[name] for name in config.output_fields})
        return encode_inputs({name: example[name] for name in config.input_fields}), json.dumps(
            outputs
        )

    module = ModuleOptions(
        signature=config.model_dump_json(exclude_defaults=True),
        prefix=json.dumps(prefix.to_dict()),
        calibrate=calibrate,
        examples=tuple(map(encode_example, examples)),
    )
    source = "built-in" if prefix_file is None else "none" if prefix == Prefix() else "file"
    file = prefix_file if source == "file" else None
    fields = {"source": source, "file": file, "template": template, "module": module}
    return validate_model(Condition, fields, "The command")


def add_run_condition(
    experiment: Experiment, condition: Condition, tasks: Sequence[Task]
) -> Experiment:
    """Return `experiment` with `condition` as `run`, and with the baseline that suits `tasks`."""
    if experiment.protocol == "paper":
        raise TappError(f"--protocol paper changes the prompt, so it cannot be used with {RUN}.")
    experiment = experiment.with_overrides(
        conditions=(*experiment.conditions, select_baseline(tasks)),
        define=experiment.define | {RUN: condition},
    )
    is_sampled = any(item.source == "rules" for item in experiment.resolve_conditions().values())
    return experiment.with_prefix(condition.file) if condition.file and is_sampled else experiment
