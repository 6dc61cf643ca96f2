"""The task type that both SuperNI files and labelled tables are read into."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Instance:
    id: str
    input: str
    references: tuple[str, ...]


@dataclass(frozen=True)
class Task:
    """An instruction with its instances.

    `examples` are the labelled instances that the task provides as few-shot demonstrations.
    `labels` are its distinct outputs, if they are few enough to be answer choices.
    """

    name: str
    definition: str
    category: str
    instances: tuple[Instance, ...]
    examples: tuple[Instance, ...] = ()
    labels: tuple[str, ...] = ()
