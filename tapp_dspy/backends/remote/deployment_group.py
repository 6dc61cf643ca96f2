"""Load balancing and cooldowns for deployments of equal `order`, through LiteLLM's Router."""

from collections.abc import Collection, Sequence
from time import monotonic
from typing import Any

from dspy.utils.exceptions import LMError

from tapp_dspy.backends.config.providers import import_litellm
from tapp_dspy.backends.remote.deployment_client import Client

COOLDOWN_SECONDS = 30.0


class DeploymentGroup:
    def __init__(self, clients: Sequence[Client]) -> None:
        self.clients = clients
        self._cooldown_end = 0.0
        # A single deployment needs no Router, which saves the import of LiteLLM.
        self._router: Any = _build_router(clients) if len(clients) > 1 else None

    @property
    def is_in_cooldown(self) -> bool:
        return monotonic() < self._cooldown_end

    def start_cooldown(self) -> None:
        self._cooldown_end = monotonic() + COOLDOWN_SECONDS

    async def select_client(self, excluded: Collection[Client]) -> Client:
        """Return a client not in `excluded`, preferring a healthy one with free capacity."""
        selected = next(client for client in self.clients if client not in excluded)
        for _ in range(2 * len(self.clients) if self._router else 0):
            try:
                candidate = await self._router.select("group", {})
            except import_litellm().types.router.RouterRateLimitError:  # all are in cooldown
                break
            if (client := self.clients[int(candidate["model_info"]["id"])]) not in excluded:
                selected = client
                if not client.rate_limiter.is_saturated:
                    break
        return selected

    def start_client_cooldown(self, client: Client, error: LMError) -> None:
        if self._router:
            seconds = error.retry_after or COOLDOWN_SECONDS
            self._router.health().cooldowns.add_deployment_to_cooldown(
                str(self.clients.index(client)), error, error.status or 503, seconds
            )


def _build_router(clients: Sequence[Client]) -> Any:
    """The Router gets placeholders: it cannot call our transports or an in-process model."""
    model_list = [
        {
            "model_name": "group",
            "model_info": {"id": str(index)},
            "litellm_params": {"model": "hosted_vllm/client", "weight": client.deployment.weight},
        }
        for index, client in enumerate(clients)
    ]
    return import_litellm().Router(model_list=model_list)
