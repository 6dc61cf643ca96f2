"""Shared by the tests: data that may be absent, and a scripted back end."""

import os
from concurrent.futures import Future
from pathlib import Path

import pytest
from dspy.lm15 import Response, Usage

from tapp_dspy.backends.base import Backend, build_response
from tapp_dspy.backends.bridge import build_lm

ROOT = Path(__file__).parent.parent
SMALL_MODEL = "local/HuggingFaceTB/SmolLM2-135M"


def unavailable(reason):
    """Skip the test, except in CI, where everything must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        unavailable(f"needs ../shared/{name}")
    return path


class Scripted(Backend):
    """Replies with `script(request)`: text, scores for the choices, or a whole Response."""

    identity = "scripted/model"
    concurrency = 8

    def __init__(self, script, chat=False):
        self.script = script if callable(script) else lambda request: script
        self.chat = chat
        self.requests = []

    @property
    def prompts(self):
        return [request.messages[-1].text for request in self.requests]

    def submit(self, request):
        self.requests.append(request)
        result = self.script(request)
        if isinstance(result, str):
            result = build_response(self.identity, result, Usage(10, 2))
        elif not isinstance(result, Response):
            result = build_response(self.identity, "", Usage(10, 0), scores=result)
        future = Future()
        future.set_result(result)
        return future

    def dump_settings(self):
        return {"model": self.identity}

    def lm(self):
        return build_lm(self, cache=False)
