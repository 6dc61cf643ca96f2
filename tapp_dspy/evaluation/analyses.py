"""Optional measurements on answered rows: a judge's score, and attention weights."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Literal

import dspy

from tapp_dspy.backends.bridge import get_backend
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.protocols import Query
from tapp_dspy.evaluation.record import EvalSample, Run
from tapp_dspy.evaluation.scoring import GENERATION, get_task_type
from tapp_dspy.execution.runner import Job, RowError, get_concurrency
from tapp_dspy.module import TAPP
from tapp_dspy.prefix.layout import escape_markers
from tapp_dspy.utils.text import hash_text

TokenWeights = Sequence[tuple[int, int, float]]  # (start offset, end offset, weight)


@dataclass(frozen=True)
class Analysis:
    """`build_job` returns the job whose result adds fields to a row, or None to skip the row."""

    unit: str
    build_job: Callable[[Run, EvalSample], Job | None]
    concurrency: int


class Judge(dspy.Signature):
    """Rate how well the candidate does the task, with the reference as a guide to a good answer.
    Wording does not matter. Answer 1 (useless), 2, 3, 4 or 5 (as good as the reference)."""

    task: str = dspy.InputField()
    text: str = dspy.InputField()
    reference: str = dspy.InputField()
    candidate: str = dspy.InputField()
    rating: Literal[1, 2, 3, 4, 5] = dspy.OutputField()


def build_judge_analysis(lm: dspy.BaseLM) -> Analysis:
    """Have `lm` rate the answers to generation tasks, as ROUGE misses correct paraphrases."""
    judge = TAPP(Judge, calibrate=False)  # two content-free inputs would be rated as a match

    async def rate_answer(inputs: dict[str, str]) -> dict[str, Any]:
        answer = (await judge.acall(**inputs, lm=lm)).get_details()
        probabilities = answer.probabilities or {answer.value: 1.0}
        return {"judged": sum((int(rating) - 1) / 4 * p for rating, p in probabilities.items())}

    def build_job(run: Run, row: EvalSample) -> Job | None:
        task, instance = run.tasks[row.task], run.instances[row.task, row.id]
        if get_task_type(task) != GENERATION:
            return None
        inputs = {
            "task": task.definition,
            "text": instance.input,
            "reference": instance.references[0],
            "candidate": row.prediction or "",
        }
        return Job(f"judge/{hash_text(json.dumps(inputs))}", partial(rate_answer, inputs))

    return Analysis("judgements", build_job, get_concurrency(lm))


def build_attention_analysis(lm: dspy.BaseLM | None) -> Analysis:
    """Measure the attention ratio of each prompt on `lm`, which must run in this process."""
    backend = get_backend(lm)
    if backend is None or not backend.supports_attention:
        raise TappError("Attention weights require an in-process model: use local/NAME.")

    async def measure_attention(query: Query) -> dict[str, Any]:
        shared_length = len(query.build_prompt().render_parts()[0])
        weights = await asyncio.to_thread(backend.compute_attention, query.prompt(), shared_length)
        return {"attention": compute_attention_ratio(query, weights)}

    def build_job(run: Run, row: EvalSample) -> Job | None:
        if not row.call or (query := run.query(row)).template:
            return None
        return Job(f"attention/{row.call}", partial(measure_attention, query))

    return Analysis("attention maps", build_job, concurrency=1)


def compute_attention_ratio(query: Query, weights: TokenWeights) -> float:
    """Divide the mean of `weights` on the instruction of `query` by their mean on its input."""
    prompt = query.build_prompt()
    prefix, task, row = prompt.render_parts()

    def compute_mean_weight(offset: int, part: str, text: str) -> float:
        start = offset + part.index(": ") + 2
        end = start + len(escape_markers(text))
        overlapping = [weight for left, right, weight in weights if right > start and left < end]
        if not any(overlapping):
            raise RowError("The attention on the instruction or on the input is zero.")
        return fmean(overlapping)

    instruction_weight = compute_mean_weight(len(prefix), task, prompt.definition)
    return instruction_weight / compute_mean_weight(len(prefix + task), row, prompt.input)
