"""Every use of a private DSPy name. tests/utils/test_dspy_compat.py checks each on an upgrade."""

from copy import copy
from typing import Any

import dspy
from dspy.adapters.decision import DecisionAdapter, evidence_type
from dspy.adapters.decision_state import DecisionState
from dspy.adapters.types.decision import decision_type
from dspy.clients.cache import Cache
from dspy.clients.lm15_boundary import request_kwargs, response_value, text_prompt
from dspy.clients.requests import CLIENT_KEYS, build_request
from dspy.lm15 import Response
from dspy.utils import magicattr

__all__ = [
    "CLIENT_KEYS",
    "Cache",
    "DecisionState",
    "build_request",
    "clear_compiled_flag",
    "decision_type",
    "decode_decision",
    "evidence_type",
    "get_cost",
    "get_finish_reason",
    "magicattr",
    "request_kwargs",
    "response_value",
    "set_class",
    "text_prompt",
    "to_provider_data",
]


def to_provider_data(cost: float | None) -> dict[str, Any]:
    """Return the `Response.provider_data` from which DSPy reads `cost`."""
    return {"_hidden_params": {"response_cost": cost}}


def get_cost(response: Response) -> float | None:
    hidden_params = (response.provider_data or {}).get("_hidden_params") or {}
    cost: float | None = hidden_params.get("response_cost")
    return cost


def get_finish_reason(response: Response) -> str:
    """DSPy reports a refusal, and a reason that it does not know such as "abort", as "stop"."""
    if any(part.type == "refusal" for part in response.message.parts):
        return "refusal"
    unmapped = (response.provider_data or {}).get("_lm15_unmapped", ())
    is_aborted = any(item["type"] in ("abort", "error") for item in unmapped)
    return "error" if is_aborted else str(response.finish_reason)


def decode_decision(state: Any, name: str, evidence: Any) -> Any:
    """Return the value of the output `name` for `evidence`, and record it for `ReAnchor`."""
    field_state = copy(state)
    field_state.types = {name: state.types[name]}
    return DecisionAdapter(None, field_state, False)._decode([{name: evidence}])[0][name]


def set_class(instance: Any, cls: type) -> None:
    """Change the class of `instance` in place, as traces and parent modules hold its identity."""
    instance.__class__ = cls


def clear_compiled_flag(module: dspy.Module) -> None:
    """DSPy saves nothing of a child module that is marked as compiled."""
    module._compiled = False
