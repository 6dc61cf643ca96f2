"""DSPy's optimizers, configured to try about as many prompts each, on the same labels."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import dspy
from dspy.experimental import ReAnchor

from tapp_dspy.evaluation.metrics import Metric
from tapp_dspy.utils.dspy_compat import Cache

HAS_GEPA = find_spec("gepa") is not None  # DSPy omits it on Python 3.15


@dataclass(frozen=True)
class OptimizerInputs:
    """An optimizer that takes no validation set receives both splits, as `examples`."""

    metric: Metric
    train: list[dspy.Example]
    validation: list[dspy.Example]
    candidates: int
    proposer: dspy.BaseLM | None
    seed: int

    @property
    def examples(self) -> list[dspy.Example]:
        return self.train + self.validation

    def call_metric(self, example: dspy.Example, prediction: Any, *_: Any, **__: Any) -> Any:
        """Call `metric`, without the extra arguments that some optimizers pass."""
        return self.metric(example, prediction)


def _run_labeled(program: dspy.Module, inputs: OptimizerInputs) -> Any:
    return dspy.LabeledFewShot(len(inputs.examples)).compile(program, trainset=inputs.examples)


def _run_bootstrap(program: dspy.Module, inputs: OptimizerInputs) -> Any:
    return dspy.BootstrapFewShot(inputs.call_metric).compile(program, trainset=inputs.examples)


def _run_random_search(program: dspy.Module, inputs: OptimizerInputs) -> Any:
    optimizer = dspy.BootstrapFewShotWithRandomSearch(
        inputs.call_metric,
        num_candidate_programs=max(inputs.candidates - 3, 0),  # it adds three of its own
    )
    return optimizer.compile(program, trainset=inputs.train, valset=inputs.validation)


def _run_copro(program: dspy.Module, inputs: OptimizerInputs) -> Any:
    optimizer = dspy.COPRO(
        inputs.proposer,
        inputs.call_metric,
        breadth=inputs.candidates,
        depth=1,
        init_temperature=1.0,  # as in MIPROv2; at the default 1.4, a small model writes noise
    )
    return optimizer.compile(program, trainset=inputs.examples, eval_kwargs={})


def _run_mipro(program: dspy.Module, inputs: OptimizerInputs) -> Any:
    optimizer = dspy.MIPROv2(
        inputs.call_metric,
        inputs.proposer,
        auto=None,
        num_candidates=inputs.candidates,
        seed=inputs.seed,
    )
    return optimizer.compile(
        program,
        trainset=inputs.train,
        valset=inputs.validation,
        num_trials=inputs.candidates,
        minibatch=False,
        # A single predictor has no user code, so the proposer would be shown TAPP's source.
        program_aware_proposer=not isinstance(program, dspy.Predict),
    )


def _run_gepa(program: dspy.Module, inputs: OptimizerInputs) -> Any:
    def score_with_feedback(gold: dspy.Example, prediction: dspy.Prediction, *_: Any) -> Any:
        score = inputs.call_metric(gold, prediction)
        feedback = getattr(score, "feedback", f"The right answer: {gold.labels().toDict()}")
        return dspy.Prediction(score=float(score), feedback=feedback)

    optimizer = dspy.GEPA(
        score_with_feedback,
        max_full_evals=inputs.candidates,
        reflection_lm=inputs.proposer,
        add_format_failure_as_feedback=True,
        seed=inputs.seed,
    )
    return optimizer.compile(program, trainset=inputs.train, valset=inputs.validation)


def _run_simba(program: dspy.Module, inputs: OptimizerInputs) -> Any:
    optimizer = dspy.SIMBA(
        metric=inputs.call_metric,
        bsize=min(len(inputs.examples), 32),
        num_candidates=2,
        max_steps=math.ceil(inputs.candidates / 3),  # a step builds up to three
        prompt_model=inputs.proposer,
    )
    return optimizer.compile(program, trainset=inputs.examples, seed=inputs.seed)


def _run_reanchor(program: dspy.Module, inputs: OptimizerInputs) -> Any:
    # It reruns the examples for each candidate weight. An empty in-memory cache makes that free,
    # without crediting the method with calls that another one made.
    shared_cache = dspy.cache
    dspy.cache = Cache(enable_disk_cache=False, enable_memory_cache=True, disk_cache_dir=None)
    try:
        with dspy.context(lm=dspy.settings.lm.copy(cache=True)):
            return ReAnchor(inputs.call_metric).compile(program, trainset=inputs.examples)
    finally:
        dspy.cache = shared_cache


OPTIMIZERS: dict[str, Callable[[dspy.Module, OptimizerInputs], Any]] = {
    "labeled": _run_labeled,
    "bootstrap": _run_bootstrap,
    "random-search": _run_random_search,
    "reanchor": _run_reanchor,
    "copro": _run_copro,
    "mipro": _run_mipro,
    "gepa": _run_gepa,
    "simba": _run_simba,
}
PROPOSING_OPTIMIZERS = ("copro", "mipro", "gepa", "simba")
# These put labelled examples in the prompt. The others start from a zero-shot prompt.
FEW_SHOT_OPTIMIZERS = ("labeled", "bootstrap", "random-search", "mipro")


def run_optimizer(name: str, program: dspy.Module, inputs: OptimizerInputs) -> dspy.Module:
    # A completion that cannot be parsed scores 0, and must not end the search.
    with dspy.context(max_errors=sys.maxsize):
        return OPTIMIZERS[name](program, inputs)
