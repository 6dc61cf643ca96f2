"""The client for one deployment: selects its mode and transport, and validates its responses."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from time import monotonic

from cachetools import LRUCache
from dspy.lm15 import Config, Message, Request, Response
from dspy.utils.exceptions import LMAuthError, LMConfigurationError, LMError

from tapp_dspy.backends.base import Backend, RequestHints
from tapp_dspy.backends.config.deployment import Deployment
from tapp_dspy.backends.remote import errors
from tapp_dspy.backends.remote.discovery import ServerInfo, fetch_server_info, has_chat_template
from tapp_dspy.backends.remote.http_client import HttpClient
from tapp_dspy.backends.remote.rate_limiter import RateLimiter
from tapp_dspy.backends.remote.transports.base import Transport
from tapp_dspy.backends.remote.transports.litellm_transport import LiteLLMTransport, estimate_cost
from tapp_dspy.backends.remote.transports.llama_cpp import LlamaCppTransport
from tapp_dspy.backends.remote.transports.ollama import OllamaTransport
from tapp_dspy.backends.remote.transports.openai_compatible import OpenAICompatibleTransport
from tapp_dspy.backends.remote.transports.openai_format import get_hints
from tapp_dspy.backends.remote.transports.sglang import SglangTransport
from tapp_dspy.backends.remote.transports.vllm import VllmTransport
from tapp_dspy.utils.dspy_compat import get_cost, to_provider_data

type Client = DeploymentClient | LocalClient

_TRANSPORTS: dict[str, Callable[[Deployment, HttpClient, int | None], Transport]] = {
    "vllm": VllmTransport,
    "sglang": SglangTransport,
    "llama.cpp": LlamaCppTransport,
    "ollama": OllamaTransport,
    "other": OpenAICompatibleTransport,
}
_DATED_SNAPSHOT = re.compile(r"[-@]20\d\d-?[01]\d-?[0-3]\d\b")


class DeploymentClient:
    """Sends requests to one deployment.

    Attributes:
        server_info: None until a self-hosted server has been reached.
        chat: Whether prompts go through a chat template. True until the server says otherwise.
        was_reachable: The deployment has responded, so a refused connection may be a restart.
    """

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.rate_limiter = RateLimiter(deployment)
        self.server_info = None if deployment.self_hosted else ServerInfo()
        self.chat = deployment.chat
        self.was_reachable = False
        self._http_client = HttpClient(deployment, self.rate_limiter)
        self._prefix_events: LRUCache[int, asyncio.Event] = LRUCache(256)
        self._server_info_lock = asyncio.Lock()
        self._last_weights_check = 0.0
        self.transport: Transport | None = None
        if deployment.uses_litellm:
            self.transport = LiteLLMTransport(deployment, self.rate_limiter)

    @property
    def model(self) -> str:
        """The name that results record, which is equal for replicas of one model."""
        revisions = (self.deployment.revision, (self.server_info or ServerInfo()).revision)
        return "@".join([self.deployment.model, *filter(None, revisions)])

    @property
    def has_pinned_weights(self) -> bool:
        """Whether `model` identifies the weights. A file name or an alias does not."""
        deployment, info = self.deployment, self.server_info or ServerInfo()
        is_snapshot = not deployment.self_hosted and _DATED_SNAPSHOT.search(deployment.name)
        return bool(deployment.revision or is_snapshot or (info.kind == "ollama" and info.revision))

    async def connect(self) -> Transport:
        async with self._server_info_lock:
            self.transport = self.transport or await self._create_transport()
        return self.transport

    async def send(self, request: Request) -> Response:
        """Send `request` once, with no retry."""
        self._require_api_key()
        transport = self.transport or await self.connect()
        try:
            async with nullcontext() if self.deployment.self_hosted else self._warm_prefix(request):
                response = await transport.send(request)
        except errors.ForbiddenError as error:
            await self._check_api_key(transport, error)
            raise
        self.was_reachable = True
        await self._check_weights()
        data = response.provider_data or {}
        scores = {key: data[key] for key in ("scores", "approximate_scores") if key in data}
        data = to_provider_data(self._get_cost(response)) | scores
        model = self._get_response_model(request, response)
        response = replace(response, model=model, provider_data=data)
        return response if scores else self._check_text(request, response)

    async def _create_transport(self) -> Transport:
        self._require_api_key()
        client, deployment = self._http_client, self.deployment
        info = self.server_info or await fetch_server_info(client)
        if deployment.detects_mode:
            self.chat = await has_chat_template(client, info.kind)
            deployment = deployment.model_copy(
                update={"mode": "chat" if self.chat else "completion"}
            )
        self.server_info, self.was_reachable = info, deployment.self_hosted
        return _TRANSPORTS[info.kind](deployment, client, info.window)

    def _require_api_key(self) -> None:
        deployment, provider = self.deployment, self.deployment.provider
        is_hosted = provider.address and not provider.server and deployment.uses_default_api_base
        needs_key = (deployment.api_key_env or is_hosted) and not deployment.is_loopback
        if needs_key and not deployment.get_api_key():
            raise errors.build_missing_key_error(deployment)

    async def _check_api_key(self, transport: Transport, error: errors.ForbiddenError) -> None:
        """HTTP 403 means a bad key or one blocked input. A harmless prompt tells them apart."""
        probe = Request(self.model, (Message.user("Hi"),), config=Config(max_tokens=16))
        try:
            await transport.send(probe)
        except errors.ForbiddenError, LMAuthError:
            advice = errors.get_key_advice(self.deployment)
            raise LMAuthError(f"{error.message.rstrip('.')}: {advice}.", status=403) from None
        except LMError:
            return  # any other failure shows that the key was accepted

    async def _check_weights(self) -> None:
        """Raise if the server now reports other weights. Concurrent responses share one query."""
        if not (self.server_info and self.server_info.reports_weights):
            return
        response_time = monotonic()
        async with self._server_info_lock:
            if self._last_weights_check > response_time:
                return
            query_time = monotonic()
            info = await fetch_server_info(self._http_client, self.deployment.timeout)
            if info.revision not in (None, self.server_info.revision):
                raise LMConfigurationError(
                    f"The weights of {self.deployment.label} changed while it was in use "
                    f"({self.server_info.revision} to {info.revision}): restore them or start over."
                )
            self._last_weights_check = query_time

    @asynccontextmanager
    async def _warm_prefix(self, request: Request) -> AsyncIterator[None]:
        """Delay requests until the first with the same prefix ends, and has cached that prefix."""
        prefix_length = next(iter(get_hints(request).shared), 0)
        key = hash(request.messages[-1].text[:prefix_length]) if prefix_length else 0
        if event := self._prefix_events.get(key):
            await event.wait()
        elif key:
            event = self._prefix_events[key] = asyncio.Event()
        try:
            yield
        finally:
            if event:
                event.set()

    def _get_response_model(self, request: Request, response: Response) -> str:
        """Append the name in `response` if an alias or a gateway resolved to another model."""
        name = response.model
        is_requested = name == request.model or f"/{self.deployment.model}".endswith(f"/{name}")
        if is_requested or (self.server_info and self.server_info.reports_weights):
            return self.model
        name = name.removeprefix(f"{self.deployment.name}@")
        return f"{self.model}@{errors.redact_secrets(self.deployment, name)}"

    def _get_cost(self, response: Response) -> float | None:
        deployment = self.deployment
        if deployment.uses_litellm:
            return get_cost(response)
        return None if deployment.self_hosted else estimate_cost(deployment, response.usage)

    def _check_text(self, request: Request, response: Response) -> Response:
        text, hints = response.text or "", RequestHints.from_request(request)
        if response.tool_calls:
            return response
        if not text.strip():
            response = replace(response, message=Message.assistant(" "))  # DSPy rejects ""
            # In completion mode the router first retries without whitespace-only stop strings.
            is_answer = self.chat and hints is not None and hints.allow_empty
            if response.finish_reason != "length" and not is_answer:
                error = errors.EmptyCompletionError(f"{self.deployment.label} sent no text.")
                error.response = response
                raise error
        # TAPP applies stop strings itself. Other modules rely on the server, which may ignore them.
        ends = [text.find(stop) for stop in request.config.stop if stop in text]
        if ends and hints is None:
            return replace(response, message=Message.assistant(text[: min(ends)] or " "))
        return response


class LocalClient:
    """A `local/` model used as a fallback or as one of several deployments."""

    was_reachable = True

    def __init__(self, deployment: Deployment, backend: Backend) -> None:
        self.deployment = deployment
        self.rate_limiter = RateLimiter(deployment)
        self.server_info: ServerInfo | None = ServerInfo()
        self.model, self.chat = backend.identity, backend.chat
        self.has_pinned_weights = backend.cacheable
        self._backend = backend

    async def send(self, request: Request) -> Response:
        return await asyncio.wrap_future(self._backend.submit(request))
