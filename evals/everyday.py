"""Measures accuracy and time on common labelling jobs, on which the defaults are chosen.

python -m evals.everyday SUPERNI_DIRECTORY MODEL...

The texts and labels come from SuperNI's train tasks. The instructions are model-written, and as
short as those that people type.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from statistics import fmean
from time import process_time
from typing import Any

import dspy
from scipy.stats import ttest_rel

from tapp_dspy import TAPP, Answer, Prefix, load_lm
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.data.superni import get_task_path, list_task_names, read_task
from tapp_dspy.evaluation.confidence import Reliability
from tapp_dspy.utils.statistics import group_by

ROWS_PER_JOB = 32
COLUMNS = [
    *("Model", "No prefix", "No prefix, calibrated", "Prefix", "Prefix, calibrated", "Gain"),
    *("90 to 10", "One label", "Calibration error", "Most confident 50%", "CPU s/row"),
]


@dataclass(frozen=True)
class Job:
    """`label_names` renames the task's labels that are not words.

    `majority` is the most common label in a realistic file, for the binary jobs.
    """

    task: str
    instruction: str
    label_names: dict[str, str] = field(default_factory=dict)
    majority: str = ""


_TOPICS = "society science health education computers sports business music family politics"
JOBS = [
    Job("task109", "Decide whether the text message is spam.", {"ham": "not spam"}, "not spam"),
    Job("task195", "What is the sentiment of the tweet?", majority="positive"),
    Job("task363", "Classify the film review.", {"NEG": "negative", "POS": "positive"}, "positive"),
    Job("task375", "What kind of claim is this sentence from a debate?"),
    Job("task379", "Give the topic of the news story.", {"Sci/Tech": "Technology"}),
    Job("task875", "Which emotion does the writer express?"),
    Job("task761", "Is the app review positive or negative?", majority="Positive"),
    Job("task843", "Classify the financial news from an investor's point of view."),
    Job("task1312", "Classify the product review.", majority="positive"),
    Job(
        "task1592",
        "Give the topic of the question.",
        dict(zip("0123456789", _TOPICS.split(), strict=True)),
    ),
]


def load_examples(data: Path, job: Job) -> list[dspy.Example]:
    """Return the rows of `job`, taken round-robin from each label."""
    name = next(name for name in list_task_names(data, "train") if name.startswith(f"{job.task}_"))
    by_label = defaultdict(list)
    for item in read_task(get_task_path(data, name), 64).instances:
        label = job.label_names.get(item.references[0], item.references[0])
        by_label[label].append(dspy.Example(input=item.input, answer=label).with_inputs("input"))
    return [row for row in chain(*zip_longest(*by_label.values())) if row][:ROWS_PER_JOB]


Rows = list[tuple[str, Answer]]  # each row's true label, and the model's answer


def run_job(data: Path, job: Job, **settings: Any) -> Rows:
    rows = load_examples(data, job)
    signature = build_text_signature(job.instruction, sorted({row.answer for row in rows}))
    module = TAPP(signature, **settings)
    results = module.batch(rows, disable_progress_bar=True)
    return [(row.answer, result.get_details()) for row, result in zip(rows, results, strict=True)]


def compute_recalls(rows: Rows) -> dict[str, float]:
    """Return each label's recall on `rows`, in percent."""
    groups = group_by(rows, lambda row: row[0])
    return {name: 100 * fmean(got.text == name for _, got in groups[name]) for name in groups}


def compute_balanced_accuracy(rows: Rows) -> float:
    return fmean(compute_recalls(rows).values())


def compute_skewed_accuracy(jobs: Sequence[Rows], share: float) -> float:
    """Return the expected accuracy on files where the majority label has `share` of the rows."""
    scores = []
    for job, rows in zip(JOBS, jobs, strict=True):
        if job.majority:
            recalls = compute_recalls(rows)
            scores.append(share * recalls.pop(job.majority) + (1 - share) * fmean(recalls.values()))
    return fmean(scores)


def measure_model(data: Path) -> list[str]:
    def run_all_jobs(**settings: Any) -> list[Rows]:
        return [run_job(data, job, **settings) for job in JOBS]

    start_time = process_time()
    forced = Prefix(demos=Prefix.default().demos)  # also for a model that the prefix excludes
    prefixed = run_all_jobs(prefix=forced)
    seconds = (process_time() - start_time) / (ROWS_PER_JOB * len(JOBS))
    variants = [run_all_jobs(prefix=None, calibrate=False), run_all_jobs(prefix=None)]
    variants += [run_all_jobs(prefix=forced, calibrate=False), prefixed]
    scores = [[*map(compute_balanced_accuracy, variant)] for variant in variants]
    low, high = ttest_rel(scores[3], scores[0]).confidence_interval()
    answers = [(answer.confidence or 0, answer.text == label) for label, answer in chain(*prefixed)]
    reliability = Reliability.from_answers(answers)
    assert reliability is not None
    metrics = [compute_skewed_accuracy(prefixed, share) for share in (0.9, 1)]
    metrics += [reliability.error, reliability.accuracy[50]]
    return [
        *(f"{fmean(column):.1f}" for column in scores),
        f"{(low + high) / 2:+.1f} ({low:.1f} to {high:.1f})",
        *(f"{metric:.1f}" for metric in metrics),
        f"{seconds:.2f}",
    ]


def main(directory: str, *models: str) -> None:
    data = Path(directory)
    dspy.configure_cache(enable_disk_cache=False)  # calibration reuses the scores from memory
    chance = fmean(100 / len({row.answer for row in load_examples(data, job)}) for job in JOBS)
    print(f"A random choice scores {chance:.1f}.\n")
    print("", *COLUMNS, "", sep=" | ")
    print("|---" * len(COLUMNS) + "|")
    for model in models:
        with dspy.context(lm=load_lm(model)):
            print("", model.rpartition("/")[2], *measure_model(data), "", sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
