"""Enforces a deployment's `concurrency`, `rpm` and `tpm` by delaying requests."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

from tapp_dspy.backends.config.deployment import Deployment

_CHARACTERS_PER_TOKEN = 4


class RateLimiter:
    def __init__(self, deployment: Deployment) -> None:
        self._semaphore = asyncio.Semaphore(deployment.concurrency)
        self._seconds_per_request = 60 / deployment.rpm if deployment.rpm else 0.0
        self._seconds_per_token = 60 / deployment.tpm if deployment.tpm else 0.0
        self._lock = asyncio.Lock()
        self._next_start = 0.0

    @property
    def is_saturated(self) -> bool:
        return self._semaphore.locked() or self._next_start > monotonic()

    def pause(self, seconds: float) -> None:
        """Delay every request by `seconds`, as a Retry-After header requires."""
        self._next_start = max(self._next_start, monotonic() + seconds)

    @asynccontextmanager
    async def acquire(self, character_count: int, max_tokens: int) -> AsyncIterator[None]:
        """Space requests evenly: providers enforce per-minute limits over shorter intervals."""
        token_count = character_count / _CHARACTERS_PER_TOKEN + max_tokens
        async with self._semaphore:
            async with self._lock:
                while (delay := self._next_start - monotonic()) > 0:
                    await asyncio.sleep(delay)
                self.pause(max(self._seconds_per_request, token_count * self._seconds_per_token))
            yield
