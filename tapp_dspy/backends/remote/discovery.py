"""Queries a self-hosted server for its kind, its loaded model and that model's chat template."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import urlencode

from dspy.utils.exceptions import LMConfigurationError, LMProviderError, LMTransportError

from tapp_dspy.backends.config.providers import ServerKind
from tapp_dspy.backends.remote.errors import NoChatTemplateError, UnreachableError
from tapp_dspy.backends.remote.http_client import HttpClient

_KIND_BY_OWNER: dict[str, ServerKind] = {"vllm": "vllm", "sglang": "sglang"}
_KIND_BY_OWNER |= {"llamacpp": "llama.cpp", "library": "ollama"}
# The start of the ChatML template that llama.cpp reports for a model that has none.
_LLAMA_CPP_DEFAULT_TEMPLATE = "{%- for message in messages -%}\n  {{- '<|im_start|>' + message.role"
_OLLAMA_DEFAULT_TEMPLATE = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\})?\s*")


@dataclass(frozen=True)
class ServerInfo:
    """What a server reports about the deployment's model.

    Attributes:
        revision: Changes when the server reports other weights under the same model name.
        reports_weights: `revision` derives from the loaded weights, not only from their name.
    """

    kind: ServerKind = "other"
    revision: str | None = None
    window: int | None = None
    reports_weights: bool = False


async def fetch_server_info(client: HttpClient, timeout: float | None = None) -> ServerInfo:
    deployment = client.deployment
    default_kind = deployment.provider.server or "other"
    if (deployment.server or default_kind) != "ollama":
        cards = _get_cards(await _query(client, f"{client.address}/models", None, timeout), "data")
        kinds = (_KIND_BY_OWNER.get(str(card.get("owned_by"))) for card in cards)
        kind = deployment.server or next(filter(None, kinds), default_kind)
        if kind != "ollama":
            # llama.cpp and SGLang serve their only model under any name.
            only_card = cards[0] if len(cards) == 1 else {}
            card = next((card for card in cards if card.get("id") == deployment.name), only_card)
            return _parse_model_card(kind, card) if card else ServerInfo(kind)
    cards = _get_cards(await _query(client, f"{client.root_url}/api/tags", None, timeout), "models")
    names = (deployment.name, f"{deployment.name}:latest")
    digests = (str(card.get("digest"))[:12] for card in cards if card.get("name") in names)
    digest = next(digests, None)
    return ServerInfo("ollama", digest, reports_weights=digest is not None)


async def has_chat_template(client: HttpClient, kind: ServerKind) -> bool:
    """Ask the server. If it does not say, assume a template unless only completions succeed."""
    model = {"model": client.deployment.name}
    if kind == "ollama":
        details = await _query(client, f"{client.root_url}/api/show", model)
        has_renderer = re.search(r"^RENDERER ", str(details.get("modelfile")), re.MULTILINE)
        if has_renderer or details.get("capabilities") not in (None, ["completion"]):
            return True
        template = details.get("template")
        return not (isinstance(template, str) and _OLLAMA_DEFAULT_TEMPLATE.fullmatch(template))
    if kind == "llama.cpp":
        properties = await _query(client, f"{client.root_url}/props?{urlencode(model)}")
        if isinstance(template := properties.get("chat_template"), str):
            is_default = template.startswith(_LLAMA_CPP_DEFAULT_TEMPLATE) or not template
            return not is_default or properties.get("eos_token") == "<|im_end|>"
    chat_body = {"messages": [{"role": "user", "content": "Hi"}]}
    status = await _probe(client, "/chat/completions", chat_body)
    if status not in (404, 405, 500, 501):
        return True
    if await _probe(client, "/completions", {"prompt": "Hi"}) != 200:
        return True
    return status == 500 and await _probe(client, "/chat/completions", chat_body) == 200


async def _probe(client: HttpClient, path: str, body: dict[str, Any]) -> int | None:
    """Request one token from `path`. Return the HTTP status, with 501 for no chat template."""
    body = {"model": client.deployment.name, **client.options, **body, "max_tokens": 1}
    try:
        await client.post(client.address + path, body)
    except NoChatTemplateError:
        return 501
    except LMProviderError as error:
        if error.status in (401, 429, 502, 503):  # says nothing about the model: probe again later
            raise
        return int(error.status) if error.status else None
    except UnreachableError:
        raise
    except LMTransportError, LMConfigurationError:
        return None
    return 200


async def _query(
    client: HttpClient, url: str, body: dict[str, Any] | None = None, timeout: float | None = None
) -> dict[str, Any]:
    """Return the response from `url`, or {} if the server has no such endpoint."""
    try:
        return await client.query(url, body, timeout or client.connect_timeout)
    except LMProviderError as error:
        if error.status in (401, 503):  # a wrong key, or still loading: query again later
            raise
        return {}


def _get_cards(document: dict[str, Any], field: str) -> list[dict[str, Any]]:
    cards = document.get(field)
    return [card for card in cards if isinstance(card, dict)] if isinstance(cards, list) else []


def _parse_model_card(kind: ServerKind, card: dict[str, Any]) -> ServerInfo:
    meta = card["meta"] if isinstance(card.get("meta"), dict) else {}
    # The directory is omitted, so that copies of one file on two machines are one model.
    file_name = PureWindowsPath(str(card.get("root") or card.get("id"))).name
    fingerprint = json.dumps([file_name, meta.get("n_params"), meta.get("size")])
    window = card.get("max_model_len") or meta.get("n_ctx")
    revision = hashlib.sha256(fingerprint.encode()).hexdigest()[:12]
    reports_weights = kind != "other" or bool(meta or card.get("root"))
    return ServerInfo(kind, revision, window if isinstance(window, int) else None, reports_weights)
