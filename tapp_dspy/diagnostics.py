"""Sends a few real requests to report what a back end supports."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

import dspy
from dspy.utils import exceptions

from tapp_dspy.adapters.answer import Answer
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.backends.base import Backend
from tapp_dspy.backends.bridge import build_lm, get_backend
from tapp_dspy.backends.remote.deployment_client import DeploymentClient
from tapp_dspy.backends.remote.router import RemoteBackend
from tapp_dspy.errors import describe_error
from tapp_dspy.module import TAPP


@dataclass(frozen=True)
class CheckResult:
    name: str
    detail: str
    failed: bool = False


def split_deployments(backend: Backend) -> list[Backend]:
    """Return one back end per deployment, so that a healthy one cannot mask a broken one."""
    if not isinstance(backend, RemoteBackend) or len(backend.clients) == 1:
        return [backend]
    return [RemoteBackend([client], {}) for client in backend.clients]


def run_checks(backend: Backend) -> Iterator[CheckResult]:
    """Yield the result of each check on `backend`. Stop at an `LMError`, which would recur."""
    lm = build_lm(backend, cache=False)
    checks = {"Text": _check_text, "Prefix cache": _check_prefix_cache, "Choices": _check_choices}
    for name, check in checks.items():
        try:
            yield CheckResult(name, check(lm))
        except exceptions.DSPyError as error:
            yield CheckResult(name, describe_error(error), failed=True)
            if isinstance(error, exceptions.LMError):
                return


def _get_answer(lm: dspy.LM, instruction: str, text: str, choices: tuple[str, ...] = ()) -> Answer:
    module = TAPP(build_text_signature(instruction, choices), max_tokens=16)
    answer: Answer = module(input=text, lm=lm).get_details()
    return answer


def _check_text(lm: dspy.LM) -> str:
    start = perf_counter()
    answer = _get_answer(lm, "Name the capital of the country.", "France")
    detail = f"{answer.text!r} for the capital of France, in {perf_counter() - start:.1f} s"
    if answer.cost is not None:
        detail += f", for ${answer.cost:.6f}"
    if answer.shed:
        detail += f"; {answer.shed} demonstrations did not fit the context window"
    return detail


def _check_prefix_cache(lm: dspy.LM) -> str:
    start = perf_counter()
    usage = _get_answer(lm, "Name the capital of the country.", "Japan").usage
    timing = f"the second request took {perf_counter() - start:.1f} s"
    if usage.cache_read_tokens is None or usage.input_tokens is None:
        return f"not reported; {timing}"
    return f"{usage.cache_read_tokens:,} of {usage.input_tokens:,} prompt tokens reused; {timing}"


def _check_choices(lm: dspy.LM) -> str:
    choices = ("positive", "negative")
    answer = _get_answer(lm, "Is the review positive or negative?", "I loved it.", choices)
    if answer.confidence is not None:
        method = f"log-probabilities, with confidence {answer.confidence:.2f}"
    else:
        method = "constrained decoding" if _can_constrain(get_backend(lm)) else "matching the text"
    return f"{answer.text!r} for a positive review, by {method}"


def _can_constrain(backend: Backend | None) -> bool:
    client = backend.clients[0] if isinstance(backend, RemoteBackend) else None
    transport = client.transport if isinstance(client, DeploymentClient) else None
    return transport is not None and transport.can_constrain
