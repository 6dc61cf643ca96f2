"""Explains a condition in one sentence, for reports."""

from tapp_dspy.evaluation.conditions import Condition

_BASELINES = {
    "copy-input": "No model: copies the input.",
    "copy-demo": "No model: copies the output of the task's first example.",
    "no-model": "No model: a random label if the instruction names them all, else the input.",
    "majority": "No model: always the most common label among the scored rows.",
}
_SOURCES = {
    "none": "no prefix",
    "built-in": "the built-in prefix",
    "file": "the prefix in {file}",
    "rules": "a prefix of {k} sampled by the paper's rules",
    "overlap": "a prefix of {k} whose answer choices overlap",
    "nearest": "a prefix of the {k} pool instances most similar to the input",
    "category": "a prefix of {k} from other tasks of the same category",
    "output": "a prefix of {k} with the task's own outputs and unrelated inputs",
}
_TRANSFORMS = {
    "random-instruction": "its instructions replaced by news",
    "random-instruction-choices": "its instructions replaced by news, except for the choices",
    "random-input": "its inputs replaced by news",
    "random-output": "its outputs replaced by random words",
    "shuffle": "in random order",
}
_DECODINGS = {
    "text": "the answer is generated",
    "read": "choices are inferred from the instruction",
    "choices": "named choices are scored and calibrated",
    "rank": "named choices are scored without calibration",
}


def describe_condition(condition: Condition) -> str:
    if condition.floor:
        return _BASELINES[condition.floor]
    parts = [_SOURCES[condition.source].format(k=condition.k, file=condition.file)]
    if condition.classification is not None:
        parts.append(f"{condition.classification} of them from classification tasks")
    parts += (_TRANSFORMS[name] for name in condition.transforms)
    module = condition.module
    if shot_count := len(module.examples) if module else condition.shots:
        parts.append(f"{shot_count} of the task's own examples")
    if condition.template:
        parts.append(f"in the template {condition.template!r}")
    if module:
        return (
            f"What tapp run does: {', '.join(parts)}{'' if module.calibrate else ', uncalibrated'}."
        )
    return f"The model with {', '.join(parts)}; {_DECODINGS[condition.decoding]}."
