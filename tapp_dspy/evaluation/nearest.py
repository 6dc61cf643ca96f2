"""Finds the pool instances most similar to a target instance, by sentence embedding."""

import hashlib
import json
from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapp_dspy.data.task import Task
from tapp_dspy.errors import TappError, require_extra
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.prefix.rules import fits_length_cap
from tapp_dspy.prefix.selection import build_demo
from tapp_dspy.utils.files import get_cache_directory, replace_atomically

ENCODER_NAME = "sentence-transformers/all-MiniLM-L6-v2"
INSTANCES_PER_TASK = 8


class NeighbourIndex:
    """Similarity is the instructions' cosine plus the inputs', so that both have equal weight."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        candidates = (
            build_demo(task, instance)
            for task in tasks
            for instance in task.instances[:INSTANCES_PER_TASK]
            if instance.references
        )
        self.demos = list(filter(fits_length_cap, candidates))
        if not self.demos:
            raise TappError("The pool has no instance short enough to be a demonstration.")
        self.instruction_vectors = _embed_texts([demo.instruction for demo in self.demos])
        self.input_vectors = _embed_texts([demo.input for demo in self.demos])

    def find_nearest(self, task: Task, k: int) -> list[list[Demo]]:
        """Return `k` demonstrations per instance of `task`, with the most similar one last."""
        vectors = _embed_texts([task.definition, *(instance.input for instance in task.instances)])
        instruction_similarity = self.instruction_vectors @ vectors[0]
        neighbours = []
        for instance, vector in zip(task.instances, vectors[1:], strict=True):
            similarity = instruction_similarity + self.input_vectors @ vector
            ranked = (self.demos[index] for index in np.argsort(-similarity, kind="stable"))
            others = (demo for demo in ranked if demo.input != instance.input.strip())
            neighbours.append(list(islice(others, k))[::-1])
        return neighbours


def _embed_texts(texts: Sequence[str]) -> NDArray[np.float64]:
    """The vectors are cached on disk, so a resumed run builds identical prefixes."""
    indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    digest = hashlib.sha256(json.dumps([ENCODER_NAME, *indices]).encode()).hexdigest()
    path = get_cache_directory("embeddings") / f"{digest}.npy"
    if not path.exists():
        encoder = _load_encoder()
        vectors = encoder.encode([*indices], normalize_embeddings=True, show_progress_bar=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, vectors)
    return np.asarray(np.load(path)[[indices[text] for text in texts]], dtype=np.float64)


@cache
def _load_encoder() -> Any:
    with require_extra("local", "The nearest condition"):
        from sentence_transformers import SentenceTransformer

        from tapp_dspy.engine.model_loader import hide_loading_bar

    with hide_loading_bar():
        return SentenceTransformer(ENCODER_NAME)
