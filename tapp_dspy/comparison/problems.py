"""A problem is a program, a metric and three splits that share no input."""

import inspect
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean
from typing import Self

import dspy

from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.data import labelled
from tapp_dspy.data.signature_file import SignatureConfig
from tapp_dspy.data.task import Task
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.baselines import find_majority_label, get_named_choices, select_baseline
from tapp_dspy.evaluation.conditions import MAJORITY, NO_MODEL
from tapp_dspy.evaluation.metrics import Metric
from tapp_dspy.evaluation.outputs import build_output_tasks, format_output
from tapp_dspy.evaluation.scoring import get_task_metric
from tapp_dspy.module import TAPP
from tapp_dspy.utils.dspy_compat import decision_type
from tapp_dspy.utils.text import hash_text

DEFAULT_MAX_TESTS = 100

Examples = Sequence[dspy.Example]


@dataclass(frozen=True)
class Problem:
    """A task in the form that DSPy's optimizers take.

    Attributes:
        program: Written with stock DSPy modules. The TAPP methods convert a copy.
        metric: Returns a score from 0 to 1.
        baseline: The score on `test` of the trivial baseline `baseline_name`, if known.
    """

    name: str
    program: dspy.Module
    metric: Metric
    train: Examples
    validation: Examples
    test: Examples
    baseline: float | None = None
    baseline_name: str = NO_MODEL

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise TappError(f"name must be usable as a directory name, got {self.name!r}.")
        if any(self.program.named_sub_modules(TAPP)):
            raise TappError("Write the program with dspy.Predict: the TAPP methods convert it.")
        if any(predictor.lm for predictor in self.program.predictors()):
            raise TappError(
                "A step has its own `lm`, which DSPy's optimizers drop: "
                "remove set_lm, or call that step inside dspy.context(lm=...)."
            )
        if not self.test:
            raise TappError(f"{self.name} has no test examples.")
        train, validation, test = ({*map(_normalize_inputs, split)} for split in self.splits)
        if shared := train & validation | test & (train | validation):
            raise TappError(f"Two splits of {self.name} share an input: {min(shared)[:200]}")

    @classmethod
    def split(
        cls,
        name: str,
        program: dspy.Module,
        metric: Metric,
        examples: Iterable[dspy.Example],
        tests: int | None = None,
        seed: int = 1,
    ) -> Self:
        """Deduplicate and shuffle `examples`, hold out `tests` of them and halve the rest."""
        distinct = list({_normalize_inputs(example): example for example in examples}.values())
        Random(seed).shuffle(distinct)
        tests = tests or min(len(distinct) // 2, DEFAULT_MAX_TESTS)
        if tests > len(distinct):
            raise TappError(
                f"{name} has {len(distinct)} distinct inputs, fewer than {tests} tests."
            )
        rest = distinct[tests:]
        return cls(name, program, metric, rest[::2], rest[1::2], distinct[:tests])

    @classmethod
    def from_task(cls, task: Task, tests: int | None = None, seed: int = 1) -> Self:
        """Split `task` as `split` does. Its labels or named choices become a `Literal`."""
        is_labelled_table = task.category == labelled.CLASSIFICATION
        choices = task.labels if is_labelled_table else get_named_choices(task)
        examples = (
            dspy.Example(input=item.input, answer=item.references[0], references=[*item.references])
            for item in (*task.examples, *task.instances)
        )
        problem = cls.split(
            _sanitize_name(task.name),
            dspy.Predict(build_text_signature(task.definition, choices)),
            get_task_metric(task),
            (example.with_inputs("input") for example in examples),
            tests,
            seed,
        )
        if (baseline_name := select_baseline([task])) == MAJORITY:
            choices = (find_majority_label(example.references for example in problem.test),)
        baseline = fmean(
            problem.score_prediction(example, dspy.Prediction(answer=answer))
            for example in problem.test
            for answer in choices or [example.input]
        )
        return replace(problem, baseline=baseline, baseline_name=baseline_name)

    @classmethod
    def from_signature(
        cls,
        name: str,
        config: SignatureConfig,
        examples: Examples,
        tests: int | None = None,
        seed: int = 1,
    ) -> Self:
        """Split `examples` as `split` does. The metric is the mean over the outputs of `config`."""
        metrics = {task.name: get_task_metric(task) for task in build_output_tasks(config, [])}

        def score_outputs(example: dspy.Example, prediction: dspy.Prediction) -> float:
            return fmean(
                metric(
                    dspy.Example(answer=format_output(example[field])),
                    dspy.Prediction(answer=format_output(prediction[field])),
                )
                for field, metric in metrics.items()
            )

        program = dspy.Predict(config.build_signature())
        problem = cls.split(_sanitize_name(name), program, score_outputs, examples, tests, seed)
        majority = {
            field: find_majority_label([format_output(example[field])] for example in problem.test)
            for field in metrics
        }
        scores = (
            problem.score_prediction(example, dspy.Prediction(**majority))
            for example in problem.test
        )
        return replace(problem, baseline=fmean(scores), baseline_name=MAJORITY)

    @property
    def has_decision_output(self) -> bool:
        """Whether an output is categorical, so that ReAnchor has something to fit."""
        signatures = (predictor.signature for predictor in self.program.predictors())
        return any(
            decision_type(field) for item in signatures for field in item.output_fields.values()
        )

    @property
    def max_labels(self) -> int:
        return min(2 * len(self.train), 2 * len(self.validation) + 1)

    def get_labelled_splits(self, count: int) -> tuple[list[dspy.Example], list[dspy.Example]]:
        """Return the train and validation examples for a budget of `count` labels in total."""
        return [*self.train[: count - count // 2]], [*self.validation[: count // 2]]

    def score_prediction(self, example: dspy.Example, prediction: dspy.Prediction) -> float:
        """Return the metric for `prediction` on `example`, scaled to 100."""
        score = self.metric(example, prediction)
        if score is None or not 0 <= float(score) <= 1:
            raise TappError(f"The metric of {self.name} returned {score}, which is outside 0 to 1.")
        return 100 * float(score)

    def compute_digest(self) -> str:
        rows = [[example.toDict() for example in split] for split in self.splits]
        metric = getattr(self.metric, "__qualname__", type(self.metric).__name__)
        fields = [repr(predictor.signature) for predictor in self.program.predictors()]
        return hash_text(json.dumps([rows, metric, fields, self.program.dump_state()], default=str))

    def compute_code_digest(self) -> str:
        """Hash the source of the user's metric and `forward` methods, where it is available."""
        parts = (type(part) for _, part in self.program.named_sub_modules())
        sources = []
        for code in (self.metric, *(part.forward for part in parts if hasattr(part, "forward"))):
            with suppress(OSError, TypeError):
                if str(code.__module__).partition(".")[0] not in ("dspy", "tapp_dspy"):
                    sources.append(inspect.getsource(code))
        return hash_text("".join(sources))

    @property
    def splits(self) -> tuple[Examples, ...]:
        return self.train, self.validation, self.test


def _sanitize_name(name: str) -> str:
    return re.sub(r"^\W|[^\w.-]", "_", name)


def _normalize_inputs(example: dspy.Example) -> str:
    """Ignore case and whitespace, as inputs that differ only in those still leak a label."""
    try:
        inputs = sorted(example.inputs().items())
    except ValueError:
        raise TappError("An example names no inputs: call .with_inputs(...) on each.") from None
    return " | ".join(" ".join(str(value).casefold().split()) for _, value in inputs)
