"""Selects a prefix from a pool, deterministically for a given seed."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from random import Random
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from tapp_dspy.data.superni import TEST_CATEGORIES
from tapp_dspy.data.task import Instance, Task
from tapp_dspy.errors import TappError
from tapp_dspy.prefix import packing, rules
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.prefix.pools import Pool, normalize_name
from tapp_dspy.prefix.prefix import Prefix
from tapp_dspy.prefix.sensitive import contains_profanity
from tapp_dspy.utils.formatting import suggest_name
from tapp_dspy.utils.validation import validate_model


def _coerce_to_list(names: Any) -> Any:
    """Wrap a single name, and sort a set, whose order differs between processes."""
    if isinstance(names, set | frozenset):
        return sorted(names)
    return [names] if isinstance(names, str) else names


class SelectionConfig(BaseModel):
    """The settings that, with a pool, determine a prefix. The defaults are the paper's method.

    Attributes:
        without: The rules to disable. Without "order", the same demonstrations are shuffled.
        same_choices: The opposite of rule 2: all demonstrations have the same choices.
        classification_share: The fraction of `k`, rounded, that is not generation tasks.
        max_tokens: Rule 3's limit.
        allow_sensitive: Also select toxic-language, hate and stereotype tasks, and profanity.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    k: int = Field(default=8, ge=0)
    seed: int = 1
    without: Annotated[tuple[rules.Rule, ...], BeforeValidator(_coerce_to_list)] = ()
    same_choices: bool = False
    classification_share: float = Field(default=1.0, ge=0, le=1)
    max_tokens: int = Field(default=rules.MAX_TOKENS, ge=1)
    hold_out_tasks: Annotated[tuple[str, ...], BeforeValidator(_coerce_to_list)] = ()
    hold_out_categories: Annotated[tuple[str, ...], BeforeValidator(_coerce_to_list)] = ()
    allow_sensitive: bool = False

    @classmethod
    def from_settings(cls, **settings: Any) -> Self:
        """Like the constructor, but an invalid value in `settings` raises `TappError`."""
        return validate_model(cls, settings, "The prefix configuration")

    def create_rng(self, purpose: str) -> Random:
        """Return a generator per `purpose`, so that changing one draw does not affect others."""
        return Random(f"{self.seed}/{purpose}")


def select_prefix(pool: Pool, config: SelectionConfig) -> Prefix:
    """Select `config.k` demonstrations from distinct tasks of `pool`, or raise `TappError`."""
    tasks = get_allowed_tasks(pool, config)
    tasks.sort(key=lambda task: config.create_rng(f"task/{task.name}").random())
    try:
        demos = _select_classification(tasks, round(config.k * config.classification_share), config)
        used = {demo.task for demo in demos}
        generation_tasks = [task for task in tasks if task.name not in used and not task.labels]
        _require_count(None, generation_tasks, config.k - len(used), "generation tasks")
        demos += _select_first(generation_tasks, config.k - len(used), config)
    except _TooFewTasksError as error:
        excluded = len(pool.tasks) - len(tasks)
        note = f" ({excluded} more are held out, sensitive or empty)" if excluded else ""
        raise TappError(f"{error} among the pool's {len(tasks)}{note}.") from None
    if "order" in config.without:
        config.create_rng("order").shuffle(demos)
    else:
        demos.sort(key=rules.get_sort_key)
    settings = config.model_dump(mode="json", exclude_defaults=True)
    source = {"pool": pool.name, "k": config.k, "seed": config.seed, **settings}
    return Prefix(demos=tuple(demos), source=source)


def get_allowed_tasks(pool: Pool, config: SelectionConfig) -> list[Task]:
    """Return the tasks of `pool` that are not empty, nor held out or filtered by `config`."""
    known_tasks = [*(task.name for task in pool.tasks), *pool.absent]
    known_categories = [*(task.category for task in pool.tasks), *TEST_CATEGORIES]
    names = validate_hold_outs("task", config.hold_out_tasks, known_tasks)
    categories = validate_hold_outs("category", config.hold_out_categories, known_categories)
    return [
        task
        for task in pool.tasks
        if normalize_name(task.name) not in names
        and normalize_name(task.category) not in categories
        and (config.allow_sensitive or task.name not in pool.sensitive)
        and any(_iter_demos(task, task.instances, config))
    ]


def validate_hold_outs(kind: str, names: Sequence[str], known_names: Sequence[str]) -> set[str]:
    """Return `names` normalized. Raise for an unknown one, as a typo would leak held-out data."""
    known = set(map(normalize_name, known_names))
    for name in names:
        if normalize_name(name) not in known:
            suggestion = suggest_name(name, known_names, cutoff=0.5)
            raise TappError(f"There is no {kind} {name!r} to hold out.{suggestion}")
    return set(map(normalize_name, names))


def build_demo(task: Task, instance: Instance) -> Demo:
    return Demo(
        task=task.name,
        instruction=task.definition.strip(),
        input=instance.input.strip(),
        output=instance.references[0].strip(),
        choices=tuple(dict.fromkeys(map(str.strip, task.labels))),
    )


class _TooFewTasksError(Exception):
    pass


def _require_count(rule: rules.Rule | None, found: Sequence[object], count: int, kind: str) -> None:
    if len(found) < count:
        cause = f"{rules.get_rule_title(rule)} leaves" if rule else "The pool has"
        raise _TooFewTasksError(f"{cause} too few tasks: expected {count} {kind}, got {len(found)}")


def _select_classification(tasks: list[Task], count: int, config: SelectionConfig) -> list[Demo]:
    if not count:
        return []
    _require_count(None, tasks, count, "different tasks")
    if "classification" not in config.without:
        first_demos = ((task, next(_iter_demos(task, task.instances, config))) for task in tasks)
        tasks = [task for task, demo in first_demos if rules.names_its_choices(demo)]
        kind = "with two or more `choices`, all named in the instruction"
        _require_count("classification", tasks, count, kind)
    if "overlap" in config.without and not config.same_choices:
        return _select_first(tasks, count, config)
    select = packing.select_same_choices if config.same_choices else packing.select_disjoint
    demos = select(_sample_demos(tasks, config), count)
    if len(demos) < count:
        _select_first(tasks, count, config)  # raises if rule 3 alone leaves too few
    kind = "with the same choices" if config.same_choices else "that share no choice"
    _require_count("overlap", demos, count, kind)
    return demos


def _select_first(tasks: Sequence[Task], count: int, config: SelectionConfig) -> list[Demo]:
    demos = list(islice(_sample_demos(tasks, config), count))
    kind = f"with a demonstration of at most {config.max_tokens} tokens"
    _require_count("length", demos, count, kind)
    return demos


def _sample_demos(tasks: Sequence[Task], config: SelectionConfig) -> Iterator[Demo]:
    """Lazily yield one random demo that passes rule 3 from each of `tasks` that has one."""
    for task in tasks:
        instances = list(task.instances)
        config.create_rng(f"instance/{task.name}").shuffle(instances)
        for demo in _iter_demos(task, instances, config):
            if "length" in config.without or rules.fits_length_cap(demo, config.max_tokens):
                yield demo
                break


def _iter_demos(task: Task, items: Iterable[Instance], config: SelectionConfig) -> Iterator[Demo]:
    demos = (build_demo(task, instance) for instance in items if instance.references)
    return (d for d in demos if config.allow_sensitive or not contains_profanity(d.input, d.output))
