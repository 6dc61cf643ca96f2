"""Builds each condition's prefix, and samples a task's few-shot examples."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import chain, cycle, islice, zip_longest
from random import Random

from tapp_dspy.data.superni import TEST_CATEGORIES
from tapp_dspy.data.task import Instance, Task
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.conditions import Condition
from tapp_dspy.evaluation.dataset import Dataset
from tapp_dspy.evaluation.nearest import NeighbourIndex
from tapp_dspy.evaluation.protocols import Query, Shot
from tapp_dspy.evaluation.transforms import NoiseCorpus, apply_transforms
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.prefix.pools import Pool, load_pool
from tapp_dspy.prefix.prefix import Prefix
from tapp_dspy.prefix.rules import fits_length_cap
from tapp_dspy.prefix.selection import SelectionConfig, build_demo, get_allowed_tasks, select_prefix

Demos = tuple[Demo, ...]


class PrefixBuilder:
    """Loads the pool, the news corpus and the embedding model only if a condition needs them."""

    def __init__(self, dataset: Dataset, model: str = "") -> None:
        self.dataset, self.model = dataset, model
        self.corpus = NoiseCorpus(dataset.news, dataset.words)
        is_superni = any(task.category in TEST_CATEGORIES for task in dataset.tasks)
        self.config = SelectionConfig(hold_out_categories=TEST_CATEGORIES if is_superni else ())
        self.pool_name: str | None = None
        self._get_shared_prefix = cache(self._build_shared_prefix)

    def build_prefixes(self, condition: Condition, task: Task, seed: int) -> list[Demos]:
        """Return the demonstrations of `condition` at `seed` for each instance of `task`."""

        def transform_demos(demos: Sequence[Demo]) -> Demos:
            return apply_transforms(demos, condition.transforms, self.corpus, seed)

        demos: Sequence[Demo]
        match condition.source:
            case "nearest":
                return list(map(transform_demos, self._index.find_nearest(task, condition.k)))
            case "category":
                demos = self._sample_category_demos(task, condition.k, seed)
            case "output":
                demos = self._sample_output_demos(task, condition.k, seed)
            case _:
                field_spec = Query.from_condition(condition, task, "", (), ()).field_spec
                prefix = self._get_shared_prefix(condition, seed)
                demos = prefix.get_demos(categorical=field_spec.is_categorical)
        return [transform_demos(demos)] * len(task.instances)

    @cached_property
    def _pool(self) -> Pool:
        pool = load_pool(self.dataset.pool)
        self.pool_name = pool.name
        return pool

    @cached_property
    def _index(self) -> NeighbourIndex:
        return NeighbourIndex(get_allowed_tasks(self._pool, self.config))

    def _build_shared_prefix(self, condition: Condition, seed: int) -> Prefix:
        if condition.source == "none":
            return Prefix()
        if condition.source == "built-in":
            return Prefix.default().for_model(self.model)
        if condition.file:
            return Prefix.load(condition.file.replace("{seed}", str(seed))).for_model(self.model)
        count = condition.k if condition.classification is None else condition.classification
        overrides = {
            "k": condition.k,
            "seed": seed,
            "same_choices": condition.source == "overlap",
            "classification_share": count / condition.k,
        }
        return select_prefix(self._pool, self.config.model_copy(update=overrides))

    def _sample_category_demos(self, task: Task, k: int, seed: int) -> list[Demo]:
        """Take examples round-robin from the other tasks in the category of `task`, if any."""
        siblings = [other for other in self.dataset.tasks if other.category == task.category]
        siblings = [other for other in siblings if other.name != task.name]
        Random(f"{seed}/{task.name}/category").shuffle(siblings)
        demos_by_task = [
            [build_demo(other, example) for example in _exclude_scored(other.examples, task)]
            for other in siblings
        ]
        interleaved = filter(None, chain.from_iterable(zip_longest(*demos_by_task)))
        return list(islice(filter(fits_length_cap, interleaved), k))

    def _sample_output_demos(self, task: Task, k: int, seed: int) -> list[Demo]:
        rng, sentences = Random(f"{seed}/{task.name}/output"), self.corpus.sentences
        outputs = cycle(output for _, output in sample_shots(task, k, seed))
        return [
            Demo(
                task=task.name,
                instruction=task.definition,
                input=rng.choice(sentences),
                output=output,
            )
            for output in islice(outputs, k)
        ]


def sample_shots(task: Task, count: int, seed: int | None) -> tuple[Shot, ...]:
    """Sample up to `count` unscored examples of `task`. A larger `count` extends the sample."""
    if not count:
        return ()
    examples = _exclude_scored(task.examples, task)
    if not examples:
        raise TappError(f"{task.name} has no few-shot example: hold rows out with --instances.")
    Random(f"{seed}/{task.name}/examples").shuffle(examples)
    return tuple((example.input, example.references[0]) for example in examples[:count])


def _exclude_scored(examples: Sequence[Instance], task: Task) -> list[Instance]:
    """SuperNI repeats some instances as examples, which would leak their answers."""
    scored_inputs = {_normalize_input(instance.input) for instance in task.instances}
    return [example for example in examples if _normalize_input(example.input) not in scored_inputs]


def _normalize_input(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold())) or text
