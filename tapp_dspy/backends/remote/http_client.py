"""A JSON client for one deployment.

Self-hosted servers and text completions bypass LiteLLM, whose client takes about 5 ms of CPU per
request and would limit throughput to 200 requests/s.
"""

import json
import socket
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from tapp_dspy.backends.config.deployment import Deployment
from tapp_dspy.backends.remote import errors
from tapp_dspy.backends.remote.loop import get_session
from tapp_dspy.backends.remote.rate_limiter import RateLimiter

_CONNECT_TIMEOUT = 10


class HttpClient:
    """`options` holds the fields that the deployment adds to each request body."""

    def __init__(self, deployment: Deployment, rate_limiter: RateLimiter) -> None:
        self.deployment = deployment
        self.address = deployment.address or ""
        self.root_url = self.address.removesuffix("/v1")
        self.connect_timeout = min(_CONNECT_TIMEOUT, deployment.timeout)
        self._rate_limiter = rate_limiter
        options = deployment.resolve_options()
        self._headers = options.pop("extra_headers", {})
        self.options: dict[str, Any] = {**options.pop("extra_body", {}), **options}
        parts = urlsplit(self.address)
        bypass_proxy = deployment.is_loopback or proxy_bypass(parts.netloc)
        self._proxy = None if bypass_proxy else getproxies().get(parts.scheme)

    async def query(
        self, url: str, body: dict[str, Any] | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """Send a request that runs no inference, and so does not count against rate limits."""
        method, data = ("POST", json.dumps(body).encode()) if body else ("GET", None)
        return await self._send(method, url, data, timeout or self.deployment.timeout)

    async def post(self, url: str, body: dict[str, Any]) -> dict[str, Any]:
        data = json.dumps(body).encode()
        async with self._rate_limiter.acquire(len(data), body.get("max_tokens") or 0):
            return await self._send("POST", url, data, self.deployment.timeout)

    async def _send(
        self, method: str, url: str, data: bytes | None, timeout: float
    ) -> dict[str, Any]:
        deployment = self.deployment
        auth = {"Authorization": f"Bearer {key}"} if (key := deployment.get_api_key()) else {}
        try:
            async with get_session().request(
                method,
                url,
                data=data,
                headers={"Content-Type": "application/json", **auth, **self._headers},
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(timeout, sock_connect=_CONNECT_TIMEOUT),
                allow_redirects=False,  # prompts and keys go only to the configured address
            ) as response:
                text = await response.text("utf-8", errors="replace")
        except aiohttp.ConnectionTimeoutError:
            raise errors.build_connect_error(deployment, "no response") from None
        except aiohttp.ClientConnectorError as error:
            raise errors.build_connect_error(deployment, _get_cause(error.os_error)) from None
        except TimeoutError:
            raise errors.build_timeout_error(deployment) from None
        except aiohttp.ClientError:
            raise errors.build_disconnect_error(deployment) from None
        if response.status != 200:
            retry_after = response.headers.get("Retry-After")
            raise errors.map_http_error(deployment, response.status, text, retry_after)
        return _parse_body(deployment, text)


def _parse_body(deployment: Deployment, text: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except ValueError, RecursionError:
        document = None
    if isinstance(document, list):  # SGLang's response to a batch
        return {"data": document}
    if not isinstance(document, dict):
        raise errors.build_malformed_error(deployment)
    if document.get("error"):  # gateways forward a provider's error with status 200
        code = document["error"].get("code") if isinstance(document["error"], dict) else None
        status = code if isinstance(code, int) and 400 <= code < 600 else 502
        raise errors.map_http_error(deployment, status, text)
    return document


def _get_cause(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "unknown host"
    return "connection refused" if isinstance(error, ConnectionRefusedError) else str(error)
