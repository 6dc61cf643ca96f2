"""A sentence encoder, as a second opinion on which labels a text is about."""

from concurrent.futures import Future
from functools import lru_cache
from typing import Any

from tapp_dspy.errors import TappError, describe_error

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def submit_similarities(name: str, text: str, labels: tuple[str, ...]) -> Future[list[float]]:
    """Start computing the cosine of `text` and each of `labels` under the encoder `name`."""
    from tapp_dspy.engine.threads import run_on_engine_thread

    def compute() -> list[float]:
        similarities: list[float] = (_encode_labels(name, labels) @ _encode(name, text)).tolist()
        return similarities

    return run_on_engine_thread(compute)


@lru_cache(maxsize=256)
def _encode_labels(name: str, labels: tuple[str, ...]) -> Any:
    return _encode(name, [label.replace("_", " ") for label in labels])


def _encode(name: str, texts: str | list[str]) -> Any:
    return _load_encoder(name).encode(texts, normalize_embeddings=True, show_progress_bar=False)


@lru_cache(maxsize=2)
def _load_encoder(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    from tapp_dspy.engine.model_loader import hide_loading_bar

    try:
        with hide_loading_bar():
            return SentenceTransformer(name)
    except (OSError, ValueError) as error:
        cause = describe_error(error)
        raise TappError(
            f"Cannot load the encoder {name!r} ({cause}): pass encoder=None."
        ) from error
