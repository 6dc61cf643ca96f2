"""Calls the instruction proposer through `JSONAdapter`, whichever adapter the program uses.

DSPy uses one adapter for both, and a small model's proposals parse only as JSON.
"""

from contextlib import suppress
from typing import Any

import dspy

# COPRO and MIPROv2 abort at the first completion that cannot be parsed.
_MAX_SAMPLING_ATTEMPTS = 5


def mark_as_proposer(lm: dspy.BaseLM) -> dspy.BaseLM:
    """Return a copy of `lm` with a marker that survives the optimizers' own copies."""
    proposer = lm.copy(cache=False)
    proposer.is_proposer = True
    return proposer


def build_routing_adapter(name: str) -> dspy.Adapter:
    """Return the DSPy adapter `name`, changed to use JSON for a `mark_as_proposer` model."""

    class RoutingAdapter(getattr(dspy, name)):  # type: ignore[misc]
        def __call__(self, lm: dspy.BaseLM, *args: Any, **kwargs: Any) -> Any:
            call = _call_proposer if hasattr(lm, "is_proposer") else super().__call__
            return call(lm, *args, **kwargs)

    return RoutingAdapter()


def _call_proposer(lm: dspy.BaseLM, lm_kwargs: dict[str, Any], **request: Any) -> Any:
    def call_adapter() -> Any:
        return dspy.JSONAdapter()(lm, dict(lm_kwargs), **request)

    if (lm.kwargs | lm_kwargs).get("temperature"):
        for _ in range(_MAX_SAMPLING_ATTEMPTS - 1):
            with suppress(dspy.AdapterParseError):
                return call_adapter()
    return call_adapter()
