"""Finds the best of several prefixes for one model, by successive halving on train tasks."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

import dspy

from tapp_dspy.backends.bridge import get_backend
from tapp_dspy.data.task import Instance, Task
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.baselines import get_named_choices
from tapp_dspy.evaluation.metrics import exact_match
from tapp_dspy.evaluation.protocols import Query
from tapp_dspy.execution.journal import JobResult, Journal, open_journal
from tapp_dspy.execution.runner import Job, get_concurrency, run_jobs
from tapp_dspy.prefix.pools import Pool, PoolSource, load_pool
from tapp_dspy.prefix.prefix import Prefix
from tapp_dspy.prefix.selection import SelectionConfig, get_allowed_tasks, select_prefix
from tapp_dspy.utils import statistics
from tapp_dspy.utils.files import get_cache_directory
from tapp_dspy.utils.text import hash_text

# A block is large enough to amortize each prefix's prefill, and small enough to stop on time.
TASKS_PER_BLOCK, INSTANCES_PER_TASK = 4, 6
MAX_INPUT_CHARACTERS = 2000

type Block = Sequence[Task]
type Candidates = Mapping[str, Prefix]
type CandidateScores = dict[str, statistics.InstanceScores]


@dataclass(frozen=True)
class Search:
    """A prefix search: `TAPPTeleprompter(search=Search("path/to/superni", minutes=10))`.

    Attributes:
        data: The labelled tasks that score the candidates, in any form that `load_pool` accepts.
        candidates: The number of prefixes to select, with consecutive seeds.
        lm: Defaults to `dspy.settings.lm`.
    """

    data: PoolSource
    minutes: float = 10
    candidates: int = 8
    lm: dspy.BaseLM | None = None
    on_progress: Callable[[str], object] = lambda _: None

    def run(self, pool: Pool, config: SelectionConfig) -> Prefix:
        """Return the best prefix from `pool`, with its scores on held-out tasks in `source`.

        The built-in prefix is returned if the winner is not significantly better and `config`
        sets only `seed`. The four rules are for categorical outputs, so `open_demos` are built in.
        """
        if (lm := self.lm or dspy.settings.lm) is None:
            raise TappError("A search needs a model: pass `lm`, or call dspy.configure(lm=...).")
        if self.candidates < 2:
            raise TappError(f"candidates must be at least 2, got {self.candidates}.")
        if not self.minutes > 0:
            raise TappError(f"minutes must be positive, got {self.minutes:g}.")
        candidates = {
            f"seed {seed}": select_prefix(pool, config.model_copy(update={"seed": seed}))
            for seed in range(config.seed, config.seed + self.candidates)
        }
        round_count = math.ceil(math.log2(len(candidates)))
        *rounds, test_blocks = self._split_tasks(candidates, config, round_count + 1)
        inputs = [lm.model, lm.kwargs, self.minutes, candidates, rounds, test_blocks]
        with dspy.context(lm=lm), _open_scores(lm, hash_text(repr(inputs))) as journal:
            evaluate = partial(_evaluate_candidates, journal, 60 * self.minutes / (round_count + 1))
            totals = dict.fromkeys(candidates, 0.0)
            for number, blocks in enumerate(rounds, 1):
                self.on_progress(f"Round {number} of {round_count}: {', '.join(candidates)}.")
                for name, scores in evaluate(candidates, blocks).items():
                    totals[name] += sum(scores.values())
                ranked = sorted(candidates, key=lambda name: -totals[name])
                candidates = {name: candidates[name] for name in ranked[: (len(ranked) + 1) // 2]}
            ((name, winner),) = candidates.items()
            self.on_progress(f"Scoring {name} on held-out tasks.")
            default = Prefix.default()
            baselines = {"built-in": default.for_model(lm.model), "none": Prefix()}
            report = _build_report(evaluate(candidates | baselines, test_blocks), name, lm.model)
        mean, low, _ = report["against built-in"]  # `low` is None if a few tasks all agree
        if (mean if low is None else low) <= 0 and config == SelectionConfig(seed=config.seed):
            self.on_progress(f"Keeping the built-in prefix: {name} is not significantly better.")
            source = {**default.source, "search": {**report, "rejected": winner.source}}
            return default.model_copy(update={"source": source})
        source = {**winner.source, "search": report}
        return Prefix(demos=winner.demos, open_demos=default.open_demos, source=source)

    def _split_tasks(
        self, candidates: Candidates, config: SelectionConfig, count: int
    ) -> list[list[Block]]:
        """Return `count` disjoint splits of the tasks that no candidate demonstrates."""
        shown = {demo.instruction for prefix in candidates.values() for demo in prefix.demos}
        task_filter = SelectionConfig(allow_sensitive=config.allow_sensitive)
        allowed = get_allowed_tasks(load_pool(self.data), task_filter)
        tasks = [_limit_instances(task) for task in allowed if task.definition.strip() not in shown]
        tasks = [task for task in tasks if task.instances and get_named_choices(task)]
        if len(tasks) < 2 * count:
            raise TappError(
                f"The search needs {2 * count} tasks that name their choices, got {len(tasks)}."
            )
        config.create_rng("search").shuffle(tasks)
        return [[*batched(tasks[start::count], TASKS_PER_BLOCK)] for start in range(count)]


@contextmanager
def _open_scores(lm: dspy.BaseLM, digest: str) -> Iterator[Journal]:
    """Open the journal `digest`. It persists only if the name of `lm` identifies its weights."""
    backend = get_backend(lm)
    with TemporaryDirectory() as temporary_directory:
        is_persistent = backend and backend.cacheable
        directory = get_cache_directory("search") if is_persistent else Path(temporary_directory)
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open_journal(directory / f"{digest}.jsonl", {"search": digest}) as journal:
            yield journal


def _limit_instances(task: Task) -> Task:
    usable = (i for i in task.instances if i.references and len(i.input) <= MAX_INPUT_CHARACTERS)
    return replace(task, instances=tuple(islice(usable, INSTANCES_PER_TASK)), examples=())


def _evaluate_candidates(
    journal: Journal, budget_seconds: float, candidates: Candidates, blocks: Sequence[Block]
) -> CandidateScores:
    """Score all `candidates` on `blocks`, until the next block would exceed `budget_seconds`.

    `journal` stores the duration of each block, so a resumed search stops at the same block.
    """
    scores: CandidateScores = {name: {} for name in candidates}
    elapsed = 0.0
    for block_count, block in enumerate(blocks, 1):
        rows = [(name, task, i) for name in candidates for task in block for i in task.instances]
        jobs = [
            Job(f"{name}/{task.name}/{i.id}", partial(_score_instance, candidates[name], task, i))
            for name, task, i in rows
        ]
        start_time = monotonic()
        run_jobs(jobs, journal, get_concurrency(dspy.settings.lm))
        for (name, task, instance), job in zip(rows, jobs, strict=True):
            entry = journal.get(job.key)
            if entry is None or entry.error:  # a missing score would penalize one candidate
                raise TappError(f"A call failed: repeat the search. {entry and entry.error}")
            scores[name][task.name, instance.id] = entry.result["score"]
        if not (timing := journal.get(key := f"time/{block[0].name}")):
            journal.append(timing := JobResult(key, {"seconds": monotonic() - start_time}))
        elapsed += timing.result["seconds"]
        if elapsed + elapsed / block_count > budget_seconds:
            break
    return scores


async def _score_instance(prefix: Prefix, task: Task, instance: Instance) -> dict[str, Any]:
    module = Query(task.definition, "", prefix.demos, choices=get_named_choices(task)).module()
    try:
        prediction = await module.acall(input=instance.input)
    except dspy.AdapterParseError, dspy.ContextWindowExceededError:
        return {"score": 0.0}
    return {"score": 100 * exact_match(dspy.Example(references=instance.references), prediction)}


def _build_report(scores: CandidateScores, winner_name: str, model: str) -> dict[str, Any]:
    winner_scores = scores.pop(winner_name)
    task_count = len({task for task, _ in winner_scores})
    report = {"model": model, "tasks": task_count, "score": fmean(winner_scores.values())}
    for baseline, baseline_scores in scores.items():
        differences = statistics.compute_paired_differences(winner_scores, baseline_scores)
        gain = statistics.compute_score_interval(list(differences.values()))
        report[f"against {baseline}"] = [gain.mean, gain.low, gain.high]
    return report
