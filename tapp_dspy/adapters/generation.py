"""Answers that the model writes, constrained to the field's type where the back end can."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from dspy.lm15 import Response
from dspy.utils.exceptions import AdapterParseError

from tapp_dspy.adapters.answer import Answer, CompletionParseError
from tapp_dspy.adapters.field_parsers import (
    JsonParser,
    ListParser,
    OptionalParser,
    ReasoningParser,
    TextParser,
)
from tapp_dspy.adapters.field_request import FieldRequest
from tapp_dspy.adapters.lm_calls import MAX_ANSWER_TOKENS, Call, CallGenerator
from tapp_dspy.adapters.replies import extract_answer
from tapp_dspy.adapters.schemas import Bounds
from tapp_dspy.utils.dspy_compat import get_finish_reason
from tapp_dspy.utils.json_schema import Schema

MAX_STRUCTURED_TOKENS = 512
_MAX_BOUNDED_TOKENS = 768
# For a model that fills the token limit without closing its value, tighter each time.
_BOUNDS = (Bounds(max_items=12, max_length=100, max_depth=3), Bounds(1, 16, 1))
_FAILED_FINISH_REASONS = {
    "content_filter": "the provider filtered it",
    "refusal": "the model refused to answer",
    "error": "the server did not finish it",
}

# `TAPPAdapter.parse`, which fires DSPy's adapter callbacks.
type Parse = Callable[..., dict[str, Any]]


def generate_answer(request: FieldRequest, parse: Parse) -> CallGenerator[Answer]:
    """Return the first reply that `parse` accepts, constraining each attempt more than the last."""
    spec = request.spec
    is_structured = spec.schema is not None and isinstance(
        spec.parser, ListParser | JsonParser | OptionalParser
    )
    max_tokens = MAX_STRUCTURED_TOKENS if is_structured else MAX_ANSWER_TOKENS
    for schema in _plan_attempts(request):
        is_bounded = schema is not None and schema is not spec.schema
        limit = _MAX_BOUNDED_TOKENS if is_bounded else max_tokens
        options = {"allow_empty": spec.allows_empty, "default_max_tokens": limit}
        call, response = yield from request.send((), schema, **options)
        try:
            answer = read_response(request, parse, call, response, schema is not None)
        except CompletionParseError as error:
            if not _should_retry(request, (last_error := error).answer):
                raise
        else:
            return replace(answer, truncated=True) if is_bounded else answer
    raise last_error


def read_response(
    request: FieldRequest,
    parse: Parse,
    call: Call,
    response: Response,
    is_constrained: bool = False,
) -> Answer:
    """Return the answer in `response`, or raise an AdapterParseError that has the raw reply."""
    spec, reply = request.spec, response.text or ""
    if cause := _FAILED_FINISH_REASONS.get(get_finish_reason(response)):
        message = f"There is no answer for `{spec.name}`: {cause}."
        raise AdapterParseError("TAPPAdapter", request.signature, reply, message)
    text, stopped = extract_answer(reply, call.stops, spec.name, request.prompt.input)
    truncated = response.finish_reason == "length" and not stopped
    is_prose = isinstance(spec.parser, TextParser | ReasoningParser) and not is_constrained
    answer = request.build_answer(None, text, truncated=truncated)
    try:
        if truncated and not (is_prose and text):
            raise ValueError("the token limit ended it")
        if not text and not spec.allows_empty:
            raise ValueError("it has no answer")
        values = parse(request.signature, text, spec, request.prompt.input, is_constrained)
    except ValueError as error:
        raise request.build_parse_error(reply, answer, error) from error
    return replace(answer, value=values[spec.name])


def _plan_attempts(request: FieldRequest) -> Iterator[Schema | None]:
    """Yield the schema for each attempt in turn, where None is an unconstrained one."""
    schema, backend = request.spec.schema, request.backend
    if schema is None or backend is None:
        yield None
        return
    if not request.spec.parser.should_constrain(request.prompt.input):
        yield None
    yield schema
    if backend.supports_grammar:
        yield from (bounds.apply(schema) for bounds in _BOUNDS)


def _should_retry(request: FieldRequest, failed: Answer) -> bool:
    """An answer that outgrew a limit that the user set is reported, and not shortened."""
    has_own_limit = request.config.get("max_tokens") or request.lm.kwargs.get("max_tokens")
    return not (failed.truncated and has_own_limit)
