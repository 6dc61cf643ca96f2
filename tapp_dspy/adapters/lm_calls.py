"""A prompt as a call to one LM, and the drivers that make such calls with or without asyncio.

The adapter is written once, as generators that yield each call and are sent its response.
"""

import asyncio
from collections.abc import Collection, Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Lock
from typing import Any, cast
from uuid import uuid4

import dspy
from dspy.lm15 import Message, Request, Response

from tapp_dspy.adapters.prompt import Prompt
from tapp_dspy.backends.base import Backend, RequestHints
from tapp_dspy.backends.bridge import get_backend, make_disk_cache_private
from tapp_dspy.errors import TappError
from tapp_dspy.prefix import layout
from tapp_dspy.utils.dspy_compat import CLIENT_KEYS, build_request
from tapp_dspy.utils.json_schema import Schema

MAX_ANSWER_TOKENS = 128

_PROCESS_ID = uuid4().hex
_shared_calls_lock = Lock()


@dataclass(frozen=True)
class Call:
    """A request to `lm`, and the strings that end its answer."""

    lm: dspy.BaseLM
    request: Request
    options: dict[str, Any]
    stops: tuple[str, ...]

    def send(self) -> Response:
        response: Response = self.lm(self.request, **self.options)
        return response

    async def asend(self) -> Response:
        response: Response = await self.lm.acall(self.request, **self.options)
        return response


@dataclass(frozen=True)
class SharedCall:
    """Work that many rows may wait for, so that no one of them can cancel it."""

    future: Future[Any]

    def send(self) -> Any:
        return self.future.result()

    async def asend(self) -> Any:
        if not self.future.done():
            await asyncio.shield(asyncio.wrap_future(self.future))
        return self.future.result()


type CallGenerator[T] = Generator[Call | SharedCall, Any, T]


def build_call(
    lm: dspy.BaseLM,
    config: Mapping[str, Any],
    prompt: Prompt,
    choices: Sequence[str] = (),
    schema: Schema | None = None,
    *,
    allow_empty: bool = False,
    default_max_tokens: int = MAX_ANSWER_TOKENS,
) -> Call:
    """Return the call that scores `choices` after `prompt`, or else generates a `schema` value."""
    backend = get_backend(lm)
    generation = {key: value for key, value in (lm.kwargs | config).items() if value is not None}
    generation.pop("tool_choice", None)  # tools are text here
    options = {key: config[key] for key in ("cache", "rollout_id", *CLIENT_KEYS) if key in config}
    stops = _get_stops(generation.get("stop", ()), prompt, chat=backend is None or backend.chat)
    if backend is None:
        return Call(lm, *_build_stock_request(lm, prompt, generation, options), stops)
    prefix, task, row = prompt.render_parts()
    hints = RequestHints(
        shared=(len(prefix), len(prefix) + len(task)),
        choices=choices,
        can_truncate=prompt.example_count > 0,
        messages=prompt.render_turns(prefill=backend.supports_prefill) if backend.chat else (),
        json_schema=schema,
        allow_empty=allow_empty,
    )
    # A model may repeat the cue before its answer, and a chat server's may repeat the whole task.
    may_echo_task = backend.chat and not backend.supports_prefill
    parser_only = layout.STOP_SEQUENCES if may_echo_task else (layout.OUTPUT_CUE,)
    sent_stops = [stop for stop in stops if stop not in parser_only]
    generation = {"max_tokens": default_max_tokens, **generation, "stop": sent_stops}
    request = build_request(lm, prefix + task + row, generation | hints.to_option())
    return Call(lm, request, options, stops)


def get_shared_call(
    lm: dspy.BaseLM, backend: Backend, prompt: Prompt, choices: tuple[str, ...]
) -> SharedCall:
    """Return a call that scores `choices` after `prompt`, reusing a recent one of `backend`."""
    with _shared_calls_lock:
        future = backend.shared_calls.get((prompt, choices))
        if future is None or (future.done() and (future.cancelled() or future.exception())):
            future = backend.submit(build_call(lm, {}, prompt, choices).request)
            backend.shared_calls[prompt, choices] = future
    return SharedCall(future)


def run_calls[T](calls: CallGenerator[T]) -> T:
    try:
        call = next(calls)
        while True:
            try:
                response = call.send()
            except Exception as error:
                call = calls.throw(error)
            else:
                call = calls.send(response)
    except StopIteration as done:
        return cast(T, done.value)


async def arun_calls[T](calls: CallGenerator[T]) -> T:
    try:
        call = next(calls)
        while True:
            try:
                response = await call.asend()
            except Exception as error:
                call = calls.throw(error)
            else:
                call = calls.send(response)
    except StopIteration as done:
        return cast(T, done.value)


def _build_stock_request(
    lm: dspy.BaseLM, prompt: Prompt, generation: dict[str, Any], options: dict[str, Any]
) -> tuple[Request, dict[str, Any]]:
    """A chat model ends its own turn, and a stop string could cut its reasoning: none is sent."""
    if lm.model_type == "text":
        raise TappError(
            "dspy.LM(model_type='text') adds words of its own to the prompt: "
            f"use load_lm({lm.model!r}, mode='completion') instead."
        )
    # `lm.supports_reasoning` is also true of models that do accept a temperature.
    if "max_completion_tokens" not in lm.kwargs:
        generation = {"temperature": 0.0, **generation}
    if lm.cache and not make_disk_cache_private():
        options = {**options, "cache": False}
    if address := generation.get("api_base") or generation.get("base_url"):
        # DSPy's cache key has no address, and a server may load other weights under one name.
        rollout_id = options.get("rollout_id", generation.get("rollout_id"))
        options = {**options, "rollout_id": (rollout_id, address, _PROCESS_ID)}
    messages = [getattr(Message, turn["role"])(turn["content"]) for turn in prompt.render_turns()]
    return build_request(lm, dspy.adapters.Prompt(messages), generation), options


def _get_stops(own: str | Sequence[str], prompt: Prompt, *, chat: bool) -> tuple[str, ...]:
    stops = (*([own] if isinstance(own, str) else own), *prompt.stop_sequences)
    # A base model that has seen no example does not know how to end its answer.
    return stops if chat or prompt.example_count else (*stops, layout.BLANK_LINE)


def format_continuations(choices: Collection[str]) -> tuple[str, ...]:
    """Return each of `choices` as it follows a prompt.

    Where one begins another, as "no" does "no refund", the end of the line is scored too.
    """
    ordered = sorted(choices)
    is_nested = any(map(str.startswith, ordered[1:], ordered))
    return tuple(f" {choice}\n" if is_nested else f" {choice}" for choice in choices)
