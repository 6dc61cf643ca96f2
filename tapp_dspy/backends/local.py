"""The in-process back end: converts DSPy requests to engine sequences."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from dspy.lm15 import Request, Response, Usage
from dspy.utils.exceptions import ContextWindowExceededError

from tapp_dspy.backends.base import (
    DEFAULT_MAX_TOKENS,
    TUNING_RECORD_NAME,
    Backend,
    PromptTooLongError,
    RequestHints,
    build_response,
    format_completion_prompt,
)
from tapp_dspy.backends.chat_template import ChatTemplate
from tapp_dspy.backends.grammar import build_grammar
from tapp_dspy.engine.config import EngineConfig
from tapp_dspy.engine.engine import Engine
from tapp_dspy.engine.generation import GenerationSequence
from tapp_dspy.engine.model_loader import hash_model_directory, load_model
from tapp_dspy.engine.sampler import SamplingParams
from tapp_dspy.engine.sequence import RequestOutput, ScoringSequence, Sequence
from tapp_dspy.engine.threads import run_on_engine_thread
from tapp_dspy.engine.tokenizer import PrefixSegments, PrefixTokenizer, TokenIds
from tapp_dspy.errors import TappError
from tapp_dspy.prefix.layout import BLANK_LINE
from tapp_dspy.utils.validation import validate_model

# Longer prompts are rejected before tokenization, which would take seconds.
_MAX_PROMPT_CHARACTERS = 2_000_000

_Prompt = tuple[PrefixSegments, TokenIds]
_backends = WeakValueDictionary[tuple[EngineConfig, str | None], "LocalBackend"]()


def load_local(name: str, **options: Any) -> LocalBackend:
    """Return a back end for the model `name`. LMs with equal `options` share one copy of it."""
    config = validate_model(EngineConfig, {"name": name, **options}, f"local/{name}")
    key = config, hash_model_directory(name)
    return _backends.get(key) or _backends.setdefault(key, LocalBackend(config))


class LocalBackend(Backend):
    always_scores = supports_attention = supports_grammar = supports_prefill = True

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._loaded = loaded = load_model(config)
        self._is_encoder_decoder = loaded.model.config.is_encoder_decoder
        self._max_model_len = min(config.window or loaded.max_model_len, loaded.max_model_len)
        self._eos_token_ids = loaded.eos_token_ids
        self._tokenizer = PrefixTokenizer(loaded.tokenizer.backend_tokenizer, templated=False)
        (self._draft_suffix,) = self._tokenizer.encode_continuations(
            "a", [f"{BLANK_LINE}Definition:"]
        )
        self._engine = Engine(loaded, config)
        self.chat = (config.mode or _get_default_mode(config.name, loaded.tokenizer)) == "chat"
        if self.chat and not loaded.tokenizer.chat_template:
            raise TappError(f"{config.name} has no chat template: use mode='completion'.")
        window = f":{self._max_model_len}" if config.window else ""
        self.identity = loaded.identity + window + (":chat" if self.chat else "")
        self.concurrency = config.concurrency

    def dump_settings(self) -> dict[str, Any]:
        options = self._config.model_dump(exclude_defaults=True)
        return {"model": f"local/{options.pop('name')}", **options}

    def submit(self, request: Request) -> Future[Response]:
        future = self._engine.add_request(self._build_sequence(request))
        return _map_future(future, self._build_response)

    def compute_attention(self, prompt: str, shared_length: int) -> list[tuple[int, int, float]]:
        tokens = self._tokenize(self._tokenizer, prompt, RequestHints([shared_length]))
        self._limit_output(tokens, 1, 1)
        compute = partial(self._engine.fallback_runner.compute_attention, *tokens)
        weights, spans = run_on_engine_thread(compute).result(), self._tokenizer.get_offsets(prompt)
        return [(*span, weight) for span, weight in zip(spans, weights, strict=False)]

    def _build_sequence(self, request: Request) -> Sequence:
        config = request.config
        if unknown := (config.extensions or {}).keys() - {"tapp"}:
            raise TappError(f"A local model has no option `{min(unknown)}`.")
        tokenizer, text, hints = self._render_prompt(request)
        if len(text) > _MAX_PROMPT_CHARACTERS:
            window = f"the model's context window is {self._max_model_len:,} tokens"
            message = f"The prompt has {len(text):,} characters and {window}."
            raise ContextWindowExceededError(message=message)
        prompt = self._tokenize(tokenizer, text, hints)
        if hints.choices:
            choices = tokenizer.encode_continuations(text, hints.choices)
            if len(set(choices)) < len(choices):
                raise TappError(f"{self._config.name} encodes two choices as the same tokens.")
            max_length = max(map(len, choices))
            self._limit_output(prompt, max_length, max_length)
            return ScoringSequence(*prompt, choices)
        schema = hints.json_schema
        max_tokens = config.max_tokens or DEFAULT_MAX_TOKENS
        max_tokens = self._limit_output(prompt, max_tokens, max_tokens if hints.can_truncate else 1)
        sampling = config.temperature or 0.0, config.top_p, config.top_k, config.seed
        params = SamplingParams(
            max_tokens,
            config.stop,
            *sampling,
            draft_suffix=self._draft_suffix,
            # A chat model often ends its turn at once. A base model is left as in the paper.
            min_tokens=int(self.chat and not hints.allow_empty),
            grammar=None if schema is None else build_grammar(schema),
        )
        return GenerationSequence(*prompt, params, self._eos_token_ids, tokenizer.decode)

    def _render_prompt(self, request: Request) -> tuple[PrefixTokenizer, str, RequestHints]:
        """Return the tokenizer, prompt text and hints for `request`.

        Other DSPy modules send no hints. All their messages but the last form the shared prefix.
        """
        hints, messages = RequestHints.from_request(request), _get_messages(request)
        if not (self.chat or (hints is None and self._loaded.tokenizer.chat_template)):
            text = format_completion_prompt(messages)
            start = text.rfind(messages[-1]["content"])
            return self._tokenizer, text, hints or RequestHints([start])
        template = self._chat_template
        text = template.render((hints and hints.messages) or messages)
        prompt = messages[-1]["content"]
        if hints is None:
            return self._chat_tokenizer, text, RequestHints([max(text.rfind(prompt), 0)])
        # The end of the turn stands for the line break after a choice.
        choices = [choice.replace("\n", template.end_of_turn) for choice in hints.choices]
        if not (hints.messages and hints.messages[-1]["role"] == "assistant"):
            choices = [choice.lstrip(" ") for choice in choices]  # a turn starts with no space
        shared, end = [], len(text)
        for offset in reversed(hints.shared):
            first_line = template.escape(prompt[offset:].partition("\n")[0]).strip()
            shared.append(end := max(text.rfind(first_line, 0, end), 0))
        return self._chat_tokenizer, text, replace(hints, shared=shared[::-1], choices=choices)

    def _tokenize(self, tokenizer: PrefixTokenizer, text: str, hints: RequestHints) -> _Prompt:
        if not self._is_encoder_decoder:
            return tokenizer.split(text, hints.shared)
        start_token = self._loaded.model.generation_config.decoder_start_token_id
        return ((*tokenizer.encode(text), self._loaded.tokenizer.eos_token_id),), (start_token,)

    def _limit_output(self, prompt: _Prompt, max_tokens: int, min_tokens: int) -> int:
        """Return `max_tokens`, clipped to the context window. Raise if `min_tokens` do not fit."""
        length = sum(map(len, prompt[0])) + len(prompt[1])
        max_length = self._max_model_len - (0 if self._is_encoder_decoder else min_tokens)
        if length > max_length:
            raise PromptTooLongError(length, max_length, self._max_model_len)
        available = max_tokens if self._is_encoder_decoder else self._max_model_len - length
        return min(max_tokens, available)

    def _build_response(self, output: RequestOutput) -> Response:
        counts = output.num_prompt_tokens, output.num_output_tokens
        usage = Usage(*counts, cache_read_tokens=output.num_cached_tokens)
        return build_response(
            self.identity, output.text, usage, truncated=output.truncated, scores=output.scores
        )

    @cached_property
    def _chat_tokenizer(self) -> PrefixTokenizer:
        return PrefixTokenizer(self._loaded.tokenizer.backend_tokenizer, templated=True)

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._loaded.tokenizer)


def _get_default_mode(name: str, tokenizer: Any) -> str:
    """`tapp tune` trains on plain prompts, even if it starts from a model with a chat template."""
    is_tuned = Path(name, TUNING_RECORD_NAME).is_file()
    return "chat" if tokenizer.chat_template and not is_tuned else "completion"


def _get_messages(request: Request) -> list[dict[str, str]]:
    if request.tools or any(p.type != "text" for m in request.messages for p in m.parts):
        raise TappError("A local model accepts only text, with no tools or media.")
    system = [{"role": "system", "content": request.system}] if request.system else []
    return system + [{"role": m.role, "content": m.text} for m in request.messages]


def _map_future[T, U](source: Future[T], convert: Callable[[T], U]) -> Future[U]:
    target: Future[U] = Future()

    def resolve_target(done: Future[T]) -> None:
        with suppress(InvalidStateError):  # the caller has cancelled
            try:
                target.set_result(convert(done.result()))
            except Exception as error:
                target.set_exception(error)

    target.add_done_callback(lambda _: source.cancel())
    source.add_done_callback(resolve_target)
    return target
