"""Generates a prefix that passes the four rules with a chat model."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from random import Random

import dspy
from dspy.lm15 import Config, Message, Request

from tapp_dspy.errors import TappError
from tapp_dspy.prefix import rules
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.prefix.prefix import Prefix
from tapp_dspy.teleprompt.drafting import DraftRejectedError, generate_demo

ATTEMPTS_PER_DEMO = 6
MAX_CONCURRENCY = 8
MAX_REPLY_TOKENS = 96

SUBJECTS = (
    *("fruit", "vehicle", "sport", "musical instrument", "farm animal", "drink", "tool", "job"),
    *("piece of furniture", "vegetable", "insect", "metal", "shape", "country", "school subject"),
    *("piece of clothing", "wild animal", "flower", "building", "emotion", "body part", "bird"),
    *("kitchen appliance", "landform", "board game", "dance", "sea creature", "planet", "dessert"),
    *("source of energy", "season", "gemstone", "film genre", "spice", "shop", "boat", "city"),
    *("natural disaster", "hobby", "colour", "fabric", "toy", "room", "language", "shoe", "meal"),
    *("programming language", "electronic device"),
)


def generate_prefix(
    lm: dspy.BaseLM,
    k: int = 8,
    seed: int = 1,
    *,
    max_attempts: int | None = None,
    on_accept: Callable[[Demo], None] = lambda demo: None,
) -> Prefix:
    """Request demonstrations from `lm` until `k` pass. An attempt makes at most four calls."""
    if not 0 < k <= len(SUBJECTS):
        raise TappError(f"k must be between 1 and {len(SUBJECTS)}, got {k}.")
    max_attempts = ATTEMPTS_PER_DEMO * k if max_attempts is None else max_attempts
    subjects = Random(seed).sample(SUBJECTS, len(SUBJECTS))
    demos: list[Demo] = []
    rejections: Counter[str] = Counter()

    def run_attempt(index: int) -> Demo:
        subject = subjects[index % len(subjects)]
        return generate_demo(partial(_complete_chat, lm), subject, Random(f"{seed}/{index}"))

    with ThreadPoolExecutor(MAX_CONCURRENCY) as executor:
        while len(demos) < k and (attempts := len(demos) + rejections.total()) < max_attempts:
            batch_size = min(k - len(demos), max_attempts - attempts, MAX_CONCURRENCY)
            for future in [executor.submit(run_attempt, attempts + n) for n in range(batch_size)]:
                try:
                    demos.append(_require_disjoint(future.result(), demos))
                    on_accept(demos[-1])
                except DraftRejectedError as error:
                    rejections[str(error)] += 1
    attempts = len(demos) + rejections.total()
    if len(demos) < k:
        reasons = "".join(f", {count} {reason}" for reason, count in rejections.most_common())
        raise TappError(
            f"Of {attempts} attempts, {len(demos)} passed and {k} are needed{reasons}: "
            "raise --tries, or use a stronger chat model."
        )
    source = {"model_written_by": lm.model, "k": k, "seed": seed, "tries": attempts}
    return Prefix(demos=tuple(sorted(demos, key=rules.get_sort_key)), source=source)


def _complete_chat(lm: dspy.BaseLM, texts: Sequence[str]) -> str:
    roles = cycle([Message.user, Message.assistant])
    messages = tuple(role(text) for role, text in zip(roles, texts, strict=False))
    # A reasoning model needs many more tokens than its reply, so the LM's own limit has priority.
    limit = lm.kwargs.get("max_tokens") or lm.kwargs.get("max_completion_tokens")
    config = Config(max_tokens=limit or MAX_REPLY_TOKENS, temperature=lm.kwargs.get("temperature"))
    response = lm(Request(model=lm.model, messages=messages, config=config))
    if response.finish_reason == "length":
        raise DraftRejectedError("reached the token limit")
    return response.text or ""


def _require_disjoint(demo: Demo, accepted: Sequence[Demo]) -> Demo:
    if any(demo.task == other.task or rules.get_shared_choices(demo, other) for other in accepted):
        raise DraftRejectedError("violated rule 2")
    return demo
