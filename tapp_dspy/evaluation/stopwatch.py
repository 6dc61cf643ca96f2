"""Divides the wall-clock time of a run among its overlapping calls."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cache
from time import monotonic
from typing import Any
from uuid import UUID


class Stopwatch:
    """Charges each call the time since the previous one finished.

    The first call runs alone and is charged 0, as it includes the back end's start-up.
    """

    def __init__(self, run_id: UUID) -> None:
        self._run_id = run_id
        self._last_time: float | None = None
        self._warmup_lock = asyncio.Lock()

    async def time_call[T](self, call: Callable[[], Awaitable[T]]) -> tuple[T, float]:
        """Return the result of `call`, and its share of the time in seconds."""
        if self._last_time is None:
            async with self._warmup_lock:
                if self._last_time is None:
                    try:
                        return await call(), 0.0
                    finally:
                        self._last_time = monotonic()
        result = await call()
        start_time, self._last_time = self._last_time, monotonic()
        return result, round(self._last_time - start_time, 6)

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_worker_stopwatch, (self._run_id,)  # a Ray worker has its own clock


@cache
def _get_worker_stopwatch(run_id: UUID) -> Stopwatch:
    return Stopwatch(run_id)
