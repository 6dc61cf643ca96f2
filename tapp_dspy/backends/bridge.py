"""`load_lm`, and the sync and async engines through which `dspy.LM` calls a `Backend`."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, Self

import dspy
from dspy.lm15 import Request, Response, response_to_events

from tapp_dspy.backends.base import Backend
from tapp_dspy.backends.load import get_default_model, load_backend


class _Bridge:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def dump_state(self) -> dict[str, Any]:
        return self.backend.dump_settings()

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> Self:
        backend = load_backend(**state)
        make_disk_cache_private()  # the saved LM may have its cache enabled
        return cls(backend)

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle would store a bound method as bytecode, which ties it to a Python version.
        return _restore_bridge, (type(self), self.dump_state())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Optimizers deep-copy programs. The copies share one model and one connection pool.
        return self


def _restore_bridge(bridge_class: type[_Bridge], state: dict[str, Any]) -> _Bridge:
    return bridge_class.load_state(state)


class SyncBridge(_Bridge):
    def complete(self, request: Request) -> Response:
        future = self.backend.submit(request)
        try:
            return future.result()
        finally:
            future.cancel()  # abandons the request on KeyboardInterrupt

    def stream(self, request: Request) -> Iterator[Any]:
        yield from response_to_events(self.complete(request))


class AsyncBridge(_Bridge):
    async def complete(self, request: Request) -> Response:
        return await asyncio.wrap_future(self.backend.submit(request))

    async def stream(self, request: Request) -> AsyncIterator[Any]:
        for event in response_to_events(await self.complete(request)):
            yield event


def build_lm(backend: Backend, **options: Any) -> dspy.LM:
    """Wrap `backend` in a `dspy.LM` with `options`. The back end retries, so DSPy does not."""
    options = {"temperature": 0.0, "num_retries": 0, **options}
    return dspy.LM(
        backend.identity, engine=SyncBridge(backend), async_engine=AsyncBridge(backend), **options
    )


def get_backend(lm: dspy.BaseLM | None) -> Backend | None:
    """Return the back end of `lm`, or None for a stock `dspy.LM`."""
    engine = getattr(lm, "engine", None)
    return engine.backend if isinstance(engine, _Bridge) else None


def load_lm(
    model: str | None = None,
    *,
    cache: bool = True,
    temperature: float = 0.0,
    max_tokens: int | None = None,
    **settings: Any,
) -> dspy.LM:
    """Return a `dspy.LM` for `model`, which may run in process, on a server or at a provider.

    Args:
        model: A name from tapp.toml, `local/<hub id or directory>` or a LiteLLM model string.
            Defaults to `$TAPP_MODEL`, then tapp.toml's `default`, then the embedded model.
        cache: Whether to use DSPy's response cache. It applies only if the weights are identified.
        **settings: Any setting of a tapp.toml model, such as `api_base` or `mode`.
    """
    backend = load_backend(model or get_default_model(), **settings)
    cache = cache and backend.cacheable and make_disk_cache_private()
    return build_lm(backend, cache=cache, temperature=temperature, max_tokens=max_tokens)


def make_disk_cache_private() -> bool:
    """Restrict DSPy's disk cache to this user. Return False if it belongs to another."""
    if dspy.cache.enable_disk_cache:
        # Only the shards: the user may have put the cache in a directory with other uses.
        for database in Path(dspy.cache.disk_cache_dir).glob("[0-9][0-9][0-9]/cache.db"):
            try:
                database.parent.chmod(0o700)
            except OSError:
                return False
    return True
