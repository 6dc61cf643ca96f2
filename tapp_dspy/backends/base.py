"""What TAPP and a back end agree on, beyond DSPy's own `Request` and `Response`."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, MutableMapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from cachetools import LRUCache
from dspy.lm15 import Message, Request, Response, Usage
from dspy.utils.exceptions import ContextWindowExceededError

from tapp_dspy.utils.dspy_compat import text_prompt, to_provider_data

# For other DSPy modules, which set no limit; a completion endpoint's own would be 16.
DEFAULT_MAX_TOKENS = 1000
TUNING_RECORD_NAME = "tuning.json"  # marks the directory of a model from `tapp tune`


@dataclass(frozen=True)
class RequestHints:
    """Sent with a TAPP prompt, which is the request's one user message.

    Attributes:
        shared: Offsets in the prompt at which text that other requests repeat ends: first the
            prefix, then the task's definition and examples.
        choices: The texts, leading space included, one of which must follow the prompt. A back end
            that can score them replies with `scores`; any other replies with text.
        can_truncate: The prompt can be shortened, so refuse it unless the whole answer fits too.
        messages: The chat form of the prompt, which a chat model gets in place of the one message.
            All but the last are repeated by other requests. Empty unless `Backend.chat` is true.
        json_schema: The schema of the answer. A back end that can constrain its reply to it does.
        allow_empty: An empty reply is an answer.
    """

    shared: Sequence[int] = ()
    choices: Sequence[str] = ()
    can_truncate: bool = False
    messages: Sequence[dict[str, str]] = ()
    json_schema: dict[str, Any] | None = None
    allow_empty: bool = False

    def to_option(self) -> dict[str, Any]:
        lists = {name: [*getattr(self, name)] for name in ("shared", "choices", "messages")}
        return {"tapp": vars(self) | lists}

    @classmethod
    def from_request(cls, request: Request) -> Self | None:
        """None for a request from any other DSPy module."""
        fields = (request.config.extensions or {}).get("tapp")
        return None if fields is None else cls(**fields)


def format_completion_prompt(messages: list[dict[str, str]]) -> str:
    """A lone message, such as TAPP's, as it is. Another module's end as they do in DSPy.

    Without DSPy's cue to respond, a base model goes on to a new example.
    """
    return messages[0]["content"] if len(messages) == 1 else str(text_prompt(messages))


class PromptTooLongError(ContextWindowExceededError):
    """For a back end that knows both sizes. `room` is the part of the window open to the prompt."""

    def __init__(self, tokens: int, room: int, window: int) -> None:
        message = f"The prompt takes {tokens:,} tokens and the model's window is {window:,}."
        super().__init__(message=message)
        self.excess = tokens - room


class Backend(ABC):
    """Answers requests, many at a time.

    Attributes:
        identity: Everything that decides an answer (model, revision, precision, address). It is
            the LM's name, and so the key of DSPy's cache and of run records.
        chat: Prompts go through a chat template, and the model ends its own turn.
        concurrency: How many requests in flight keep it busy.
        cacheable: Equal requests get equal answers, so DSPy may cache them.
        always_scores: It answers `Hints.choices` with scores, and never forces one on the model.
        supports_attention: It implements `compute_attention`.
        supports_grammar: Its reply always conforms to `RequestHints.json_schema`.
        supports_prefill: It continues a last assistant turn in `RequestHints.messages`.
    """

    identity: str
    chat: bool
    concurrency: int
    cacheable: bool = True
    always_scores: bool = False
    supports_attention: bool = False
    supports_grammar: bool = False
    supports_prefill: bool = False

    @cached_property
    def shared_calls(self) -> MutableMapping[Hashable, Future[Response]]:
        """Recent calls whose responses serve many rows."""
        return LRUCache(1024)

    @abstractmethod
    def submit(self, request: Request) -> Future[Response]:
        """Start on `request`. Cancelling the future abandons the work."""

    def compute_attention(self, prompt: str, shared_length: int) -> list[tuple[int, int, float]]:
        """Return (start, end, weight) per token of `prompt`, for the first output token.

        The first `shared_length` characters of `prompt` are common to many calls.
        """
        raise NotImplementedError

    def is_fallback(self, model: str) -> bool:
        """Return whether `model`, from `Response.model`, is not the first choice of model."""
        return False

    def check_connection(self) -> None:  # noqa: B027
        """Raise the connection error that left `identity` incomplete at load, if there was one."""

    @abstractmethod
    def dump_settings(self) -> dict[str, Any]:
        """JSON keyword arguments, with no secret, from which `load_lm` builds this again."""


def build_response(
    model: str,
    text: str,
    usage: Usage,
    *,
    truncated: bool = False,
    scores: Sequence[float] | None = None,
    cost: float | None = None,
) -> Response:
    """A back end's response. `scores` are the log-probabilities of `Hints.choices`."""
    data = to_provider_data(cost)
    if scores is not None:
        data["scores"] = list(scores)
    message = Message.assistant(text or " ")  # DSPy takes an empty reply for a failure
    end = "length" if truncated else "stop"
    return Response(None, model, message, end, usage, provider_data=data)


def get_scores(response: Response) -> list[float] | None:
    scores: list[float] | None = (response.provider_data or {}).get("scores")
    return scores


def has_exact_scores(response: Response) -> bool:
    """Return False for no scores, and for estimates, which calibration would distort."""
    data = response.provider_data or {}
    return "scores" in data and not data.get("approximate_scores")
