"""Loopback servers that implement each provider's documented format and validation."""

import json
import re
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import log
from threading import Lock, Thread

DISCONNECT = object()
METADATA_PATHS = ("/tokenize", "/apply-template", "/api/show", "/props")
NO_CHAT_TEMPLATE = "As of transformers v4.44, default chat template is no longer allowed"


@dataclass
class HttpReply:
    status: int = 200
    body: object = ""
    headers: dict = field(default_factory=dict)
    delay: float = 0


@dataclass
class RecordedRequest:
    path: str
    headers: dict
    body: dict | None
    time: float

    @property
    def runs_inference(self):
        if self.body is None or self.path.startswith(METADATA_PATHS):
            return False
        text = self.body.get("prompt") or self.body.get("messages", [{}])[-1].get("content")
        return (text, self.body.get("max_tokens")) != ("Hi", 1)


def build_error(status, message, **headers):
    return HttpReply(status, {"error": {"message": message}}, headers)


def build_completion(text=" Paris", finish_reason="stop", tokens=100, cached=None, **fields):
    """Return a body that is valid for both OpenAI's text and chat endpoints."""
    message = {"role": "assistant", "content": text, **fields}
    choice = {"index": 0, "text": text, "message": message, "finish_reason": finish_reason}
    usage = {"prompt_tokens": tokens, "completion_tokens": 2, "total_tokens": tokens + 2}
    if cached is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    return {"id": "1", "created": 1, "choices": [choice], "usage": usage}


def build_logprobs(*positions):
    """Each of `positions` maps tokens to probabilities, starting with the generated token."""
    listed = [[{"token": t, "logprob": log(p)} for t, p in top.items()] for top in positions]
    return [{**top[0], "top_logprobs": top} for top in listed]


def build_scored_completion(*positions):
    """Return a chat completion with `logprobs`. See `build_logprobs` for `positions`."""
    reply = build_completion("".join(next(iter(top)) for top in positions))
    reply["choices"][0]["logprobs"] = {"content": build_logprobs(*positions)}
    return reply


def build_echo_handler(logprobs, separate_prompt=False):
    """Return a handler that scores prompt tokens by `logprobs`, with a default of -1."""

    def handle(body):
        reply = build_completion()
        if body.get("echo"):
            tokens = re.findall(r"\s?\w+|\s|\W", body["prompt"])
            values = [None, *(logprobs.get(token.strip(), -1.0) for token in tokens[1:])]
            if separate_prompt:
                reply["prompt"] = [{"logprobs": {"tokens": tokens, "token_logprobs": values}}]
            else:
                scored = {"tokens": [*tokens, "\n"], "token_logprobs": [*values, -7.0]}
                reply["choices"][0]["logprobs"] = scored
        return reply

    return handle


def handle_openai(body):
    if re.match(r"gpt-5|o3", body["model"]):
        unsupported = [name for name in ("stop", "max_tokens") if name in body]
        reasons = body["model"] != "gpt-5.4-mini" and body.get("reasoning_effort") != "none"
        if reasons and body.get("temperature", 1) != 1:
            unsupported.append("temperature")
        if unsupported:
            return build_error(400, f"Unsupported parameter: '{unsupported[0]}'")
    if len(body.get("stop", ())) > 4 or {"tapp", "top_k"} & body.keys():
        return build_error(400, "Unrecognized request argument")
    text = '{"answer":"no"}' if "response_format" in body else "Paris"
    return build_completion(text, tokens=2000, cached=1024) | {"model": body["model"]}


def handle_anthropic(body):
    blocks = [block for message in body["messages"] for block in message["content"]]
    if not all(
        text.strip() for text in [*body.get("stop_sequences", ()), *(b["text"] for b in blocks)]
    ):
        return build_error(400, "each stop sequence and text block must contain non-whitespace")
    if "max_tokens" not in body or {"seed", "stop", "tapp"} & body.keys():
        return build_error(400, "Extra inputs are not permitted")
    constrained = "output_format" in body or "format" in body.get("output_config", {})
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "content": [{"type": "text", "text": '{"answer":"no"}' if constrained else "Paris"}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 976, "output_tokens": 2, "cache_read_input_tokens": 1024},
    }


def handle_gemini(body):
    config = body["generationConfig"]
    if len(config.get("stop_sequences", ())) > 5 or "tapp" in body:
        return build_error(400, "Invalid JSON payload received")
    text = '{"answer":"no"}' if "application/json" in config.values() else "Paris"
    usage = {"promptTokenCount": 2000, "candidatesTokenCount": 2, "totalTokenCount": 2002}
    candidate = {"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": "STOP"}
    return {"candidates": [candidate], "usageMetadata": {**usage, "cachedContentTokenCount": 1024}}


def build_ollama_reply(text=" Paris", tokens=100, **fields):
    message = {"role": "assistant", "content": text, **fields}
    counts = {"prompt_eval_count": tokens, "eval_count": 2}
    return {"response": text, "message": message, "done": True, "done_reason": "stop", **counts}


class FakeServer(ThreadingHTTPServer):
    """Responds to each POST with the next of `replies`, and repeats the last one.

    A reply is a JSON body, a `HttpReply`, `DISCONNECT`, or a request handler that returns one.
    `routes` maps `METADATA_PATHS` to replies. Requests to those, and the one-token requests that
    detect the mode, are not in `posts` and consume no reply.
    """

    request_queue_size = 256
    block_on_close = False

    def __init__(self, *replies, model_list=None, routes=None, has_template=True, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.routes = routes or {}
        self.has_template = has_template
        self.connections = []
        self.replies = list(replies) or [build_completion()]
        self.model_list = model_list
        self.requests = []
        self.lock = Lock()
        self.active_count = self.max_active_count = 0
        self.root_url = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root_url}/v1"
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def posts(self):
        return [request for request in self.requests if request.runs_inference]

    def process_request(self, request, address):
        self.connections.append(request)
        super().process_request(request, address)

    def stop(self):
        self.shutdown()
        self.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request, address):
        """Ignore writes to a client that has timed out."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._record_request(None)
        self._send(self._get_metadata(None))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._record_request(body).runs_inference:
            self._send(self._get_metadata(body))
            return
        with server.lock:
            reply = server.replies.pop(0) if len(server.replies) > 1 else server.replies[0]
            server.active_count += 1
            server.max_active_count = max(server.max_active_count, server.active_count)
        reply = reply(body) if callable(reply) else reply
        time.sleep(getattr(reply, "delay", 0))
        with server.lock:
            server.active_count -= 1
        self._send(reply)

    def _record_request(self, body):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = RecordedRequest(self.path, headers, body, time.monotonic())
        self.server.requests.append(request)
        return request

    def _get_metadata(self, body):
        server, path = self.server, self.path.partition("?")[0]
        if path in server.routes:
            return (
                server.routes[path](body) if callable(server.routes[path]) else server.routes[path]
            )
        if path in METADATA_PATHS or not (body or server.model_list):
            return build_error(404, "Not Found")
        if body is None:
            return server.model_list
        if "messages" in body and not server.has_template:
            return build_error(400, NO_CHAT_TEMPLATE)
        return build_completion()

    def _send(self, reply):
        if reply is DISCONNECT:
            self.close_connection = True
            return
        reply = reply if isinstance(reply, HttpReply) else HttpReply(body=reply)
        data = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        self.send_response(reply.status)
        headers = {"Content-Type": "application/json", "Content-Length": len(data), **reply.headers}
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def build_model_list(owner, name="m", **card):
    return {"data": [{"id": name, "owned_by": owner, **card}]}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
