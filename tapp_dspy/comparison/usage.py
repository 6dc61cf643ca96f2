"""Counts the model calls and tokens inside a block, on all of DSPy's threads."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import Lock
from time import perf_counter
from typing import Any, Self

import dspy
from dspy.utils.callback import BaseCallback


class UsageTracker(BaseCallback):
    """Both a DSPy callback and a usage tracker. `last_error` is the back end's latest error."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter(calls=0, tokens=0)
        self.last_error: BaseException | None = None
        self._lock = Lock()
        self._start_time = perf_counter()

    def get_totals(self) -> dict[str, float]:
        return {**self.counts, "seconds": round(perf_counter() - self._start_time, 3)}

    def on_lm_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        if exception and not isinstance(exception, dspy.ContextWindowExceededError):
            self.last_error = exception

    def add_usage(self, model: str, usage: Mapping[str, Any]) -> None:
        """DSPy calls this once per completion that does not come from its cache."""
        tokens = (usage.get(name) or 0 for name in ("prompt_tokens", "completion_tokens"))
        with self._lock:
            self.counts.update(calls=1, tokens=sum(tokens))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # DSPy copies the tracker for each thread, and discards the copies


@contextmanager
def track_usage() -> Iterator[UsageTracker]:
    tracker = UsageTracker()
    with dspy.context(usage_tracker=tracker, callbacks=[*dspy.settings.callbacks, tracker]):
        yield tracker
