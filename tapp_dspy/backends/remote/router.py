"""The back end for servers and hosted models. All retries and fallbacks happen here."""

import asyncio
import hashlib
import json
import logging
import random
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import starmap
from time import monotonic
from typing import Any

from dspy.lm15 import Request, Response
from dspy.utils import exceptions
from dspy.utils.exceptions import LMError

from tapp_dspy.backends.base import Backend
from tapp_dspy.backends.config.secrets import is_credential_name
from tapp_dspy.backends.remote import errors
from tapp_dspy.backends.remote.deployment_client import Client, DeploymentClient
from tapp_dspy.backends.remote.deployment_group import DeploymentGroup
from tapp_dspy.backends.remote.loop import run_in_background

logger = logging.getLogger(__name__)

INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 120.0
RESTART_TIMEOUT_SECONDS = 30.0

# The user must fix these, so no other deployment may mask them.
_USER_ERRORS = (exceptions.LMAuthError, exceptions.LMInvalidRequestError)


@dataclass
class RetryBudget:
    """The retries and backoff time left to one request, across deployments and fallbacks."""

    max_retries: int
    seconds_left: float = MAX_BACKOFF_SECONDS
    retry_count: int = 0
    restart_deadline: float | None = None

    async def wait_for_restart(self) -> bool:
        """Wait briefly and return True, until `RESTART_TIMEOUT_SECONDS` after the first call."""
        self.restart_deadline = self.restart_deadline or monotonic() + RESTART_TIMEOUT_SECONDS
        if not self.max_retries or monotonic() > self.restart_deadline:
            return False
        await asyncio.sleep(INITIAL_BACKOFF_SECONDS)
        return True

    async def wait_for_retry(self, error: LMError) -> bool:
        """Back off and return True, unless `error` is permanent or the budget is exhausted."""
        backoff = INITIAL_BACKOFF_SECONDS * 2**self.retry_count * random.uniform(0.5, 1)
        delay = backoff if error.retry_after is None else error.retry_after
        is_exhausted = self.retry_count >= self.max_retries or delay > self.seconds_left
        if is_exhausted or not _is_retryable(error):
            return False
        self.retry_count += 1
        self.seconds_left -= delay
        await asyncio.sleep(delay)
        return True


class RemoteBackend(Backend):
    """`cacheable` is false unless `identity` determines the weights that respond."""

    def __init__(self, clients: Sequence[Client], settings: dict[str, Any]) -> None:
        self.clients = clients
        self._settings = settings
        self._groups = [
            DeploymentGroup([client for client in clients if client.deployment.order == order])
            for order in sorted({client.deployment.order for client in clients})
        ]
        self._connection_errors = run_in_background(_connect_clients(clients)).result()
        primary = self._groups[0].clients
        self.chat = any(client.chat for client in clients)
        self.concurrency = sum(client.deployment.concurrency for client in primary)
        self.identity = _compute_identity(clients)
        models = {(client.model, client.chat) for client in clients}
        self._has_one_model = len(models) == 1 and all(client.server_info for client in clients)
        self.cacheable = self._has_one_model and all(c.has_pinned_weights for c in clients)

    def dump_settings(self) -> dict[str, Any]:
        return self._settings

    def is_fallback(self, model: str) -> bool:
        names = (f"{client.model}@" for client in self._groups[0].clients)
        return not f"{model}@".startswith(tuple(names))

    def check_connection(self) -> None:
        if self._connection_errors:
            raise self._connection_errors[0]

    def submit(self, request: Request) -> Future[Response]:
        if request.model != self.identity and self._has_one_model:
            raise exceptions.LMConfigurationError(
                f"This LM was saved as {request.model}, but its settings now resolve to "
                f"{self.identity}: give the program a new one from load_lm."
            )
        return run_in_background(self._send_with_fallbacks(request))

    async def _send_with_fallbacks(self, request: Request) -> Response:
        *preferred, last = self._groups
        budget = RetryBudget(self._groups[0].clients[0].deployment.retries)
        for group in (group for group in preferred if not group.is_in_cooldown):
            try:
                return await _send_with_retries(group, request, budget)
            except _USER_ERRORS:
                raise
            except LMError as error:
                if not group.is_in_cooldown:
                    logger.warning("Using a fallback. %s", error.message)
                if not isinstance(error, errors.CompletionError):
                    group.start_cooldown()
        return await _send_with_retries(last, request, budget, has_fallback=False)


async def _send_with_retries(
    group: DeploymentGroup, request: Request, budget: RetryBudget, *, has_fallback: bool = True
) -> Response:
    """Try each client of `group`, and back off only when all have failed."""
    failures: dict[Client, LMError] = {}
    was_empty = False
    while True:
        client = await group.select_client(failures)
        try:
            return await client.send(request)
        except _USER_ERRORS:
            raise
        except LMError as error:
            if isinstance(error, errors.EmptyCompletionError) and not client.chat:
                if was_empty:
                    return error.response
                was_empty, request = True, _remove_blank_stops(request)
                continue
            if error.retry_after is not None and error.retry_after <= MAX_BACKOFF_SECONDS:
                client.rate_limiter.pause(error.retry_after)
            if not isinstance(error, errors.CompletionError):
                group.start_client_cooldown(client, error)
            failures[client] = error
        if len(failures) == len(group.clients):
            failure = max(failures.values(), key=_is_retryable)
            is_restarting = not has_fallback and any(starmap(_is_restarting, failures.items()))
            is_waiting = is_restarting and await budget.wait_for_restart()
            if not (is_waiting or await budget.wait_for_retry(failure)):
                raise failure
            failures.clear()


def _is_restarting(client: Client, error: LMError) -> bool:
    is_down = isinstance(error, errors.UnreachableError) and client.was_reachable
    return is_down or isinstance(error, errors.ServerLoadingError)


def _is_retryable(error: LMError) -> bool:
    is_transient = isinstance(error, errors.TransientCompletionError)
    return is_transient or exceptions.is_retryable_lm_error(error)


def _remove_blank_stops(request: Request) -> Request:
    """A server matches a whitespace-only stop string even before the answer starts."""
    stops = tuple(stop for stop in request.config.stop if stop.strip())
    return replace(request, config=replace(request.config, stop=stops))


async def _connect_clients(clients: Sequence[Client]) -> list[LMError]:
    """Return the errors instead of raising them: a server may be up by the first request."""
    failures = []

    async def connect(client: DeploymentClient) -> None:
        try:
            await client.connect()
        except LMError as error:
            failures.append(error)

    await asyncio.gather(*(connect(c) for c in clients if isinstance(c, DeploymentClient)))
    return failures


def _compute_identity(clients: Sequence[Client]) -> str:
    """Return the first deployment's label, with a digest of every setting that affects output."""
    settings = [
        [
            d.model_dump(include={"model", "server", "choices", "revision", "window", "order"}),
            [d.address, chat],
            {k: v for k, v in d.resolve_options().items() if not is_credential_name(k)},
        ]
        for d, chat in ((client.deployment, _is_chat(client, clients)) for client in clients)
    ]
    # A set, so that a run can resume while one of several replicas is down.
    models = sorted({client.model for client in clients if client.server_info})
    digest = hashlib.sha256(json.dumps([settings, models], sort_keys=True).encode()).hexdigest()
    mode = "chat" if _is_chat(clients[0], clients) else "completion"
    others = f" and {len(clients) - 1} more" if len(clients) > 1 else ""
    return f"{clients[0].deployment.label}{others} ({mode}, {digest[:12]})"


def _is_chat(client: Client, clients: Sequence[Client]) -> bool:
    """Return `client.chat`, from a replica if `client` is down and has not detected its mode."""
    if client.server_info or not client.deployment.detects_mode:
        return client.chat
    replicas = (
        c for c in clients if c.server_info and c.deployment.model == client.deployment.model
    )
    return next(replicas, client).chat
